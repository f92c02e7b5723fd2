"""Means with 95% intervals: over problems for a score, and over seeds for a difference of arms."""

import math
from dataclasses import dataclass

import pandas as pd
from scipy.special import ndtri, stdtrit  # quantiles. scipy.stats takes half a second to import

QUANTILE = 0.975  # leaves 2.5% on each side


@dataclass(frozen=True)
class Estimate:
    mean: float
    low: float | None = None  # None where the data cannot give an interval
    high: float | None = None

    def shown(self, spec: str, scale: float = 1, signed: bool = False) -> str:
        """As in `29.6 [26.1, 33.3]` or, signed, `+0.05 [-0.01, 0.11]`."""
        sign = "+" if signed else ""
        text = f"{scale * self.mean:{sign}{spec}}"
        if self.low is None or self.high is None:
            return text
        return f"{text} [{scale * self.low:{spec}}, {scale * self.high:{spec}}]"


def _varies(values: pd.Series) -> bool:
    """Values that happen to agree show no spread, which is not certainty: they get no interval."""
    return not math.isclose(values.min(), values.max(), abs_tol=1e-12)


def share(values: pd.Series) -> Estimate:
    """The mean of values from 0 to 1. Adding about two 0s and two 1s, as Agresti and Coull do,
    keeps the interval from collapsing at 0%, at 100% or on a few problems."""
    z = ndtri(QUANTILE)
    added = z**2 / 2  # this many 0s, and as many 1s
    count = len(values) + 2 * added
    centre = (values.sum() + added) / count
    variance = ((values**2).sum() + added) / count - centre**2
    margin = z * math.sqrt(variance / count)
    return Estimate(values.mean(), max(0, centre - margin), min(1, centre + margin))


def mean(sums: pd.Series, counts: pd.Series, least: float = -math.inf) -> Estimate | None:
    """The mean over episodes, from each problem's sum and count, with Student's interval."""
    sums, counts = sums[counts > 0], counts[counts > 0]
    if sums.empty:
        return None
    centre = sums.sum() / counts.sum()
    if not _varies(sums / counts):
        return Estimate(centre)
    residuals = sums - centre * counts
    margin = stdtrit(len(sums) - 1, QUANTILE) * residuals.sem() / counts.mean()
    return Estimate(centre, max(least, centre - margin), centre + margin)


def difference(arm: pd.Series, first: pd.Series) -> tuple[Estimate, str]:
    """The mean of `arm` less that of `first`, each a value by seed, and the kind of interval."""
    centre = arm.mean() - first.mean()
    if min(len(arm), len(first)) < 2:
        return Estimate(centre), "none with one seed"

    if set(arm.index) == set(first.index):
        # Runs of one seed draw the same problems in the same order. Pairing cancels that luck.
        if _varies(arm - first):
            margin = stdtrit(len(arm) - 1, QUANTILE) * (arm - first).sem()
            return Estimate(centre, centre - margin, centre + margin), "paired"
    elif _varies(arm) or _varies(first):  # Welch's interval, since one arm may be the noisier
        ours, theirs = arm.var() / len(arm), first.var() / len(first)
        freedom = (ours + theirs) ** 2 / (ours**2 / (len(arm) - 1) + theirs**2 / (len(first) - 1))
        margin = stdtrit(freedom, QUANTILE) * math.sqrt(ours + theirs)
        return Estimate(centre, centre - margin, centre + margin), "unpaired"
    return Estimate(centre), "none where all seeds agree"

"""pass@k, and 95% intervals over problems. A problem's samples are not independent evidence."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

Z = 1.959964
STUDENT_T = {1: 12.7062, 2: 4.3027, 3: 3.1824, 4: 2.7764, 5: 2.5706}  # by degrees of freedom


class Estimate(NamedTuple):
    mean: float
    low: float | None = None  # None where one problem gives no interval
    high: float | None = None


def pass_at_k(samples: int, solved: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a solved one.

    Unlike 1 - (1 - solved / samples) ** k, which reads low, it is unbiased (arXiv:2107.03374).
    """
    return 1 - math.comb(samples - solved, k) / math.comb(samples, k)


def share(values: Sequence[float]) -> Estimate:
    """The mean of per-problem values from 0 to 1.

    The interval is the normal one after adding about two problems at 0 and two at 1, so it does
    not collapse at 0%, at 100% or on a few problems. On 0s and 1s it is Agresti and Coull's.
    """
    added = Z**2 / 2
    count = len(values) + 2 * added
    centre = (math.fsum(values) + added) / count
    variance = (math.fsum(value**2 for value in values) + added) / count - centre**2
    margin = Z * math.sqrt(variance / count)
    return Estimate(fmean(values), max(0.0, centre - margin), min(1.0, centre + margin))


def change(before: Sequence[float], after: Sequence[float]) -> Estimate:
    """The gain in a share on the same problems. Pairing cancels how hard each problem is."""
    halved = share([(new - old + 1) / 2 for old, new in zip(before, after, strict=True)])
    assert halved.low is not None and halved.high is not None
    return Estimate(fmean(after) - fmean(before), 2 * halved.low - 1, 2 * halved.high - 1)


def mean(values: Sequence[float], floor: float = -math.inf) -> Estimate:
    """The mean of per-problem values with no known range, and Student's interval."""
    centre = fmean(values)
    if len(values) < 2:
        return Estimate(centre)
    margin = _student_t(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return Estimate(centre, max(floor, centre - margin), centre + margin)


def _student_t(freedom: int) -> float:
    """Beyond the table, the series in 1 / freedom is within 0.002 of the 97.5% quantile."""
    return STUDENT_T.get(freedom, Z + 2.3723 / freedom + 2.8225 / freedom**2 + 2.5558 / freedom**3)

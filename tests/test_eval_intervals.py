from dataclasses import astuple

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from plumbing.reports.intervals import Estimate, difference

TRIALS = 1000  # a coverage of 95% then has a standard error of 0.7 points


def test_a_difference_is_written_with_its_sign():
    assert Estimate(0.05, -0.01, 0.11).shown(".2f", signed=True) == "+0.05 [-0.01, 0.11]"


def test_intervals_over_seeds_equal_scipys():
    arm, first = pd.Series([0.3, 0.55, 0.9]), pd.Series([0.2, 0.5, 0.6])
    found, kind = difference(arm, first)
    assert kind == "paired"
    assert astuple(found)[1:] == pytest.approx(stats.ttest_rel(arm, first).confidence_interval())
    found, kind = difference(arm, first[:2])
    welch = stats.ttest_ind(arm, first[:2], equal_var=False)
    assert kind == "unpaired"
    assert astuple(found)[1:] == pytest.approx(welch.confidence_interval())


@pytest.mark.parametrize("seeds", [[0, 1], [2, 3]])
def test_seeds_that_all_agree_give_no_interval_rather_than_a_certain_one(seeds):
    found = difference(pd.Series([1.0, 1.0], seeds), pd.Series([0.0, 0.0]))
    assert found == (Estimate(1.0), "none where all seeds agree")


@pytest.mark.parametrize(
    ("seeds", "first_seeds"),
    [([0, 1], [0, 1]), ([0, 1, 2], [0, 1, 2]), ([3, 4, 5], [0, 1, 2]), ([0, 1, 2], range(5))],
)
def test_the_interval_covers_a_true_gain_in_accuracy(seeds, first_seeds):
    """Each seed's luck is shared by both arms, and each run is scored on 100 problems."""
    rng, covered = np.random.default_rng(0), []

    def arm(chosen, accuracy, luck, noise):
        rates = accuracy + luck[list(chosen)] + rng.normal(0, noise, len(chosen))
        return pd.Series(rng.binomial(100, rates.clip(0, 1)) / 100, chosen)

    for _ in range(TRIALS):
        luck = rng.normal(0, 0.05, 6)
        found, _ = difference(arm(seeds, 0.55, luck, 0.06), arm(first_seeds, 0.5, luck, 0.02))
        if found.low is not None:
            covered.append(found.low <= 0.05 <= found.high)
    assert len(covered) > 0.9 * TRIALS
    assert 0.93 < np.mean(covered) < 0.99

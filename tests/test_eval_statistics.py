import random
from dataclasses import astuple
from itertools import combinations
from statistics import fmean

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plumbing.evaluation import summary
from plumbing.evaluation.columns import groups, where
from plumbing.evaluation.exams import Exam
from plumbing.evaluation.published import TABLES
from plumbing.evaluation.scores import against, measure, tally
from plumbing.messages import UserError
from plumbing.reports import intervals


def share(values):
    return astuple(intervals.share(pd.Series(values)))


def pass_at_k(samples, solved, k):
    return measure(scores_of(samples, [solved]), f"pass@{k}").mean


@settings(deadline=None)
@given(st.lists(st.booleans(), min_size=1, max_size=10), st.data())
def test_pass_at_k_equals_enumeration(solved, data):
    k = data.draw(st.integers(1, len(solved)))
    counted = fmean(any(drawn) for drawn in combinations(solved, k))
    assert pass_at_k(len(solved), sum(solved), k) == pytest.approx(counted)


def test_pass_at_k_of_one_in_four():
    assert [pass_at_k(4, 1, k) for k in (1, 2, 4)] == pytest.approx([0.25, 0.5, 1.0])


def test_interval_of_zeros_and_ones_is_agresti_and_coulls():
    assert share([1] * 5 + [0] * 5) == pytest.approx((0.5, 0.2366, 0.7634), abs=1e-4)
    assert share([0] * 30) == pytest.approx((0, 0, 0.1347), abs=1e-4)
    assert share([1] * 30) == pytest.approx((1, 0.8653, 1), abs=1e-4)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=40))
def test_interval_holds_its_mean_and_never_collapses(values):
    mean, low, high = share(values)
    assert 0 <= low <= mean <= high <= 1
    assert high - low > 0.05


@pytest.mark.parametrize("problems", [5, 30, 200])
@pytest.mark.parametrize("shape", [(0.05, 2.0), (0.3, 0.3)])
def test_interval_covers_the_true_rate_when_samples_of_a_problem_agree(problems, shape):
    rng, truth = random.Random(0), shape[0] / sum(shape)
    covered = 0
    for _ in range(300):
        rates = [rng.betavariate(*shape) for _ in range(problems)]
        _, low, high = share([fmean(rng.random() < r for _ in "1234") for r in rates])
        covered += low <= truth <= high
    assert covered / 300 > 0.92


def test_unbounded_means_take_students_interval():
    def mean(values):
        return astuple(intervals.mean(pd.Series(values), pd.Series([1] * len(values))))

    assert mean([1, 2, 3]) == pytest.approx((2, -0.4841, 4.4841), abs=1e-4)
    assert mean(range(11))[2] == pytest.approx(5 + 2.2281, abs=1e-4)
    assert measure(scores_of(1, [1, 1, 1], tokens=[1, 2, 3]), "reply_tokens").low == 0
    assert mean([7]) == (7, None, None)


@pytest.mark.parametrize("value", [0, 0.1, 512])
def test_problems_that_all_agree_give_no_interval_rather_than_a_certain_one(value):
    counts = pd.Series([2, 3, 7])
    found = intervals.mean(value * counts, counts)
    assert astuple(found) == (pytest.approx(value), None, None)


def scores_of(samples, solved, tokens=None):
    """Problems of which these many samples were solved."""
    rows = []
    for count, length in zip(solved, tokens or solved):
        right = [sample < count for sample in range(samples)]
        lists = {"reply_tokens": [length], "truncated": [False], "parts": [{}]}
        lists = {name: values * samples for name, values in lists.items()}
        rows.append({"too_long": False, "solved": right, "rewards": right, **lists})
    return tally(rows, samples)


def exam_of(problems, name):
    return Exam(name, problems, max_tokens=8, samples=1)


def means_of(table, exams, scores):
    cells = [summary.cell(spec, exams, scores) for spec in TABLES[table].cells.values()]
    return [cell and cell.mean for cell in cells]


def test_problems_are_gained_and_lost_by_whether_any_sample_solves_them():
    found = against(scores_of(4, [0, 0, 1, 1, 0]), scores_of(4, [1, 4, 0, 4, 0]))
    assert (found["gained"], found["lost"]) == (2, 1)
    assert found["change"].mean == pytest.approx(7 / 20) == found["reward_change"].mean
    assert found["change"].low < 0 < found["change"].high


def test_countdown_cells_are_split_by_kind_and_count():
    problems = [{"kind": "add/sub", "count": 3}] * 2 + [{"kind": "needs-mult", "count": 4}]
    scores = {"countdown": scores_of(10, [4, 0, 1])}
    means = means_of("countdown", [exam_of(problems, "countdown")], scores)
    assert means == pytest.approx([0.2, 0.5, None, None, None, None, 0.1, 1.0])


def test_math_cells_take_their_levels_and_pool_aime():
    scores = {
        "math500-greedy": scores_of(1, [1, 0]),
        "math500": scores_of(4, [4, 2, 1], tokens=[10, 30, 50]),
        "gsm8k": scores_of(1, [1]),
        "aime24": scores_of(16, [4]),
        "aime25": scores_of(16, [0, 0]),
        "aime26": scores_of(16, [2]),
    }
    levels = [{"level": level} for level in (1, 3, 5)]
    exams = [exam_of(levels[: len(found)], name) for name, found in scores.items()]
    means = means_of("math", exams, scores)
    assert means == pytest.approx([0.5, 7 / 12, 3 / 8, 0.25, 1, 0.25, 0, 0.125, 0.5, 30])


LABELLED = [
    {"level": 10, "subject": "Algebra"},
    {"level": 2, "subject": "Sets, maps"},
    {"level": "?", "subject": "Algebra"},
    {"level": 3, "subject": "Geometry"},
]


@pytest.mark.parametrize(
    ("conditions", "levels"),
    [
        (["level>=3"], [10, 3]),
        (["level=2,3.0"], [2, 3]),
        (["subject=Sets, maps"], [2]),
        (["subject!=Algebra", "level < 3"], [2]),
    ],
)
def test_where_keeps_what_meets_every_condition(conditions, levels):
    assert [LABELLED[p]["level"] for p in where(LABELLED, conditions)] == levels


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("level", "cannot read"),
        ("level>high", "cannot read"),
        ("levle=2", "Did you mean level"),
    ],
)
def test_where_explains_a_mistake(condition, message):
    with pytest.raises(UserError, match=message):
        where(LABELLED, [condition])


def test_groups_sort_numbers_as_numbers():
    found = list(groups(LABELLED, ["level"]))[1:]
    assert [(group["level"], *at) for group, at in found] == [
        ("2", 1),
        ("3", 3),
        ("10", 0),
        ("?", 2),
    ]
    found = list(groups(LABELLED, ["subject", "level"]))[1:]
    assert [at for _, at in found] == [[0], [2], [3], [1]]

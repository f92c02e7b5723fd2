from collections import Counter
from fractions import Fraction
from itertools import permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plumbing.data.layouts.countdown import labelled, table
from plumbing.graders.puzzles import easy_puzzles, identity, random_puzzles, solve


def every_value(nums, operators):
    """The textbook search: every order of the numbers under every bracketing."""

    def in_order(run):
        if len(run) == 1:
            return {Fraction(run[0])}
        found = set()
        for cut in range(1, len(run)):
            rights = in_order(run[cut:])
            for a in in_order(run[:cut]):
                for b in rights:
                    results = {"+": a + b, "-": a - b, "*": a * b, "/": a / b if b else None}
                    found |= {results[operator] for operator in operators} - {None}
        return found

    return set().union(*map(in_order, set(permutations(nums))))


@pytest.fixture(scope="module")
def puzzles():
    return random_puzzles(2_500)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(0, 12), min_size=1, max_size=4),
    st.integers(-10, 40),
    st.sampled_from(["+-*/", "+-", "+*", "-/"]),
)
def test_solver_agrees_with_an_independent_search(nums, target, operators):
    assert solve(nums, target, operators) == (target in every_value(nums, operators))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.integers(-3, 6), min_size=2, max_size=4), st.integers(-12, 12))
def test_label_says_whether_adding_and_subtracting_are_enough(nums, target):
    kind = "add/sub" if target in every_value(nums, "+-") else "needs-mult"
    assert labelled({"nums": nums, "target": target})["kind"] == kind


def test_solver_passes_through_fractions_and_never_rounds():
    assert solve([3, 3, 8, 8], 24)
    assert not solve([7, 2], 3)


def test_generated_puzzles_are_distinct_solvable_and_in_range(puzzles):
    assert len({identity(puzzle) for puzzle in puzzles}) == 2_500
    assert Counter(len(puzzle["nums"]) for puzzle in puzzles) == {3: 1_250, 4: 1_250}
    assert {n for puzzle in puzzles for n in puzzle["nums"]} == set(range(1, 100))
    assert {puzzle["target"] for puzzle in puzzles} == set(range(10, 101))
    assert all(solve(**puzzle) for puzzle in puzzles[:500])
    assert 200 < sum(not solve(**puzzle, operators="+-") for puzzle in puzzles[:500]) < 300
    assert random_puzzles(100) == puzzles[:100]


def test_easy_puzzles_take_one_operation():
    for puzzle in easy_puzzles():
        assert len(puzzle["nums"]) == 2
        assert solve(**puzzle)


def test_table_has_150_of_each_kind_and_any_prefix_is_even(puzzles):
    rows = table(puzzles)
    assert Counter(row["kind"] for row in rows) == {"add/sub": 150, "needs-mult": 150}
    assert all(row["count"] == len(row["nums"]) for row in rows)
    assert list(Counter((row["kind"], row["count"]) for row in rows[:20]).values()) == [5] * 4
    for row in rows[:20]:
        easy = row["target"] in every_value(row["nums"], "+-")
        assert row["kind"] == ("add/sub" if easy else "needs-mult")
    assert "kind" not in puzzles[0]


def test_table_ignores_later_rows_repeats_and_unsolvable_puzzles(puzzles):
    unsolvable = {"nums": [1, 1, 1], "target": 99}
    two_numbers = {"nums": [1, 2], "target": 3}
    reordered = {**puzzles[0], "nums": puzzles[0]["nums"][::-1]}
    cluttered = [unsolvable, two_numbers, puzzles[0], reordered, *puzzles[1:2_000]]
    assert table(cluttered) == table(puzzles)


def test_source_that_is_small_or_lacks_a_kind_has_no_table(puzzles):
    assert table(puzzles[:1_999]) == []
    assert table([{"nums": [n, 1, 1], "target": n + 2} for n in range(2_000)]) == []

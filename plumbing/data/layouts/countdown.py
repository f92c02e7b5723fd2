"""Countdown's rows, and the 300 puzzles of a source that are kept for the published table.

A problem is {"nums": [44, 19, 35], "target": 98, "kind": "add/sub", "count": 3}.
"""

import re
from collections.abc import Iterable
from itertools import chain, islice, product, zip_longest
from typing import Any

from plumbing.data.layouts import ID_COLUMN, Columns, Row, labels, present
from plumbing.graders import puzzles
from plumbing.messages import UnusableRow
from plumbing.training.protocols import Problem

NEEDS = "nums and target"
THOUSANDS = r"[1-9]\d{0,2}(?:,\d{3})+"
WHOLE = re.compile(rf"([-+]?(?:{THOUSANDS}|\d+))(?:\.00?)?")
NOT_LABELS = {"nums", "numbers", "target", "answer", "solution"}
MAX_NUMBERS = 16  # each one doubles the time and memory that finding a puzzle's `kind` takes
MAX_DIGITS = 12
TOO_LARGE = 10**MAX_DIGITS
TABLE_PER_KIND = 150
TABLE_MIN_PUZZLES = 2_000  # a smaller source cannot spare 300
TABLE_MAX_SEARCHED = 10_000  # bounds the work on a source that lacks one of the kinds

easy_puzzles, random_puzzles = puzzles.easy_puzzles, puzzles.random_puzzles  # for datasets.toml


def find_columns(rows: list[Row]) -> Columns:
    return {"numbers": present(rows, ["nums", "numbers"]), "target": present(rows, ["target"])}


def to_problem(row: Row, columns: Columns) -> Problem:
    nums = row["nums"] if "nums" in row else row.get("numbers")
    if isinstance(nums, str):
        nums = _split(nums)
    if not isinstance(nums, (list, tuple)) or len(nums) < 2:
        raise UnusableRow("nums is not a list of two or more numbers")
    if len(nums) > MAX_NUMBERS:
        raise UnusableRow(f"more than {MAX_NUMBERS} numbers")
    problem = labelled({"nums": list(map(_whole, nums)), "target": _whole(row.get("target"))})
    return problem if len(row) == 2 else problem | labels(row, skip=NOT_LABELS)


def identity(problem: Problem) -> str:
    return str(puzzles.identity(problem))


def widest(problems: list[Problem]) -> Problem | None:
    """For a large set, a puzzle whose prompt is as long as any, if no other column can be in it."""
    others = set().union(*problems) - {"nums", "target", "kind", "count"}
    if len(problems) < TABLE_MAX_SEARCHED or not all(map(ID_COLUMN.fullmatch, others)):
        return None
    lists = [problem["nums"] for problem in problems]
    number = -max(map(abs, chain([problem["target"] for problem in problems], *lists)))
    return problems[0] | labelled({"nums": [number] * max(map(len, lists)), "target": number})


def _split(text: str) -> list[str]:
    """`25,100,3` is three numbers. But in `25,100, 3` and `1,000,3`, a comma may mark thousands."""
    has_other_gaps = re.search(r"\d,?[\s;|]", text.strip("[]() "))
    if re.search(r"\d,0\d\d", text) or (has_other_gaps and re.search(THOUSANDS, text)):
        raise UnusableRow("a comma in nums may mark thousands")
    return re.findall(r"[^\s,;|\[\]()'\"]+", text)


def _whole(value: Any) -> int:
    if type(value) is not int:
        match = WHOLE.fullmatch(str(value).strip())
        if not match:
            raise UnusableRow("nums or target is not a whole number")
        value = float(match[1].replace(",", ""))  # int() refuses very long text
    if abs(value) >= TOO_LARGE:
        raise UnusableRow(f"a number of more than {MAX_DIGITS} digits")
    return int(value)


def labelled(puzzle: Problem) -> Problem:
    """With the table's columns: `kind`, by whether + and - are enough, and `count`."""
    nums = puzzle["nums"]
    half, is_odd = divmod(sum(nums) + puzzle["target"], 2)  # what those with a plus must add up to
    sums: set[int] = set()  # of one number or more
    for number in () if is_odd else nums:
        for total in (0, *sums):
            sums.add(total + number)
    return {**puzzle, "kind": "add/sub" if half in sums else "needs-mult", "count": len(nums)}


def table(problems: Iterable[Problem]) -> list[Problem]:
    """The first 150 puzzles that + and - solve, and the first 150 that need * or /.

    The four cells take turns, so that a prefix covers them evenly. A source that is too small,
    or is short of either kind, has no table.
    """
    distinct: dict[str, Problem] = {}
    for puzzle in problems:
        if len(distinct) < TABLE_MAX_SEARCHED and len(puzzle["nums"]) in (3, 4):
            distinct.setdefault(identity(puzzle), labelled(puzzle))
    if len(distinct) < TABLE_MIN_PUZZLES:
        return []

    adding = (p for p in distinct.values() if p["kind"] == "add/sub")
    others = (p for p in distinct.values() if p["kind"] != "add/sub")
    multiplying = (p for p in others if puzzles.solve(p["nums"], p["target"]))
    kinds = [list(islice(found, TABLE_PER_KIND)) for found in (adding, multiplying)]
    cells = [[p for p in kind if p["count"] == count] for count, kind in product((3, 4), kinds)]
    chosen = list(filter(None, chain(*zip_longest(*cells))))
    return chosen if len(chosen) == 2 * TABLE_PER_KIND else []

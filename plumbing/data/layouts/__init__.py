"""One file for each task: how a dataset's row becomes a problem, and which problems are the same.

A task file names its layout, as in `LAYOUT = "math"`. To read one more dataset, add its columns to
that layout (math's are in math.toml), and a short name for it to datasets.toml. A new layout is a
new file here that defines what `Layout` lists. wordle.py is the shortest.
"""

import re
from collections.abc import Collection, Iterable
from functools import cache
from importlib import import_module
from math import inf  # in this package, the name `math` is a layout's
from pathlib import Path
from typing import Protocol, cast

from plumbing.data.values import Row
from plumbing.messages import UserError, choices
from plumbing.training.protocols import Problem

Columns = dict[str, list[str]]  # by what they hold, as in {"question": ["body", "question"]}

LONGEST_LABEL = 100
ID_COLUMN = re.compile(
    r"((row|question|problem|task|sample|unique)_|u|uu|q)?id|idx|index|row|line|#|unnamed:_0"
)


class Layout(Protocol):
    """A layout may also define `reserved(problems)`, those that training must leave alone, and
    `check(problems, unused_columns, source)`, which refuses or warns of what looks wrong."""

    NEEDS: str  # the columns that it asks for, as in "nums and target"; any more after a comma

    def find_columns(self, rows: list[Row]) -> Columns:
        """Decide, once for a file, which columns to read. An empty list means one is missing."""

    def to_problem(self, row: Row, columns: Columns) -> Problem:
        """Raise UnusableRow to have the row dropped, and counted under that reason."""

    def identity(self, problem: Problem) -> str:
        """Text that is equal for two copies of one problem, and for no others."""


@cache
def load(name: str) -> Layout:
    known = sorted(path.stem for path in Path(__file__).parent.glob("[a-z]*.py"))
    if name not in known:
        raise UserError(f"There is no LAYOUT named {name!r}. {choices(str(name), known)}")
    return cast(Layout, import_module(f"{__name__}.{name}"))


def present(rows: list[Row], names: Iterable[str]) -> list[str]:
    """Those of the names that are a column of some row."""
    return [name for name in names if any(name in row for row in rows)]


def labels(row: Row, skip: Collection[str] = ()) -> Row:
    """The small columns, which an evaluation can group or filter by."""
    found = {}
    for name, value in row.items():
        is_number = isinstance(value, int | float) and abs(value) < inf
        is_short = isinstance(value, str) and 0 < len(value) <= LONGEST_LABEL
        if (is_number or is_short) and name not in skip:
            found[name] = value
    return found


def one_spaced(text: str) -> str:
    """With one space between words. The limit spares the memory of a list of millions."""
    return " ".join(text.split(maxsplit=100_000))

"""One file for each task: how a dataset's row becomes a problem, and which problems are the same.

A task file names its layout, as in `LAYOUT = "math"`. To read one more dataset, add its columns to
that layout (math's are in math.toml), and a short name for it to datasets.toml. A new layout is a
new file here, of which wordle.py is the shortest. It defines:

    NEEDS                     the columns that it asks for: "nums and target"; more after a comma
    find_columns(rows)        which to read, decided once for a file; [] where one is missing
    to_problem(row, columns)  it may raise UnusableRow, to have the row dropped and counted
    identity(problem)         text that is equal for two copies of one problem, and for no others

It may also define `table(problems)`, those that training must leave alone, `widest(problems)`,
and `check(problems, unused_columns, source)`, which refuses or warns of what looks wrong.
"""

import re
from collections.abc import Collection, Iterable
from functools import cache
from importlib import import_module
from math import inf  # in this package, the name `math` is a layout's
from pathlib import Path
from types import ModuleType

from plumbing.data.values import Row
from plumbing.messages import UserError, choices

Columns = dict[str, list[str]]  # by what they hold, as in {"question": ["body", "question"]}

LONGEST_LABEL = 100
ID_COLUMN = re.compile(
    r"((row|question|problem|task|sample|unique)_|u|uu|q)?id|idx|index|row|line|#|unnamed:_0"
)


@cache
def load(name: str) -> ModuleType:
    known = sorted(path.stem for path in Path(__file__).parent.glob("[a-z]*.py"))
    if name not in known:
        raise UserError(f"There is no LAYOUT named {name!r}. {choices(str(name), known)}")
    return import_module(f"{__name__}.{name}")


def present(rows: list[Row], names: Iterable[str]) -> list[str]:
    """Those of the names that are a column of some row."""
    columns = set().union(*rows)
    return [name for name in names if name in columns]


def labels(row: Row, skip: Collection[str] = ()) -> Row:
    """The small columns, which an evaluation can group or filter by."""
    found = {}
    for name, value in row.items():
        if name in skip:
            continue
        is_number = isinstance(value, (int, float)) and abs(value) < inf
        if is_number or (isinstance(value, str) and 0 < len(value) <= LONGEST_LABEL):
            found[name] = value
    return found


def one_spaced(text: str) -> str:
    """With one space between words. The limit spares the memory of a list of millions."""
    return " ".join(text.split(maxsplit=100_000))

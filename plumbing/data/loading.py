"""From one source to its problems: read its rows, apply the layout, and drop the copies."""

from collections import Counter
from collections.abc import Iterable
from types import ModuleType
from typing import NamedTuple

from plumbing.data import layouts
from plumbing.data.identity import Identity
from plumbing.data.layouts import ID_COLUMN, Columns, Row
from plumbing.data.sources import find_source, source_rows
from plumbing.data.values import own_rows, plain_newlines
from plumbing.messages import UnusableRow, UserError
from plumbing.training.protocols import Problem

OWN_READER = """
To read it your own way, put your columns in place of the dots, and pass this as a .py file:

from plumbing.data import load_problems

def problems():
    rows = load_problems({source!r}, layout=None, for_eval={for_eval}).problems
    return [{{{fields}}} for row in rows]"""


class ProblemSet(NamedTuple):
    name: str  # the short name or the file's stem, used in metric keys
    problems: list[Problem]
    dropped: Counter[str]  # rows, by reason
    layout: str | None  # the one that read them
    columns: Columns


def load_problems(
    source: str, layout: str | None, *, for_eval: bool = False, same: Identity | None = None
) -> ProblemSet:
    """Read `source` in a task's layout, such as "math". With none, rows keep their own columns,
    unless the source is a short name, which has a layout of its own."""
    if not layout or layout.endswith(".py"):  # a task's file, in place of a layout
        layout = None
    found = find_source(source, layout)
    layout = layout or found.layout
    same = same or Identity(layout=layout)
    # A benchmark is scored on every row, and the repeats that problems() returns are weights.
    keep_repeats = found.benchmark if for_eval else found.is_python

    dropped: Counter[str] = Counter()
    columns: Columns = {}
    remedy = ""
    rows = source_rows(found, for_eval)
    if layout:
        rows = list(rows) if keep_repeats or found.is_python else _without_repeats(rows, dropped)
        remedy = _own_reader(str(found.path or source), layout, for_eval) if rows else ""
        try:
            problems, columns = _apply(layouts.load(layout), rows, source, dropped)
        except UserError as error:
            raise UserError(f"{source}: {error}{remedy}") from None
    elif found.is_python:
        problems = list(rows)
    else:
        problems = own_rows(rows, source, dropped)

    same.learn(problems)
    rule = same if layout in (None, same.layout) else Identity(layout=layout)
    if not keep_repeats:
        problems = rule.distinct(problems, dropped)
    if layout and hasattr(layouts.load(layout), "table") and not for_eval:
        kept = rule.outside(problems, layouts.load(layout).table(problems))
        dropped[f"kept for the {layout.title()} table"] += len(problems) - len(kept)
        problems = kept
    if not problems:
        reasons = ", ".join(f"{reason}: {count}" for reason, count in (+dropped).items())
        raise UserError(f"{source} has no usable rows ({reasons or 'it is empty'}).{remedy}")
    return ProblemSet(found.name, problems, +dropped, layout, columns)


def _own_reader(source: str, layout: str, for_eval: bool) -> str:
    """The end of a refusal: the lines of Python that would give the layout what it needs."""
    needed = layouts.load(layout).NEEDS.partition(",")[0].split(" and ")
    fields = ", ".join(f"{name!r}: row['...']" for name in needed)
    return OWN_READER.format(source=source, for_eval=for_eval, fields=fields)


def _without_repeats(rows: Iterable[Row], dropped: Counter[str]) -> list[Row]:
    """A shortcut for rows that are exact copies, as 99% of DAPO's 1.8 million are."""
    kept: dict[int, Row] = {}
    for row in rows:
        first = kept.setdefault(hash(repr(row)), row)
        dropped["duplicate"] += first is not row
    return list(kept.values())


def _apply(
    layout: ModuleType, rows: list[Row], source: str, dropped: Counter[str]
) -> tuple[list[Problem], Columns]:
    """The rows as problems, and the columns that were read."""
    if not rows:
        return [], {}
    columns = layout.find_columns(rows)
    if not all(columns.values()):
        names = ", ".join(rows[0]) or "(none)"
        raise UserError(f"it has the columns {names}, and the task needs {layout.NEEDS}.")
    problems = []
    for row in rows:
        try:
            problems.append(layout.to_problem(plain_newlines(row), columns))
        except UnusableRow as error:
            dropped[error.args[0]] += 1
    if hasattr(layout, "check"):
        used = set().union(*columns.values())
        unused = [name for name in rows[0] if name not in used and not ID_COLUMN.fullmatch(name)]
        layout.check(problems, unused, source)
    return problems, columns

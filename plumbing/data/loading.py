"""From one source to its problems: read its rows, apply the layout, and drop the copies."""

from collections import Counter, deque
from collections.abc import Iterable
from typing import NamedTuple

from plumbing.data import layouts
from plumbing.data.identity import Identity
from plumbing.data.layouts import Columns, Layout, Row
from plumbing.data.names import Source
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
        if not keep_repeats and not found.is_python:
            rows = _without_repeats(rows, dropped)
        remedy = _own_reader(source, found, layout, for_eval)
        problems, columns = _apply(layouts.load(layout), rows, source, dropped, remedy)
    elif found.is_python:
        problems = list(rows)
    else:
        problems = own_rows(rows, source, dropped)

    if layout and not keep_repeats:
        problems = Identity(layout=layout).distinct(problems, dropped)
    same.learn(problems)
    if not layout and not keep_repeats:
        problems = same.distinct(problems, dropped)
    if layout and not for_eval:
        problems = _without_reserved(layout, problems, dropped)
    if not problems:
        reasons = ", ".join(f"{reason}: {count}" for reason, count in (+dropped).items())
        if not reasons:
            raise UserError(f"{source} has no usable rows (it is empty).")
        raise UserError(f"{source} has no usable rows ({reasons}).{remedy}")
    return ProblemSet(found.name, problems, +dropped, layout, columns)


def _own_reader(spec: str, source: Source, layout: str, for_eval: bool) -> str:
    """The end of a refusal: the lines of Python that would give the layout what it needs."""
    if source.is_python or (source.layout and not source.path):  # Python already, or one of ours
        return ""
    needed = layouts.load(layout).NEEDS.partition(",")[0].split(" and ")
    fields = ", ".join(f"{name!r}: row['...']" for name in needed)
    return OWN_READER.format(source=str(source.path or spec), for_eval=for_eval, fields=fields)


def _without_repeats(rows: Iterable[Row], dropped: Counter[str]) -> list[Row]:
    """A shortcut for rows that are exact copies, as 99% of DAPO's 1.8 million are."""
    seen = set()
    kept = []
    for row in rows:
        mark = hash(repr(row))
        if mark in seen:
            dropped["duplicate"] += 1
        else:
            seen.add(mark)
            kept.append(row)
    return kept


def _apply(
    layout: Layout, rows: Iterable[Row], source: str, dropped: Counter[str], remedy: str
) -> tuple[list[Problem], Columns]:
    """The rows as problems, and the columns that were read."""
    waiting = deque(map(plain_newlines, rows))
    if not waiting:
        return [], {}
    if isinstance(rows, list):
        rows.clear()  # so that each row's memory is freed as it becomes a problem
    try:
        columns = layout.find_columns(list(waiting))
    except UserError as error:
        raise UserError(f"{source}: {error}{remedy}") from None
    if not all(columns.values()):
        raise UserError(
            f"{source} has the columns {', '.join(waiting[0]) or '(none)'}, and the task needs "
            f"{layout.NEEDS}. Rename or add columns.{remedy}"
        )
    problems = []
    while waiting:
        try:
            problems.append(layout.to_problem(waiting.popleft(), columns))
        except UnusableRow as error:
            dropped[error.args[0]] += 1
    if hasattr(layout, "warn"):
        layout.warn(problems, source)
    return problems, columns


def _without_reserved(name: str, problems: list[Problem], dropped: Counter[str]) -> list[Problem]:
    layout = layouts.load(name)
    if not hasattr(layout, "reserved"):
        return problems
    kept = Identity(layout=name).outside(problems, layout.reserved(problems))
    dropped[f"kept for the {name.title()} table"] += len(problems) - len(kept)
    return kept

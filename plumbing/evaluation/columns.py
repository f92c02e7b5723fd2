"""Choose and group problems by their columns, for --where and --by."""

import operator
import re
from collections.abc import Iterator, Sequence
from functools import partial

import pandas as pd

from plumbing.data import check_column
from plumbing.messages import UserError
from plumbing.reports.tables import as_text
from plumbing.training.protocols import Problem

CONDITION = re.compile(r"\s*([^=!<>]+?)\s*(<=|>=|!=|==|=|<|>)\s*(.*?)\s*", re.DOTALL)
ORDERS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
as_number = partial(pd.to_numeric, errors="coerce")  # NaN for what is no number


def _column(problems: Sequence[Problem], name: str) -> pd.Series:
    return pd.Series([as_text(problem.get(name)) for problem in problems], dtype=object)


def _meets(problems: Sequence[Problem], condition: str) -> pd.Series:
    match = CONDITION.fullmatch(condition)
    if not match or (match[2] in ORDERS and pd.isna(as_number(match[3]))):
        raise UserError(f"--where cannot read {condition!r}. Write a=5, a!=3,4 or 'a>=3'.")
    name, sign, wanted = match.groups()
    check_column(name, problems, "--where")
    texts = _column(problems, name)
    if sign in ORDERS:
        return ORDERS[sign](as_number(texts), float(wanted))

    listed = pd.Series([wanted, *re.split(r"\s*,\s*", wanted)])  # a value may hold a comma
    equal = texts.isin(listed) | as_number(texts).isin(as_number(listed).dropna())
    return ~equal if sign == "!=" else equal


def where(problems: Sequence[Problem], conditions: Sequence[str]) -> list[int]:
    """The positions of the problems that meet every condition."""
    met = pd.DataFrame({each: _meets(problems, each) for each in conditions}, range(len(problems)))
    return list(met.index[met.all(axis="columns")])


def groups(
    problems: Sequence[Problem], by: Sequence[str]
) -> Iterator[tuple[dict[str, str], list[int]]]:
    """Every problem's position, then the values and positions of each group."""
    yield {}, list(range(len(problems)))
    if not by:
        return
    table = pd.DataFrame({name: _column(problems, name) for name in by})
    for name in reversed(by):  # numbers sort as numbers, and any text after them
        table = table.sort_values(name, kind="stable")
        table = table.sort_values(name, kind="stable", key=as_number)
    for values, group in table.groupby(list(table), sort=False):
        yield dict(zip(table, values)), list(group.index)

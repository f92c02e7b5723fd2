"""Wordle's rows. A problem is {"word": "heart"}."""

import re

from plumbing.data.layouts import Columns, Row, present
from plumbing.graders.words import secrets
from plumbing.messages import UnusableRow
from plumbing.training.protocols import Problem

NEEDS = "word"


def find_columns(rows: list[Row]) -> Columns:
    return {"secret": present(rows, ["word"])}


def to_problem(row: Row, columns: Columns) -> Problem:
    word = str(row.get("word")).strip().lower()
    if not re.fullmatch("[a-z]{5}", word):
        raise UnusableRow("not a word of five letters")
    return {"word": word}


def identity(problem: Problem) -> str:
    return problem["word"]


def common_words() -> list[Row]:
    return [{"word": word} for word in secrets()]

"""What the rows of every format share: their names, their limits, and what their values are."""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from plumbing.data.spreadsheets import warn_of_altered
from plumbing.messages import UserError

Row = dict[str, Any]

MAX_ROW_SIZE = 128 * 2**20  # characters; the large rows are code problems with their tests
MAX_NESTING = 64
TOO_LARGE = f"a row may hold at most {MAX_ROW_SIZE:,} characters. Remove or shorten it."
# Names that help to tell a header from a title, and a lone row from a table.
USUAL_COLUMNS = {"word", "problem", "question", "prompt", "answer", "nums", "target"}
NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?"
# JSON makes a form feed and "rac" of a "\frac" with one backslash. No real text has these.
LOST_BACKSLASH = r"\f(?=rac|orall|box)|\t(?=frac|imes|riangle|heta|ext\{)|\x08(?=[a-z])|\r(?=ight)"
# These may be a real tab or line break before a word.
MAYBE_LOST_BACKSLASH = (
    r"(?:\t(?=(?:anh?|au|op?|ilde|ext[a-z]+|herefore|binom)(?![a-z]| ?=))"
    r"|\r(?=(?:ho|angle|floor|ceil|m|vert|brace)(?![a-z]| ?=))"
    r"|\n(?=(?:eq|abla|otin|[lg]eq)(?![a-z]| ?=)))"
)


def tidy(name: str) -> str:
    return "_".join(name.lower().split())


def column_names(cells: Iterable[str], where: str) -> list[str]:
    names = [tidy(cell) for cell in cells]
    if len(set(names)) < len(names):
        for name, count in Counter(names).items():
            if name and count > 1:
                raise UserError(f"{where}: two columns are named {name!r}. Rename or remove one.")
    return names


def check_size(row: Row, where: str) -> None:
    level, size = list(row.values()), 0
    for _ in range(MAX_NESTING):
        inner: list[Any] = []
        for value in level:
            if type(value) is str:
                size += len(value)
            elif type(value) in (list, tuple, dict):
                inner += value.values() if type(value) is dict else value
        if size > MAX_ROW_SIZE:
            raise UserError(f"{where}: {TOO_LARGE}")
        if not inner:
            return
        level = inner
    raise UserError(f"{where}: lists and objects may nest at most {MAX_NESTING} deep. Flatten it.")


def plain_value(text: str) -> Any:
    """The number, truth value, list or object that the text plainly spells, else None."""
    text = text.strip()
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if not text.startswith(("[", "{")) and not re.fullmatch(NUMBER, text):
        return None
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        if re.fullmatch(rf"\[\s*{NUMBER}(?:\s+{NUMBER})++\s*\]", text):  # as pandas writes an array
            return plain_value(f"[{','.join(text[1:-1].split())}]")
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        value = ast.literal_eval(text[:100_000])  # it takes hundreds of bytes for each character
        # Python reads ['a' 'b'] as ['ab'], so accept only what it would itself have written.
        as_written = "".join(repr(value).split()) == "".join(text.split())
        if isinstance(value, list | dict) and as_written:
            return value
    return None


def plain_newlines(row: Row) -> Row:
    """As reading a CSV file makes them. A lone \\r is left: it may be the start of \\right."""
    for name, value in row.items():
        if isinstance(value, str):
            row[name] = value.replace("\r\n", "\n")
    return row


def own_rows(rows: Iterable[Row], source: str, dropped: Counter[str]) -> list[Row]:
    """A file's rows for a task that names no layout, less what differs between formats.

    Each has every column. A gap is "" among text and otherwise None, and `answer` is text.
    """
    gaps: Row = {}
    filled = []
    for number, row in enumerate(rows, 1):
        for name, value in row.items():
            if isinstance(value, str) and not value.isprintable():
                _check_backslashes(name, value, f"{source}, row {number}")
            row[name] = value = _portable(value)
            gaps[name] = gaps.get(name, "") if value is None or isinstance(value, str) else None
        filled.append({name: value for name, value in row.items() if value is not None})
    dropped["empty row"] += filled.count({})
    filled = list(filter(None, filled))

    if "answer" in gaps:
        for row in filled:
            answer = row.get("answer", "")
            if isinstance(answer, list | dict):
                answer = json.dumps(answer, ensure_ascii=False)
            row["answer"] = str(answer).strip()
        warn_of_altered([row["answer"] for row in filled], source)
    return [gaps | row for row in filled]


def _portable(value: Any) -> Any:
    """Parquet's dates and decimals become text, and its NaN and blank text become None."""
    if isinstance(value, str):
        return value.replace("\r\n", "\n").replace("\r", "\n") if value.strip() else None
    if value is None or type(value) is int:
        return value
    return json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)


def _check_backslashes(name: str, text: str, where: str) -> None:
    opens_oddly = name == "answer" and re.match(MAYBE_LOST_BACKSLASH, text)  # with a tab, say
    if opens_oddly or re.search(LOST_BACKSLASH, text):
        raise UserError(rf"{where}: {name} has lost a backslash. In JSON, write \frac as \\frac.")

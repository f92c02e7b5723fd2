"""The rows of a JSON or JSONL file, in the shapes that people and pandas save them."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from plumbing.data.names import file_type
from plumbing.data.values import TOO_DEEP, USUAL_COLUMNS, Row, tidy
from plumbing.messages import UserError


def read_json(lines: Iterator[str], name: str) -> Iterator[Any]:
    start = list(islice(lines, 10))
    if file_type(name) != ".json" and re.match(r"\s*\{.*\}\s*\n\s*\S", "".join(start)):
        for number, line in enumerate(chain(start, lines), 1):
            yield from _parse(line, name, number)
    else:
        values = _parse("".join(chain(start, lines)), name, 1)
        yield from _unwrap(values[0], name) if len(values) == 1 else values


def _parse(text: str, name: str, line: int) -> list[Any]:
    """One JSON value, or objects that follow one another. No JSON string holds a line break."""
    text = re.sub(r"\}(\s*\n\s*)\{", r"},\1{", text.rstrip().rstrip(","))
    try:
        return json.loads(f"[{text}]", object_pairs_hook=_object, parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        cause = f"{name}, line {line + error.lineno - 1}: not valid JSON ({error.msg})."
        remedy = r" In JSON, \sqrt is written \\sqrt." if "escape" in error.msg else ""
        raise UserError(cause + remedy) from None
    except RecursionError:
        raise UserError(f"{name}, from line {line}: {TOO_DEEP}") from None
    except ValueError as error:
        raise UserError(f"{name}, from line {line}: {error}") from None


def _object(pairs: list[tuple[str, Any]]) -> Row:
    """JSON's own rule, that the last of two equal keys wins, would choose a gold in silence."""
    found = dict(pairs)
    for key, value in pairs:
        if found[key] != value:
            raise ValueError(f"an object has two values for {key!r}. Remove one.")
    return found


def _unwrap(table: Any, name: str) -> list[Any]:
    """The rows of [{...}], of {"data": [{...}]}, or of a table stored by its columns or index."""
    if not isinstance(table, dict):
        return table if isinstance(table, list) else [table]
    if {"columns", "data"} <= table.keys() <= {"columns", "index", "data"}:
        return [dict(zip(map(str, table["columns"]), values)) for values in table["data"]]

    is_document = file_type(name) == ".json"
    plain = {tidy(key) for key, value in table.items() if not isinstance(value, list | dict)}
    if plain & USUAL_COLUMNS or (plain and not is_document and "data" not in table):
        return [table]  # a file of one row
    kinds = set(map(type, table.values()))
    if kinds == {dict}:
        index = dict.fromkeys(chain(*table.values()))
        if not all(label.isdigit() for label in index):
            return list(table.values())
        return [_row_at(label, table) for label in index]

    keys = [key for key, value in table.items() if _holds_rows(value)]
    if len(keys) > 1:
        raise UserError(f"{name} holds several lists of rows ({', '.join(keys)}). Keep one.")
    if keys:
        return table[keys[0]]
    if kinds == {list} and is_document:
        if len(set(map(len, table.values()))) > 1:
            raise UserError(f"{name} holds columns of unequal lengths. Save it as a list of rows.")
        return [dict(zip(table, values)) for values in zip(*table.values())]
    return [table]


def _row_at(label: str, columns: dict[str, Row]) -> Row:
    return {name: column.get(label) for name, column in columns.items()}


def _holds_rows(value: Any) -> bool:
    """A chat is one row's prompt, and no list of rows."""
    if not (value and isinstance(value, list) and isinstance(value[0], dict)):
        return False
    return "role" not in value[0] and value[0].keys() != {"from", "value"}

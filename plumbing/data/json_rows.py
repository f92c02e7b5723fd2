"""The rows of a JSON or JSONL file, in the shapes that people and pandas save them."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from plumbing.data.names import file_type
from plumbing.data.values import USUAL_COLUMNS, Row, tidy
from plumbing.messages import UserError


def read_json(lines: Iterator[str], name: str) -> Iterator[Any]:
    start = list(islice(lines, 10))
    if re.match(r"\s*\{.*\}\s*\n\s*\S", "".join(start)):  # an object a line
        for number, line in enumerate(chain(start, lines), 1):
            if line.strip():
                yield _parse(line.rstrip(), name, number)
    else:
        text = "".join(chain(start, lines)).rstrip() or "[]"
        yield from _unwrap(_parse(text, name, 1), name)


def _parse(text: str, name: str, line: int) -> Any:
    try:
        value, end = _decoder.raw_decode(text, len(text) - len(text.lstrip(" \t\r\n")))
        return value if end == len(text) else _decoder.decode(text)  # which refuses the rest
    except json.JSONDecodeError as error:
        cause = f"{name}, line {line + error.lineno - 1}: not valid JSON ({error.msg})."
        remedy = r" In JSON, \sqrt is written \\sqrt." if "escape" in error.msg else ""
        raise UserError(cause + remedy) from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name}, from line {line}: {error}") from None


def _object(pairs: list[tuple[str, Any]]) -> Row:
    """JSON's own rule, that the last of two equal keys wins, would choose a gold in silence."""
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError("an object has two keys of one name. Remove one.")
    return found


_decoder = json.JSONDecoder(object_pairs_hook=_object, parse_constant=lambda _: None)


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
    keys = [key for key, value in table.items() if _holds_rows(value)]
    if len(keys) > 1:
        raise UserError(f"{name} holds several lists of rows ({', '.join(keys)}). Keep one.")
    if keys:
        return table[keys[0]]
    kinds = set(map(type, table.values()))
    if kinds == {dict} or (kinds == {list} and is_document):
        import pandas

        frame = pandas.DataFrame(table, dtype=object)
        is_by_column = all(str(label).isdigit() for label in frame.index)
        return frame.to_dict("records") if is_by_column else list(table.values())
    return [table]


def _holds_rows(value: Any) -> bool:
    """A chat is one row's prompt, and no list of rows."""
    if not (value and isinstance(value, list) and isinstance(value[0], dict)):
        return False
    return "role" not in value[0] and value[0].keys() != {"from", "value"}

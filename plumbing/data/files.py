"""A file's rows, with tidy column names, whatever its format and however it was saved."""

import bz2
import csv
import gzip
import json
import lzma
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import chardet

from plumbing.data.sources import SUFFIXES, file_type
from plumbing.data.values import plain_value
from plumbing.messages import UserError, say
from plumbing.protocols import Problem as Row

PACKED: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
ENCODINGS = "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1252".split()
MAX_ROW_SIZE = 128 * 2**20  # characters; the large rows are code problems with their tests
MAX_NESTING = 64
TOO_DEEP = f"lists and objects may nest at most {MAX_NESTING} deep. Flatten it."
BATCH_ROWS = 1_000
NAME = re.compile(r"#|[^\W\d].{0,100}")
USUAL_COLUMNS = {"word", "problem", "question", "prompt", "answer", "nums", "target"}


def read_rows(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    if (suffix := file_type(path)) not in SUFFIXES:
        raise UserError(f"Cannot read {path}. Save it as one of: {', '.join(SUFFIXES)}.")
    try:
        if suffix == ".parquet":
            with pyarrow.parquet.ParquetFile(path, pre_buffer=False) as file:
                yield from arrow_rows(file.iter_batches(BATCH_ROWS), str(path))
            return
        records = _read_csv(path) if suffix in (".csv", ".tsv") else _read_json(path)
        for number, record in enumerate(records, 1):
            where = f"{path}, row {number}"
            if not isinstance(record, dict):
                raise UserError(f'{where}: a row must be an object, such as {{"column": "value"}}.')
            _check(list(record.values()), where)
            yield dict(zip(_names(record, where), record.values()))
    except UnicodeError:
        raise UserError(f"{path} is not text that we can read. Save it as UTF-8.") from None
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a whole Parquet file: {error}") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', '') or error}.") from None


def _lines(path: Path) -> Iterator[str]:
    opener = PACKED.get(path.suffix.lower(), open)
    with opener(path, "rb") as file:  # all of it: the first accent may be in the last row
        found = chardet.detect(file.read(), include_encodings=ENCODINGS, max_bytes=file.tell() + 1)
    with opener(path, "rt", encoding=found["encoding"] or "utf-8") as file:
        yield from (line.removeprefix("\ufeff") for line in file)  # `cat` leaves one at each seam


def _check(values: list[Any], where: str, size: int = 0) -> None:
    for _ in range(MAX_NESTING):
        size += sum(len(value) for value in values if type(value) is str)
        if size > MAX_ROW_SIZE:
            raise UserError(f"{where}: a row may hold at most {MAX_ROW_SIZE:,} characters.")
        nested = [value for value in values if isinstance(value, list | tuple | dict)]
        if not nested:
            return
        values = [x for value in nested for x in (value.values() if type(value) is dict else value)]
    raise UserError(f"{where}: {TOO_DEEP}")


def _tidy(name: str) -> str:
    return "_".join(name.lower().split())


def _names(cells: Iterable[str], where: str) -> list[str]:
    names = [_tidy(cell) for cell in cells]
    if len(set(names)) < len(names) and (twice := [n for n in names if n and names.count(n) > 1]):
        raise UserError(f"{where}: two columns are named {twice[0]!r}. Rename or remove one.")
    return names


def arrow_rows(batches: Iterable[Any], where: str) -> Iterator[Row]:
    """Only one batch at a time becomes Python objects."""
    for done, batch in enumerate(batches):
        names = _names(batch.schema.names, where)
        own_names = [name for name in names if not name.startswith("__index_level_")]  # pandas's
        suspect = batch.nbytes > MAX_ROW_SIZE or str(batch.schema.types).count("<") >= MAX_NESTING
        for index, row in enumerate(batch.rename_columns(names).select(own_names).to_pylist(), 1):
            if suspect:
                _check(list(row.values()), f"{where}, row {done * BATCH_ROWS + index}")
            yield row


def _read_json(path: Path) -> Iterable[Any]:
    lines = _lines(path)
    start = list(islice(lines, 10))
    if file_type(path) != ".json" and re.match(r"\s*\{.*\}\s*\n\s*\S", "".join(start)):
        numbered = enumerate(chain(start, lines), 1)
        return (value for number, line in numbered for value in _parse(line, path, number))
    values = _parse("".join(chain(start, lines)), path, 1)
    return _unwrap(values[0], path) if len(values) == 1 else values


def _parse(text: str, path: Path, line: int) -> list[Any]:
    """One JSON value, or objects that follow one another. No JSON string holds a line break."""
    text = re.sub(r"\}(\s*\n\s*)\{", r"},\1{", text.rstrip().rstrip(","))
    try:
        return json.loads(f"[{text}]", object_pairs_hook=_object, parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        line += error.lineno - 1
        raise UserError(f"{path}, line {line}: not valid JSON ({error.msg}).") from None
    except (RecursionError, ValueError) as error:
        cause = TOO_DEEP if isinstance(error, RecursionError) else error
        raise UserError(f"{path}, from line {line}: {cause}") from None


def _object(pairs: list[tuple[str, Any]]) -> Row:
    """JSON's own rule, that the last of two equal keys wins, would choose a gold in silence."""
    found = dict(pairs)
    if twice := [key for key, value in pairs if found[key] != value]:
        raise ValueError(f"an object has two values for {twice[0]!r}. Remove one.")
    return found


def _unwrap(table: Any, path: Path) -> list[Any]:
    """The rows of [{...}], of {"data": [{...}]}, or of a table stored by its columns or index."""
    if not isinstance(table, dict):
        return table if isinstance(table, list) else [table]
    if {"columns", "data"} <= table.keys() <= {"columns", "index", "data"}:
        return [dict(zip(map(str, table["columns"]), values)) for values in table["data"]]
    kinds = {type(value) for value in table.values()}
    plain = {_tidy(name) for name, value in table.items() if not isinstance(value, list | dict)}
    if plain & USUAL_COLUMNS or (plain and file_type(path) != ".json" and "data" not in table):
        return [table]  # a file of one row
    if kinds == {dict}:
        index = dict.fromkeys(label for column in table.values() for label in column)
        if not all(label.isdigit() for label in index):
            return list(table.values())
        return [{name: table[name].get(label) for name in table} for label in index]
    lists = {name: value for name, value in table.items() if type(value) is list and value}
    # A chat is one row's prompt, and no list of rows.
    rows = [name for name, (one, *_) in lists.items() if type(one) is dict and "role" not in one]
    if len(rows) > 1:
        raise UserError(f"{path} holds several lists of rows ({', '.join(rows)}). Keep one.")
    if kinds == {list} and file_type(path) == ".json" and not rows:
        if len(set(map(len, table.values()))) > 1:
            raise UserError(f"{path} holds columns of unequal lengths. Save it as a list of rows.")
        return [dict(zip(table, values)) for values in zip(*table.values())]
    return table[rows[0]] if rows else [table]


def _read_csv(path: Path) -> list[Row]:
    csv.field_size_limit(2**31 - 1)
    lines = list(_lines(path))
    if lines and lines[0].startswith("```"):  # pasted from a chat
        lines = ["\n" if line.startswith("```") else line for line in lines]
    delimiter, above, padded = _find_header(lines[:200], file_type(path) == ".tsv")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=True)
    rows, where = [], f"{path}, line 1"
    try:
        header = next(islice(reader, above, None), [])
        names = _names(header[: _width(header)], f"{path}, line {reader.line_num}")
        while reader.line_num < len(lines):
            where = f"{path}, line {reader.line_num + 1}"
            cells = next(reader)
            if _width(cells) > len(names):
                raise UserError(
                    f"{where}: the row has {_width(cells)} cells and the header has {len(names)}. "
                    f"Put double quotes around a value that holds {delimiter!r}."
                )
            cells += [""] * (len(names) - len(cells))
            if _width(cells) and any(_tidy(cell) != name for cell, name in zip(cells, names)):
                rows.append({name: cell for name, cell in zip(names, cells) if name})
    except csv.Error as error:
        raise UserError(
            f"{where}: {error}. A value that starts with a double quote must end with one, and "
            "each double quote inside it must be doubled."
        ) from None
    for name in set(names) - {"", "answer"}:
        _convert_column(rows, name)
    altered = r"#[A-Z/0]+[!?]|\d+-[A-Z][a-z]{2}|\d\.\d+E\+\d+" + r"|-?\d+,\d+" * (delimiter == ";")
    if odd := [row["answer"] for row in rows if re.fullmatch(altered, row.get("answer", ""))]:
        say(
            f"Warning: {len(odd)} answer(s) in {path}, such as {odd[0]}, look like a spreadsheet's "
            "decimal comma, date, rounding or error. They are used as written: check them."
        )
    return rows


def _convert_column(rows: list[Row], name: str) -> None:
    """A column stays text unless all its values are plainly of one other type."""
    values, types = {}, set()
    for cell in filter(str.strip, (row[name] for row in rows)):
        values[cell] = value = plain_value(cell)
        types.add(float if type(value) is int else type(value))
        altered = float in types and str(value) != cell.strip()  # 3.10, or 1e5
        if value is None or altered or len(types) > 1:
            return
    for row in rows if values else ():
        row[name] = values.get(row[name])


def _find_header(lines: list[str], tabs: bool) -> tuple[str, int, bool]:
    """The delimiter, the number of records above the header, and whether spaces pad the cells."""
    found, default = [], "\t" if tabs else ","
    for delimiter in ",;\t|":
        records = list(csv.reader(lines, delimiter=delimiter))
        title, past_header = 0, False  # a title has fewer cells than its header, or a gap below
        for index, cells in enumerate(records[:10]):
            names = [cell.strip(' "') for cell in cells if cell.strip() and cells[0][:2] != "# "]
            usual = len(USUAL_COLUMNS.intersection(map(_tidy, names)))
            below = [row for row in records[index + 1 :] if _width(row)]
            fits = 2 * sum(_width(row) <= _width(cells) <= len(row) for row in below) > len(below)
            padded = any(cell.startswith(" ") for cell in cells[1:])  # or else it is a sentence
            titled = fits and len(names) > title and not past_header and (usual or not padded)
            is_first = not any(map(_width, records[:index]))
            named = len(names) > 1 and all(map(NAME.fullmatch, names[:2]))
            if named and (usual > 1 or is_first or titled):
                found.append((usual < 2, not fits, index, -len(names), (delimiter, index, padded)))
            plain = [name for name in names if name.isidentifier() and name.islower()]
            past_header |= usual > 0 or (plain == names and len(names) > (delimiter == default))
            title = max(title, len(names)) if names else 0
    if found:
        return min(found)[-1]
    # One column. What stands first is its name, unless it reads like a title.
    lone = ["".join(cells).strip() for cells in islice(csv.reader(lines), 10)]
    first, *later = [n for n, name in enumerate(lone) if re.match(r"(?!# |sep=).", name)][:4] or [0]
    for index in later:
        after_title = " " in lone[first] and not lone[index - 1] and NAME.fullmatch(lone[index])
        usual_name = _tidy(lone[index]) in USUAL_COLUMNS
        if (after_title or usual_name) and _tidy(lone[first]) not in USUAL_COLUMNS:
            return default, index, False
    return default, first, False


def _width(cells: list[str]) -> int:
    """The number of cells, less the empty ones that a spreadsheet adds at the end."""
    return max((index for index, cell in enumerate(cells, 1) if cell.strip()), default=0)

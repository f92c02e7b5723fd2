"""A file's rows, whatever its format, its compression and its encoding."""

import io
import re
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import chardet
from xopen import xopen

from plumbing.data import values
from plumbing.data.csv_rows import read_csv
from plumbing.data.json_rows import read_json
from plumbing.data.names import SUFFIXES, file_type, is_data
from plumbing.data.values import Row
from plumbing.messages import UserError, say, shorten

ENCODINGS = "utf-8 utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be gb18030 big5".split()
ENCODINGS += [f"cp{number}" for number in (874, 932, 949, *range(1250, 1258))]
LEAST_CONFIDENCE = 0.03  # below it, chardet takes a few kanji for Arabic
WESTERN_LEAD = 0.035  # a lone × or ñ fits many code pages, so Excel's usual one wins a close call
NOT_WESTERN = re.compile(rb"[\x80-\xff]{4,}|[\x81-\x83\x86-\x90]")  # a word, or half a kanji
SAMPLE_BYTES = 200_000  # a multiple of 4, or chardet takes UTF-32 for UTF-16
BATCH_ROWS = 1_000
TOOL = re.compile("tool|functions|function_call")  # in the name of a field that may hold tools
TOOL_KEYS = {"function", "parameters", "input_schema", "arguments"}  # a tool or a call has one


def read_rows(path: Path) -> Iterator[Row]:
    try:
        with path.open("rb") as raw:
            if raw.read(100).startswith(b"version https://git-lfs"):
                raise UserError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        file, name = _open(path)
        with file:
            is_arrow = file_type(name) in (".parquet", ".arrow")
            yield from _arrow_rows(file, name) if is_arrow else _text_rows(file, name)
    except UnicodeError:
        raise UserError(f"Cannot tell the encoding of {path}. Save it as UTF-8.") from None
    except UserError:
        raise
    except Exception as error:  # each format and decompressor has a type of its own
        cause = getattr(error, "strerror", "") or str(error) or type(error).__name__
        raise UserError(f"Cannot read {path}: {cause}.") from None


def _open(path: Path) -> tuple[Any, str]:
    """The unpacked bytes, and the name that tells their format."""
    if path.suffix.lower() != ".zip":
        return xopen(path, "rb", threads=0), str(path)
    with zipfile.ZipFile(path) as archive:
        names = list(filter(is_data, archive.namelist()))
        if len(names) != 1:
            raise UserError(f"{path} holds {len(names)} data files. Unpack it, and pass a folder.")
        return archive.open(names[0]), f"{path}/{names[0]}"


def _text_rows(file: Any, name: str) -> Iterator[Row]:
    if file_type(name) not in SUFFIXES:
        raise UserError(f"Cannot read {name}. Save it as one of: {', '.join(SUFFIXES)}.")
    read = read_csv if file_type(name) in (".csv", ".tsv") else read_json
    tidy: set[str] = set()  # the column names that are known to need no change
    for number, row in enumerate(read(_lines(file, name), name), 1):
        where = f"{name}, row {number}"
        if not isinstance(row, dict):
            raise UserError(f'{where}: a row must be an object, such as {{"column": "value"}}.')
        values.check_size(row, where)
        if not tidy.issuperset(row):
            row = type(row)(zip(values.column_names(row, where), row.values()))
            tidy.update(row)
        yield row


def _arrow_rows(file: Any, where: str) -> Iterator[Row]:
    """Only one batch at a time becomes Python objects."""
    import pyarrow.parquet

    source = file if isinstance(file, io.BufferedReader) else io.BytesIO(file.read())
    if file_type(where) == ".arrow":  # as `save_to_disk` writes it
        batches = pyarrow.ipc.open_stream(source)
    else:
        batches = pyarrow.parquet.ParquetFile(source, pre_buffer=False).iter_batches(BATCH_ROWS)
    for done, batch in enumerate(batches):
        columns = {}
        for name, column in zip(values.column_names(batch.schema.names, where), batch.columns):
            if column.type == pyarrow.float32():  # or 0.1 would be 0.10000000149
                column = column.cast("string").cast("float64")
            if not name.startswith("__index_level_"):  # pandas's
                columns[name] = column
        is_large = batch.nbytes > values.MAX_ROW_SIZE
        is_deep = str(batch.schema.types).count("<") >= values.MAX_NESTING
        has_tools = TOOL.search(f"{list(columns)} {batch.schema.types}")
        for number, row in enumerate(pyarrow.table(columns).to_pylist(), done * BATCH_ROWS + 1):
            if is_large or is_deep:
                values.check_size(row, f"{where}, row {number}")
            yield _unpadded(row) if has_tools else row


def _unpadded(value: Any, field: str = "", in_tool: bool = False) -> Any:
    """Arrow gives each tool the parameters of all the others, as nulls, which a prompt would show.

    Other nulls stay, since a task may look them up.
    """
    if isinstance(value, list):
        return [_unpadded(item, field, in_tool) for item in value]
    if not isinstance(value, dict):
        return value
    in_tool = in_tool or bool(TOOL.search(field) and TOOL_KEYS & value.keys())
    kept = [name for name in value if value[name] is not None or not in_tool]
    return {name: _unpadded(value[name], name, in_tool) for name in kept}


def _lines(file: Any, name: str) -> Iterator[str]:
    """The file's lines. One that is too long for a row is refused before it fills the memory."""
    encoding = _encoding(file, name)
    file.seek(0)
    next_line = partial(io.TextIOWrapper(file, encoding).readline, values.MAX_ROW_SIZE + 1)
    for number, line in enumerate(iter(next_line, ""), 1):
        # A .json file may be a single line of many rows. There, the limit is for each string.
        if len(line) > values.MAX_ROW_SIZE and not (file_type(name) == ".json" and '"' in line):
            raise UserError(f"{name}, line {number}: {values.TOO_LARGE}")
        yield line.removeprefix("\ufeff")  # `cat` leaves one at each seam


def _encoding(file: Any, name: str) -> str:
    """chardet's guess. It is shown no line of plain ASCII, since English would outvote the rest."""
    sample = b""
    for line in iter(partial(file.readline, SAMPLE_BYTES // 2), b""):
        if not line.isascii() or 4 * line.count(0) > len(line):  # UTF-16 is full of zeros
            sample += line
        if len(sample) > SAMPLE_BYTES:
            break
    sample = sample[:SAMPLE_BYTES]
    signs = re.findall(r"[^\0-\x7f]", sample.decode(errors="replace"))
    if b"\0" not in sample and 2 * signs.count("\ufffd") <= len(signs):
        return "utf-8"  # a stray byte is then refused, where a code page would garble the rest
    guesses = chardet.detect_all(sample, True, include_encodings=ENCODINGS, prefer_superset=True)
    scores = {guess["encoding"] or "utf-8": guess["confidence"] for guess in guesses}
    if 2 * len(NOT_WESTERN.findall(sample)) <= sample.count(b"\n"):
        scores["Windows-1252"] = scores.get("Windows-1252", 0) + WESTERN_LEAD
    encoding = max(scores, key=scores.__getitem__)
    if scores[encoding] < LEAST_CONFIDENCE:
        raise UnicodeError
    if not encoding.lower().startswith("utf"):
        example = shorten(sample.splitlines()[0].decode(encoding, "replace").strip(), 100)
        say(f"{name} is not UTF-8, and is read as {encoding}: {example}")
    return encoding

"""A file's rows, whatever its format, its compression and its encoding."""

import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import chardet
import pyarrow.parquet
from xopen import xopen

from plumbing.data import values
from plumbing.data.csv_rows import read_csv
from plumbing.data.json_rows import read_json
from plumbing.data.names import SUFFIXES, file_type, is_data, split_named
from plumbing.data.values import Row
from plumbing.messages import UserError, say, shorten

ENCODINGS = "utf-8 utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be gb18030 big5".split()
ENCODINGS += [f"cp{number}" for number in (874, 932, 949, *range(1250, 1258))]
# Lone accents and signs fit many code pages: chardet takes the × of a times table for Thai.
LEAD: dict[str | None, float] = {"Windows-1252": 0.035}
LEAST_CONFIDENCE = 0.005  # below it, chardet takes a few kanji for Arabic
CHUNK = 2**20  # bytes
BATCH_ROWS = 1_000
TOOL = re.compile("tool|function|properties")  # in the name of a field that holds tools or calls


def read_rows(path: Path) -> Iterator[Row]:
    try:
        _check_is_no_pointer(path)
        if path.suffix.lower() == ".zip":
            yield from _zipped_rows(path)
        else:
            with xopen(path, "rb", threads=0) as file:
                yield from _rows(file, str(path))
    except UnicodeError:
        raise UserError(f"{path} is not text in one known encoding. Save it as UTF-8.") from None
    except MemoryError:
        raise UserError(f"{path} does not fit in memory. Save a part of it as JSONL.") from None
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a whole Parquet file: {error}") from None
    except UserError:
        raise
    except Exception as error:  # each decompressor has a type of its own
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', '') or error}.") from None


def _check_is_no_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(100).startswith(b"version https://git-lfs"):
            raise UserError(f"{path} is a Git LFS pointer, and not the data. Run `git lfs pull`.")


def _zipped_rows(path: Path) -> Iterator[Row]:
    with zipfile.ZipFile(path) as archive:
        names = sorted(n for n in archive.namelist() if is_data(n) and n.lower().endswith(SUFFIXES))
        if not names:
            raise UserError(f"{path} holds no file of these types: {', '.join(SUFFIXES)}.")
        if len({split_named(Path(name)) for name in names}) > 1:
            raise UserError(f"{path} holds several splits. Unpack it, and pass the folder.")
        for name in names:
            try:
                file = archive.open(name)
            except RuntimeError as error:  # a password, or a compression that Python lacks
                raise UserError(f"Cannot read {path} ({error}). Unpack it first.") from None
            yield from _rows(file, f"{path}/{name}")


def _rows(file: Any, name: str) -> Iterator[Row]:
    kind = file_type(name)
    records: Iterable[Any]
    if kind == ".parquet":
        source = file if isinstance(file, io.BufferedReader) else io.BytesIO(file.read())
        table = pyarrow.parquet.ParquetFile(source, pre_buffer=False)
        yield from arrow_rows(table.iter_batches(BATCH_ROWS), name)
        return
    if kind in (".csv", ".tsv"):
        records = read_csv(_lines(file, name), name)
    elif kind in SUFFIXES:
        records = read_json(_lines(file, name), name)
    else:
        raise UserError(f"Cannot read {name}. Save it as one of: {', '.join(SUFFIXES)}.")
    for number, record in enumerate(records, 1):
        where = f"{name}, row {number}"
        if not isinstance(record, dict):
            raise UserError(f'{where}: a row must be an object, such as {{"column": "value"}}.')
        values.check_size(record, where)
        yield dict(zip(values.column_names(record, where), record.values()))


def arrow_rows(batches: Iterable[Any], where: str) -> Iterator[Row]:
    """Only one batch at a time becomes Python objects."""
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


def _unpadded(value: Any, in_tool: bool = False) -> Any:
    """Arrow gives each tool the parameters of all the others, as nulls, which a prompt would show.

    Other nulls stay, since a task may look them up.
    """
    if isinstance(value, list):
        return [_unpadded(item, in_tool) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for name, item in value.items():
        if item is not None or not in_tool:
            kept[name] = _unpadded(item, in_tool or bool(TOOL.search(name)))
    return kept


def _lines(file: Any, name: str) -> Iterator[str]:
    """The file's lines. One that is too long for a row is refused before it fills the memory."""
    encoding = _encoding(file, name)
    file.seek(0)
    next_line = partial(io.TextIOWrapper(file, encoding).readline, values.MAX_ROW_SIZE + 1)
    for number, line in enumerate(iter(next_line, ""), 1):
        # A .json file may be a single line of many rows. There, the limit is for each string.
        if len(line) > values.MAX_ROW_SIZE and not (file_type(name) == ".json" and '"' in line):
            raise UserError(f"{name}, line {number}: {values.too_large()}")
        yield line.removeprefix("\ufeff")  # `cat` leaves one at each seam


def _encoding(file: Any, name: str) -> str:
    sample = file.read(CHUNK)
    while sample and sample.isascii() and b"\0" not in sample:  # the first accent may come late
        sample = file.read(CHUNK)
    sample += file.read(CHUNK)

    if b"\0" not in sample:  # or it is UTF-16 or UTF-32
        sample = b"".join(line for line in sample.splitlines(True) if not line.isascii())
        # UTF-8 with a stray byte is refused. As a code page, every other sign would be garbled.
        signs = [sign for sign in sample.decode(errors="replace") if sign > "\x7f"]
        if 2 * signs.count("\ufffd") <= len(signs):
            return "utf-8"
    guesses = chardet.detect_all(
        sample, ignore_threshold=True, include_encodings=ENCODINGS, prefer_superset=True
    )
    if not re.search(rb"[\x80-\xff]{3}", sample):  # no word of another script
        guesses.sort(key=lambda guess: -guess["confidence"] - LEAD.get(guess["encoding"], 0))
    elif guesses[0]["confidence"] < LEAST_CONFIDENCE:
        raise UnicodeError
    encoding = guesses[0]["encoding"] or "utf-8"
    if not encoding.lower().startswith("utf"):
        example = shorten(sample.splitlines()[0].decode(encoding, "replace").strip(), 100)
        say(f"{name} is not UTF-8, and is read as {encoding}: {example}")
    return encoding

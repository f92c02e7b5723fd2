"""The rows of a CSV or TSV file, as spreadsheets save them. No cell's text is lost to a type."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice

from plumbing.data import values
from plumbing.data.names import file_type
from plumbing.data.spreadsheets import WITH_SEMICOLONS, SheetRow, warn_of_altered
from plumbing.data.values import USUAL_COLUMNS, Row, column_names, plain_value, tidy
from plumbing.messages import UserError

Cells = list[str]

NAME = re.compile(r"#|\d*[^\W\d].{0,100}")
REMARK = re.compile("# |sep=|```")  # a comment, Excel's note of the delimiter, or a chat's fence
MAX_TITLE_ROWS = 10


def read_csv(lines: Iterator[str], name: str) -> list[Row]:
    csv.field_size_limit(values.MAX_ROW_SIZE)
    start = list(islice(lines, 200))
    lines = chain(start, lines)

    rows: list[Row] = []
    done = 0  # lines
    try:
        delimiter, above, padded = _find_header(start, "\t" if file_type(name) == ".tsv" else ",")
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=True)
        header = next(islice(reader, above, None), [])
        names = column_names(header[: _width(header)], f"{name}, line {reader.line_num}")
        done = reader.line_num
        for cells in reader:
            width = _width(cells)
            if width > len(names):
                raise UserError(
                    f"{name}, line {done + 1}: the row has {width} cells and the header has "
                    f"{len(names)}. Put double quotes around a value that holds {delimiter!r}."
                )
            cells += [""] * (len(names) - len(cells))
            # Joined files repeat their header. With one column, that is a value like any other.
            is_header = len(names) > 1 and tidy(cells[0][:200]) == names[0]  # so far
            is_header = is_header and all(tidy(c[:200]) == n for c, n in zip(cells, names))
            if width and not is_header and cells[0] != "```":
                rows.append(SheetRow(zip(names, cells)))
                rows[-1].pop("", None)
            done = reader.line_num
    except csv.Error as error:
        raise UserError(
            f"{name}, line {done + 1}: {error}. A value that starts with a double quote must end "
            "with one, and each double quote inside it must be doubled."
        ) from None

    for column in filter(None, names):
        if delimiter == ";" and re.search("answer|solution|truth", column):
            warn_of_altered([row[column] for row in rows], name, WITH_SEMICOLONS)
        if column != "answer":
            _convert_column(rows, column)
    return rows


def _convert_column(rows: list[Row], name: str) -> None:
    """A column stays text unless all its values are plainly of one other type."""
    converted, types = {}, set()
    for cell in filter(str.strip, dict.fromkeys(row[name] for row in rows)):
        value = plain_value(cell)
        types.add(float if type(value) is int else type(value))
        is_altered = float in types and str(value) != cell.strip()  # 3.10, or 1e5
        if value is None or is_altered or len(types) > 1:
            return
        converted[cell] = value
    if converted:
        for row in rows:
            row[name] = converted.get(row[name])


def _find_header(lines: list[str], default: str) -> tuple[str, int, bool]:
    """The delimiter, the number of records above the header, and whether spaces pad the cells."""
    lines = [line[:100_000] for line in lines]
    found = []
    for delimiter in ",;\t|":
        records = list(csv.reader(lines, delimiter=delimiter)) or [[]]
        index = _header_index(records)
        header = records[index]
        if len(_names(header)) > 1 or delimiter == default:
            is_table = len(_names(header)) > 1 and _fits(records, index)
            rank = (-_usual(header), not is_table, index, -len(_names(header)))
            found.append((rank, delimiter, index, _is_padded(header)))
    return min(found)[1:]


def _header_index(records: list[Cells]) -> int:
    """The first row that reads like the names of the columns below it. A title may come first."""
    filled = [index for index, cells in enumerate(records[:MAX_TITLE_ROWS]) if _names(cells)]
    for index in filled:
        names = _names(records[index])
        is_plain = len(names) > 1 and all(name.isidentifier() and name.islower() for name in names)
        if is_plain or _usual(names):
            return index
        is_first = index == 0 or index - 1 not in filled  # or the first below a gap
        is_names = all(map(NAME.fullmatch, names[:2])) and not _is_padded(records[index])
        if (is_first or is_names) and _fits(records, index) and not _is_title(records[index:]):
            return index
    return filled[0] if filled else 0


def _is_title(records: list[Cells]) -> bool:
    """Of the first. A lone cell needs two of: several words, a gap below, a known name below."""
    names, below = _names(records[0]), records[1:3]
    known = _usual(next(filter(_width, below), []))  # in the next row that is not blank
    if len(names) > 1:
        return " " in names[0] and known > 1
    return sum([" " in names[0], not all(map(_width, below)), known > 0]) >= 2


def _names(cells: Cells) -> Cells:
    if cells and REMARK.match(cells[0]):
        return []
    return [cell.strip(' "') for cell in cells if cell.strip()]


def _usual(cells: Cells) -> int:
    return len(USUAL_COLUMNS.intersection(map(tidy, _names(cells))))


def _fits(records: list[Cells], index: int) -> bool:
    """Whether most later rows have this one's number of cells."""
    width = _width(records[index])
    below = [cells for cells in records[index + 1 :] if _width(cells)]
    return 2 * sum(_width(cells) <= width <= len(cells) for cells in below) > len(below)


def _is_padded(cells: Cells) -> bool:
    return any(cell.startswith(" ") for cell in cells[1:])


def _width(cells: Cells) -> int:
    """The number of cells, less the empty ones that a spreadsheet adds at the end."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width

"""The rows of a CSV or TSV file, as spreadsheets save them. No cell's text is lost to a type."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice

from plumbing.data import values
from plumbing.data.names import file_type
from plumbing.data.spreadsheets import WITH_SEMICOLONS, warn_of_altered
from plumbing.data.values import USUAL_COLUMNS, Row, column_names, plain_value, tidy
from plumbing.messages import UserError

Cells = list[str]

NAME = re.compile(r"#|[^\W\d].{0,100}")
MAX_TITLE_ROWS = 10


def read_csv(lines: Iterator[str], name: str) -> list[Row]:
    csv.field_size_limit(values.MAX_ROW_SIZE)
    start = list(islice(lines, 200))
    lines = chain(start, lines)
    if start and start[0].startswith("```"):  # pasted from a chat
        lines = map(_without_fence, lines)
        start = list(map(_without_fence, start))

    rows, where = [], f"{name}, line 1"
    try:
        delimiter, above, padded = _find_header(start, "\t" if file_type(name) == ".tsv" else ",")
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=True)
        header = next(islice(reader, above, None), [])
        names = column_names(header[: _width(header)], f"{name}, line {reader.line_num}")
        where = f"{name}, line {reader.line_num + 1}"
        for cells in reader:
            if _width(cells) > len(names):
                raise UserError(
                    f"{where}: the row has {_width(cells)} cells and the header has {len(names)}. "
                    f"Put double quotes around a value that holds {delimiter!r}."
                )
            cells += [""] * (len(names) - len(cells))
            # Joined files repeat their header. With one column, that is a value like any other.
            is_header = len(names) > 1 and all(tidy(c[:200]) == n for c, n in zip(cells, names))
            if _width(cells) and not is_header:
                rows.append({column: cell for column, cell in zip(names, cells) if column})
            where = f"{name}, line {reader.line_num + 1}"
    except csv.Error as error:
        if "field limit" in str(error):
            raise UserError(f"{where}: {values.too_large()}") from None
        raise UserError(
            f"{where}: {error}. A value that starts with a double quote must end with one, and "
            "each double quote inside it must be doubled."
        ) from None

    for column in filter(None, names):
        if delimiter == ";" and re.search("answer|solution|truth", column):
            warn_of_altered([row[column] for row in rows], name, WITH_SEMICOLONS)
        if column != "answer":
            _convert_column(rows, column)
    return rows


def _without_fence(line: str) -> str:
    return "\n" if line.startswith("```") else line


def _convert_column(rows: list[Row], name: str) -> None:
    """A column stays text unless all its values are plainly of one other type."""
    converted, types = {}, set()
    for cell in filter(str.strip, (row[name] for row in rows)):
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
        records = list(csv.reader(lines, delimiter=delimiter))
        for index in _possible_headers(records, delimiter == default):
            header = records[index]
            rank = (_usual(header) < 2, not _fits(records, index), index, -len(_names(header)))
            found.append((rank, delimiter, index, _is_padded(header)))
    if found:
        return min(found)[1:]
    return default, _lone_header(lines), False


def _possible_headers(records: list[Cells], is_default: bool) -> Iterator[int]:
    """Rows of several names with only a title above them, down to the first that heads a table."""
    is_first = True
    title_width = 0  # a title has fewer cells than its header, or a gap below
    past_header = False
    for index, cells in enumerate(records[:MAX_TITLE_ROWS]):
        names = _names(cells)
        below = records[index + 1] if index + 1 < len(records) else []
        fits = _fits(records, index)
        is_sentence = _is_padded(cells) and not _usual(cells)
        under_title = fits and len(names) > title_width and not past_header and not is_sentence
        is_names = len(names) > 1 and all(map(NAME.fullmatch, names[:2]))
        if is_names and (is_first or under_title or _usual(cells) > 1):
            yield index
            is_wide_title = _is_phrase(names[0]) and _usual(below) > 1
            if fits and _width(below) and not is_wide_title:
                return
        plain = all(name.isidentifier() and name.islower() for name in names)
        if _usual(cells) or (plain and len(names) > (1 if is_default else 0)):
            past_header = True
        title_width = max(title_width, len(names)) if names else 0
        is_first = is_first and not _width(cells)


def _lone_header(lines: list[str]) -> int:
    """In a file of one column, what stands first is its name, unless it reads like a title."""
    texts = ["".join(cells).strip() for cells in islice(csv.reader(lines), MAX_TITLE_ROWS)]
    filled = [index for index, text in enumerate(texts) if re.match(r"(?!# |sep=).", text)]
    if not filled:
        return 0
    first = filled[0]
    if tidy(texts[first]) in USUAL_COLUMNS:
        return first
    for index in filled[1:4]:
        after_gap = not texts[index - 1]
        is_usual = tidy(texts[index]) in USUAL_COLUMNS
        if " " in texts[first] and after_gap and NAME.fullmatch(texts[index]):
            return index
        if is_usual and (after_gap or (index == filled[1] and _is_phrase(texts[first]))):
            return index
    return first


def _names(cells: Cells) -> Cells:
    if cells and cells[0].startswith("# "):  # a comment
        return []
    return [cell.strip(' "') for cell in cells if cell.strip()]


def _usual(cells: Cells) -> int:
    return len(USUAL_COLUMNS.intersection(map(tidy, _names(cells))))


def _fits(records: list[Cells], index: int) -> bool:
    """Whether most later rows have this one's number of cells."""
    width = _width(records[index])
    below = [cells for cells in records[index + 1 :] if _width(cells)]
    return 2 * sum(_width(cells) <= width <= len(cells) for cells in below) > len(below)


def _is_phrase(text: str) -> bool:
    return " " in text and not text[0].islower()


def _is_padded(cells: Cells) -> bool:
    return any(cell.startswith(" ") for cell in cells[1:])


def _width(cells: Cells) -> int:
    """The number of cells, less the empty ones that a spreadsheet adds at the end."""
    return max((index for index, cell in enumerate(cells, 1) if cell.strip()), default=0)

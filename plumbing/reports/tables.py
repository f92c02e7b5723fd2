"""Write tables for a terminal, Markdown, LaTeX and a spreadsheet. In each, text stays text."""

import csv
import io
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tabulate import tabulate

from plumbing.messages import printable

Table = Sequence[Mapping[str, Any]]  # rows, each by heading. A row may lack a cell
Page = Sequence[str | Table]  # tables, and paragraphs that start with a word of ours

MARKDOWN = re.compile(
    r"""
      [\\`*|~$\#]
    | (?<![^\W_])_ | _(?![^\W_])    # an underscore, unless it is inside a word
    | (?<=\])[(:]                   # what turns brackets into a link
    """,
    re.VERBOSE,
)
LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "`": r"\textasciigrave{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


def _one_line(cell: object) -> str:
    return " ".join(printable(str(cell)).split())


def _in_markdown(cell: object) -> str:
    text = _one_line(cell).replace("&", "&amp;").replace("<", "&lt;")
    return MARKDOWN.sub(r"\\\g<0>", text)


def _in_latex(cell: object) -> str:
    text = "".join(LATEX.get(character, character) for character in _one_line(cell))
    return re.sub("-(?=-)", "-{}", text)  # two hyphens would become a dash


def _in_spreadsheet(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:.6g}"
    # A spreadsheet would run text that starts like a formula. An apostrophe stops it.
    return re.sub(r"^(?=\s*[-=+@])", "'", printable(str(cell)))


def _grid(table: Table, write: Callable[[object], str]) -> list[list[str]]:
    """The headings, then the rows."""
    headings: dict[str, None] = {}
    for row in table:
        headings |= dict.fromkeys(row)
    grid = [[write(heading) for heading in headings]]
    for row in table:
        grid.append([write(row.get(heading, "")) for heading in headings])
    return grid


def _page(page: Page, write: Callable[[object], str]) -> str:
    blocks = []
    for block in page:
        if isinstance(block, str):
            blocks.append(write(block))
        else:
            grid = _grid(block, write)
            blocks.append(tabulate(grid, "firstrow", "github", disable_numparse=True))
    return "\n\n".join(blocks) + "\n"


def plain(page: Page) -> str:
    return _page(page, _one_line)


def markdown(page: Page) -> str:
    return _page(page, _in_markdown)


def latex(page: Page) -> str:
    """Paragraphs and `tabular`s, which need no package."""
    blocks = []
    for block in page:
        if isinstance(block, str):
            blocks.append(_in_latex(block))
            continue
        grid = _grid(block, _in_latex)
        # Without the braces, a row that starts with [ or * would be an argument of the last \\.
        heading, *rows = ["{}" + " & ".join(cells) + r" \\" for cells in grid]
        alignment = "l" + "r" * (len(grid[0]) - 1)
        lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", heading, r"\hline", *rows]
        blocks.append("\n".join([*lines, r"\hline", r"\end{tabular}", r"\medskip"]))
    return "\n\n".join(blocks) + "\n"


def spreadsheet(table: Table) -> str:
    """As CSV."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(_grid(table, _in_spreadsheet))
    return text.getvalue()

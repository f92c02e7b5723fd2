"""Write tables for a terminal, Markdown, LaTeX and a spreadsheet. In each, text stays text."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd
from tabulate import LATEX_ESCAPE_RULES, tabulate

from plumbing.messages import printable

Table = Sequence[Mapping[str, Any]]  # rows, each by heading. A row may lack a cell
Page = list[str | Table]  # tables, and paragraphs that start with a word of ours

MARKDOWN = re.compile(
    r"""
      [\\`*|~$\#]
    | (?<![^\W_])_ | _(?![^\W_])    # an underscore, unless it is inside a word
    | (?<=\])[(:]                   # what turns brackets into a link
    """,
    re.VERBOSE,
)
LATEX = LATEX_ESCAPE_RULES | {"`": r"\textasciigrave{}", "|": r"\textbar{}", "±": r"$\pm$"}


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, default=repr, skipkeys=True, ensure_ascii=False)


def _one_line(cell: object) -> str:
    return " ".join(printable(str(cell)).split())


def _in_markdown(cell: object) -> str:
    text = _one_line(cell).replace("&", "&amp;").replace("<", "&lt;")
    return MARKDOWN.sub(r"\\\g<0>", text)


def _in_latex(cell: object) -> str:
    text = "".join(LATEX.get(character, character) for character in _one_line(cell))
    # Braces stop two hyphens becoming a dash, and a row's first [ or * joining the last row's \\.
    return re.sub(r"(?<=-)(?=-)|^(?=[\[*])", "{}", text)


def _in_spreadsheet(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:.6g}"
    # A spreadsheet would run text that starts like a formula. An apostrophe stops it.
    return re.sub(r"^(?=\s*[-=+@])", "'", printable(str(cell)))


def _frame(table: Table, write: Callable[[object], str]) -> pd.DataFrame:
    return pd.DataFrame(table, dtype=object).fillna("").map(write).rename(columns=write)


def _page(page: Page, write: Callable[[object], str], **style: Any) -> str:
    blocks = []
    for block in page:
        if isinstance(block, str):
            blocks.append(write(block))
        else:
            cells = _frame(block, write)
            blocks.append(tabulate(cells, "keys", showindex=False, disable_numparse=True, **style))
    return "\n\n".join(blocks) + "\n"


def plain(page: Page) -> str:
    return _page(page, _one_line, tablefmt="github")


def markdown(page: Page) -> str:
    return _page(page, _in_markdown, tablefmt="github")


def latex(page: Page) -> str:
    """Paragraphs and `tabular`s, which need no package."""
    text = _page(page, _in_latex, tablefmt="latex_raw", stralign=None)
    return text.replace(r"\end{tabular}", r"\end{tabular}\medskip")


def spreadsheet(table: Table) -> str:
    return _frame(table, _in_spreadsheet).to_csv(index=False, lineterminator="\n")

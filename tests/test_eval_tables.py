import html
import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from plumbing.reports import tables

PIECES = [*"\\`*_|~$#[]()<>&!:-+ a1", "<img src=x>", "[a](b)", "&lt;", "\n"]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
@example("![a](b) <img src=x> **c** a\\|b")
@example("[a]: b")
def test_markdown_renders_as_the_text_that_it_was_given(text):
    page = tables.markdown([f"An arm: {text}", [{"name": text, "n": 1}]])
    rendered = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(page)
    expected = " ".join(text.split())
    paragraphs = [html.unescape(found) for found in re.findall("<p>([^<]*)</p>", rendered)]
    cells = [html.unescape(found) for found in re.findall("<td>([^<]*)</td>", rendered)]
    assert (paragraphs, cells) == ([f"An arm: {expected}".strip()], [expected, "1"])


def test_markdown_leaves_ordinary_cells_as_they_are():
    row = {"a": "kl_coef=0.01", "b": "+0.05 [-0.01, 0.11]", "c": "-0.5"}
    assert " | ".join(row.values()) in tables.markdown([[row]])


@pytest.mark.parametrize("write", [tables.plain, tables.markdown, tables.latex])
def test_no_control_character_is_written(write):
    assert "\x1b" not in write(["\x1b[2J", [{"\x1b[2J": "\x1b[2J"}]])


def test_latex_escapes_commands_and_fills_missing_cells():
    rows = [{"Settings": "a"}, {"Settings": r"[\input{x}] --lr ^^5c", "%": "1 ± 2"}]
    assert [" ".join(line.split()) for line in tables.latex([rows]).splitlines()[2:6]] == [
        r"Settings & \% \\",
        r"\hline",
        r"a & \\",
        r"{}[\textbackslash{}input\{x\}] -{}-lr \^{}\^{}5c & 1 $\pm$ 2 \\",
    ]

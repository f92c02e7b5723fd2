"""From a dataset's row to the columns that a task reads. A layout is recognised by its columns.

With `released`, a row is read as the first release read it, so that its runs resume.
"""

import json
import math
import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Iterator
from decimal import Decimal
from numbers import Rational
from pathlib import Path
from typing import Any

import regex

from plumbing.data.files import Row, plain_value
from plumbing.data.puzzles import labelled
from plumbing.graders.code_layouts import code_problem, is_code_row
from plumbing.messages import UnusableRow, UserError

TABLES = tomllib.loads(Path(__file__).with_name("tables.toml").read_text(encoding="utf-8"))
MATH = TABLES["math"]
NOT_LABELS = {*MATH["statements"], *MATH["golds"], "system", "context", "numbers"}
# A sentence that asks for a format. One with a number or a formula may be the question too.
REQUEST = rf"{MATH['opening']}[^.?!\n\d$]*?{MATH['format']}(?:[^.?!\n]|[.](?!\s|$))*[.!]?"
BOX = regex.compile(r"\\boxed\s*\{(((?:\\.|[^{}\\]++|\{(?2)\})*+))\}", regex.DOTALL)
MISSING = "missing a column"  # as a reason, it comes with the columns that the task needs


def usable(
    rows: Iterable[Row], task: str, source: str, dropped: Counter[str], released: bool
) -> list[Row]:
    """The rows as problems. Those that cannot be are counted in `dropped`."""
    problems, needs = [], list[str]()
    for row in rows:
        try:
            problems.append(LAYOUTS[task](row, released))
        except UnusableRow as error:
            reason, *needs = error.args
            dropped[reason] += 1
    if needs and not problems:
        has = f"{source} has the columns {', '.join(row) or '(none)'}"
        raise UserError(f"{has}, and the task needs {needs[0]}. Rename or add columns.")
    return problems


def countdown_row(row: Row, released: bool = False) -> Row:
    nums = row.get("nums", row.get("numbers"))
    if "target" not in row or not row.keys() & {"nums", "numbers"}:
        raise UnusableRow(MISSING, "nums and target")
    if isinstance(nums, str):
        nums = re.findall(r"[^\s,;|\[\]()'\"]+", nums)
    if not isinstance(nums, list | tuple) or len(nums) < 2:
        raise UnusableRow("nums is not a list of two or more numbers")
    puzzle = {"nums": [_whole(number) for number in nums], "target": _whole(row["target"])}
    return labelled(puzzle) | (_labels(row) if row.keys() - puzzle else {}) | puzzle


def _whole(value: Any) -> int:
    if type(value) is int or re.fullmatch(r"\s*[-+]?\d{1,18}(\.00?)?\s*", str(value)):
        return value if type(value) is int else int(Decimal(str(value)))
    raise UnusableRow("nums or target is not a whole number")


def wordle_row(row: Row, released: bool = False) -> Row:
    if "word" not in row:
        raise UnusableRow(MISSING, "word")
    if not re.fullmatch("[a-z]{5}", word := str(row["word"]).strip().lower()):
        raise UnusableRow("not a word of five letters")
    return {"word": word}


def code_row(row: Row, released: bool = False) -> Row:
    if not is_code_row(row):
        raise UnusableRow(MISSING, "problem and tests, or another layout of docs/grading.md")
    problem = code_problem(row, released)
    return problem | {"problem": _plain_newlines(problem["problem"])}


def _plain_newlines(text: str) -> str:
    """As reading a CSV file makes them, so that the other formats agree with it."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def math_row(row: Row, released: bool = False) -> Row:
    asked = [_chat(row[name], released) for name in MATH["statements"] if name in row]
    column = next((name for name in MATH["golds"] if name in row), None)
    if not asked or not column:
        raise UnusableRow(MISSING, "problem (or question, prompt, messages) and answer or solution")
    worded = (chat for chat in asked if released or not re.fullmatch(MATH["numbering"], chat[1]))
    system, text = next(worded, asked[0])
    if re.fullmatch(MATH["subtraction"], first := asked[0][1]) and first not in text:
        raise UnusableRow("a subtraction or a question's number, as 3-12: keep one question column")
    text = text.removeprefix(MATH["dapo_opening"]).removesuffix(MATH["dapo_closing"]).strip()
    if not released:
        system, text = _one_format(system or _text(row.get("system"), released), text)
        if text and (context := _text(row.get("context"), released)):  # OlympiadBench's
            text = f"{context}\n\n{text}"
    if not text:
        raise UnusableRow("no problem text")
    labels = _labels(row) | ({"system": system} if system and not released else {})
    if match := re.fullmatch(r"(?i)\s*(?:level )?([0-9]+|\?)\s*", str(labels.get("level"))):
        labels["level"] = None if match[1] == "?" else int(match[1])
    if "type" in labels and "level" in labels:  # MATH's name for what MATH-500 calls subject
        labels.setdefault("subject", labels["type"])
    answer = _golds(row, column, text, released)
    return {"problem": _plain_newlines(text), "answer": answer} | labels


def _chat(value: Any, released: bool) -> tuple[str, str]:
    """The system message and the question, from text or from a chat with one user turn."""
    if isinstance(value, str) and value.startswith("[{"):
        value = plain_value(value) or value
    if not isinstance(value, list):
        return "", _text(value, released)
    said = [(t.get("role"), _text(t.get("content"), released)) for t in value if type(t) is dict]
    questions = [text for role, text in said if role == "user"]
    return dict(said).get("system", ""), questions[0] if len(questions) == 1 else ""


def _one_format(system: str, question: str) -> tuple[str, str]:
    """Both without their requests for a format that is not the task's."""
    asks = re.compile(MATH["format"]).search
    if "nswer" in question and asks(question := re.sub(REQUEST, "", question).strip()):
        raise UnusableRow("asks for another answer format")
    sentences = re.split(r"(?<=[.?!\n])(?=\s)", system) if system else ()
    return "".join(s for s in sentences if not asks(s)).strip(), question


def _golds(row: Row, column: str, question: str, released: bool) -> str | list[str]:
    value = row[column]
    if column in ("verification_info", "reward_model"):
        record = plain_value(value) if isinstance(value, str) else value
        value = record.get("ground_truth") if isinstance(record, dict) else None
    if isinstance(value, str) and value.startswith(('["', "['")):  # [1, 2] is an interval
        value = plain_value(value) or value
    values = value if isinstance(value, list | tuple) else [value]
    golds = [_gold(_text(item, released), column, released) for item in values]
    golds = [gold for gold in golds if gold.strip("${} ")]
    if not golds:
        raise UnusableRow("no answer")
    # A list of strings holds alternatives. One of numbers, or OlympiadBench's, holds one answer.
    if len(golds) > 1 and not released and not any(isinstance(item, str) for item in values):
        return ("({})" if re.match(MATH["point"], question) else "[{}]").format(", ".join(golds))
    if "url" in row and "year" in row:  # HuggingFaceH4's AIME writes 25 as 025
        golds = [re.sub(r"^0+(?=\d+$)", "", gold) for gold in golds]
    return golds if len(golds) > 1 and column != "final_answer" else ", ".join(golds)


def _gold(gold: str, column: str, released: bool) -> str:
    """The answer alone, from a worked solution if need be."""
    if "####" in gold and (released or "\\boxed" not in gold.rpartition("####")[2]):
        gold = re.sub(r"(?<=\d),(?=\d{3}\b)", "", gold.rpartition("####")[2]).strip()  # GSM8K's
    if box := BOX.fullmatch(gold.strip("$")):
        gold = box[1].strip()
    if released or gold.isdigit():
        return gold
    gold = re.sub(r"(?s)^.*<answer>\s*(.*?)\s*</answer>.*", r"\1", gold)
    boxes = {box[1].strip() for box in BOX.finditer(gold)}
    words = re.sub(r"\\text\w*\{.*?\}|\\[a-zA-Z]+", "", gold)
    if len(boxes) == 1 and not re.match(r"\s*[-+*/^]", BOX.split(gold)[-1]):  # or it is a term
        gold = boxes.pop()
    elif len(boxes) > 1 or (column == "solution" and re.search(r"[^\W\d]{2,} [^\W\d]{2}", words)):
        raise UnusableRow("a solution with no single boxed answer")
    if re.sub(r"\\text|[{}$.]", "", gold).lower() in MATH["placeholders"]:
        raise UnusableRow("a placeholder for an answer")
    return re.sub(r"(?<!\\)\$", "", gold) if column in ("solution", "final_answer") else gold


def _text(value: Any, released: bool) -> str:
    """A string or a number as LaTeX. Anything else is empty."""
    if isinstance(value, float):  # in LaTeX, 1e-05 would be e minus 5
        return f"{Decimal(repr(value)):f}" if math.isfinite(value) else ""
    text = str(value) if isinstance(value, str | Rational | Decimal) else ""
    return _restored(text, released).strip()


def _restored(text: str, released: bool) -> str:
    lost = MATH["lost"] if released else f"{MATH['lost']}|{MATH['also_lost']}"
    return text if text.isprintable() else re.sub(lost, lambda m: json.dumps(m[0])[1:-1], text)


def _labels(row: Row) -> Row:
    """The small columns that an evaluation can group or filter by."""
    numbers = {k for k, v in row.items() if isinstance(v, int | float) and abs(v) < math.inf}
    texts = {k for k, v in row.items() if isinstance(v, str) and 0 < len(v) <= 100}
    labels = (numbers | texts) - NOT_LABELS
    return {name: value for name, value in row.items() if name in labels}


LAYOUTS = {"countdown": countdown_row, "math": math_row, "wordle": wordle_row, "code": code_row}


def own_rows(rows: Iterable[Row], dropped: Counter[str], released: bool) -> Iterator[Row]:
    """Rows for a user's task, each with every column. A gap is "" among text and otherwise None."""
    filled = [{name: _portable(value, released) for name, value in row.items()} for row in rows]
    gaps: Row = {name: "" for row in filled for name in row}
    gaps |= {k: None for row in filled for k, v in row.items() if not isinstance(v, str | None)}
    for row in filled:
        present = {name: value for name, value in row.items() if value is not None}
        answer = present.get("answer", "")  # it becomes text, as it has to be in a CSV file
        text = json.dumps(answer, ensure_ascii=False) if isinstance(answer, list | dict) else answer
        if not present or (released and "answer" in gaps and answer == ""):
            dropped["no answer" if present else "empty row"] += 1
        else:
            yield gaps | present | ({"answer": str(text).strip()} if "answer" in gaps else {})


def _portable(value: Any, released: bool) -> Any:
    """Less what differs between formats: line breaks, and Parquet's dates, decimals and NaN."""
    if isinstance(value, str):
        value = _restored(value, False) if "$" in value and not released else value
        return _plain_newlines(value) if value.strip() else None
    return json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)

"""Math datasets' rows. A problem is {"problem": text, "answer": LaTeX, or a list of alternatives}.

math.toml lists the columns that are known. A passage and options are joined to the question.
"""

import json
import math
import re
import tomllib
from collections import defaultdict
from contextlib import suppress
from decimal import Decimal
from numbers import Rational
from pathlib import Path
from string import ascii_uppercase as LETTERS
from typing import Any

import regex

from plumbing.data.layouts import Columns, Row, labels, one_spaced, present
from plumbing.data.spreadsheets import DATE, ERROR, SheetRow, warn_of_altered
from plumbing.data.values import LOST_BACKSLASH, MAYBE_LOST_BACKSLASH, plain_value
from plumbing.messages import UnusableRow, UserError, say
from plumbing.training.protocols import Problem

NEEDS = "problem and answer, or other names that plumbing/data/layouts/math.toml lists"
KNOWN = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
NOT_LABELS = {*KNOWN["questions"], *KNOWN["answers"], "system", "context"}
NUMBERING = re.compile(r"(?ai)((problem|question|exercise|task|item|no|q)\.? )?[\w.#()-]{1,60}")
# The two halves of a question: a bare `7 * 8`, and `Factor this.` or `Simplify:`, with no maths.
WORDLESS = re.compile(r"(?s)(?!.*[A-Za-z]{2} )[\0-\x7f]*")
INSTRUCTION = re.compile(r"(?i)[^\d$]*(\b(this|these|it|following|below|above)\b[^\d$?]*|:)|\w+\.")
LETTER = re.compile(r"\(?[A-Ja-j]\)?")
BOX = regex.compile(r"\\boxed\s*\{(((?:\\.|[^{}\\]++|\{(?2)\})*+))\}", regex.DOTALL)
LOST = re.compile(f"{LOST_BACKSLASH}|{MAYBE_LOST_BACKSLASH}")
# What the answer's column holds, where it numbers the right option.
POSITIONS = {"option's number, from 0": 0, "option's number, from 1": 1}


# Which columns to read. This is decided once for a file.


def find_columns(rows: list[Row]) -> Columns:
    story, question = _question_columns(rows)
    answer = _filled(rows, KNOWN["answers"])[:1]
    key = _filled(rows, KNOWN["option_answers"])[:1]
    options = _filled(rows, KNOWN["options"])[:1] or _lettered_columns(rows, answer or key)
    if options and key and answer in ([], ["solution"]):  # beside a key, that is the working
        answer = key
    if not (question and answer):
        return {"question": question, "answer": present(rows, KNOWN["answers"])[:1]}

    passage = _filled(rows, KNOWN["passages"]) + story
    parts = {"passage": passage, "question": question, "options": options, "answer": answer}
    columns = {role: names for role, names in parts.items() if names}
    if options:
        columns |= _position_column(rows, options, answer[0])
    else:
        _check_no_options_are_left(rows)
    return columns


def _filled(rows: list[Row], names: list[str]) -> list[str]:
    """The columns that hold something in some row."""
    names = present(rows, names)
    return [name for name in names if any(row.get(name) not in (None, "", []) for row in rows)]


def _question_columns(rows: list[Row]) -> tuple[list[str], list[str]]:
    """Any story's column, and the question's: the first that does more than number the rows."""
    found = _filled(rows, KNOWN["questions"]) or present(rows, KNOWN["questions"])
    if len(found) < 2:
        return [], found
    names = [name for name in found if not _mostly(NUMBERING, rows, name)] or found[-1:]
    if names[:2] == ["problem", "question"]:
        return ["problem"], ["question"]
    is_bare = names[0] != found[-1] and _mostly(WORDLESS, rows, names[0])
    pairs = ((_text(row.get(names[0])), row.get(found[-1])) for row in rows)
    if is_bare and all(repr(bare)[1:-1] in repr(whole) for bare, whole in pairs):
        return [], found[-1:]  # as text or a chat, it holds the bare question already
    if is_bare or _mostly(INSTRUCTION, rows, names[0]):
        raise UserError(f"the question may be spread over {', '.join(found)}. Join those columns.")
    return [], names[:1]


def _mostly(pattern: re.Pattern | str, rows: list[Row], name: str) -> bool:
    texts = [str(row[name]).strip() for row in rows if row.get(name) not in (None, "")]
    return 2 * sum(bool(re.fullmatch(pattern, text)) for text in texts) > len(texts)


def _lettered_columns(rows: list[Row], answer: list[str]) -> list[str]:
    """The options, where each has a column."""
    for prefix in KNOWN["option_prefixes"]:
        names = _filled(rows, [prefix + letter for letter in "abcdefghij"])
        if not answer or names[:2] != [prefix + "a", prefix + "b"]:
            continue
        # Plain `a` and `b` may be the numbers of a sum, unless the answers are letters.
        if prefix or _mostly(LETTER, rows, answer[0]):
            return names
    return []


def _check_no_options_are_left(rows: list[Row]) -> None:
    """Without its options, "Which of these is a gas?" cannot be answered."""
    names = sorted(map(str, set().union(*rows)))
    left = _filled(rows, [name for name in names if re.fullmatch(KNOWN["unread_options"], name)])
    left += [name for name in _filled(rows, KNOWN["option_lists"]) if _mostly(r"\[.*", rows, name)]
    if left:
        raise UserError(
            f"the options in {', '.join(left)} would not reach the prompt. Put all the options, "
            "shuffled, in one column named `options`, or remove those columns."
        )


def _position_column(rows: list[Row], options: list[str], answer: str) -> Columns:
    """MMLU's answer 2 is its third option. Elsewhere, 2 is the option that reads `2`."""
    choices = []
    for row in rows:
        with suppress(UnusableRow):
            texts = _options(row, options)
            if texts and isinstance(texts, list):
                choices.append((_answer(row.get(answer), answer, ""), texts))
    as_text = sum(gold in texts for gold, texts in choices)
    as_number = {
        role: sum(bool(_letter_at(gold, texts, first)) for gold, texts in choices)
        for role, first in POSITIONS.items()
    }
    role = max(as_number, key=as_number.__getitem__)
    if as_number[role] <= len(choices) / 2 or as_number[role] < as_text:
        return {}
    if as_number[role] == as_text:
        raise UserError(f"each {answer} may be an option's number, or its text. Write its letter.")
    return {role: [answer]}


# From a row to its question.


def identity(problem: Problem) -> str:
    return one_spaced(problem["problem"])


def to_problem(row: Row, columns: Columns) -> Problem:
    system, question = _question(row, columns)
    options = _options(row, columns.get("options", []))
    [column] = columns["answer"]
    answer = _answer(row.get(column), column, question)
    if row.get("ability") in ("code", "coding") or re.match(KNOWN["tests"], str(answer)):
        raise UnusableRow("a code problem, whose answer is its tests")
    if ERROR.fullmatch(str(answer)):
        raise UnusableRow("a spreadsheet's error for an answer")
    may_be_altered = isinstance(row, SheetRow) and DATE.fullmatch(str(answer))
    if may_be_altered and not re.search(KNOWN["asks_for_a_date"], question):
        raise UnusableRow("a date for an answer, which a spreadsheet makes of a fraction")
    if "url" in row and "year" in row and isinstance(answer, str):
        answer = re.sub(r"^0+(?=\d+$)", "", answer)  # HuggingFaceH4's AIME writes 25 as 025
    if options:
        first = next((POSITIONS[role] for role in POSITIONS if role in columns), None)
        answer = _as_letter(answer, options, first)
        question = _with_options(question, options)

    more = labels(row, skip=NOT_LABELS.union(*columns.values()))
    if system:
        more["system"] = system
    level = re.fullmatch(r"(?i)\s*(?:level )?([0-9]+|\?)\s*", str(more.get("level")))
    if level:
        more["level"] = None if level[1] == "?" else int(level[1])
    if "type" in more and "level" in more:  # MATH's name for what MATH-500 calls subject
        more.setdefault("subject", more["type"])
    return {"problem": question, "answer": answer} | more


def check(problems: list[Problem], unused: list[str], source: str) -> None:
    """Refuse a file that lacks part of its questions. Warn where a right reply may be missed."""
    answers, formats, golds = [], [], defaultdict(list)
    for problem in problems:
        golds[problem["problem"]].append(str(problem["answer"]))
        if not re.search(KNOWN["asks_for_a_list"], problem["problem"]):
            answers.append(str(problem["answer"]))
        text = f"{problem.get('system', '')} {problem['problem']}"
        formats += re.findall(KNOWN["other_formats"], text)[:1]
    conflicts = sum(len(some) for some in golds.values() if len(set(some)) > 1)
    if unused and conflicts > min(len(problems) / 2, 2 + len(problems) / 20):
        raise UserError(
            f"{conflicts:,} of {len(problems):,} rows share their question with a row that has "
            f"another answer. Part of it may be in a column that is not used: {', '.join(unused)}. "
            "Name that column `passage` or `options`, or remove those rows."
        )
    warn_of_altered(answers, source)
    if formats:
        say(
            f"Warning: {len(formats):,} problem(s) in {source} ask for another answer format, such "
            f"as {formats[0]}, and the math task rewards only \\boxed{{}}. Remove that request."
        )


def _question(row: Row, columns: Columns) -> tuple[str, str]:
    """The system message, and the question with its passage."""
    system, question = _chat(row.get(columns["question"][0]))
    for sentence in KNOWN["known_sentences"]:
        question = question.replace(sentence, "").strip()
    if not question:
        raise UnusableRow("no problem text")
    if "<image>" in question or any(map(row.get, KNOWN["images"])):
        raise UnusableRow("a question with an image")
    passages = [_chat(row.get(name))[1] for name in columns.get("passage", [])]
    return system or _text(row.get("system")), _joined([*passages, question])


def _joined(parts: list[str]) -> str:
    """As paragraphs, less any part that another already holds."""
    parts = list(dict.fromkeys(filter(None, parts)))
    kept = [part for part in parts if sum(part in other for other in parts) == 1]
    return "\n\n".join(kept).replace("\r\n", "\n").replace("\r", "\n")


def _chat(value: Any) -> tuple[str, str]:
    """The system message and the question, from text or from a chat with one user turn."""
    if isinstance(value, str) and value.startswith("[{"):
        value = plain_value(value) or value
    if not isinstance(value, list):
        return "", _text(value)
    system, questions = "", []
    for turn in value:
        if not isinstance(turn, dict):
            return "", "\n".join(map(_text, value)).strip()  # a list of sentences
        role = turn.get("role") or turn.get("from")
        content = turn.get("content") or turn.get("value")
        if role == "system":
            system = _content(content)
        elif role in ("user", "human"):
            questions.append(_content(content))
    if len(questions) != 1:
        raise UnusableRow("a chat without exactly one user turn")
    return system, questions[0]


def _content(content: Any) -> str:
    """A turn's text, which may come in parts."""
    parts = content if isinstance(content, list) else [{"text": content}]
    if not all(isinstance(part, dict) and part.get("type", "text") == "text" for part in parts):
        raise UnusableRow("a part of the question is an image, or else not text")
    return "\n".join(_text(part.get("text")) for part in parts).strip()


def _text(value: Any) -> str:
    """A string or a number as LaTeX. Anything else is empty."""
    if isinstance(value, float):  # in LaTeX, 1e-05 would be e minus 5
        return f"{Decimal(repr(value)):f}" if math.isfinite(value) else ""
    text = str(value) if isinstance(value, str | Rational | Decimal) else ""
    if not text.isprintable():
        text = LOST.sub(lambda match: json.dumps(match[0])[1:-1], text)
    return text.strip()


# Multiple choice.


def _options(row: Row, names: list[str]) -> list[str] | str:
    """Their texts in order, or one text that already lists them."""
    value: Any = row.get(names[0]) if len(names) == 1 else [row.get(name) for name in names]
    if isinstance(value, str):
        value = plain_value(value) or value
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # ARC's
        value = dict(zip(value.get("label") or LETTERS, value["text"]))
    if isinstance(value, dict) and all(len(str(label)) == 1 for label in value):
        lines = sorted(f"({label}) {_text(text)}" for label, text in value.items() if _text(text))
        is_lettered = LETTERS.startswith("".join(line[1] for line in lines).upper())
        value = lines if is_lettered else "\n".join(lines)  # the answer names one of these labels
    if isinstance(value, str) or not _filled([row], names):
        return _text(value)
    texts = list(map(_text, value)) if isinstance(value, list | tuple) else []
    while texts and not texts[-1]:
        texts.pop()
    if not 2 <= len(texts) <= len(LETTERS):  # one option would be the answer
        raise UnusableRow("options that are not a list of 2 to 26 texts")
    labelled = [re.match(rf"(?i)\(?{a}\s?[).:]\s*", text) for a, text in zip(LETTERS, texts)]
    if all(labelled):
        return [label.string[label.end() :] for label in filter(None, labelled)]
    return texts


def _with_options(question: str, options: list[str] | str) -> str:
    if isinstance(options, str):
        return _joined([question, options])
    lettered = list(zip(LETTERS, options))
    if all(re.search(rf"\b{a}\W{{1,4}}{re.escape(text)}", question) for a, text in lettered):
        return question  # it lists them already
    return question + "\n\n" + "\n".join(f"({letter}) {text}" for letter, text in lettered)


def _letter_at(gold: Any, options: list[str], first: int) -> str:
    letters = {str(number): letter for number, letter in enumerate(LETTERS[: len(options)], first)}
    return letters.get(str(gold).removesuffix(".0"), "")


def _as_letter(gold: str | list[str], options: list[str] | str, first: int | None) -> Any:
    """The right option's letter. `first` is the first option's number, if the gold is a number."""
    if isinstance(gold, list):  # several letters are all needed
        return ", ".join(gold) if set(gold) <= set(LETTERS) else gold
    if isinstance(options, list) and first is not None:
        letter = _letter_at(gold, options, first)
        if not letter:
            raise UnusableRow("an answer that numbers no option")
        return letter
    if isinstance(options, list) and gold in options and gold not in set(LETTERS[: len(options)]):
        return [LETTERS[options.index(gold)], gold]
    return gold.strip("()").upper() if LETTER.fullmatch(gold) else gold


# From a row to its answer.


def _answer(value: Any, column: str, question: str) -> str | list[str]:
    if column in ("verification_info", "reward_model"):
        record = plain_value(value) if isinstance(value, str) else value
        value = record.get("ground_truth") if isinstance(record, dict) else None
    if isinstance(value, str) and value.startswith(('["', "['")):  # [1, 2] is an interval
        value = plain_value(value) or value
    values = value if isinstance(value, list | tuple) else [value]
    golds = [_bare_answer(_text(item), column) for item in values]
    golds = [gold for gold in golds if gold.strip("${} ")]
    if not golds:
        raise UnusableRow("no answer")
    # A list of strings holds alternatives. One of numbers, or OlympiadBench's, holds one answer.
    if len(golds) > 1 and not any(isinstance(item, str) for item in values):
        return _list_form(question).format(", ".join(golds))
    if len(golds) == 1 or column == "final_answer":
        return ", ".join(golds)
    return golds


def _list_form(question: str) -> str:
    for kind in KNOWN["lists"]:
        if all(re.search(words, question, re.I) for words in (kind["words"], kind.get("also", ""))):
            return kind["form"]
    return "{}"


def _bare_answer(gold: str, column: str) -> str:
    """The answer alone, from a worked solution if need be."""
    after_hashes = gold.rpartition("####")[2]
    if "####" in gold and "\\boxed" not in after_hashes:  # GSM8K's
        gold = re.sub(r"(?<=\d),(?=\d{3}\b)", "", after_hashes).strip()
    gold = re.sub(r"(?s)^.*<answer>\s*(.*?)\s*</answer>.*", r"\1", gold)
    boxes = {box[1].strip() for box in BOX.finditer(gold)}
    is_a_term = re.match(r"\s*[-+*/^]", BOX.split(gold)[-1])  # as in \boxed{1} + x
    words = re.sub(r"\\text\w*\{.*?\}|\\[a-zA-Z]+", "", gold)
    is_prose = column == "solution" and re.search(r"[^\W\d]{2} [^\W\d]{2}", words)
    if len(boxes) == 1 and not is_a_term:
        gold = boxes.pop()
    elif len(boxes) > 1 or is_prose:
        raise UnusableRow("a solution with no single boxed answer")
    if re.sub(r"\\text|[{}$.]", "", gold).lower() in KNOWN["placeholders"]:
        raise UnusableRow("a placeholder for an answer")
    return re.sub(r"(?<!\\)\$", "", gold) if column in ("solution", "final_answer") else gold

"""Multiple choice: an answer may give the option's letter, its text, or both."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import regex

from plumbing.graders.maths.spelling import as_read, tidy
from plumbing.graders.maths.units import split_unit

# (C), C), C. or C: where a word starts. Those of f(a), A.B and A:B are no labels.
LABEL = regex.compile(r"(?<![^\s,;])(?|\(([A-Ja-j])\)[.:]?|([A-Ja-j])(?: ?\)|[.:](?=[\s\d])))")
SMALL_LETTERS = r"(?:\b(?:[a-j]|and|or|[Oo]nly|[Bb]oth|text)\b|[\s,;&(){}\\])+"  # b, or (a) and (c)


class Choice(NamedTuple):
    letter: str  # a capital, or "" if the answer gives none
    text: str  # "" if it gives only the letter


@lru_cache(maxsize=256)
def read_options(question: str) -> dict[str, str]:
    """{"A": "7", "a": "7", ...}: the longest run of labels from A, and the last of equals."""
    text = "\n".join(_bare_labels(tidy(line)) for line in question.splitlines())
    runs: list[list[regex.Match]] = []
    for label in LABEL.finditer(text):
        for run in runs:
            if ord(label[1]) == ord(run[-1][1]) + 1:
                run.append(label)
        if label[1] in "Aa":
            runs.append([label])
    runs = [run for run in reversed(runs) if len(run) > 1]
    capitals = [run for run in runs if run[0][1] == "A"]  # a) and b) may be statements
    labels = max(capitals or runs, key=len, default=[])

    ends = [label.start() for label in labels[1:]] + [len(text)]
    options = {}
    for label, end in zip(labels, ends):
        line = text[label.end() : end].strip().partition("\n")[0]
        line = re.sub(r"(?:[\s,;]|\\\\|\\[\])]|\bor\b)+$", "", line)  # what parts it from the next
        options[label[1].upper()] = tidy(re.sub(r"^\\[\[(]", "", line))
    if capitals and any(re.fullmatch(SMALL_LETTERS, text) for text in options.values()):
        return options  # here `d` is an option's text, and so not the label D
    return options | {letter.lower(): text for letter, text in options.items()}


def read_choice(answer: str, options: dict[str, str]) -> Choice:
    text = _bare_labels(answer)
    alone = re.fullmatch(r"\(?([A-Ja-j])\)?", as_read(text))
    if alone and (alone[1].isupper() or alone[1] in options):
        return Choice(alone[1].upper(), "")

    label = LABEL.match(text)
    if label:
        letter, rest = label[1], tidy(text[label.end() :])
        if letter in options or (not options and _is_surely_a_label(label, rest)):
            return Choice(letter.upper(), rest)
    last = re.fullmatch(r"(.+) \(([A-J])\)", text)  # 12 (C)
    if last and last[2] in options and not LABEL.search(last[1]):
        return Choice(last[2], tidy(last[1]))
    return Choice("", answer)


def same_choice(
    gold: Choice, answer: Choice, options: dict[str, str], same: Callable[[str, str], bool]
) -> bool:
    """Whether all that the answer gives is right. `same` compares two values."""
    if gold.letter and answer.letter and gold.letter != answer.letter:
        return False
    if not answer.text:
        return bool(gold.letter) or _is_option(gold.text, answer.letter, options)
    if not answer.letter and not gold.text:
        return _is_option(answer.text, gold.letter, options)
    if gold.text and not same(gold.text, answer.text):
        return False
    if gold.letter and gold.text:
        return True
    if answer.letter in options:
        return same(options[answer.letter], answer.text)
    return bool(gold.text) or _is_number(answer.text)  # unchecked words might take the letter back


def _is_option(text: str, letter: str, options: dict[str, str]) -> bool:
    # As written. For "Which equals (x+1)^2?", an equal value would reward the question itself.
    wordings = {as_read(said).removeprefix(r"\$") for said in (text, options.get(letter, ""))}
    return letter in options and len(wordings) == 1


def _is_surely_a_label(label: regex.Match, rest: str) -> bool:
    """With no options to go by. `E. coli`, `(A) + 2` and `A: 5, B: 7` are no choices."""
    if not label[1].isupper() or LABEL.search(rest):
        return False
    if re.match(r"[+*/^=<>,]|\\(?:cdot|times|cup|cap)|or |and ", rest):
        return False
    is_apart = label.string[label.end() :].startswith(" ")
    return _is_number(rest) or (label[0].startswith("(") and is_apart)


def _is_number(text: str) -> bool:
    value, _ = split_unit(text)
    return not re.search("[A-Za-z]", re.sub(r"\\[a-z]+", "", value))


def _bare_labels(text: str) -> str:
    r"""\text{(C)} 12 and \text{(C) twelve}, with the label taken out of the \text."""
    text = re.sub(r"\(\\text\{ ?([A-J]) ?\}\)", r" (\1) ", text)
    text = re.sub(r"\\text\{ ?([A-J]) ?\}(?=[.:)])", r" \1", text)
    text = re.sub(r"\\text\{ ?(\([A-Ja-j]\)[.:]?|[A-J][.:)](?=[ }])) ?", r" \1 \\text{", text)
    return " ".join(text.replace(r"\text{}", "").split())

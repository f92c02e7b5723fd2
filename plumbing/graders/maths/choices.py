"""Multiple choice: an answer may give the option's letter, its text, or both."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from plumbing.graders.maths.spelling import tidy, without_spaces, without_text_commands
from plumbing.graders.maths.units import split_unit

# (C), C), C. or C: where a word starts. Those of f(a), A.B and A:B are no labels.
LABEL = re.compile(r"(?<![^\s,;])(?:\(([A-Ja-j])\)[.:]?|([A-Ja-j])(?: ?\)|[.:](?=[\s\d])))")


class Choice(NamedTuple):
    letter: str  # a capital, or "" if the answer gives none
    text: str  # "" if it gives only the letter


@lru_cache(maxsize=256)
def read_options(question: str) -> dict[str, str]:
    """{"A": "7", "B": "9"}: the question's longest run of labels from A, and the last of equals."""
    text = "\n".join(_bare_labels(tidy(line)) for line in question.splitlines())
    runs: list[list[re.Match[str]]] = []
    for label in LABEL.finditer(text):
        for run in runs:
            if ord(_letter(label)) == ord(_letter(run[-1])) + 1:
                run.append(label)
        if _letter(label) in "Aa":
            runs.append([label])
    labels = max(reversed(runs), key=len, default=[])
    if len(labels) < 2:
        return {}

    ends = [label.start() for label in labels[1:]] + [len(text)]
    options = {}
    for label, end in zip(labels, ends):
        line = text[label.end() : end].strip().partition("\n")[0]
        line = re.sub(r"(?:[\s,;]|\\\\|\\[\])]|\bor\b)+$", "", line)  # what parts it from the next
        options[_letter(label).upper()] = tidy(re.sub(r"^\\[\[(]", "", line))
    return options


def read_choice(answer: str, options: dict[str, str]) -> Choice:
    text = _bare_labels(answer)
    alone = re.fullmatch(r"\(?([A-Ja-j])\)?", without_text_commands(text).strip())
    if alone and (alone[1].isupper() or alone[1].upper() in options):
        return Choice(alone[1].upper(), "")

    label = LABEL.match(text)
    if label:
        letter, rest = _letter(label), tidy(text[label.end() :])
        if letter.upper() in options or (not options and _is_surely_a_label(label, rest)):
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
    return letter in options and _wording(text) == _wording(options[letter])


def _wording(text: str) -> str:
    return without_spaces(without_text_commands(text).removeprefix(r"\$"))


def _is_surely_a_label(label: re.Match[str], rest: str) -> bool:
    """With no options to go by. `E. coli`, `(A) + 2` and `A: 5, B: 7` are no choices."""
    if not _letter(label).isupper() or LABEL.search(rest):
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


def _letter(label: re.Match[str]) -> str:
    return label[1] or label[2]

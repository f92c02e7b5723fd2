"""Compare a program's output, or the value that it returned, with the expected one.

A problem's English may say how closely they must agree. The patterns are in code.toml.
"""

import json
import math
import re
import tomllib
from fractions import Fraction
from pathlib import Path
from typing import Any

from plumbing.sandbox import Job, plain_data

TABLES = tomllib.loads(Path(__file__).with_name("code.toml").read_text(encoding="utf-8"))
SAYS = TABLES["statement"]
STATED = re.sub(r"<(\w+)>", lambda part: SAYS["parts"][part[1]], "|".join(SAYS["tolerances"]))
NEARBY = 200  # characters on each side of a number that may say what it is
TOLERANCE = {"abs_tol": 1e-6, "rel_tol": 1e-6}  # for an expected decimal, if none is stated
DECIMAL = re.compile(r"[-+]?\d*\.\d+([eE][-+]?\d+)?")
WORD = re.compile(r"\S+|\n(?=[^\S\n]*\S)")  # or the break before a line that is not blank


class Judge:
    """Compares answers, with the tolerance and the freedom of case that a statement gives."""

    def __init__(self, statement: str = "") -> None:
        sentences = _sentences(statement)
        self.stated = _stated_tolerance(sentences)
        about_case = " ".join(text for text in sentences if re.search(SAYS["any_case"], text))
        # Unless it speaks of printing, it frees only the words that it spells out, such as YES.
        self.all_cases = "print" in about_case or "output" in about_case
        self.caseless = set(re.findall(r"\w+", statement)) if about_case else set()

    def accepts(self, job: Job, output: bytes, right_answers: list) -> bool:
        if job.call is None:
            return self.same_text(output.decode(errors="replace"), right_answers[0])
        try:
            return any(self.same_value(plain_data.loads(output), right) for right in right_answers)
        except Exception:  # the program can write anything there
            return False

    def same_text(self, actual: str, expected: str) -> bool:
        """The same words on the same lines, whatever the spacing and the blank lines."""
        ours, theirs = WORD.findall(actual.strip()), WORD.findall(expected.strip())
        return len(ours) == len(theirs) and all(map(self._same_word, ours, theirs))

    def same_value(self, actual: Any, expected: Any) -> bool:
        """Python's `==`, but tuples equal lists, floats may be rounded and keys may be JSON's."""
        if isinstance(actual, Fraction) and actual.denominator != 1:
            actual = float(actual)

        if isinstance(expected, list | tuple) and isinstance(actual, list | tuple):
            return len(actual) == len(expected) and all(map(self.same_value, actual, expected))
        if isinstance(expected, dict) and isinstance(actual, dict):
            return len(actual) == len(expected) and self._same_items(actual, expected)
        if {type(actual), type(expected)} in ({float}, {float, int}):
            return self._close(actual, expected, isinstance(expected, float))
        return actual == expected

    def _same_items(self, actual: dict, expected: dict) -> bool:
        if actual.keys() != expected.keys():  # tests stored as JSON hold the key 1 as "1"
            keys = json.dumps(dict.fromkeys(actual), skipkeys=True)
            actual = dict(zip(json.loads(keys), actual.values()))
        if actual.keys() != expected.keys():
            return False
        return all(self.same_value(actual[key], expected[key]) for key in expected)

    def _same_word(self, actual: str, expected: str) -> bool:
        any_case = self.all_cases or expected in self.caseless
        if actual == expected or (any_case and actual.lower() == expected.lower()):
            return True
        both_integers = (actual + expected).replace("-", "").isdecimal()
        if both_integers:
            return False
        return self._close(actual, expected, bool(DECIMAL.fullmatch(expected)))

    def _close(self, actual: Any, expected: Any, is_decimal: bool) -> bool:
        try:
            ours, theirs = float(actual), float(expected)
        except (ValueError, OverflowError):
            return False
        if self.stated:
            return math.isclose(ours, theirs, **self.stated)
        # Whole numbers must be equal, or a relative tolerance would take 1000001 for 1000000.0.
        if is_decimal and not (ours.is_integer() and theirs.is_integer()):
            return math.isclose(ours, theirs, **TOLERANCE)
        if is_decimal and isinstance(actual, str):  # "2" for "2.000"
            return ours == theirs
        return actual == expected


def _stated_tolerance(sentences: list[str]) -> dict[str, float]:
    """The error that an answer may have, as arguments of math.isclose. Empty if none is stated."""
    sizes = []
    relative = False
    for sentence in sentences:
        for number in re.finditer(SAYS["small_number"], sentence):
            before = sentence[: number.start()][-NEARBY:]
            after = sentence[number.end() :][:NEARBY]
            if re.search(STATED, f"{before}@{after}"):
                digits, exponent, decimal = number.groups()
                sizes.append(float(decimal or f"{digits or 1}e-{exponent}"))
                relative = relative or "relative" in sentence
    if not sizes:
        return {}
    return {"abs_tol": min(sizes), "rel_tol": min(sizes) if relative else 0}


def _sentences(statement: str) -> list[str]:
    """In lower case, each on one line. A line that starts with a capital starts a sentence."""
    sentences = re.split(r"(?<=[.!?])\s|\n\n|\n(?=[A-Z])", statement)
    return [" ".join(sentence.lower().split()) for sentence in sentences]

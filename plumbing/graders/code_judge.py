"""Compare a program's output, or the value that it returned, with the expected one."""

import json
import math
import re
from fractions import Fraction
from typing import Any

from plumbing.graders.code_statement import about_any_case, stated_tolerance
from plumbing.sandbox import Job, plain_data

TOLERANCE = {"abs_tol": 1e-6, "rel_tol": 1e-6}  # for an expected decimal, if none is stated
DECIMAL = re.compile(r"[-+]?\d*\.\d+([eE][-+]?\d+)?")
WORD = re.compile(r"\S+|\n(?=[^\S\n]*\S)")  # or the break before a line that is not blank


class Judge:
    """Compares answers, with the tolerance and the freedom of case that a statement gives."""

    def __init__(self, statement: str = "") -> None:
        self.stated = stated_tolerance(statement)
        # Unless it speaks of printing, it frees only the words that it spells out, such as YES.
        about_case = about_any_case(statement)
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
        if actual.keys() != expected.keys():
            actual = {_json_key(key): value for key, value in actual.items()}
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
            ours = float(actual)
            theirs = float(expected)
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


def _json_key(key: Any) -> Any:
    """Tests stored as JSON hold the key 1 as "1"."""
    return json.dumps(key) if isinstance(key, int | float | None) else key

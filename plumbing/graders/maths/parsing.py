"""From an answer's text to a SymPy value: the whole answer or nothing, with exact decimals."""

import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy, normalize_latex
from latex2sympy2_extended.latex2sympy2 import ConversionConfig
from math_verify.grader import should_treat_as_complex
from sympy import And, Eq, FiniteSet, Rel, Tuple

from plumbing.graders.maths.values import is_solved, members, reals

INEQUALITY = r"[<>≤≥≠]|\\(?:[lgn]eq?(?:slant)?|[lg]t|in)(?![a-z])"
# The parser would skip these or guess at them: 1,2,\ldots and 2 3 and the base of 12_3 + 1.
AMBIGUOUS = r"dots|\.\.|\d \d|(?<![\w^])\d+_|%|'|\bnot\b"
# It would take words and labels for factors, so that `never 0` and `0 (B) 5` came to 0.
PROSE = r"(?i)\\text\{\s*[a-z]{2}|(?<![\\a-z])[a-z]{2,} \d|\d \((?-i:[A-J]|[a-z]{3,})\)"

DECIMAL = r"""(?x) (\d*\.\d*)\\overline\{(\d+)\}
    | \d*\.\d+(?:[eE][-+]?\d+)?
    | (?<![\w^])\d+[eE](?:\d+|[-+]\d\d)"""
MIXED_NUMBER = r"(?<![\w^])(\d+) ?(\\frac\{\d+\}\{\d+\})"
SIDE_BY_SIDE = r"""(?x) ((?<![\w^])\d+ | \) | \\frac\{\d+\}\{\d+\}) \ ?
    (?= [(\[{] | \\(?:frac|sqrt|binom|lfloor|lceil) | (?<=[)}])\d)"""


@lru_cache(maxsize=1024)
def parse(text: str, floats: bool = False) -> Any:
    """Alternatives become a FiniteSet, and conditions that hold together a Tuple.

    With `floats`, a decimal that has all of a float's digits stays a Float, which is inexact.
    """
    value = _parse_latex(re.sub(" and | or ", ", ", text), floats)
    parts = members(value)
    if len(parts) < 2 or not all(isinstance(part, Rel | And) for part in parts):
        return value

    equations = [part for part in parts if isinstance(part, Eq)]
    names = [str(part.lhs) for part in equations if part.lhs.is_Symbol and part.rhs.is_number]
    is_system = len(names) == len(parts) and len(set(names)) > 1
    if not is_system and not re.search(INEQUALITY, text):
        return value  # x = 1 and x = 2 are the roots x = 1 or x = 2
    if " or " in text:
        return FiniteSet(*(parse(option, floats) for option in text.split(" or ")))
    if not is_system:  # a comma is "and", except in x < 1, x > 3
        apart = " and " not in text and is_solved(value) and not reals(Tuple(*parts))
        return value if apart else Tuple(*parts)

    if len(set(names)) < len(names):
        return value
    are_neighbours = ord(max(names)[0]) - ord(min(names)[0]) < len(names)
    if are_neighbours:  # y = 8, x = 3 is the point (3, 8)
        parts.sort(key=lambda part: str(part.lhs))
    return Tuple(*parts)


def _is_float(decimal: str) -> bool:
    """Python prints up to 17 significant digits, and a spreadsheet 15, less any final zeros."""
    _, digits, exponent = Decimal(decimal).normalize().as_tuple()
    return 12 <= len(digits) <= 17 and int(exponent) <= -8


def _parse_latex(text: str, floats: bool) -> Any:
    if re.search(AMBIGUOUS, re.sub(r"\\(frac|log_) ?\d ?", "", text)):
        raise ValueError(f"Ambiguous: {text}")
    if re.search(PROSE, text.rpartition("=")[2]):
        raise ValueError(f"Not only maths: {text}")
    if re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", text):
        text = text.replace(",", "")
    text = text.replace(",", ", ")
    text = re.sub(DECIMAL, lambda decimal: _rewritten(decimal, floats), text)
    text = normalize_latex(text, NormalizationConfig(malformed_operators=True, boxed="none"))
    # The parser takes any two numbers side by side for a mixed number, and reads 2(3) as 5.
    # So we write out the sum in a real mixed number, and the product elsewhere.
    text = re.sub(MIXED_NUMBER, r"(\1 + \2)", text)
    text = re.sub(SIDE_BY_SIDE, r"\1 \\cdot ", text)
    return latex2sympy(
        text.replace("E_", r"\Xi_"),  # the parser reserves E
        is_real=None if should_treat_as_complex(text) else True,
        convert_degrees=bool(re.search("sin|cos|tan|cot|sec|csc", text)),
        normalization_config=None,
        conversion_config=ConversionConfig(lowercase_symbols=False),
    )


def _rewritten(decimal: re.Match[str], floats: bool) -> str:
    """The decimal as a fraction, since the parser would round it."""
    if floats and not decimal[2] and _is_float(decimal[0]):
        return f"{Decimal(decimal[0]):f}"
    # SymPy writes the repeating 0.1\overline{6} as 0.1[6].
    value = sympy.S(f"{decimal[1]}[{decimal[2]}]") if decimal[2] else sympy.Rational(decimal[0])
    return rf"(\frac{{{value.numerator}}}{{{value.denominator}}})"

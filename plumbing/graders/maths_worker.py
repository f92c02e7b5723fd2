r"""The process that maths.py starts: Math-Verify, without its generosity.

Math-Verify was made to score benchmarks, and forgives more than a reward should, since training
finds whatever is paid. As it comes, it accepts 0.0000002 for 0.0000001, 5\text{ or }6\text{ cm}
for 5, 2t for 2, \{1,2\} for (1,2), and a fragment of any answer it cannot parse. So we parse the
whole answer or nothing, read decimals exactly, and match up units and the members of lists here.
"""

import logging
import re
import resource
import signal
import sys
import unicodedata
import warnings
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy, normalize_latex
from latex2sympy2_extended.latex2sympy2 import ConversionConfig
from math_verify import verify
from math_verify.grader import is_equation, should_treat_as_complex
from sympy import And, Eq, FiniteSet, Interval, Rel, Tuple, Union
from sympy.core.function import AppliedUndef

from plumbing.graders import TABLES
from plumbing.sandbox.workers import serve

MEMORY_BYTES = 1 << 30
MATHS = TABLES["maths"]
_MEASURES = {name: group.split()[0] for group in MATHS["measures"] for name in group.split()}


def same_answer(gold: str, answer: str, about_percent: bool = False) -> bool:
    """Whether `answer` means what `gold` does. Raises if either cannot be parsed."""
    gold, answer = _tidy(gold), _tidy(answer)
    gold, answer = _without_name(gold, answer), _without_name(answer, gold)
    (gold, gold_unit), (answer, answer_unit) = _split_unit(gold), _split_unit(answer)
    if not gold or (gold_unit and answer_unit and gold_unit != answer_unit):
        return False

    if answer_unit == "%" and not gold_unit and not about_percent:
        return _same(_parse(gold), _parse(answer) / 100)
    if _without_spaces(gold) == _without_spaces(answer):
        return True
    # As maths, a word is a product of letters, and `seat` would equal `east`.
    if any(re.fullmatch(r"\\text\{[^{}]*\}|[A-Za-z ]{3,}", text) for text in (gold, answer)):
        clash = any(" and " in a and " or " in b for a, b in [(gold, answer), (answer, gold)])
        return _words(gold) == _words(answer) and not clash
    if ":" in gold and ":" in answer:
        return False  # parsed as ratios, the times 4:30 and 2:15 would be equal
    # 2e-3 is a small number, unless Euler's e stands elsewhere in the two.
    if not re.search(r"(?<![a-z])e(?![a-z])", re.sub(MATHS["scientific"], "", f"{gold} {answer}")):
        gold, answer = (re.sub(MATHS["scientific"], r"\1.0e\2", text) for text in (gold, answer))
    if _same(_parse(gold), _parse(answer)):
        return True
    return gold_unit == "%" and not answer_unit and _same(_parse(gold) / 100, _parse(answer))


def _tidy(text: str) -> str:
    for pattern, spelling in MATHS["before_nfkc"]:
        text = re.sub(pattern, spelling, text)
    text = unicodedata.normalize("NFKC", text)
    for pattern, spelling in MATHS["after_nfkc"]:
        text = re.sub(pattern, spelling, text)
    return text


def _without_name(text: str, other: str) -> str:
    """The 5 of |PQ| = 5, if the other side gives no name or the same one."""
    named, others = (re.fullmatch(MATHS["named"], side) for side in (text, other))
    if not named or re.search(MATHS["inequality"], text + other):
        return text
    return named[2] if "=" not in other or (others and others[1] == named[1]) else text


def _split_unit(text: str) -> tuple[str, str]:
    """The value, and its measure or number base. Other nouns are dropped, as in 81 teachers."""
    if found := re.fullmatch(r"([^%]+?)\s*(?:\\?%|\\text\{\s*(?:percent|\\?%)\s*\})", text):
        return found[1], "%"
    if found := re.fullmatch(r"([^a-z]+|[^,]*\})\s*\^\s*(?:\\circ|\{\\circ\})", text):
        return found[1].strip(), "deg"
    if found := re.fullmatch(r"(-?\d[\dA-F.]*)_\{?(\d+)\}?", text):
        return found[1], f"base {found[2]}"

    found = re.fullmatch(MATHS["unit"], text)
    if not found and (bare := re.fullmatch(MATHS["bare_unit"], text)):
        found = bare if bare[2].removesuffix("s") in _MEASURES else None
    if not found or not re.search(r"\d|\\pi", found[1]):
        return text, ""
    name = found[2].strip().lower().replace(".", "")
    if re.search(MATHS["not_a_unit"], name):
        return text, ""

    words = [word.removesuffix("s") or word for word in re.findall("[a-z]+", name)]
    power = next(filter(None, map(MATHS["powers"].get, words)), found[3] or "")
    measure = " ".join(_MEASURES[word] for word in words if word in _MEASURES)
    return found[1], measure + power if measure else ""


def _without_spaces(text: str) -> str:
    text = re.sub(r"(?<!\d) | (?!\d)", "", text)  # 1 2 is not 12
    return re.sub(r"([_^])\{(\w)\}(?!\d)", r"\1\2", text)


def _words(text: str) -> list[str]:
    items = re.split(",| and | or ", re.sub(r"\\text|[{}]", "", text).lower())
    return sorted(re.sub(r"^\((\w)\)$", r"\1", _without_spaces(item)) for item in items)


@lru_cache(maxsize=1024)
def _parse(text: str) -> Any:
    """Alternatives become a FiniteSet, and conditions that hold together a Tuple."""
    value = _parse_latex(re.sub(" and | or ", ", ", text))
    parts = _members(value)
    if len(parts) < 2 or not all(isinstance(part, Rel | And) for part in parts):
        return value
    names = [str(p.lhs) for p in parts if isinstance(p, Eq) and p.lhs.is_Symbol and p.rhs.is_number]
    is_system = len(names) == len(parts) and len(set(names)) > 1
    if not is_system and not re.search(MATHS["inequality"], text):
        return value  # x = 1 and x = 2 are the roots x = 1 or x = 2
    if " or " in text:
        return FiniteSet(*map(_parse, text.split(" or ")))
    if not is_system:  # a comma is "and", except in x < 1, x > 3
        apart = " and " not in text and _is_solved(value) and not _reals(Tuple(*parts))
        return value if apart else Tuple(*parts)
    if ord(max(names)[0]) - ord(min(names)[0]) < len(names):  # y = 8, x = 3 is the point (3, 8)
        parts.sort(key=lambda part: str(part.lhs))
    return Tuple(*parts) if len(set(names)) == len(names) else value


def _parse_latex(text: str) -> Any:
    if re.search(MATHS["ambiguous"], re.sub(r"\\(frac|log_) ?\d ?", "", text)):
        raise ValueError(f"Ambiguous: {text}")
    if re.search(MATHS["prose"], text.rpartition("=")[2]):
        raise ValueError(f"Not only maths: {text}")
    if re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", text):
        text = text.replace(",", "")
    text = re.sub(MATHS["decimal"], _as_fraction, text.replace(",", ", "))
    text = normalize_latex(text, NormalizationConfig(malformed_operators=True, boxed="none"))
    # The parser takes any two numbers side by side for a mixed number, and reads 2(3) as 5.
    # So we write out the sum in a real mixed number, and the product elsewhere.
    text = re.sub(r"(?<![\w^])(\d+) ?(\\frac\{\d+\}\{\d+\})", r"(\1 + \2)", text)
    text = re.sub(MATHS["side_by_side"], r"\1 \\cdot ", text)
    return latex2sympy(
        text.replace("E_", r"\Xi_"),  # the parser reserves E
        is_real=None if should_treat_as_complex(text) else True,
        convert_degrees=bool(re.search("sin|cos|tan|cot|sec|csc", text)),
        normalization_config=None,
        conversion_config=ConversionConfig(lowercase_symbols=False),
    )


def _as_fraction(decimal: re.Match[str]) -> str:
    # SymPy writes the repeating 0.1\overline{6} as 0.1[6].
    value = sympy.S(f"{decimal[1]}[{decimal[2]}]") if decimal[2] else sympy.Rational(decimal[0])
    return rf"(\frac{{{value.numerator}}}{{{value.denominator}}})"


def _same(gold: Any, answer: Any) -> bool:
    marks = Tuple(gold, answer).atoms(Rel, Union, sympy.Complement)
    if not all(isinstance(mark, Eq) for mark in marks) and _is_solved(gold):  # a range of numbers
        # The answer must be solved too, or |x| > 2 would be rewarded for repeating the question.
        if len(gold.free_symbols | answer.free_symbols) > 1 or not _is_solved(answer):
            return False
        pieces = [list(s.args) if s.is_Union else [s] for s in map(_reals, (gold, answer))]
        return pieces[0] == pieces[1] or _same_members(*pieces)

    if is_equation(answer) and not is_equation(gold):
        # x = 5 and 2 + 3 = 5 both say 5. 2x = 5 and 4 = 5 do not.
        links = getattr(answer, "_unsorted_args", [answer])
        sides = [links[0].lhs, *(link.rhs for link in links)]
        return all(_same(gold, side) for side in (sides[1:] if _is_name(sides[0]) else sides))
    if isinstance(gold, Eq) and not is_equation(answer):
        # 5 will do for x = 5, but not for the line x + y = 5.
        return isinstance(gold.lhs, sympy.Symbol | Tuple | AppliedUndef) and _same(gold.rhs, answer)
    if isinstance(gold, Eq) and isinstance(answer, Eq) and gold.lhs == answer.lhs:
        return _same(gold.rhs, answer.rhs)

    # Named values may come in any order, and x_1 = 2, x_2 = 1 are the roots 1, 2.
    if _is_system(answer) and (_is_system(gold) or isinstance(gold, FiniteSet)):
        return _same_members(_coordinates(gold), list(answer))
    if _is_system(gold) or _is_system(answer):
        return _same_in_order(_coordinates(gold), _coordinates(answer))
    if isinstance(gold, FiniteSet) or isinstance(answer, FiniteSet):
        return _same_members(_members(gold), _members(answer))
    if isinstance(gold, Interval) and isinstance(answer, Interval):
        return _same_in_order(gold.args[:2], answer.args[:2]) and gold.args[2:] == answer.args[2:]
    if isinstance(gold, sympy.MatrixBase) and isinstance(answer, sympy.MatrixBase):
        return gold.shape == answer.shape and _same_in_order(list(gold), list(answer))
    if isinstance(gold, Tuple) or isinstance(answer, Tuple):
        return type(gold) is type(answer) and _same_in_order(gold.args, answer.args)

    same = verify(
        gold, answer, numeric_precision=100, allow_set_relation_comp=True, timeout_seconds=None
    )
    # At any precision it rounds some differences to zero: 2^{-2004} would equal 2^{-2005}.
    if same and isinstance(gold, sympy.Expr) and isinstance(answer, sympy.Expr):
        return gold == answer or bool(gold.doit().equals(answer.doit()))
    # It compares equations by their real roots, and x^2 + 1 = 0 has those of x^2 + 5 = 0.
    if same and isinstance(gold, Eq) and isinstance(answer, Eq):
        theirs, ours = (sympy.numer((e.lhs - e.rhs).doit().together()) for e in (gold, answer))
        return bool((ratio := sympy.simplify(ours / theirs)).is_number and ratio.is_nonzero)
    return same


def _is_solved(value: Any) -> bool:
    """Whether it is a set of numbers, or conditions that each compare one letter with a number."""
    if isinstance(value, Rel):
        letter, bound = value.args if value.lhs.is_Symbol else value.args[::-1]
        return letter.is_Symbol and not bound.free_symbols and _is_solved(bound)
    if isinstance(value, sympy.Set | And) or _is_system(value):
        parts = value.args[:2] if isinstance(value, Interval) else value.args
        return len(value.free_symbols) < 2 and all(map(_is_solved, parts))
    return isinstance(value, sympy.Expr) and value.is_number


def _reals(value: Any) -> Any:
    """The set of numbers that a solved condition allows."""
    if isinstance(value, Rel):
        return _reals(value.rhs) if isinstance(value.rhs, sympy.Set) else value.as_set()
    if isinstance(value, FiniteSet | And | Tuple):
        join = Union if isinstance(value, FiniteSet) else sympy.Intersection
        return join(*map(_reals, value.args))
    return value.doit() if isinstance(value, sympy.Set) else FiniteSet(value.doit())


def _is_system(value: Any) -> bool:
    return isinstance(value, Tuple) and value.has(Rel)


def _coordinates(value: Any) -> Any:
    if isinstance(value, Interval) and value.is_open:  # which is how the parser reads (3, 8)
        return value.args[:2]
    return value.args if isinstance(value, Tuple) else [] if value.has(Rel) else _members(value)


def _is_name(side: Any) -> bool:
    """x, f(2), AB or a + b: what a question might have asked for."""
    if side.is_Symbol or isinstance(side, AppliedUndef):
        return True
    is_compound = isinstance(side, sympy.Add | sympy.Mul | Tuple)
    return is_compound and all(_is_name(part) for part in side.args)


def _members(value: Any) -> list[Any]:
    """As written, with repeats: the roots 1, 2, 2 are not the roots 1, 2."""
    is_list = isinstance(value, FiniteSet)
    return list(getattr(value, "_unsorted_args", value.args)) if is_list else [value]


def _same_in_order(golds: Any, answers: Any) -> bool:
    return len(golds) == len(answers) and all(map(_same, golds, answers))


def _same_members(golds: list[Any], answers: list[Any]) -> bool:
    for gold in golds:
        match = next((i for i, answer in enumerate(answers) if _same(gold, answer)), None)
        if match is None:
            return False
        del answers[match]
    return not answers


def _answer_within(gold: str, answer: str, about_percent: bool, cpu_seconds: float) -> bool:
    # The kernel ends us when this runs out. It counts only our own work, however busy the machine.
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    try:
        return same_answer(gold, answer, about_percent)
    except Exception:  # unparsable, too deep, or out of memory
        return False
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    inherited, _ = resource.getrlimit(resource.RLIMIT_AS)
    if inherited == resource.RLIM_INFINITY or inherited > MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    logging.disable()
    warnings.simplefilter("ignore")
    # Loads the parser's tables before any deadline runs, and shows up a broken installation.
    if not same_answer(r"\frac{\sqrt{2}}{2} + x", r"x + 1/\sqrt{2}"):
        sys.exit("Math-Verify rejected a right answer. Install the pinned version.")
    serve(_answer_within)

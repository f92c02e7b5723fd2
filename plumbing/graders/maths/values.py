"""Whether two parsed answers are equal: numbers, formulas, equations, lists and ranges."""

from typing import Any

import sympy
from math_verify import verify
from math_verify.grader import is_equation
from sympy import And, Eq, FiniteSet, Interval, Rel, Tuple, Union
from sympy.core.function import AppliedUndef

FLOAT_ERROR = 1e-14  # relative


def equal(gold: Any, answer: Any) -> bool:
    marks = Tuple(gold, answer).atoms(Rel, Union, sympy.Complement)
    has_range = not all(isinstance(mark, Eq) for mark in marks)
    if has_range and is_solved(gold):
        return _equal_ranges(gold, answer)

    if is_equation(answer) and not is_equation(gold):
        # x = 5 and 2 + 3 = 5 both say 5. 2x = 5 and 4 = 5 do not.
        links = getattr(answer, "_unsorted_args", [answer])
        sides = [link.rhs for link in links]
        if not _is_name(links[0].lhs):
            sides.insert(0, links[0].lhs)
        return all(equal(gold, side) for side in sides)
    if isinstance(gold, Eq) and not is_equation(answer):
        # 5 will do for x = 5, but not for the line x + y = 5.
        return isinstance(gold.lhs, sympy.Symbol | Tuple | AppliedUndef) and equal(gold.rhs, answer)
    if isinstance(gold, Eq) and isinstance(answer, Eq) and gold.lhs == answer.lhs:
        return equal(gold.rhs, answer.rhs)

    # Named values may come in any order, and x_1 = 2, x_2 = 1 are the roots 1, 2.
    if _is_system(answer) and (_is_system(gold) or isinstance(gold, FiniteSet)):
        return _equal_in_any_order(_coordinates(gold), list(answer))
    if _is_system(gold) or _is_system(answer):
        return _equal_in_order(_coordinates(gold), _coordinates(answer))
    if isinstance(gold, FiniteSet) or isinstance(answer, FiniteSet):
        return _equal_in_any_order(members(gold), members(answer))
    if isinstance(gold, Interval) and isinstance(answer, Interval):
        return _equal_in_order(gold.args[:2], answer.args[:2]) and gold.args[2:] == answer.args[2:]
    if isinstance(gold, sympy.MatrixBase) and isinstance(answer, sympy.MatrixBase):
        return gold.shape == answer.shape and _equal_in_order(list(gold), list(answer))
    if isinstance(gold, Tuple) or isinstance(answer, Tuple):
        return type(gold) is type(answer) and _equal_in_order(gold.args, answer.args)
    if gold.has(sympy.Float):
        are_numbers = gold.is_number and answer.is_number
        return bool(are_numbers and abs((answer / gold).evalf(30) - 1) < FLOAT_ERROR)
    return _verified(gold, answer)


def _verified(gold: Any, answer: Any) -> bool:
    """Math-Verify's verdict, checked where it is too generous."""
    if not verify(
        gold, answer, numeric_precision=100, allow_set_relation_comp=True, timeout_seconds=None
    ):
        return False
    # At any precision it rounds some differences to zero: 2^{-2004} would equal 2^{-2005}.
    if isinstance(gold, sympy.Expr) and isinstance(answer, sympy.Expr):
        return gold == answer or bool(gold.doit().equals(answer.doit()))
    # It compares equations by their real roots, and x^2 + 1 = 0 has those of x^2 + 5 = 0.
    if isinstance(gold, Eq) and isinstance(answer, Eq):
        ratio = sympy.simplify(_one_side(answer) / _one_side(gold))
        return bool(ratio.is_number and ratio.is_nonzero)
    return True


def _one_side(equation: Any) -> Any:
    """What the equation sets to zero, cleared of fractions."""
    return sympy.numer((equation.lhs - equation.rhs).doit().together())


def _equal_ranges(gold: Any, answer: Any) -> bool:
    # The answer must be solved too, or |x| > 2 would be rewarded for repeating the question.
    if len(gold.free_symbols | answer.free_symbols) > 1 or not is_solved(answer):
        return False
    golds, answers = list(Union.make_args(reals(gold))), list(Union.make_args(reals(answer)))
    return golds == answers or _equal_in_any_order(golds, answers)


def _equal_in_order(golds: Any, answers: Any) -> bool:
    return len(golds) == len(answers) and all(map(equal, golds, answers))


def _equal_in_any_order(golds: list[Any], answers: list[Any]) -> bool:
    unmatched = list(answers)
    for gold in golds:
        index = next((i for i, answer in enumerate(unmatched) if equal(gold, answer)), None)
        if index is None:
            return False
        del unmatched[index]
    return not unmatched


# ---- What kind of value it is, and its parts ----


def is_solved(value: Any) -> bool:
    """Whether it is a set of numbers, or conditions that each compare one letter with a number."""
    if isinstance(value, Rel):
        letter, bound = value.args if value.lhs.is_Symbol else value.args[::-1]
        return letter.is_Symbol and not bound.free_symbols and is_solved(bound)
    if isinstance(value, sympy.Set | And) or _is_system(value):
        parts = value.args[:2] if isinstance(value, Interval) else value.args
        return len(value.free_symbols) < 2 and all(map(is_solved, parts))
    return isinstance(value, sympy.Expr) and value.is_number


def reals(value: Any) -> Any:
    """The set of numbers that a solved condition allows."""
    if isinstance(value, Rel):
        return reals(value.rhs) if isinstance(value.rhs, sympy.Set) else value.as_set()
    if isinstance(value, FiniteSet):
        return Union(*map(reals, value.args))
    if isinstance(value, And | Tuple):
        return sympy.Intersection(*map(reals, value.args))
    if isinstance(value, sympy.Set):
        return value.doit()
    return FiniteSet(value.doit())


def members(value: Any) -> list[Any]:
    """As written, with repeats: the roots 1, 2, 2 are not the roots 1, 2."""
    if isinstance(value, FiniteSet):
        return list(getattr(value, "_unsorted_args", value.args))
    return [value]


def _coordinates(value: Any) -> Any:
    if isinstance(value, Interval) and value.is_open:  # which is how the parser reads (3, 8)
        return value.args[:2]
    if isinstance(value, Tuple):
        return value.args
    return [] if value.has(Rel) else members(value)


def _is_system(value: Any) -> bool:
    return isinstance(value, Tuple) and value.has(Rel)


def _is_name(side: Any) -> bool:
    """x, f(2), AB or a + b: what a question might have asked for."""
    if side.is_Symbol or isinstance(side, AppliedUndef):
        return True
    is_compound = isinstance(side, sympy.Add | sympy.Mul | Tuple)
    return is_compound and all(_is_name(part) for part in side.args)

r"""Whether two answers mean the same: Math-Verify, without its generosity.

Math-Verify was made to score benchmarks, and forgives more than a reward should, since training
finds whatever is rewarded. As it comes, it accepts 0.0000002 for 0.0000001, 5\text{ or }6\text{ cm}
for 5, 2t for 2, \{1,2\} for (1,2), and a fragment of any answer it cannot parse. So we take off an
answer's letter, name and unit ourselves, compare each of them, and parse all that is left.
"""

import re
from functools import partial

from plumbing.graders.maths import choices, colons, units
from plumbing.graders.maths.parsing import INEQUALITY, parse
from plumbing.graders.maths.spelling import (
    RULES,
    as_read,
    plain_text_as_latex,
    tidy,
    without_spaces,
)
from plumbing.graders.maths.values import equal

WORDS = r"\\text\{[^{}]*\}|[A-Za-z ]{3,}"
SCIENTIFIC = r"(?<![\w.^])(\d+)[eE]([-+]\d)(?![\w.])"  # 3e-8, which might also be 3e minus 8


def same_answer(gold: str, answer: str, question: str = "") -> bool:
    """Whether `answer` means what `gold` does. Raises if either cannot be parsed."""
    gold, answer = tidy(gold), tidy(answer)
    if as_read(gold) and as_read(gold) == as_read(answer):
        return True
    same = partial(_same_quantity, question=question)

    options = choices.read_options(question)
    right, given = choices.read_choice(gold, options), choices.read_choice(answer, options)
    case_matters = "A" in options and "a" not in options and (right.letter or given.letter)
    if all(right) or all(given) or case_matters:  # `all`: a letter with its text
        return choices.same_choice(right, given, options, same)
    if (right.letter or given.letter) and choices.same_choice(right, given, options, same):
        return True
    return same(gold, answer)  # a letter alone may also be a variable


def _same_quantity(gold: str, answer: str, question: str) -> bool:
    """Take off names and units, then compare what is left as times, ratios or values."""
    gold = re.sub(colons.LABELLED_RATIO, r"\1", gold)
    gold = _without_working(gold, answer, question)
    gold, answer = _without_name(gold, answer), _without_name(answer, gold)
    gold, gold_unit = units.split_unit(gold)
    answer, answer_unit = units.split_unit(answer)
    if answer_unit.measure.startswith("base ") and gold_unit == units.Unit():
        gold_unit = units.base_asked_for(question)  # 10_2 is not 10
    if not gold or not units.agree(gold_unit, answer_unit):
        return False

    if ":" in gold + answer and not _is_words(gold):
        gold_is_time = colons.may_be_time(gold, gold_unit, question)
        answer_is_time = colons.may_be_time(answer, answer_unit, question)
        if ":" in gold and answer_is_time and not gold_is_time:
            return False  # the ratio 9:16 is not 9:16 a.m.
        if gold_is_time or answer_is_time:
            return colons.same_time(gold, gold_unit, answer, answer_unit)
        if gold.count(":") + answer.count(":") > 1:  # a lone ratio is parsed below, as a fraction
            return _same_terms(gold, answer)

    about_percent = "%" in question or "percent" in question.lower()
    if answer_unit.measure == "%" and gold_unit.measure != "%" and not about_percent:
        return equal(parse(gold), parse(answer) / 100)
    if _same_value(gold, answer):
        return True
    may_be_a_share = gold_unit.measure == "%" and answer_unit == units.Unit()
    return may_be_a_share and equal(parse(gold) / 100, parse(answer))


def _same_terms(gold: str, answer: str) -> bool:
    """6:8 is not 3:4, since the question may be to simplify it."""
    if gold.count(":") != 1 or answer.count(":") != 1:  # 1:2:3, or a list of ratios
        return without_spaces(gold) == without_spaces(answer)
    terms = zip(gold.split(":"), answer.split(":"))
    return all(_same_value(right.strip(), given.strip()) for right, given in terms)


def _without_working(gold: str, answer: str, question: str) -> str:
    """The 28 of 7*4 = 28, unless the question gives 28 and so may ask for the sum itself."""
    worked = re.fullmatch(RULES["worked"], gold)
    if not worked or "=" in answer or worked[2].strip() in re.findall(r"\d+(?:\.\d+)?", question):
        return gold
    return worked[1]


def _without_name(text: str, other: str) -> str:
    """The 5 of |PQ| = 5, if the other side gives no name or the same one."""
    named = re.fullmatch(RULES["named"], text)
    if not named or re.search(INEQUALITY, text + other):
        return text
    other_named = re.fullmatch(RULES["named"], other)
    if "=" not in other or (other_named and other_named[1] == named[1]):
        return named[2]
    return text


def _same_value(gold: str, answer: str) -> bool:
    if without_spaces(gold) == without_spaces(answer):
        return True
    if _is_words(gold) or _is_words(answer):  # as maths, `seat` would equal `east`
        return _same_words(gold, answer)

    gold, answer = _with_exponents(plain_text_as_latex(gold), plain_text_as_latex(answer))
    if equal(parse(gold), parse(answer)):
        return True
    # 0.3333333333333333 stands for 1/3, but not for another long decimal.
    rounded = parse(gold, floats=True)
    may_be_exact = rounded != parse(gold) and not re.search(r"\d{12}", answer)
    return may_be_exact and equal(rounded, parse(answer))


def _is_words(text: str) -> bool:
    return text.lower() in RULES["short_words"].split() or bool(re.fullmatch(WORDS, text))


def _same_words(gold: str, answer: str) -> bool:
    if (" and " in gold and " or " in answer) or (" or " in gold and " and " in answer):
        return False
    return _listed(gold) == _listed(answer)


def _listed(text: str) -> list[str]:
    items = re.split(",| and | or ", re.sub(r"\\text|[{}]", "", text).lower())
    return sorted(re.sub(r"^\((\w)\)$", r"\1", without_spaces(item)) for item in items)


def _with_exponents(gold: str, answer: str) -> tuple[str, str]:
    """Both with 2e-3 as 2.0e-3, a small number, unless Euler's e stands elsewhere in them."""
    # A dataset would write 0.2 or 2e-01, while 2e-1 is the value of many an integral.
    gold = re.sub(r"(?<![\w.^])(?!1e)(\d+)e([-+]1)(?![\w.])", r"\1 e \2", gold)
    if re.search(r"(?<![a-z])e(?![a-z])", re.sub(SCIENTIFIC, "", f"{gold} {answer}")):
        return gold, answer
    return re.sub(SCIENTIFIC, r"\1.0e\2", gold), re.sub(SCIENTIFIC, r"\1.0e\2", answer)

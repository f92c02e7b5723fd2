"""Times and ratios. The parser takes any colon for a division, and so 4:30 for 2/15."""

import re

from plumbing.graders.maths import units
from plumbing.graders.maths.spelling import without_spaces

CLOCK = r"(\d\d?)(?::([0-5]\d)(?::([0-5]\d))?)?"  # 4, 4:30 or 4:30:15
HALVES = {"am": 0, "pm": 12}  # the hour at which each starts
LOOKS_LIKE_TIME = r"(?<![\d.])\d\d?:[0-5]\d(?![\d,.]?\d)"  # holds 9:16, and not 3:4 or 1:50,000
ASKS_FOR_TIME = (
    r"(?i)\b(?:what|which) (?:time|hour)\b|\bwhat is the time\b|\bwhen (?:does|do|did|will)\b"
)
# By a word, or by a form such as x:y or AD:AB.
ASKS_FOR_RATIO = r"""(?x) (?i:\b(?:ratios?|odds|proportion|scale)\b) | 比
    | \b(?:[a-z]|[A-Z]{2,4}) \ ?:\ ? (?:[a-z]|[A-Z]{2,4})\b"""
# The 3:4 of `3:4 (boys to girls)`. Only for a reference: a reply's label may be reversed.
LABELLED_RATIO = r"^(\d+ ?: ?\d+) ?(?:\\text\{ ?)?\([A-Za-z ]+ to [A-Za-z ]+\)\}?$"


def may_be_time(text: str, unit: units.Unit, question: str) -> bool:
    """What looks like a time, such as 9:16, is a ratio only where the question asks for one."""
    if unit.measure not in ("", "%"):  # a ratio has no unit
        return True
    if not re.search(LOOKS_LIKE_TIME, without_spaces(text)):
        return False
    return bool(re.search(ASKS_FOR_TIME, question)) or not re.search(ASKS_FOR_RATIO, question)


def same_time(gold: str, gold_unit: units.Unit, answer: str, answer_unit: units.Unit) -> bool:
    """What is no time after all, such as 4:00 cm, must match as written."""
    right, given = _readings(gold, gold_unit), _readings(answer, answer_unit)
    if not right or not given:
        return without_spaces(gold) == without_spaces(answer)
    kind = "24-hour" if "24-hour" in right and "24-hour" in given else "written"
    return right[kind] == given[kind]


def _readings(text: str, unit: units.Unit) -> dict[str, tuple[int, str, str]]:
    """The time as written and, unless either half of the day may be meant, on a 24-hour clock."""
    clock = re.fullmatch(CLOCK, without_spaces(text))
    has_other_unit = unit != units.Unit() and unit.measure not in units.TABLE["clock"]
    if not clock or has_other_unit:
        return {}
    hour, minutes, seconds = int(clock[1]), clock[2] or "00", clock[3] or ""

    readings = {}
    if unit.measure in HALVES:
        seconds = seconds.removeprefix("00")  # elsewhere, 2:30 may be minutes and seconds
        if hour <= 12:
            readings["24-hour"] = (hour % 12 + HALVES[unit.measure], minutes, seconds)
    elif hour > 12 or clock[1].startswith("0"):
        readings["24-hour"] = (hour, minutes, seconds)
    return readings | {"written": (hour, minutes, seconds)}

"""Times and ratios. The parser takes any colon for a division, and so 4:30 for 2/15."""

import math
import re

from plumbing.graders.maths import units
from plumbing.graders.maths.spelling import without_spaces

CLOCK = r"(\d\d?):([0-5]\d)(:[0-5]\d)?"
ABOUT_TIME = r"(?i)\b(?:time|when|clock|hours?|minutes?|[ap]\.?m)\b|\d:\d\d"
ABOUT_RATIO = r"(?i)\b(?:ratio|odds)\b"


def is_division(gold: str, answer: str, unit: units.Unit, question: str) -> bool:
    """Whether one side is a ratio of two terms, and the other a number that it may stand for."""
    if (gold + answer).count(":") != 1 or unit.measure not in ("", "%"):
        return False
    return not _is_time(gold, question)


def same_terms(gold: str, answer: str, unit: units.Unit) -> bool:
    """Term for term, as written, except that a time has several spellings."""
    gold, answer = without_spaces(gold), without_spaces(answer)
    if unit == units.Unit() or unit.measure in units.TABLE["clock"]:
        return _shortest(gold, unit) == _shortest(answer, unit)
    return gold == answer


def _is_time(gold: str, question: str) -> bool:
    clock = re.fullmatch(CLOCK, without_spaces(gold))
    if not clock:
        return False
    hours, minutes = clock[1], clock[2]
    # A reference would give a ratio in lowest terms and with no leading zero, as in 9:16.
    if hours.startswith("0") or minutes.startswith("0") or math.gcd(int(hours), int(minutes)) > 1:
        return True
    return bool(re.search(ABOUT_TIME, question)) and not re.search(ABOUT_RATIO, question)


def _shortest(time: str, unit: units.Unit) -> str:
    """04:00 and 4:00 become 4, and so does 16:00 where either side says p.m."""
    clock = re.fullmatch(CLOCK, time)
    if not clock:
        return time
    hours, minutes, seconds = int(clock[1]), clock[2], clock[3] or ""
    if unit.measure == "pm" and 12 < hours < 24:
        hours -= 12
    return re.sub("(?::00)+$", "", f"{hours}:{minutes}{seconds}")

"""Tell a value from its unit, and whether two units agree. The word lists are in units.toml."""

import re
import string
import tomllib
from pathlib import Path
from typing import NamedTuple

TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
MEASURES = dict(TABLE["abbreviations"])
for spellings in TABLE["measures"]:
    MEASURES |= dict.fromkeys(spellings.split(), spellings.split()[0])

PERCENT = r"([^%]+?) ?(?:\\?%|\(\\?%\)|\(?per ?cent\)?|\\text\{ ?(?:per ?cent|\\?%) ?\})"
DEGREES = r"([^a-z]+|[^,]*\})\s*\^\s*(?:\\circ|\{\\circ\})"
NUMBER_BASE = r"(-?\d[\dA-F.]*)_\{?(\d+)\}?"
SIGNS = {PERCENT: "%", DEGREES: "deg", NUMBER_BASE: r"base \2"}  # each with its measure

# A value, the words after it, and their power.
WORDS = r"[A-Za-z][A-Za-z .'&/-]*"
POWER = r"(?:\^\{?([23])\}?)?"
IN_TEXT = rf"(.*\S) ?\\text\{{ ?\(?(/?{WORDS})\)? ?\}}{POWER}"  # 5 \text{ cm}^2
IN_BRACKETS = rf"(.*?[\d}}]|.*\\pi) \(({WORDS}){POWER}\)"  # 9 (apples)
BARE = rf"(.*?[\d}}]|.*\\pi)(?: |(?=(?:cm|mm|km|kg)\b))({WORDS}){POWER}"  # 18 eggs, 5cm


class Unit(NamedTuple):
    measure: str = ""  # such as "cm2", "mi h" or "%"
    nouns: frozenset[str] = frozenset()  # the stems of its other words, as in 81 teachers


def split_unit(text: str) -> tuple[str, Unit]:
    """The value and its unit. Where the words might be part of the value, they stay in it."""
    for form, measure in SIGNS.items():
        found = re.fullmatch(form, text)
        if found:
            return found[1].strip(), Unit(found.expand(measure))

    text, currency = _split_currency(text)
    value, words, power = _split_words(text)
    if currency and _measure(currency) not in map(_measure, words):
        words = [currency, *words]
    return value, _unit(words, power)


def base_asked_for(question: str) -> Unit:
    """The last one that it names, as in "to base 8" or "in binary", or else ten."""
    name = ["10", *re.findall(TABLE["asks_for_base"], question.lower())][-1]
    return Unit(f"base {TABLE['bases'].get(name, name)}")


def agree(one: Unit, other: Unit) -> bool:
    """A unit may be left out, but two that are given must name the same thing."""
    if one == Unit() or other == Unit():
        return True
    if one.measure and other.measure:
        short, long = sorted([one.measure, other.measure], key=len)
        return short == long or (short in TABLE["general"] and long.startswith(f"{short} "))
    if not one.nouns or not other.nouns:
        return False
    return one.nouns <= other.nouns or other.nouns <= one.nouns


def _split_currency(text: str) -> tuple[str, str]:
    for sign, name in TABLE["currencies"].items():
        if text.count(sign) != 1:
            continue
        before, _, after = text.partition(sign)
        if before in ("", "-") or not after:
            return (before + after).strip(), name
    return text, ""


def _split_words(text: str) -> tuple[str, list[str], str]:
    for form in (IN_TEXT, IN_BRACKETS, BARE):
        found = re.fullmatch(form, text)
        if not found or not re.search(r"\d|\\pi", found[1]):
            continue
        value = found[1]
        name = found[2].strip().lower().replace(".", "").replace("'", "")
        words = re.findall("[a-z&]+", name)
        if not re.search(TABLE["not_a_unit"], name) and _is_unit(form, value, name, words):
            return value, words, found[3] or ""
    return text, [], ""


def _is_unit(form: str, value: str, name: str, words: list[str]) -> bool:
    """Letters after a number may be factors, as in 2 xy. The less marks them, the more we ask."""
    if len(name) == 1:
        return form != BARE and name in MEASURES
    if form == IN_TEXT or name == "m/s":
        return True
    measures = [word for word in words if len(word) > 1 and _measure(word)]
    starts_a_unit = _is_word(words[0]) or words[0] in TABLE["powers"] or words[0] in measures
    if not re.match("[a-z][-/]", name) and not starts_a_unit:  # 2 x cm
        return False
    if re.search(" [a-z]$", name):  # 2 sec x
        return False
    if form == BARE and re.match(TABLE["not_a_bare_unit"], name):
        return False
    if measures:
        return True
    if form == IN_BRACKETS or value == "1":
        return any(map(_is_word, words))
    return any(map(_is_plural, words))


def _is_word(word: str) -> bool:
    if len(word) < 3 or word in string.ascii_lowercase:  # abc and xyz are products
        return False
    return bool(re.search("[aeiou]|.y.|s$", word))


def _is_plural(word: str) -> bool:
    return word in TABLE["irregular_plurals"].split() or (len(word) > 3 and word.endswith("s"))


def _measure(word: str) -> str:
    return MEASURES.get(word) or MEASURES.get(word.removesuffix("s"), "")


def _unit(words: list[str], power: str) -> Unit:
    measures, nouns = [], set()
    for word in words:
        if word in TABLE["powers"]:
            power = TABLE["powers"][word]
        elif _measure(word):
            measures.append(_measure(word))
        elif word.removesuffix("s") not in TABLE["fillers"].split():
            nouns.add(re.sub("(?:ie|[ey])?s?$", "", word))  # candy and candies are both cand
    measure = " ".join(measures) + power if measures else ""
    return Unit(measure, frozenset(nouns))

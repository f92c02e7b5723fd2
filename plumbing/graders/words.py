"""Wordle's words, from the English word counts that ship inside pyspellchecker."""

import tomllib
from functools import cache
from pathlib import Path

from spellchecker import SpellChecker

SECRET_COUNT = 1600
_LISTS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
_NEVER_SECRET = frozenset(" ".join(_LISTS.values()).split())


def secrets() -> list[str]:
    """Common five-letter words in lower case, the commonest first."""
    counts = _word_counts()
    allowed = filter(is_word, counts.keys() - _NEVER_SECRET)
    words = [word for word in allowed if _takes_an_ending(word) and not _has_an_ending(word)]
    return sorted(words, key=lambda word: (-counts[word], word))[:SECRET_COUNT]


def is_word(word: str) -> bool:
    """Whether this is an English word of five letters, in any case."""
    return len(word) == 5 and word.isascii() and word.isalpha() and word.lower() in _word_counts()


@cache
def _word_counts() -> dict[str, int]:
    return SpellChecker(language="en").word_frequency.dictionary


def _takes_an_ending(word: str) -> bool:
    """Ordinary words inflect (cranes, boldly, happiest). Most names and slang do not."""
    forms = [word + ending for ending in ("s", "es", "d", "ed", "ing", "ly", "est", "ness")]
    forms += [word[:-1] + "ies", word[:-1] + "iest"]
    return any(form in _word_counts() for form in forms)


def _has_an_ending(word: str) -> bool:
    """Plurals and past tenses (books, tries, asked), which the real game avoids too."""
    if word.endswith(("ss", "eed")):
        return False
    endings = [("s", ""), ("es", ""), ("ies", "y"), ("ed", ""), ("ed", "e"), ("ied", "y")]
    stems = [word.removesuffix(end) + rest for end, rest in endings if word.endswith(end)]
    return any(stem in _word_counts() for stem in stems)

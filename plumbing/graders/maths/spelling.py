"""One spelling for answers that differ only in looks. The rules are rows of spelling.toml."""

import tomllib
import unicodedata
from pathlib import Path

import regex

RULES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


def tidy(text: str) -> str:
    for pattern, spelling in RULES["before_nfkc"]:
        text = regex.sub(pattern, spelling, text)
    text = unicodedata.normalize("NFKC", text)
    for pattern, spelling in RULES["after_nfkc"]:
        text = regex.sub(pattern, spelling, text)
    return text


def plain_text_as_latex(text: str) -> str:
    r"""sqrt(x**2 + 1) becomes \sqrt{x^{2} + 1}."""
    before = None
    while text != before:
        before = text
        for pattern, spelling in RULES["plain_text"]:
            text = regex.sub(pattern + RULES["parts"], spelling, text)
    if regex.search(RULES["unclear"] + RULES["parts"], text):
        raise ValueError(f"Ambiguous: {text}")
    return text


def without_spaces(text: str) -> str:
    text = regex.sub(r"(?<!\d) | (?!\d)", "", text)  # 1 2 is not 12
    return regex.sub(r"([_^])\{(\w)\}(?!\d)", r"\1\2", text)


def as_read(text: str) -> str:
    r"""What a reader sees, who cannot tell \text{1st} from 1\text{st}."""
    return without_spaces(regex.sub(r"\\text\{([^{}]*)\}", r"\1", text))

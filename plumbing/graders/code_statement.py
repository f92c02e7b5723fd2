"""What a problem's English says about its answers. The patterns are in code.toml."""

import re
import tomllib
from pathlib import Path

TABLES = tomllib.loads(Path(__file__).with_name("code.toml").read_text(encoding="utf-8"))
SAYS = TABLES["statement"]
TOLERANCE = re.sub(r"<(\w+)>", lambda part: SAYS["parts"][part[1]], "|".join(SAYS["tolerances"]))
NEARBY = 200  # characters on each side of a number that may say what it is


def stated_tolerance(statement: str) -> dict[str, float]:
    """The error that an answer may have, as arguments of math.isclose. Empty if none is stated."""
    sizes = []
    relative = False
    for sentence in _sentences(statement):
        for number in re.finditer(SAYS["small_number"], sentence):
            before = sentence[: number.start()][-NEARBY:]
            after = sentence[number.end() :][:NEARBY]
            if re.search(TOLERANCE, f"{before}@{after}"):
                digits, exponent, decimal = number.groups()
                sizes.append(float(decimal or f"{digits or 1}e-{exponent}"))
                relative = relative or "relative" in sentence
    if not sizes:
        return {}
    return {"abs_tol": min(sizes), "rel_tol": min(sizes) if relative else 0}


def about_any_case(statement: str) -> str:
    """The sentences that let an answer's letters be in any case."""
    return " ".join(text for text in _sentences(statement) if re.search(SAYS["any_case"], text))


def _sentences(statement: str) -> list[str]:
    """In lower case, each on one line. A line that starts with a capital starts a sentence."""
    sentences = re.split(r"(?<=[.!?])\s|\n\n|\n(?=[A-Z])", statement)
    return [" ".join(sentence.lower().split()) for sentence in sentences]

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


def has_many_answers(statement: str, outputs_are_single: bool) -> bool:
    """Whether several outputs are right. `outputs_are_single` if each is a number, yes or no."""
    if re.search(SAYS["any_answer"], statement):
        return True
    return any(_frees_the_order(text, outputs_are_single) for text in _sentences(statement))


def _frees_the_order(sentence: str, outputs_are_single: bool) -> bool:
    """Whether it says "in any order" of the output, and not of something in the story."""
    found = re.search(SAYS["any_order"], sentence)
    if not found:
        return False
    what = found["what"]
    if re.match(SAYS["one_value"], what) and not re.search(SAYS["more_values"], what):
        return False
    if not outputs_are_single:
        return True
    # One item has no order, so only a plain instruction outweighs the tests.
    if found["verb"] == "return" and not re.search("answer|result|them", what):
        return False
    is_instruction = re.search(SAYS["to_the_solver"], sentence[: found.start()])
    return bool(is_instruction) and not re.search(SAYS["clause"], what)


def _sentences(statement: str) -> list[str]:
    """In lower case, each on one line. A line that starts with a capital starts a sentence."""
    sentences = re.split(r"(?<=[.!?])\s|\n\n|\n(?=[A-Z])", statement)
    return [" ".join(sentence.lower().split()) for sentence in sentences]

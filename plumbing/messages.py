"""What we tell the user. A model's text, or a dataset's, must not be able to act on a terminal."""

import difflib
import os
import re
import sys
from collections.abc import Iterable

from tqdm import tqdm

CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class UserError(Exception):
    """Something the user can fix. Its message names the cause and the remedy, with no traceback."""


class UnusableRow(Exception):
    """A dataset row that cannot become a problem. It is dropped, and counted under this reason."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def printable(text: str) -> str:
    """Spell out every control character but newline and tab."""
    return CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(text: str) -> None:
    """Print once for the whole job, above any progress bar."""
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(printable(text))
        sys.stdout.flush()


def shorten(text: str, limit: int, start_share: float = 0.5) -> str:
    """Keep both ends: a reply's answer and a prompt's question come last."""
    start = int(limit * start_share)
    return text if len(text) <= limit else f"{text[:start]} [...] {text[start - limit :]}"


def choices(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    known = list(known)
    close = difflib.get_close_matches(name, known, 1)
    guess = f"Did you mean {close[0]}? " if close else ""
    return f"{guess}Choose from: {', '.join(known)}."

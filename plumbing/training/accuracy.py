"""Which episodes count as solved, for the logs, eval.py and the curriculum alike."""

from collections.abc import Iterable, Mapping
from math import comb

Parts = Mapping[str, float]  # what a task's reward returned for one episode


def accuracy_part(episodes: Iterable[Parts]) -> str | None:
    """The part that says which of these episodes are solved, if there is one.

    It is `correct`, or the task's only part if that is always 0 or 1.
    """
    values: dict[str, set[float]] = {}
    for parts in episodes:
        for name, value in parts.items():
            if not name.startswith("_"):  # those are only logged
                values.setdefault(name, set()).add(value)
    if "correct" in values:
        return "correct"
    if len(values) != 1:
        return None
    [(name, seen)] = values.items()
    return name if seen <= {0, 1} else None


def is_solved(parts: Parts, accuracy_part: str) -> bool:
    """A part that is missing, or was None, or is a fraction, is no win."""
    return parts.get(accuracy_part, 0) >= 1


def pass_at(k: int, solved: int, tries: int) -> float:
    """The chance that k of a problem's tries, drawn at random, include a solved one."""
    return 1 - comb(tries - solved, k) / comb(tries, k)

"""What passes between the script and the plumbing, which may not import it: the script is yours."""

from collections.abc import Sequence
from typing import Any, Protocol

Problem = dict[str, Any]
Message = dict[str, Any]


class Episode(Protocol):
    problem: Problem
    tokens: list[int]
    mask: list[bool]
    logprobs: list[float]
    replies: list[str]
    lengths: list[int]
    truncated: bool
    parts: dict[str, float]
    reward: float
    advantage: float
    weight: float


Groups = Sequence[Sequence[Episode]]


class Problems(Protocol):
    """What the loop is given of a run's data."""

    eval_sets: dict[str, list[Problem]]  # by name

    def draw(self, batch: int, step: int) -> list[Problem]:
        """Batch 1, 2 and so on, of P problems each. The same arguments give the same ones."""

"""A task that even a random model learns in seconds: write in lower-case letters."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

__all__ = ["build_prompt", "reward"]


def build_prompt(problem: dict[str, Any], replies: Sequence[str] = ()) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Write about {problem['topic']}."}]


def fail_if_asked() -> None:
    """`make smoke` names a step and a run's log. Once that step is in it, the reward fails."""
    step, _, log = os.environ.get("LETTER_TASK_FAILS", "").partition(" ")
    if step and Path(log).exists() and f'{{"step": {step},' in Path(log).read_text():
        raise ConnectionError("This failure was asked for.")


def reward(
    problem: dict[str, Any], replies: Sequence[str], episode: Any = None
) -> dict[str, float]:
    if episode and not episode.evaluating and replies[-1] != "I do not know.":
        fail_if_asked()
    letters = sum("a" <= character <= "z" for character in replies[-1])
    return {"letters": letters / max(16, len(replies[-1]))}

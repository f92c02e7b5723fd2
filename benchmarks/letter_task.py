"""A task that even a random model learns in seconds: write the letter e."""

from collections.abc import Sequence
from typing import Any

__all__ = ["build_prompt", "reward"]


def build_prompt(problem: dict[str, Any], replies: Sequence[str] = ()) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Write about {problem['topic']}."}]


def reward(problem: dict[str, Any], replies: Sequence[str]) -> dict[str, float]:
    return {"e": replies[-1].count("e") / max(16, len(replies[-1]))}

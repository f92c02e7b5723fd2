"""--curriculum: batches that move from easy problems to hard ones, by their pass rates."""

import json
import random
from collections.abc import Callable, Sequence
from pathlib import Path

from plumbing.messages import UserError, say
from plumbing.training.accuracy import accuracy_part, is_solved
from plumbing.training.protocols import Groups, Problem

# The shares of easy, medium and hard problems at the first step and at the last.
FIRST_MIX, LAST_MIX = (0.5, 0.4, 0.1), (0.2, 0.5, 0.3)
PROBLEMS_PER_ROUND = 512  # of measuring; bounds the episodes held in memory
NO_ACCURACY = (
    "--curriculum needs to know which episodes are solved. Have the task's reward return a part "
    "named `correct`."
)


def read_pass_rates(path: Path) -> dict[str, float]:
    try:
        lines = filter(str.strip, path.read_text(encoding="utf-8-sig").split("\n"))
        rates = {row["key"]: row["pass_rate"] for row in map(json.loads, lines)}
        if None in rates.values():
            raise UserError(NO_ACCURACY)
        return {key: float(rate) for key, rate in rates.items()}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"Cannot read pass rates from {path} ({error!r}). Give --curriculum a JSONL file "
            "that eval.py wrote, or `measure`."
        ) from error


def measure(problems: list[Problem], sample: Callable[..., Groups]) -> list[float]:
    """The share of one sampled group that solves each problem."""
    groups, everything = [], []
    for start in range(0, len(problems), PROBLEMS_PER_ROUND):
        say(f"Measuring pass rates for the curriculum: {start:,} of {len(problems):,}.")
        some = problems[start : start + PROBLEMS_PER_ROUND]
        for group in sample(some, label=f"curriculum {start}"):
            groups.append([episode.parts for episode in group])
            everything += groups[-1]
        part = accuracy_part(everything)
        if part is None:
            raise UserError(NO_ACCURACY)
    assert part
    return [sum(is_solved(parts, part) for parts in group) / len(group) for group in groups]


def by_level(rates: Sequence[float | None]) -> list[list[int]]:
    """The indices of the easy, the medium and the hard problems. The always solved are in none."""
    easy, medium, hard = [], [], []
    for number, rate in enumerate(rates):
        if rate is None or rate >= 1:
            continue
        if rate > 0.5:
            easy.append(number)
        elif rate >= 0.125:
            medium.append(number)
        else:
            hard.append(number)
    return [easy, medium, hard]


def by_difficulty(
    levels: Sequence[Sequence[int]], count: int, seed: int, batch: int, progress: float
) -> list[int]:
    """Draw from the easy, medium and hard problems, in a mix that hardens as progress nears 1."""
    rng = random.Random(f"{seed} step {batch}")
    mix = []
    for first, last, level in zip(FIRST_MIX, LAST_MIX, levels):
        mix.append(first + (last - first) * progress if level else 0)
    picks = rng.choices(range(len(levels)), mix, k=count)
    drawn: list[int] = []
    for number, level in enumerate(levels):
        wanted = picks.count(number)
        while wanted > 0:  # none twice, unless the level has too few
            drawn += rng.sample(level, min(wanted, len(level)))
            wanted -= len(level)
    return drawn

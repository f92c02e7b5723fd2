"""--curriculum: batches that move from easy problems to hard ones, by their pass rates."""

import json
import random
from collections.abc import Callable, Sequence
from pathlib import Path

from plumbing.data import order
from plumbing.messages import UserError, say
from plumbing.training import files, logs, ranks
from plumbing.training.accuracy import accuracy_part, is_solved
from plumbing.training.format import checkpoints
from plumbing.training.protocols import Groups, Problem

# The shares of easy, medium and hard problems at the first step and at the last.
FIRST_MIX, LAST_MIX = (0.5, 0.4, 0.1), (0.2, 0.5, 0.3)
DRAWS = "draws.jsonl"  # in a run's folder: how many problems each batch took from each level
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
    groups = []
    for start in range(0, len(problems), PROBLEMS_PER_ROUND):
        say(f"Measuring pass rates for the curriculum: {start:,} of {len(problems):,}.")
        some = problems[start : start + PROBLEMS_PER_ROUND]
        for group in sample(some, label=f"curriculum {start}"):
            groups.append([episode.parts for episode in group])
        part = accuracy_part([parts for group in groups for parts in group])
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


class Curriculum:
    """Takes each level's problems in a shuffled order, so none comes twice until all have come.

    Resampling and a change of --steps alter what earlier batches took, so the run records that.
    """

    def __init__(self, levels: list[list[int]], count: int, seed: int, steps: int, run: Path):
        self.levels, self._count, self._seed, self._steps = levels, count, seed, steps
        self._record = run / DRAWS if (run / "config.json").exists() else None
        self._taken = {row["batch"]: row["taken"] for row in logs.read(run / DRAWS)}
        # A run that trained with no record goes on as it began, drawing each batch afresh.
        self._afresh = bool(checkpoints(run)) and not self._taken

    def _mix(self, batch: int, step: int) -> tuple[list[int], random.Random]:
        """How many of the batch's problems each level gives, and the generator that chose so."""
        progress = (min(step, self._steps) - 1) / max(1, self._steps - 1)
        shares = []
        for first, last, level in zip(FIRST_MIX, LAST_MIX, self.levels):
            shares.append(first + (last - first) * progress if level else 0)
        rng = random.Random(f"{self._seed} step {batch}")
        picks = rng.choices(range(len(shares)), shares, k=self._count)
        return [picks.count(number) for number in range(len(shares))], rng

    def draw(self, batch: int, step: int) -> list[int]:
        counts, rng = self._mix(batch, step)
        drawn: list[int] = []
        if self._afresh:
            for level, wanted in zip(self.levels, counts):
                while wanted > 0:
                    drawn += rng.sample(level, min(wanted, len(level)))
                    wanted -= len(level)
            return drawn

        earlier = [self._taken.get(b) or self._mix(b, step=b)[0] for b in range(1, batch)]
        for number, (level, wanted) in enumerate(zip(self.levels, counts)):
            start = sum(taken[number] for taken in earlier)
            places = order.at(range(start, start + wanted), len(level), f"{self._seed} {number}")
            drawn += [level[place] for place in places]
        self._taken[batch] = counts
        if self._record and ranks.is_first():
            rows = [{"batch": number, "taken": taken} for number, taken in self._taken.items()]
            files.write(self._record, b"".join(map(logs.line, rows)))
        return drawn

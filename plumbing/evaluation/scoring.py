"""From a group of episodes to a problem's row, and from many rows to estimates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from plumbing import scores
from plumbing.evaluation import columns, statistics
from plumbing.evaluation.statistics import Estimate
from plumbing.problems import Problem, problem_key


def problem_row(problem: Problem, group: Sequence[scores.Episode], samples: int) -> dict[str, Any]:
    """A line of the JSONL. The group is empty if the prompt was too long to sample."""
    solved = [scores.solved(episode) for episode in group]
    return {
        "key": problem_key(problem),  # --curriculum reads these first two
        "pass_rate": sum(solved) / samples,
        "problem": columns.small(problem),
        "too_long": not group,
        "solved": solved,
        "rewards": [episode.reward for episode in group],
        "parts": [episode.parts for episode in group],
        "reply_tokens": [sum(episode.lengths) for episode in group],
        "truncated": [episode.truncated for episode in group],
        "replies": [episode.replies for episode in group],
    }


@dataclass(frozen=True)
class Score:
    """What the tables need of a row: its means over samples, and none of its text."""

    problem: Problem
    samples: int
    solved: int = 0
    reward: float = 0.0
    parts: Mapping[str, float] | None = None
    tokens: float | None = None  # None if the prompt was too long
    truncated: float = 1.0

    @classmethod
    def of(cls, problem: Problem, row: Mapping[str, Any], samples: int) -> "Score":
        if row["too_long"]:
            return cls(problem, samples)
        names = dict.fromkeys(name for parts in row["parts"] for name in parts)
        return cls(
            problem,
            samples,
            solved=sum(row["solved"]),
            reward=fmean(row["rewards"]),
            parts={name: fmean(parts.get(name, 0.0) for parts in row["parts"]) for name in names},
            tokens=fmean(row["reply_tokens"]),
            truncated=fmean(row["truncated"]),
        )


def pass_at(found: Sequence[Score], k: int) -> Estimate | None:
    values = [statistics.pass_at_k(score.samples, score.solved, k) for score in found]
    return statistics.share(values) if values else None


def accuracy(found: Sequence[Score]) -> Estimate | None:
    """The share of samples that are solved: avg@k, which is also the estimate of pass@1."""
    return statistics.share([score.solved / score.samples for score in found]) if found else None


def reply_tokens(found: Sequence[Score]) -> Estimate | None:
    values = [score.tokens for score in found if score.tokens is not None]
    return statistics.mean(values, floor=0.0) if values else None


def metrics(found: Sequence[Score], ks: Sequence[int]) -> dict[str, Estimate | None]:
    parts = [score.parts or {} for score in found]
    return {
        "accuracy": accuracy(found),
        **{f"pass@{k}": pass_at(found, k) for k in ks},
        "reward": statistics.mean([score.reward for score in found]),
        **{
            f"reward/{name}": statistics.mean([each.get(name, 0.0) for each in parts])
            for name in dict.fromkeys(name for each in parts for name in each)
        },
        "reply_tokens": reply_tokens(found),
        "truncated": statistics.share([score.truncated for score in found]),
    }


def against(start: Sequence[Score], found: Sequence[Score]) -> dict[str, Any]:
    """A problem is gained if only the later model ever solves it, and lost if only the start."""
    pairs = list(zip(start, found, strict=True))
    return {
        "change": statistics.change(
            [score.solved / score.samples for score in start],
            [score.solved / score.samples for score in found],
        ),
        "reward_change": statistics.mean([new.reward - old.reward for old, new in pairs]),
        "gained": sum(not old.solved and new.solved > 0 for old, new in pairs),
        "lost": sum(old.solved > 0 and not new.solved for old, new in pairs),
    }

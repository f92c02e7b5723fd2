"""From an exam's rows to its measures: accuracy, pass@k, means, and gains on the start model."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import astuple
from typing import Any, TypeAlias

import pandas as pd

from plumbing.reports import intervals
from plumbing.reports.intervals import Estimate
from plumbing.training.accuracy import pass_at

# A line for each problem. For each measure, it has the `sum` and the `count` over the episodes
# that have that measure. A task with no accuracy lacks that one.
Scores: TypeAlias = pd.DataFrame


def tally(rows: Iterable[Mapping[str, Any]], samples: int) -> Scores:
    episodes = []
    for position, row in enumerate(rows):
        for number in range(samples):
            episode = {"position": position, "reward": 0, "reply_tokens": None, "truncated": True}
            if not row["too_long"]:
                episode["reward"] = row["rewards"][number]
                episode["reply_tokens"] = row["reply_tokens"][number]
                episode["truncated"] = row["truncated"][number]
                episode |= {f"reward/{name}": part for name, part in row["parts"][number].items()}
            if row["solved"] is not None:
                episode["accuracy"] = not row["too_long"] and row["solved"][number]
            episodes.append(episode)
    return pd.DataFrame(episodes, dtype=float).groupby("position").agg(["sum", "count"])


def measure(scores: Scores, name: str) -> Estimate | None:
    """`pass@k`, or any measure that the scores hold. None if nothing measured it."""
    column = "accuracy" if name.startswith("pass@") else name
    if column not in scores or scores.empty:
        return None
    sums, counts = scores[column, "sum"], scores[column, "count"]
    if name.startswith("pass@"):
        k = int(name.removeprefix("pass@"))
        chances = [pass_at(k, int(solved), tries) for solved, tries in zip(sums, counts)]
        return intervals.share(pd.Series(chances))
    if name in ("accuracy", "truncated"):
        return intervals.share(sums / counts)
    return intervals.mean(sums, counts, least=0 if name == "reply_tokens" else -math.inf)


def turned(start: Scores, later: Scores) -> dict[str, pd.Index]:
    """The problems that only the later model ever solves, and those that only the start does."""
    old, new = start["accuracy", "sum"] > 0, later["accuracy", "sum"] > 0
    return {"gained": old.index[new & ~old], "lost": old.index[old & ~new]}


def against(start: Scores, later: Scores) -> dict[str, Any]:
    """The gain on the same problems. Pairing cancels how hard each one is."""
    samples = start["reward", "count"]
    more_reward = later["reward", "sum"] - start["reward", "sum"]
    found: dict[str, Any] = {"reward_change": intervals.mean(more_reward, samples)}
    if "accuracy" in start:
        gains = (later["accuracy", "sum"] - start["accuracy", "sum"]) / samples  # from -1 to 1
        halved = astuple(intervals.share((gains + 1) / 2))
        found["change"] = Estimate(*(2 * value - 1 for value in halved))
        found |= {name: len(positions) for name, positions in turned(start, later).items()}
    return found

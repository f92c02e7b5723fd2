"""From an exam's rows to its measures: accuracy, pass@k, means, and gains on the start model."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import pandas as pd

from plumbing.reports import intervals
from plumbing.reports.intervals import Estimate
from plumbing.training.accuracy import pass_at

# A line for each problem. For each measure, it has the `sum` and the `count` over the episodes
# that have that measure. A task with no accuracy has no measure `solved`.
Scores: TypeAlias = pd.DataFrame


def _episodes(row: Mapping[str, Any], samples: int) -> Iterator[dict[str, Any]]:
    for number in range(samples):
        if row["too_long"]:
            episode = {"reward": 0, "reply_tokens": None, "truncated": True}
        else:
            episode = {
                "reward": row["rewards"][number],
                "reply_tokens": row["reply_tokens"][number],
                "truncated": row["truncated"][number],
                **{f"reward/{name}": value for name, value in row["parts"][number].items()},
            }
        if row["solved"] is not None:
            episode["solved"] = not row["too_long"] and row["solved"][number]
        yield episode


def tally(rows: Iterable[Mapping[str, Any]], samples: int) -> Scores:
    episodes = []
    for position, row in enumerate(rows):
        episodes += [{"position": position, **episode} for episode in _episodes(row, samples)]
    return pd.DataFrame(episodes, dtype=float).groupby("position").agg(["sum", "count"])


def measure(scores: Scores, name: str) -> Estimate | None:
    """`accuracy`, `pass@k`, or any measure that the scores hold. None if nothing measured it."""
    column = "solved" if name == "accuracy" or name.startswith("pass@") else name
    if column not in scores or scores.empty:
        return None
    sums, counts = scores[column, "sum"], scores[column, "count"]
    if name.startswith("pass@"):
        k = int(name.removeprefix("pass@"))
        chances = [pass_at(k, int(solved), tries) for solved, tries in zip(sums, counts)]
        return intervals.share(pd.Series(chances))
    if name in ("accuracy", "truncated"):
        return intervals.share(sums / counts)

    found = intervals.mean(sums, counts)
    if name == "reply_tokens" and found and found.low is not None:
        return found._replace(low=max(0, found.low))
    return found


def turned(start: Scores, later: Scores) -> dict[str, pd.Index]:
    """The problems that only the later model ever solves, and those that only the start does."""
    old, new = start["solved", "sum"] > 0, later["solved", "sum"] > 0
    return {"gained": old.index[new & ~old], "lost": old.index[old & ~new]}


def against(start: Scores, later: Scores) -> dict[str, Any]:
    """The gain on the same problems. Pairing cancels how hard each one is."""
    samples = start["reward", "count"]
    more_reward = later["reward", "sum"] - start["reward", "sum"]
    found: dict[str, Any] = {"reward_change": intervals.mean(more_reward, samples)}
    if "solved" in start:
        gains = (later["solved", "sum"] - start["solved", "sum"]) / samples  # from -1 to 1
        halved = intervals.share((gains + 1) / 2)
        found["change"] = Estimate(*(2 * value - 1 for value in halved if value is not None))
        found |= {name: len(positions) for name, positions in turned(start, later).items()}
    return found

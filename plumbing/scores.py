"""Episodes and sums to the numbers of metrics.jsonl. docs/metrics.md says how to read them."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

Episode = Any  # nano_grpo.Episode
Groups = Sequence[Sequence[Episode]]


def solved(episode: Episode) -> bool:
    """By the part named `correct` or, in a task that has none, by a reward of 1 or more."""
    return bool(episode.parts.get("correct", episode.reward) >= 1)


def _part_means(episodes: Sequence[Episode]) -> dict[str, float]:
    names = dict.fromkeys(name for episode in episodes for name in episode.parts)
    return {name: fmean(episode.parts.get(name, 0.0) for episode in episodes) for name in names}


def _overall(episodes: Sequence[Episode]) -> dict[str, float]:
    return {
        "reward": fmean(episode.reward for episode in episodes),
        "reply_tokens": fmean(sum(episode.lengths) for episode in episodes),
        "truncated_frac": fmean(episode.truncated for episode in episodes),
    }


def eval_metrics(name: str, groups: Groups) -> dict[str, float]:
    episodes = [episode for group in groups for episode in group]
    means = _part_means(episodes) | _overall(episodes)
    return {f"eval/{name}/{key}": value for key, value in means.items()}


def episode_metrics(groups: Groups) -> dict[str, float]:
    episodes = [episode for group in groups for episode in group]
    # The mean of -logp over sampled tokens estimates the entropy. Unlike the policy's exact one,
    # it covers the tied groups that training skips, which is where a collapse shows.
    surprise = -sum(sum(episode.logprobs) for episode in episodes)
    return {
        **_overall(episodes),
        **{f"reward/{name}": mean for name, mean in _part_means(episodes).items()},
        "entropy": surprise / sum(sum(episode.lengths) for episode in episodes),
        "tied_frac": fmean(not any(episode.advantage for episode in group) for group in groups),
    }


def update_metrics(totals: Mapping[str, float], norms: Sequence[float]) -> dict[str, float]:
    """Means over the tokens trained on, from the loss's sums and each update's gradient norm."""
    tokens = totals.get("tokens", 0)
    finite = [norm for norm in norms if math.isfinite(norm)]
    means = {name: total / tokens for name, total in totals.items() if name != "tokens"}
    return {
        **{"kl": 0.0, "clip_frac": 0.0, "logprob_gap": 0.0, **means},
        "trained_tokens": tokens // max(1, len(norms)),
        "grad_norm": fmean(finite or [0.0]),
        "skipped_updates": len(norms) - len(finite),
    }

"""The numbers in metrics.jsonl, which docs/metrics.md explains. One not measured is left out."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from plumbing.messages import UserError
from plumbing.training import ranks
from plumbing.training.accuracy import accuracy_part, is_solved
from plumbing.training.exits import check_alive
from plumbing.training.protocols import Episode, Groups

MOST_GAP = 0.2  # rounding alone gives up to 0.04
# By the end of a diagnostic's name: what is logged of it, and what stands for a masked value.
EXTREMES = {"_max": (torch.max, -math.inf), "_min": (torch.min, math.inf)}


def flatten(groups: Groups) -> list[Episode]:
    return [episode for group in groups for episode in group]


def part_means(episodes: Sequence[Episode], solves: str | None) -> dict[str, float]:
    """Each part's mean over the episodes that report it. `correct` is the accuracy, over all."""
    values = defaultdict(list)
    for episode in episodes:
        for name, value in episode.parts.items():
            values[name].append(value)
    means = {name: fmean(values[name]) for name in values}
    if solves:
        means["correct"] = fmean(is_solved(episode.parts, solves) for episode in episodes)
    return means


def _overall(episodes: Sequence[Episode]) -> dict[str, float]:
    return {
        "reward": fmean(episode.reward for episode in episodes),
        "reply_tokens": fmean(sum(episode.lengths) for episode in episodes),
        "truncated_frac": fmean(episode.truncated for episode in episodes),
    }


# ---- Of a step's episodes ----


def episode_metrics(groups: Groups) -> dict[str, float]:
    episodes = flatten(groups)
    # The mean of -logp over sampled tokens estimates the entropy. Unlike the policy's exact one,
    # it covers the tied groups that training skips, which is where a collapse shows.
    surprise = -sum(sum(episode.logprobs) for episode in episodes)
    has_correct = any("correct" in episode.parts for episode in episodes)
    parts = part_means(episodes, "correct" if has_correct else None)
    return {
        **_overall(episodes),
        **{f"reward/{name}": mean for name, mean in parts.items()},
        "entropy": surprise / sum(sum(episode.lengths) for episode in episodes),
    }


# ---- Of an evaluation ----


def eval_metrics(name: str, groups: Groups, by: Sequence[str] = ()) -> dict[str, float]:
    """A set's scores, overall and for each value of the columns in `by`."""
    part = accuracy_part(episode.parts for episode in flatten(groups))
    scores = _scores(groups, part) | _overall(flatten(groups))
    for column in by:
        cells = defaultdict(list)
        for group in groups:
            value = group[0].problem.get(column)
            if value is not None:
                cells[f"{column}={value}".replace("%", "%25").replace("/", "%2F")].append(group)
        for cell in sorted(cells):
            scores |= {f"{cell}/{key}": mean for key, mean in _scores(cells[cell], part).items()}
    return {f"eval/{name}/{key}": value for key, value in scores.items()}


def _scores(groups: Groups, part: str | None) -> dict[str, float]:
    """`part` is the one that says whether an episode is solved, if there is one."""
    episodes, tries = flatten(groups), len(groups[0])
    scores = part_means(episodes, part) | {"reward": fmean(e.reward for e in episodes)}
    if part and tries > 1:
        solved = [any(is_solved(episode.parts, part) for episode in group) for group in groups]
        scores[f"pass@{tries}"] = fmean(solved)
    return scores


# ---- Of an update ----


class UpdateMetrics:
    """Collects what `Trainer.update` logs, over its micro-batches, its updates and all ranks."""

    def __init__(self, **known: float) -> None:
        """`known` are logged as they are."""
        self._known = known
        self._tokens: int | Tensor = 0
        self._norms: list[float] = []
        # By name, for each micro-batch: a sum or an extreme, and a count of tokens.
        self._pieces: dict[str, list[Tensor]] = defaultdict(list)

    def add_tokens(self, diagnostics: Mapping[str, Any], mask: Tensor, has_reference: bool) -> None:
        self._tokens += mask.sum()
        for name, values in diagnostics.items():
            _check_diagnostic(name, values, mask)
            if name != "kl" or has_reference:
                self._add(name, values, mask)

    def add_gap(self, difference: Tensor, fresh: Tensor) -> None:
        """Only on fresh tokens: a stale one differs from the policy by more than rounding."""
        self._add("logprob_gap", difference.abs(), fresh)

    def add_update(self, grad_norm: float) -> None:
        self._norms.append(float(grad_norm))

    def _add(self, name: str, values: Tensor, mask: Tensor) -> None:
        reduce, blank = EXTREMES.get(name[-4:], (torch.sum, 0.0))
        piece = reduce(values.detach().float().where(mask, blank))
        self._pieces[name].append(torch.stack([piece, mask.sum().float()]))

    def _combined(self) -> dict[str, float]:
        """Each name's mean or extreme over all ranks, if any token had it."""
        mine = {name: torch.stack(pieces).tolist() for name, pieces in self._pieces.items()}
        everyone, found = ranks.gather(mine), {}
        for name in dict.fromkeys(chain(*everyone)):
            pieces = [piece for each in everyone for piece in each.get(name, [])]
            values, counts = torch.tensor(pieces, dtype=torch.float64).T
            reduce, _ = EXTREMES.get(name[-4:], (None, None))
            if counts.any():
                found[name] = float(reduce(values) if reduce else values.sum() / counts.sum())
        return found

    def check(self) -> None:
        """Between the backward passes and the update."""
        gap = self._combined().get("logprob_gap", 0.0)
        check_alive(gap)
        if gap > MOST_GAP:
            raise UserError(
                f"The sampler's log-probabilities are {gap:.2f} from the policy's on average, so "
                "they are not the same model. Check any edit to the sync or the log-probabilities. "
                "If you sample off-policy on purpose, set `episode.off_policy`."
            )

    def results(self) -> dict[str, float]:
        found, tokens = self._combined(), sum(ranks.gather(int(self._tokens)))
        check_alive(found.get("kl", 0.0))
        finite = [norm for norm in self._norms if math.isfinite(norm)]
        if finite:
            found["grad_norm"] = fmean(finite)
        found["trained_tokens"] = tokens // max(1, len(self._norms))
        found["skipped_updates"] = len(self._norms) - len(finite)
        return self._known | found


def _check_diagnostic(name: str, values: Any, mask: Tensor) -> None:
    episodes, positions = mask.shape
    if name in ("step", "trained_tokens", "skipped_updates", "tied_frac", "logprob_gap"):
        raise UserError(f"grpo_loss has a diagnostic named {name}, which the log needs. Rename it.")
    shape = tuple(values.shape) if torch.is_tensor(values) else None
    if shape not in (mask.shape, (episodes, 1)):
        found = "is no tensor" if shape is None else f"has the shape {shape}"
        raise UserError(
            f"grpo_loss's diagnostic {name} {found}. Give a value for each token, (E, T), which is "
            f"({episodes}, {positions}) here, or for each episode, (E, 1). The log masks it and "
            'takes the mean. For the maximum, end its name in _max: "ratio_max": ratio.'
        )

"""A run's two logs: a row of metrics for each step, and some of its episodes."""

import time
from collections.abc import Callable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from plumbing.training import clock, exits, logs, ranks
from plumbing.training.format import EPISODES, METRICS
from plumbing.training.metrics import episode_metrics
from plumbing.training.protocols import Groups

Row = dict[str, Any]
Show = Callable[[Row, Row | None], None]  # is given each new row and, with a step's, an episode


class Report:
    def __init__(self, run: Path, sampler: Any, log_groups: int, show: Show) -> None:
        self._run, self._log_groups, self._show = run, log_groups, show
        self._decode, self._engine = sampler.chat.tokenizer.decode, sampler.engine
        clock.seconds.clear()  # what came before the first step says nothing of how long one takes
        self._step_began, self._passes = time.monotonic(), self._engine.passes

    def log(self, step: int, metrics: Mapping[str, float], groups: Groups) -> None:
        """A step's row: `metrics`, and the numbers of its episodes."""
        passes = max(ranks.gather(self._engine.passes - self._passes))
        self._passes = self._engine.passes
        try:
            row = {"step": step, **episode_metrics(groups), **metrics, **self._seconds()}
            row |= {"decode_passes": passes, "sampled_groups": len(groups)}
            if ranks.is_first():
                logs.append(self._run / METRICS, [row])
                logs.append(self._run / EPISODES, self._episodes(step, groups[: self._log_groups]))
                self._show(row, next(self._episodes(step, groups)))
        except Exception as error:  # the weights have moved, so the step must end to be saved
            exits.request_stop(exits.explain(error), exits.status_of(error))

    def _seconds(self) -> dict[str, float]:
        """Since the last step was logged. An evaluation or a save is not part of a step."""
        now, phases = time.monotonic(), dict(clock.seconds)
        phases["step"] = now - self._step_began - phases.pop("eval", 0) - phases.pop("save", 0)
        self._step_began = now
        clock.seconds.clear()
        return {f"seconds/{phase}": round(seconds, 3) for phase, seconds in phases.items()}

    def log_scores(self, step: int, scores: Mapping[str, float]) -> None:
        """An evaluation, which joins its step's row."""
        row = {"step": step, **scores, "seconds/eval": round(clock.seconds["eval"], 3)}
        self._passes = self._engine.passes
        if ranks.is_first():
            logs.add_to_row(self._run / METRICS, row)
            self._show(row, None)

    def rows(self) -> list[Row]:
        """Those of metrics.jsonl so far. Every rank must call this."""
        return ranks.gather(logs.read(self._run / METRICS) if ranks.is_first() else [])[0]

    def scores(self, step: int) -> dict[str, float]:
        """The evaluation that is logged for this step, if any."""
        row = next((row for row in self.rows() if row["step"] == step), {})
        return {key: value for key, value in row.items() if key.startswith("eval/")}

    def _episodes(self, step: int, groups: Groups) -> Iterator[Row]:
        for number, group in enumerate(groups):
            problem = {key: value for key, value in group[0].problem.items() if key != "tests"}
            for episode in group:
                advantage = np.asarray(episode.advantage)
                if advantage.shape == (len(episode.mask),):
                    advantage = advantage[episode.mask]
                # The first prompt, the first reply, the next prompt and so on.
                turns = groupby(zip(episode.tokens, episode.mask), key=lambda pair: pair[1])
                yield {
                    "step": step,
                    "group": number,
                    "problem": problem,
                    "text": self._decode(episode.tokens),
                    "turns": [self._decode([token for token, _ in turn]) for _, turn in turns],
                    "replies": episode.replies,
                    "truncated": episode.truncated,
                    "reward": episode.reward,
                    "parts": episode.parts,
                    "advantage": float(advantage.mean()),
                }

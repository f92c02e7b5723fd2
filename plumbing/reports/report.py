"""What a run shows as it goes: its logs, its progress, warnings and curves."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from itertools import groupby
from typing import Any

import numpy as np
from tqdm import tqdm

from plumbing.messages import say, shorten
from plumbing.storage.format import EPISODES, METRICS, read_log
from plumbing.training import clock, files, logs, ranks
from plumbing.training.chat import Chat
from plumbing.training.engine import Engine
from plumbing.training.folder import RunFolder
from plumbing.training.metrics import episode_metrics
from plumbing.training.protocols import Episode, Groups, Settings

SHOW_EVERY = 10  # steps between episodes on the terminal
REDRAW_SECONDS = 30
TIED_STEPS = 5  # in a row, until a warning
LARGE_GAP = 0.05


class Report(AbstractContextManager["Report"]):
    def __init__(self, cfg: Settings, folder: RunFolder, chat: Chat, engine: Engine) -> None:
        self._cfg, self._run, self._first_step = cfg, folder.path, folder.step
        self._decode, self._engine = chat.tokenizer.decode, engine
        self._tied_steps, self._gap = 0, 0.0
        self._drawn = time.monotonic()
        hidden = None if ranks.is_first() else True  # None: unless there is a terminal
        self._bar = tqdm(total=cfg.steps, initial=folder.step, unit="step", disable=hidden)
        self._wandb = None
        if cfg.wandb and ranks.is_first():
            from plumbing.reports import tracking

            self._wandb = tracking.start(cfg, continues=bool(folder.step))
        self.start_clock()

    def __exit__(self, failure: type | None, *_: object) -> None:
        self._bar.close()
        if ranks.is_first() and not failure:
            self._draw_curves()
        if self._wandb:
            self._wandb.finish(exit_code=1 if failure else 0)

    def start_clock(self) -> None:
        """What came before the first step says nothing of how long one takes."""
        clock.seconds.clear()
        self._began = self._step_began = time.monotonic()
        self._passes = self._engine.passes
        self._bar.unpause()

    def log(self, step: int, metrics: Mapping[str, float], groups: Groups) -> None:
        """A step, with every group that it used or passed over."""
        passes = max(ranks.gather(self._engine.passes - self._passes))
        self._passes = self._engine.passes
        row = {"step": step, **episode_metrics(groups), **metrics, **self._seconds()}
        row |= {"decode_passes": passes, "sampled_groups": len(groups)}
        if not ranks.is_first():
            return
        logs.append(self._run / METRICS, [row])
        logs.append(self._run / EPISODES, self._episode_rows(step, groups))
        if self._wandb:
            self._wandb.log(row)
        self._show_step(row, groups[0][0])
        self._warn(row)
        if time.monotonic() - self._drawn > REDRAW_SECONDS:
            self._draw_curves()

    def _seconds(self) -> dict[str, float]:
        """Since the last step was logged. An evaluation or a save is not part of a step."""
        now, phases = time.monotonic(), dict(clock.seconds)
        phases["step"] = now - self._step_began - phases.pop("eval", 0) - phases.pop("save", 0)
        self._step_began = now
        clock.seconds.clear()
        return {f"seconds/{phase}": round(seconds, 3) for phase, seconds in phases.items()}

    def has_scores(self, step: int) -> bool:
        """An interruption may have come between a step and its evaluation."""
        rows = [row for row in read_log(self._run) if row["step"] == step]
        return ranks.gather(any("seconds/eval" in row or _sets(row) for row in rows))[0]

    def log_scores(self, step: int, scores: Mapping[str, float]) -> None:
        """An evaluation, which joins its step's row."""
        row = {"step": step, **scores, "seconds/eval": round(clock.seconds["eval"], 3)}
        self._passes = self._engine.passes
        if not ranks.is_first():
            return
        logs.add_to_row(self._run / METRICS, row)
        if self._wandb:
            self._wandb.log(row)
        for name, shown in _sets(row).items():
            say(f"Evaluation on {name} at step {step}: {', '.join(shown)}")

    def _draw_curves(self) -> None:
        from plumbing.reports import figures

        files.write(self._run / "curves.png", figures.curves(read_log(self._run)))
        self._drawn = time.monotonic()

    def _episode_rows(self, step: int, groups: Groups) -> Iterator[dict[str, Any]]:
        for number, group in enumerate(groups[: self._cfg.log_groups]):
            problem = {key: value for key, value in group[0].problem.items() if key != "tests"}
            for episode in group:
                advantage = np.asarray(episode.advantage)
                if advantage.shape == (len(episode.mask),):
                    advantage = advantage[episode.mask]
                yield {
                    "step": step,
                    "group": number,
                    "problem": problem,
                    "text": self._decode(episode.tokens),
                    "turns": self._turns(episode),
                    "replies": episode.replies,
                    "truncated": episode.truncated,
                    "reward": episode.reward,
                    "parts": episode.parts,
                    "advantage": float(advantage.mean()),
                }

    def _turns(self, episode: Episode) -> list[str]:
        """The first prompt, the first reply, the next prompt and so on, as the model saw them."""
        runs = groupby(zip(episode.tokens, episode.mask), key=lambda pair: pair[1])
        return [self._decode([token for token, _ in run]) for _, run in runs]

    def _show_step(self, row: Mapping[str, Any], episode: Episode) -> None:
        step, steps = row["step"], self._cfg.steps
        correct = f", correct {row['reward/correct']:.0%}" if "reward/correct" in row else ""
        status = f"reward {row['reward']:.3f}{correct}, tied {row['tied_frac']:.0%}"
        status += f", reply {row['reply_tokens']:.0f} tokens"
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update()
        if self._bar.disable:  # a log file gets a line a step
            left = (time.monotonic() - self._began) / (step - self._first_step) * (steps - step)
            say(f"Step {step}/{steps}: {status}, {tqdm.format_interval(left)} left")
        if step == 1 or step % SHOW_EVERY == 0:
            prompt, *rest = self._turns(episode)
            shown = shorten(prompt, 1200, start_share=0.1) + shorten("".join(rest), 1200)
            shown = shown.replace("\n", "\n  | ")
            say(f"An episode of step {step}, with reward {episode.reward:g}:\n  | {shown}")

    def _warn(self, row: Mapping[str, Any]) -> None:
        at = f"Warning at step {row['step']}:"
        if row["skipped_updates"]:
            say(f"{at} the gradient was not finite, so the update was skipped. Check the loss.")
        gap, before = row.get("logprob_gap", self._gap), self._gap
        if gap > LARGE_GAP >= before:
            say(f"{at} the sampler is {gap:.3f} from the policy. Try --fp32-head.")
        self._gap = gap
        self._tied_steps = self._tied_steps + 1 if row["tied_frac"] == 1 else 0
        if self._tied_steps and self._tied_steps % TIED_STEPS == 0:
            say(
                f"{at} every group has tied for {self._tied_steps} steps, so the reward teaches "
                "nothing. The problems may be too hard or too easy, the reward broken, or "
                "--max-tokens too low: read episodes.jsonl."
            )


def _sets(row: Mapping[str, Any]) -> dict[str, list[str]]:
    """A row's evaluation scores in words, by set."""
    sets = defaultdict(list)
    for key, value in row.items():
        if key.startswith("eval/"):
            name, _, part = key.removeprefix("eval/").rpartition("/")
            sets[name].append(f"{part} {value:.3g}")
    return sets

"""What a run shows as it goes: progress and warnings, curves.png, and Weights & Biases."""

import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from plumbing.messages import say, shorten
from plumbing.reports.background import Background
from plumbing.reports.tracking import Tracker
from plumbing.storage.stored import read_log
from plumbing.training import ranks

Row = Mapping[str, Any]

SHOW_EVERY = 10  # steps between episodes on the terminal
REDRAW_SECONDS = 30
TIED_STEPS = 5  # in a row, until a warning
LARGE_GAP = 0.05
LAST_WORDS_SECONDS = 3  # that a run which has stopped, and saved, waits for W&B


class Progress(AbstractContextManager["Progress"]):
    def __init__(self, run: Path, first_step: int, steps: int, tracker: Tracker | None) -> None:
        self._run, self._first_step, self._steps, self._tracker = run, first_step, steps, tracker
        self._tied_steps, self._gap = 0, 0.0
        self._began = self._drawn = time.monotonic()
        hidden = None if ranks.is_first() else True  # None: unless there is a terminal
        self._bar = tqdm(total=steps, initial=first_step, unit="step", disable=hidden)
        self._drawing, self._sending = Background("curves.png"), Background("Weights & Biases")
        if tracker:
            self._sending.do(tracker.start, bool(first_step))

    def __exit__(self, failure: type | None, *_: object) -> None:
        self._bar.close()
        if self._tracker:
            self._sending.do(self._tracker.finish, bool(failure))
        if failure:
            return self._sending.wait(LAST_WORDS_SECONDS)
        if ranks.is_first():
            self._drawing.do(self._draw_curves)
        self._drawing.wait()
        self._sending.wait()

    def show(self, row: Row, episode: Row | None) -> None:
        """A step's row, with one of its episodes, or else an evaluation's."""
        if self._tracker:
            self._sending.do(self._tracker.log, dict(row))
        try:
            if episode:
                self._show_step(row, episode)
                self._warn(row)
            else:
                for name, scores in scores_by_set(row).items():
                    say(f"Evaluation on {name} at step {row['step']}: {scores}")
        except Exception as error:  # as when a fork's row lacks a key
            say(f"Warning: cannot show step {row['step']}: {error!r}.")
        if time.monotonic() - self._drawn > REDRAW_SECONDS:
            self._drawn = time.monotonic()
            self._drawing.do(self._draw_curves)

    def _draw_curves(self) -> None:
        from plumbing.reports import figures

        figures.curves(read_log(self._run), self._run / "curves.png")

    def _show_step(self, row: Row, episode: Row) -> None:
        step, steps = row["step"], self._steps
        correct = f", correct {row['reward/correct']:.0%}" if "reward/correct" in row else ""
        status = f"reward {row['reward']:.3f}{correct}, tied {row['tied_frac']:.0%}"
        status += f", reply {row['reply_tokens']:.0f} tokens"
        if step == self._first_step + 1:  # what came before says nothing of how long a step takes
            self._began = time.monotonic() - row["seconds/step"]
            self._bar.unpause()
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update()
        if self._bar.disable:  # a log file gets a line a step
            left = (time.monotonic() - self._began) / (step - self._first_step) * (steps - step)
            say(f"Step {step}/{steps}: {status}, {tqdm.format_interval(left)} left")
        if step == 1 or step % SHOW_EVERY == 0:
            prompt, *rest = episode["turns"]
            shown = shorten(prompt, 1200, start_share=0.1) + shorten("".join(rest), 1200)
            shown = shown.replace("\n", "\n  | ")
            say(f"An episode of step {step}, with reward {episode['reward']:g}:\n  | {shown}")

    def _warn(self, row: Row) -> None:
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


def scores_by_set(row: Row) -> dict[str, str]:
    """In words. Each value of an --eval-by column is a set of its own."""
    by_set = defaultdict(list)
    for key, value in row.items():
        if key.startswith("eval/") and value is not None:
            name, _, part = key.removeprefix("eval/").rpartition("/")
            by_set[name].append(f"{part} {value:.3g}")
    return {name: ", ".join(shown) for name, shown in by_set.items()}

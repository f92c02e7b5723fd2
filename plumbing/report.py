"""What a run shows: its metrics, logs, progress, warnings, curves and model card."""

import json
import math
import textwrap
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from itertools import chain, groupby
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from tqdm import tqdm

from plumbing import process, ranks, run_folder
from plumbing.messages import UserError, printable, say, shorten
from plumbing.protocols import Episode, Groups, Settings, extras
from plumbing.run_folder import RunFolder, read_config

SHOW_EVERY = 10  # steps between episodes on the terminal
REDRAW_SECONDS = 30
TIED_STEPS = 5  # in a row, until a warning
LARGE_GAP = 0.05
NO_UPDATE = ("sample", "eval")  # the phases in which the trainer holds the last finished step
USAGE = """from transformers import pipeline
model = pipeline("text-generation", {folder!r})  # this folder, or its id on the hub
prompt = {prompt!r}
print(model(prompt, add_special_tokens=False, max_new_tokens={tokens})[0]["generated_text"])"""


def part_means(episodes: Sequence[Episode]) -> dict[str, float]:
    """Each part's mean over the episodes that report it."""
    names = dict.fromkeys(name for episode in episodes for name in episode.parts)
    return {name: fmean(e.parts[name] for e in episodes if name in e.parts) for name in names}


def _overall(episodes: Sequence[Episode]) -> dict[str, float]:
    process.check_alive(sum(sum(episode.logprobs) for episode in episodes))
    return {
        "reward": fmean(episode.reward for episode in episodes),
        "reply_tokens": fmean(sum(episode.lengths) for episode in episodes),
        "truncated_frac": fmean(episode.truncated for episode in episodes),
    }


def eval_metrics(name: str, groups: Groups, by: Sequence[str] = ()) -> dict[str, float]:
    """A set's means, and its reward and parts for each value of the columns in `by`."""
    episodes = [episode for group in groups for episode in group]
    means = part_means(episodes) | _overall(episodes)
    for column in by:
        cells = defaultdict(list)
        for episode in episodes:
            if episode.problem.get(column) is not None:
                cells[f"{column}={episode.problem[column]}".replace("/", "∕")].append(episode)
        for cell, some in sorted(cells.items()):
            found = part_means(some) | {"reward": fmean(episode.reward for episode in some)}
            means |= {f"{cell}/{part}": value for part, value in found.items()}
    return {f"eval/{name}/{key}": value for key, value in means.items()}


def episode_metrics(groups: Groups) -> dict[str, float]:
    episodes = [episode for group in groups for episode in group]
    # The mean of -logp over sampled tokens estimates the entropy. Unlike the policy's exact one,
    # it covers the tied groups that training skips, which is where a collapse shows.
    surprise = -sum(sum(episode.logprobs) for episode in episodes)
    return {
        **_overall(episodes),
        **{f"reward/{name}": mean for name, mean in part_means(episodes).items()},
        "entropy": surprise / sum(sum(episode.lengths) for episode in episodes),
        "tied_frac": fmean(not any(np.asarray(e.advantage).any() for e in g) for g in groups),
    }


def update_metrics(totals: Mapping[str, float], norms: Sequence[float]) -> dict[str, float]:
    """Means over the tokens trained on, from the loss's sums and each update's gradient norm."""
    sums = {"kl": 0.0, "clip_frac": 0.0, "logprob_gap": 0.0, **totals}
    tokens, fresh = sums.pop("tokens", 0), sums.pop("fresh_tokens", None)
    process.check_alive(sums["logprob_gap"] + sums["kl"])
    means = {name: total / max(1, tokens) for name, total in sums.items()}
    if fresh:  # an older group differs from the policy by more than rounding
        means["logprob_gap"] = sums["logprob_gap"] / fresh
    elif fresh == 0:
        del means["logprob_gap"]
    finite = [norm for norm in norms if math.isfinite(norm)]
    return means | {
        "trained_tokens": tokens // max(1, len(norms)),
        "grad_norm": fmean(finite or [0.0]),
        "skipped_updates": len(norms) - len(finite),
    }


def check_wandb() -> None:
    if not process.version("wandb"):
        raise UserError("--wandb needs Weights & Biases: run `pip install wandb`.")
    import wandb

    try:
        if ranks.is_first():
            wandb.login()
    except wandb.Error as error:
        remedy = "Run `wandb login`, or set WANDB_MODE=offline."
        raise UserError(f"Cannot log in to Weights & Biases ({error}). {remedy}") from error


def _start_wandb(project: str, folder: RunFolder) -> Any:
    import wandb

    kept, config = folder.path / "wandb/id", read_config(folder.path)
    same = kept.read_text() if folder.step and kept.exists() else None
    where: dict[str, Any] = {"dir": folder.path, "name": folder.path.resolve().name}
    run = wandb.init(project=project, id=same, resume="allow", config=config, **where)
    run_folder.write(kept, run.id.encode())
    run.define_metric("*", step_metric="step")  # its own count cannot go back to a checkpoint
    return run


def write_model_card(cfg: Settings, run: Path) -> None:
    rows = [lines for lines in map(_evaluations, run_folder.read_metrics(run)) if lines]
    with (run / "episodes.jsonl").open() as episodes:
        prompt = json.loads(episodes.readline() or "{}").get("turns", [])[:1]
    example = prompt[0] if prompt else "YOUR PROMPT, IN THE CHAT TEMPLATE"
    usage = USAGE.format(folder=str(run / "model"), prompt=example, tokens=cfg.max_tokens)
    settings = asdict(cfg) | {"changed_on_resume": read_config(run)["changes"]}
    card = "---\nlibrary_name: transformers\npipeline_tag: text-generation\ntags: [grpo]\n"
    card += "" if Path(cfg.model).is_dir() else f"base_model: {json.dumps(cfg.model)}\n"
    card += "---\n# Trained with nano-grpo\n"
    for title, lines in {
        "Results on problems that training never saw": chain(*rows[:1], *rows[1:][-1:]),
        "How to prompt it: keep the wording of this prompt, shown in its chat template": prompt,
        "How to load it and run that prompt": [usage],
        "Settings": [f"{name} = {value!r}" for name, value in settings.items()],
    }.items():
        text = printable("\n".join(lines)) or "None was logged."
        card += f"\n## {title}\n\n{textwrap.indent(text, '    ')}\n"  # so it is never Markdown
    run_folder.write(run / "model/README.md", card.encode())


def _evaluations(row: Mapping[str, Any]) -> list[str]:
    sets = defaultdict(list)
    for key, value in row.items():
        if key.startswith("eval/"):
            name, _, part = key.removeprefix("eval/").rpartition("/")
            sets[name].append(f"{part} {value:.3g}")
    return [f"Evaluation on {name} at step {row['step']}: {', '.join(sets[name])}" for name in sets]


def draw_curves(run: Path) -> None:
    from plumbing import figures

    run_folder.write(run / "curves.png", figures.curves(run_folder.read_metrics(run)))


class Report(AbstractContextManager["Report"]):
    def __init__(
        self, cfg: Settings, folder: RunFolder, decode: Callable[[list[int]], str]
    ) -> None:
        self._cfg, self._folder, self._decode = cfg, folder, decode
        self._seconds: dict[str, float] = defaultdict(float)
        self._step_began: float | None = None
        self._began = self._drawn = time.monotonic()
        self._tied_steps, self._gap = 0, 0.0
        hidden = None if ranks.is_first() else True  # None: unless there is a terminal
        self._bar = tqdm(total=cfg.steps, initial=folder.step, unit="step", disable=hidden)
        project = extras(cfg).wandb
        self._wandb = _start_wandb(project, folder) if project and ranks.is_first() else None
        self._phase = ""  # the one that has begun and not ended

    def __exit__(self, failure: type | None, *_: object) -> None:
        self._bar.close()
        # A save takes every rank, and the others do not know of one rank's exception.
        whole = self._phase in NO_UPDATE and failure is not process.DeadPolicy
        agreed = failure is process.Stopped or (whole and ranks.count() == 1)
        if (unsaved := self._folder.unsaved) and agreed:
            self._folder.save_checkpoint(*unsaved)
            say(f"Saved step {unsaved[0]}. Continue with --resume.")
        if ranks.is_first() and failure in (None, process.Stopped):
            draw_curves(self._folder.path)
        if ranks.is_first() and not failure and (self._folder.path / "model").exists():
            write_model_card(self._cfg, self._folder.path)
        if self._wandb:
            self._wandb.finish(exit_code=1 if failure else 0)

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        began, self._phase = time.monotonic(), phase
        self._step_began = self._step_began or began
        if phase == "train":
            self._folder.unsaved = None
        with process.interruptible() if phase in NO_UPDATE else nullcontext():
            yield
        self._seconds[phase] += time.monotonic() - began
        self._phase = ""

    def log(self, step: int, metrics: Mapping[str, float], groups: Groups = ()) -> None:
        row = {"step": step, **(episode_metrics(groups) if groups else {}), **metrics}
        if self._step_began:
            elapsed = time.monotonic() - self._step_began
            self._seconds["step"] = elapsed - self._seconds.get("eval", 0)
            row |= {f"seconds/{phase}": round(s, 3) for phase, s in self._seconds.items()}
        self._seconds.clear()
        self._step_began = None
        if not ranks.is_first():
            return

        self._folder.append("metrics.jsonl", [row])
        self._folder.append("episodes.jsonl", self._episode_rows(step, groups))
        if self._wandb:
            self._wandb.log(row)
        if groups:
            self._show_step(row, groups)
            self._warn(row)
        else:  # the first evaluation says nothing of how long a step takes
            self._began = time.monotonic()
            self._bar.reset()
        for line in _evaluations(row):
            say(line)
        if time.monotonic() - self._drawn > REDRAW_SECONDS:
            draw_curves(self._folder.path)
            self._drawn = time.monotonic()

    def _episode_rows(self, step: int, groups: Groups) -> Iterator[dict[str, Any]]:
        for number, group in enumerate(groups[: extras(self._cfg).log_groups]):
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

    def _show_step(self, row: Mapping[str, Any], groups: Groups) -> None:
        step, steps = row["step"], self._cfg.steps
        correct = f", correct {row['reward/correct']:.0%}" if "reward/correct" in row else ""
        status = f"reward {row['reward']:.3f}{correct}, tied {row['tied_frac']:.0%}"
        status += f", reply {row['reply_tokens']:.0f} tokens"
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update()
        if self._bar.disable:  # a log file gets a line a step
            left = (time.monotonic() - self._began) / (step - self._folder.step) * (steps - step)
            say(f"Step {step}/{steps}: {status}, {tqdm.format_interval(left)} left")
        if step == 1 or step % SHOW_EVERY == 0:
            episode = groups[0][0]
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

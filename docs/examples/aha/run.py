"""From random weights to a model that searches, on a CPU and with no download: `make aha`.

1. A model of half a million weights learns from demonstrations that try, check, and mostly give up.
2. nano_grpo.py trains it on other puzzles, with Countdown's own reward, and it stops giving up.

So the demonstrations hold the behaviour, and RL makes it usual. Run the command again to continue.
Any flag that is not listed here goes to nano_grpo.py, as in --seed 1 --out runs/aha-1. Runs in one
folder share a warm start, which is kept beside them in .aha/.
"""

import argparse
import json
import sys
import tomllib
from dataclasses import replace
from functools import partial
from pathlib import Path
from textwrap import indent
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[3]))

from plumbing.training import process

process.prepare_libraries()  # before transformers is imported
# ruff: noqa: E402

import torch
import transformers
from filelock import FileLock

import countdown_task
import nano_grpo as grpo
from docs.examples import sft, small_model
from docs.examples.aha import puzzles
from plumbing.messages import UserError, say
from plumbing.preflight import settings
from plumbing.storage.stored import StoredRun, read_log
from plumbing.training import exits, files, models

HERE = Path(__file__).resolve().parent
MOST_LOOKED_AT = 30  # held-out puzzles, for one to show


def jsonl(rows: list[Any]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


class WarmStart:
    """The trainer's --data and --model. Each part is written whole or not at all, and only once."""

    def __init__(self, runs: Path, control: bool, seed: int) -> None:
        problems, shown = puzzles.split()
        chats = puzzles.demonstrations(shown, control, seed)
        self._flags = ["--recipe", str(HERE / "warm.toml"), "--seed", str(seed)]
        self._problems = jsonl(problems)
        # sft.py counts a repeated row once, which would make the long chats too common.
        self._demos = jsonl([{"draw": n, "messages": chat} for n, chat in enumerate(chats)])

        # The name follows from what goes in, so an edit to the puzzles or the recipe takes effect.
        recipe = tomllib.loads((HERE / "warm.toml").read_text())
        digest = files.digest_of(self._problems + self._demos + jsonl([recipe, puzzles.ALONE]))
        name = f"{'control' if control else 'search'}-{digest[:8]}"
        self.folder = runs / ".aha" / name  # hidden, so that runs/* holds only runs
        self.data, self.model = self.folder / "problems.jsonl", self.folder / "warm"
        self.untrained = self.folder / "random"

    def make(self, trained: bool) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            message = f"Cannot make {self.folder}: {error.strerror}. Choose another --out."
            raise UserError(message) from error
        demos, unfinished = self.folder / "demos.jsonl", self.folder / "unfinished"
        with FileLock(self.folder / ".lock"):  # of two runs that start together, one waits
            files.write(self.data, self._problems)
            files.write(demos, self._demos)
            if not self.untrained.exists():
                build = partial(small_model.main, demos, alone=puzzles.ALONE)
                sft.write_whole(self.untrained, build)
            if trained and not self.model.exists():
                say("The warm start, which takes a few minutes, and is kept for later runs:")
                places = ["--model", str(self.untrained), "--out", str(self.model)]
                cfg = settings.parse(grpo.Config, [*self._flags, *places])
                sft.train(str(demos), cfg, keep_in=unfinished)
                files.remove(unfinished)


def attempt(model: Any, chat: grpo.Chat, puzzle: puzzles.Puzzle, cfg: grpo.Config) -> str:
    """One reply, at a temperature of 1."""
    prompt, prefill = chat.prompt(countdown_task.build_prompt(puzzle))
    tokens = model.generate(
        torch.tensor([prompt]), max_new_tokens=cfg.max_tokens, do_sample=True, top_k=0
    )
    return prefill + chat.tokenizer.decode(tokens[0, len(prompt) :], skip_special_tokens=True)


def show_change(cfg: grpo.Config) -> None:
    """The first and last evaluations, and a held-out puzzle that went from wrong to right."""
    run, chat = Path(cfg.out), grpo.Chat(models.tokenizer(cfg.model))
    scores = [row for row in read_log(run) if "eval/holdout/correct" in row]
    if not scores or cfg.task != "countdown":
        return
    task = grpo.Task(cfg.task, cfg.task_args, cfg.max_turns, cfg.reward_timeout)
    held_out = StoredRun(run).data(cfg, task, chat).eval_sets["holdout"]
    say("")
    for row in (scores[0], scores[-1]):
        correct, tokens = row["eval/holdout/correct"], row["eval/holdout/reply_tokens"]
        say(f"At step {row['step']}: {correct:.0%} of held-out puzzles, in {tokens:.0f} tokens.")

    load = transformers.AutoModelForCausalLM.from_pretrained
    start, end = load(cfg.model), load(run / "model")
    torch.manual_seed(cfg.seed)
    for puzzle in held_out[:MOST_LOOKED_AT]:
        before, after = attempt(start, chat, puzzle, cfg), attempt(end, chat, puzzle, cfg)
        was, now = (countdown_task.reward(puzzle, [reply])["correct"] for reply in (before, after))
        if now > was:
            say("\nThe first held-out puzzle that goes from wrong to right, in one reply of each:")
            break
    else:
        say("\nNone that we looked at goes from wrong to right. This is the last:")
    say(f"Make {puzzle['target']} from {puzzle['nums']}.")
    say(f"\nBefore\n{indent(before, '  ')}\n\nAfter\n{indent(after, '  ')}")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--control", action="store_true", help="no demonstration tries twice")
    parser.add_argument("--warm-seed", type=int, default=0, help="draws other demonstrations")
    parser.add_argument("--out", help="the run's folder: by default runs/aha, or runs/aha-control")
    own, given = parser.parse_known_args(argv)
    out = own.out or ("runs/aha-control" if own.control else "runs/aha")
    transformers.logging.disable_progress_bar()

    with exits.clean_exit():
        warm = WarmStart(Path(out).parent, own.control, own.warm_seed)
        flags = ["--recipe", HERE / "grpo.toml", "--data", warm.data, "--model", warm.model]
        flags += ["--out", out, "--resume", *given]
        cfg = settings.parse(grpo.Config, list(map(str, flags)))  # refuses a bad flag at once
        is_used = cfg.model == str(warm.model)
        warm.make(trained=is_used and not cfg.dry_run)
        if is_used and not warm.model.exists():  # a dry run needs only its shape and tokenizer
            cfg = replace(cfg, model=str(warm.untrained))
        grpo.run(cfg)
        if not cfg.dry_run:
            show_change(cfg)


if __name__ == "__main__":
    main(sys.argv[1:])

"""From random weights to a model that searches, on a CPU and with no download: `make aha`.

1. A model of half a million weights learns from demonstrations that try, check, and mostly give up.
2. nano_grpo.py trains it on other puzzles, with Countdown's own reward, and it stops giving up.

So the demonstrations hold the behaviour, and RL makes it usual. Run the command again to continue.
Any flag that is not listed here goes to nano_grpo.py, as in --seed 1 --out runs/aha-1. Runs in one
folder share a warm start, which is kept beside them in .aha/.
"""

import argparse
import json
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from textwrap import indent
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[3]))

from plumbing.training import exits, files, process

process.prepare_libraries()  # before transformers is imported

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
from plumbing.training import models

HERE = Path(__file__).resolve().parent
MOST_LOOKED_AT = 30  # held-out puzzles, for one to show


def jsonl(rows: list[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def warm_start(runs: Path, control: bool, cfg: grpo.Config, train: bool) -> tuple[Path, Path]:
    """Make whatever is still missing. -> the trainer's --data and --model."""
    problems, shown = puzzles.split()
    chats = puzzles.demonstrations(shown, control, cfg.seed)
    demos = jsonl([{"id": n, "messages": chat} for n, chat in enumerate(chats)])  # ids keep repeats
    # The name follows from what goes in, so an edit to the puzzles or the recipe takes effect.
    inputs = jsonl(problems) + demos + puzzles.ALONE.encode() + (HERE / "warm.toml").read_bytes()
    name = f"{'control' if control else 'search'}-{cfg.steps}-{files.digest_of(inputs)[:8]}"
    folder = runs / ".aha" / name  # hidden, so that runs/* holds only runs
    data, demo_file = folder / "problems.jsonl", folder / "demos.jsonl"
    untrained, unfinished, warm = folder / "random", folder / "unfinished", folder / "warm"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make {folder}: {error.strerror}. Choose another --out.") from error

    with FileLock(folder / ".lock"):  # of two runs that start together, one waits for the other
        files.write(data, jsonl(problems))
        if warm.exists():
            return data, warm
        files.write(demo_file, demos)
        if not untrained.exists():
            sft.write_whole(untrained, partial(small_model.main, demo_file, alone=puzzles.ALONE))
        if not train:
            return data, untrained
        say(f"The warm start: {cfg.steps:,} steps on {len(chats):,} demonstrations.")
        cfg = replace(cfg, model=str(untrained), out=str(warm))
        sft.train(str(demo_file), cfg, keep_in=unfinished)
        shutil.rmtree(unfinished, ignore_errors=True)
    return data, warm


def attempt(model: Any, chat: grpo.Chat, puzzle: puzzles.Puzzle, cfg: grpo.Config) -> str:
    """One reply, at a temperature of 1."""
    prompt, prefill = chat.prompt(countdown_task.build_prompt(puzzle))
    tokens = model.generate(
        torch.tensor([prompt]), max_new_tokens=cfg.max_tokens, do_sample=True, top_k=0
    )
    return prefill + chat.tokenizer.decode(tokens[0, len(prompt) :], skip_special_tokens=True)


def show_change(cfg: grpo.Config) -> None:
    """The first and last evaluations, and the first held-out puzzle that went from wrong to right."""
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
            say("\nThe first of them that goes from wrong to right, with one reply of each model:")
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
    parser.add_argument("--warm-seed", default="0", help="draws and orders the demonstrations")
    parser.add_argument("--warm-steps", help="in place of warm.toml's")
    own, given = parser.parse_known_args(argv)
    transformers.logging.disable_progress_bar()

    warm_flags = ["--recipe", str(HERE / "warm.toml"), "--seed", own.warm_seed]
    warm_flags += ["--steps", own.warm_steps] if own.warm_steps else []
    out = "runs/aha-control" if own.control else "runs/aha"
    flags = ["--recipe", str(HERE / "grpo.toml"), "--out", out, "--resume", *given]
    with exits.clean_exit():
        cfg = settings.parse(grpo.Config, flags)  # a bad flag is refused before the warm start
        warm_cfg = settings.parse(grpo.Config, warm_flags)
        needed = not cfg.model and not cfg.dry_run
        data, model = warm_start(Path(cfg.out).parent, own.control, warm_cfg, train=needed)
        cfg = replace(cfg, model=cfg.model or str(model))
        cfg = replace(cfg, data=str(data)) if cfg.data == "PUZZLES" else cfg
        grpo.run(cfg)
        if not cfg.dry_run:
            show_change(cfg)


if __name__ == "__main__":
    main(sys.argv[1:])

"""Time each command from its start to its exit, on a usual input and on a much larger one.

It takes about 7 minutes on two cores, and trains the CPU recipe's model.
"""

import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tyro

from benchmarks import measure
from plumbing.training import logs
from plumbing.training.format import EPISODES, METRICS
from plumbing.training.modules import ROOT

TRAIN = "nano_grpo.py --recipe countdown-cpu"
# A name, its usual and its large command, and how often each is timed. {0} is a scratch folder.
COMMANDS = [
    ("--help", "nano_grpo.py --help", "", 3),
    ("a bad flag", "nano_grpo.py --stepz 3", "", 3),
    ("eval.py --help", "eval.py --help", "", 3),
    (
        "--dry-run: 1,000 and 490,000 rows",
        TRAIN + " --dry-run --data {0}/1000.jsonl",
        TRAIN + " --dry-run --data {0}/490000.jsonl",
        1,
    ),
    (
        "a step and two evaluations: 12 and 120 problems a step",
        TRAIN + " --steps 1 --out {0}/run",
        TRAIN + " --steps 1 --out {0}/large --prompts-per-step 120",
        1,
    ),
    (
        "eval.py --run --greedy: 72 and 720 problems",
        "eval.py --run {0}/run --greedy",
        "eval.py --run {0}/run --greedy --data {0}/1000.jsonl --limit 720",
        1,
    ),
    ("--resume for a step", TRAIN + " --steps 2 --out {0}/run --resume", "", 1),
    (
        "--compare: 3 and 30 runs of 300 steps",
        "eval.py --compare {0}/300/0? --out {0}/few",
        "eval.py --compare {0}/300/* {0}/more/* --out {0}/many",
        1,
    ),
    (
        "--episodes: 300 and 3,000 steps",
        "eval.py --episodes {0}/300/00",
        "eval.py --episodes {0}/3000/00",
        1,
    ),
]


def write_puzzles(path: Path, count: int) -> None:
    """Solvable ones of three or four numbers, like those of the real set."""
    rng, lines = random.Random(count), list[str]()
    while len(lines) < count:
        nums = [rng.randrange(1, 100) for _ in range(rng.choice([3, 4]))]
        target = nums[0]
        for number in nums[1:]:
            target = rng.choice([target + number, target - number, target * number])
        if 10 <= target <= 100:
            lines.append(json.dumps({"target": target, "nums": rng.sample(nums, len(nums))}))
    path.write_text("\n".join(lines))


def stretch(run: Path, folder: Path, steps: int, numbers: range) -> None:
    """Copies of a run whose logs repeat its first step. Each three are the seeds of one arm."""
    for number in numbers:
        copy = folder / f"{number:02d}"
        shutil.copytree(run, copy, ignore=shutil.ignore_patterns("checkpoints", "model", "evals"))
        config = json.loads((run / "config.json").read_text())
        config |= {"steps": steps, "seed": number % 3, "lr": 1e-5 * (1 + number // 3)}
        (copy / "config.json").write_text(json.dumps(config))
        for name in (METRICS, EPISODES):
            first = [row for row in logs.read(run / name) if row["step"] == 1]
            rows = [row | {"step": step} for step in range(1, steps + 1) for row in first]
            (copy / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def seconds(command: str, checkout: Path) -> float:
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    began = time.perf_counter()
    ended = subprocess.run(
        f"{sys.executable} {command}",
        shell=True,
        cwd=checkout,
        env=environment,
        capture_output=True,
    )
    if ended.returncode and b"--stepz" not in ended.stderr:
        sys.exit(f"{command} failed:\n{ended.stderr.decode()}")
    return time.perf_counter() - began


def main(checkout: Path = ROOT) -> None:
    """`checkout` is the copy of nano-grpo whose commands are timed, such as an earlier release."""
    print(measure.hardware())
    print(f"{'Seconds':58}{'usual':>8}{'large':>8}", flush=True)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for count in (1000, 490_000):
            write_puzzles(scratch / f"{count}.jsonl", count)
        seconds(f"{TRAIN} --dry-run", checkout)  # so that files are cached and compiled
        for title, usual, large, repeats in COMMANDS:
            if title.startswith("--compare"):
                stretch(scratch / "run", scratch / "300", 300, range(3))
                stretch(scratch / "run", scratch / "more", 300, range(3, 30))
                stretch(scratch / "run", scratch / "3000", 3000, range(1))
            row = f"{title:58}"
            for command in filter(None, [usual, large]):
                times = [seconds(command.format(scratch), checkout) for _ in range(repeats)]
                row += f"{statistics.median(times):8.1f}"
            print(row, flush=True)


if __name__ == "__main__":
    tyro.cli(main)

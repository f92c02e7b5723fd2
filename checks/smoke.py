"""Check an edited nano_grpo.py with no GPU: does a tiny model learn, and does a resume hold?

A first argument may name a copy of it, and the rest go to the trainer:
`python -m checks.smoke my_grpo.py --tied train`.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from checks.tiny import letter_flags
from plumbing.storage.stored import read_config, read_log
from plumbing.training import logs

ROOT = Path(__file__).parent.parent
ENOUGH_RISE, MOST_GAP = 0.2, 1e-3
STOP_AFTER, FAULT_AFTER = 3, 6  # early steps: once the task is learned, groups tie and hide much
DIFFERS = (
    "FAILED: the resume differs from an unbroken run, {how}. It was stopped after step {stop}, and "
    "failed after step {fault}. If one step hands something to the next, make it a field of "
    "TrainState, and change it before `end_step`. Both runs are in {folder}."
)


def steps_of(run: Path) -> list[dict[str, Any]]:
    """The rows of its log, less what a resume may change."""
    rows = [row for row in read_log(run) if row["step"]]
    return [{k: v for k, v in row.items() if not k.startswith("seconds/")} for row in rows]


def finish(command: list[str]) -> None:
    # Only errors are shown: the episodes of a random model are noise.
    if subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
        sys.exit("FAILED: the run stopped, for the reason above.")


def check_learning(run: Path) -> None:
    steps = steps_of(run)
    first, last = (fmean(row["reward"] for row in rows) for rows in (steps[:3], steps[-3:]))
    gap = max(row.get("logprob_gap", 0) for row in steps)
    rose, held = last - first >= ENOUGH_RISE, gap < MOST_GAP
    print(f"The reward {'rose' if rose else 'DID NOT RISE enough'}: {first:.3f} -> {last:.3f}.")
    print(f"The sync {'held' if held else 'DID NOT HOLD'}: the largest gap was {gap:.1e}.")
    if not (rose and held):
        sys.exit(f"FAILED: it takes a rise of {ENOUGH_RISE} and a gap under {MOST_GAP}.")


def run_with_two_breaks(command: list[str], run: Path) -> None:
    """Ctrl-C, then a reward that fails in mid-step, each followed by a resume."""
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    job, log = subprocess.Popen(command, **quiet), run / "metrics.jsonl"
    while job.poll() is None and not any(row["step"] >= STOP_AFTER for row in logs.read(log)):
        time.sleep(0.02)
    job.send_signal(signal.SIGINT)
    job.wait()
    fault = {"LETTER_TASK_FAILS": f"{FAULT_AFTER} {log}"}
    subprocess.run(command, env=os.environ | fault, **quiet)
    finish(command)


def check_resume(resumed: Path, whole: Path) -> None:
    if read_config(whole)["max_turns"] > 1:  # the timing of turns decides how vLLM rounds
        return print("The resume was not compared: with several turns, it is not exact.")
    message = partial(DIFFERS.format, stop=STOP_AFTER, fault=FAULT_AFTER, folder=whole.parent)
    for ours, theirs in zip(steps_of(resumed), steps_of(whole)):
        keys = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
        if keys:
            shown = ", ".join(f"{key} {ours.get(key)} for {theirs.get(key)}" for key in keys[:3])
            sys.exit(message(how=f"first at step {ours['step']}, in {shown}"))
    weights = [(run / "model/model.safetensors").read_bytes() for run in (resumed, whole)]
    if weights[0] != weights[1]:
        sys.exit(message(how="in its last weights"))
    print("The resume held: after a stop and after a fault, the run ended bit for bit the same.")


def main() -> None:
    if {"-h", "--help"} & set(sys.argv):
        return print(__doc__)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path])  # a copy may be anywhere
    trainer, more = str(ROOT / "nano_grpo.py"), sys.argv[1:]
    if more and not more[0].startswith("-"):
        trainer, *more = more
    if not Path(trainer).is_file():
        sys.exit(f"FAILED: there is no file {trainer}. Check TRAINER.")
    name = Path(trainer).name
    print(f"{name} will teach a tiny model to write letters, twice, in two minutes.", flush=True)
    scratch = Path(tempfile.mkdtemp(prefix="smoke-"))  # which stays if a check fails
    whole, resumed = scratch / "whole", scratch / "resumed"
    flags = [*letter_flags(scratch), "--steps", "20", *more, "--resume"]
    finish([sys.executable, trainer, *flags, "--out", str(whole)])
    check_learning(whole)
    run_with_two_breaks([sys.executable, trainer, *flags, "--out", str(resumed)], resumed)
    check_resume(resumed, whole)
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main()

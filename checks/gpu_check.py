"""Try a GPU before a long run, and print a report to paste into a bug. About 20 minutes.

First a small model takes a few steps with vLLM asleep in each update, and resumes with it awake.
Arguments go to that run, such as `--model DIR --lora-rank 32`. Then the largest Countdown recipe
that fits the card takes three steps each way, if it has room to stay awake.
With no GPU the first part runs, and what only a GPU can show is reported as not checked.
"""

import json
import multiprocessing
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import nano_grpo as grpo
from benchmarks import measure
from checks import shapes
from plumbing.preflight import memory, settings
from plumbing.preflight.memory import GIB
from plumbing.storage.stored import read_log
from plumbing.training import exits, process, tree

DEFAULTS = [
    *("--task", "countdown", "--data", "countdown-builtin", "--model", "Qwen/Qwen2.5-0.5B"),
    *("--max-tokens", "256", "--micro-batch-tokens", "4096", "--eval-every", "0"),
]
RECIPES = ("countdown", "countdown-24gb", "countdown-16gb")
MOST_GAP = 0.05
REAL_STEPS = 3  # Adam's state appears in the first, so vLLM may stay awake from the second on
CONTEXT = multiprocessing.get_context("spawn")  # a run needs a process of its own

Finding = tuple[bool | None, str]  # did it pass? None: it was not checked
Memory = dict[str, list[float]]


def used_gib() -> float:
    """By the driver's count, which includes vLLM's own allocator and any other process."""
    free, total = torch.cuda.mem_get_info() if process.has_gpu() else (0, 0)
    return (total - free) / GIB


def observed_run(flags: list[str], notes: Path) -> None:
    """Run the trainer, noting the memory in use before each sleep, after it, and after training."""
    seen: Memory = {"awake": [], "asleep": [], "trained": []}
    sample, update = grpo.Sampler.sample, grpo.Trainer.update

    def sample_and_note(*args: Any, **options: Any) -> Any:
        groups = sample(*args, **options)
        seen["awake"].append(used_gib())
        for group in groups:  # if every group tied, no weight would move for the sync to carry
            group[0].reward += 0.01
        return groups

    def update_and_note(*args: Any) -> Any:
        seen["asleep"].append(used_gib())
        metrics = update(*args)
        seen["trained"].append(used_gib())  # torch keeps its peak until vLLM wakes
        return metrics

    with (
        patch.object(grpo.Sampler, "sample", sample_and_note),
        patch.object(grpo.Trainer, "update", update_and_note),
    ):
        grpo.main(flags)
    notes.write_text(json.dumps(seen))


def run_in_a_new_process(flags: list[str], out: Path) -> Memory | None:
    """The memory that the run used, or None if it failed."""
    notes = out.with_suffix(".json")
    arguments = [*flags, "--out", str(out)], notes
    job = CONTEXT.Process(target=observed_run, args=arguments)
    job.start()
    job.join()
    return json.loads(notes.read_text()) if job.exitcode == 0 else None


def trained_steps(out: Path) -> list[dict[str, Any]]:
    return [row for row in read_log(out, "metrics.jsonl") if row["step"]]


def step_findings(rows: list[dict[str, Any]]) -> list[Finding]:
    phases = []
    for phase in ("sample", "train", "sync"):
        phases.append(f"{phase} {rows[-1].get(f'seconds/{phase}', 0):.1f} s")
    moved = all(row.get("grad_norm") and not row.get("skipped_updates") for row in rows)
    gap = max(row.get("logprob_gap", 0) for row in rows)
    return [
        (True, f"{len(rows)} steps, the last with {', '.join(phases)}"),
        (moved, "sync: the probe held, the weights moved, and the unfused ones arrived equal"),
        (gap < MOST_GAP, f"gap: at most {gap:.4f}, and {MOST_GAP} is the limit"),
    ]


def memory_findings(cfg: grpo.Config, seen: Memory) -> list[Finding]:
    if not process.has_gpu():
        return [(None, "sleep and memory: these need a GPU")]
    needs = memory.estimate(cfg, on_gpu=True)
    freed = seen["awake"][-1] - seen["asleep"][-1]
    held = (needs.weights + needs.cache) / GIB
    has_slept = freed > 0.8 * held
    text = f"freed {freed:.1f} GiB of an estimated {held:.1f}"
    found: list[Finding] = [(has_slept, f"sleep: {text}")]
    if needs.awake:
        found = [(not has_slept, f"awake: the last update {text}, and should have freed none")]
    peaks = {
        "sampling": (max(seen["awake"]), needs.sampling / GIB),
        "training": (max(seen["trained"]), needs.training / GIB),
    }
    for phase, (peak, estimate) in peaks.items():
        text = f"memory, {phase}: {peak:.1f} GiB, estimated {estimate:.1f}"
        found.append((peak < 1.1 * estimate, text))
    return found


def attention_finding() -> Finding:
    if not process.has_gpu():
        return None, "varlen attention: it needs a GPU"
    one_call = tree.best_attention("cuda", torch.bfloat16) is tree.varlen_attention
    return one_call, "attention: varlen_attn agrees with the loop"


def small_run(flags: list[str], out: Path) -> list[Finding]:
    asleep, awake = [*flags, "--sleep", "always"], [*flags, "--sleep", "never", "--resume"]
    cfg = settings.parse(grpo.Config, asleep)
    steps = 2 * cfg.steps_per_sample + 1  # so that trained weights are synced twice
    last = steps + 2 * cfg.steps_per_sample  # and twice more after the resume
    seen = run_in_a_new_process([*asleep, "--steps", str(steps)], out)
    if seen is None:
        return [(False, f"{steps} steps: the run stopped, for the reason above")]
    before = trained_steps(out)
    resumed = run_in_a_new_process([*awake, "--steps", str(last)], out)
    rows = trained_steps(out)
    followed = resumed is not None and rows[:steps] == before and rows[-1]["step"] == last
    syncs = [each[-1].get("seconds/sync", 0) for each in (before, rows)]
    return [
        *step_findings(rows),
        (followed, f"resume: step {steps + 1} followed step {steps}"),
        (followed, "time of a sync: {:.2f} s asleep, {:.2f} s awake".format(*syncs)),
        *memory_findings(cfg, seen),
    ]


def needs_of(recipe: str, scratch: Path) -> memory.Estimate:
    cfg = settings.parse(grpo.Config, ["--recipe", recipe, "--dry-run"])
    return memory.estimate(replace(cfg, model=shapes.weightless(cfg.model, scratch)), on_gpu=True)


def largest_recipe(scratch: Path) -> str | None:
    """The first of RECIPES that this card has room for."""
    for name in RECIPES:
        needs = needs_of(name, scratch)
        if needs.fits and needs.sampling <= (memory.FILLED + 0.01) * needs.card:
            return name
    return None


def real_run(flags: list[str], out: Path) -> list[Finding]:
    cfg = settings.parse(grpo.Config, flags)
    seen = run_in_a_new_process([*flags, "--steps", str(REAL_STEPS)], out)
    if seen is None:
        return [(False, f"{REAL_STEPS} steps: the run stopped, for the reason above")]
    rows = trained_steps(out)
    seconds = rows[-1]["seconds/step"]
    minutes = cfg.steps * seconds / 60
    pace = f"{seconds:.1f} s a step, so {cfg.steps} take {minutes:.0f} minutes"
    return [
        *step_findings(rows),
        *memory_findings(cfg, seen),
        (True, f"time: {pace}, without evaluations and saves"),
    ]


def all_findings(argv: Sequence[str], scratch: Path) -> dict[str, list[Finding]]:
    small = small_run([*DEFAULTS, *argv], scratch / "small")
    shutil.rmtree(scratch / "small", ignore_errors=True)
    recipe = largest_recipe(scratch) if process.has_gpu() else None
    report = {"A small model": small}
    if recipe is None:
        report[f"The recipe {RECIPES[0]}"] = [(None, "it needs a GPU of 16 GB or more")]
    elif not small[0][0]:
        report[f"The recipe {recipe}"] = [(None, "the small run stopped")]
    else:
        for sleep in ["always", "auto"] if needs_of(recipe, scratch).awake else ["always"]:
            flags = ["--recipe", recipe, "--sleep", sleep]
            report[" ".join(flags)] = real_run(flags, scratch / "real")
            shutil.rmtree(scratch / "real", ignore_errors=True)
    small.append(attention_finding())  # last, since it takes this process some of the GPU's memory
    return report


def main(argv: Sequence[str]) -> None:
    if {"-h", "--help"} & set(argv):
        return print(f"{__doc__}\nThe small run's defaults: {' '.join(DEFAULTS)}")
    with exits.clean_exit(), tempfile.TemporaryDirectory(dir=".") as scratch:
        report = all_findings(argv, Path(scratch).resolve())
    print(f"\n---- nano-grpo GPU check ----\n{measure.hardware()}")
    print(f"Arguments: {' '.join(argv) or 'none'}")
    words = {True: "ok", False: "FAILED", None: "not checked"}
    failed = False
    for heading, findings in report.items():
        print(f"{heading}:")
        for passed, text in findings:
            print(f"  {words[passed]:13}{text}")
            failed |= passed is False
    if failed:
        sys.exit(1)


if __name__ == "__main__":
    main(sys.argv[1:])

"""The names in a run's folder. docs/runs.md says what each holds."""

from pathlib import Path

METRICS, EPISODES = "metrics.jsonl", "episodes.jsonl"
PROBLEMS, PASS_RATES = "problems.jsonl.gz", "pass_rates.jsonl"
CHECKSUMS = "checksums.json"  # in a checkpoint, of its model's files


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:06d}"


def checkpoints(run: Path) -> dict[int, Path]:
    """By step, oldest first. A checkpoint gets its name only when it is whole."""
    names = [path.name.removeprefix("step-") for path in run.glob("checkpoints/step-??????*")]
    steps = sorted(int(name) for name in names if name.isdecimal())
    return {step: checkpoint_path(run, step) for step in steps}

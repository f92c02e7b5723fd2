"""The names in a run's folder, and reading its config and its logs."""

import json
from itertools import count
from pathlib import Path
from typing import Any

from plumbing.messages import UserError

FORMAT_VERSION = 2
NOT_SETTINGS = (
    "format_version versions ranks trainer commit defaults changes models code data_files"
).split()
METRICS, EPISODES = "metrics.jsonl", "episodes.jsonl"
PROBLEMS, PASS_RATES = "problems.jsonl.gz", "pass_rates.jsonl"
MIGRATED = "migrated"  # a folder that the migration adds


def _config_as_written(run: Path) -> dict[str, Any]:
    try:
        config = json.loads((run / "config.json").read_text(encoding="utf-8-sig"))
        version = int(config["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{run} is not a run's folder: no run wrote its config.json ({error}). Choose another."
        ) from error
    if version > FORMAT_VERSION:
        raise UserError(
            f"{run} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade nano-grpo."
        )
    return config


def needs_migration(run: Path) -> bool:
    return _config_as_written(run)["format_version"] < FORMAT_VERSION


def began_in_older_format(run: Path) -> bool:
    """Then its logs and its checkpoint may still be in that one."""
    return (run / MIGRATED).exists() or needs_migration(run)


def read_config(run: Path) -> dict[str, Any]:
    """Every setting of the run, beside the keys in NOT_SETTINGS."""
    config = _config_as_written(run)
    if needs_migration(run):
        from plumbing import migration

        return migration.current_config(config, run)
    return config


def read_log(run: Path, name: str = METRICS) -> list[dict[str, Any]]:
    """A log's rows. A last line that a kill cut short is left out."""
    path = run / name
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    try:
        rows = [json.loads(line) for line in lines if line.strip()]
    except ValueError as error:
        raise UserError(f"{path} has a line that is not JSON ({error}). Remove it.") from error
    if rows and began_in_older_format(run):
        from plumbing import migration

        return migration.current_log(rows, name, run)
    return rows


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:06d}"


def checkpoints(run: Path) -> dict[int, Path]:
    """By step, oldest first. A checkpoint gets its name only when it is whole."""
    names = [path.name.removeprefix("step-") for path in run.glob("checkpoints/step-??????*")]
    steps = sorted(int(name) for name in names if name.isdecimal())
    return {step: checkpoint_path(run, step) for step in steps}


def place_to_set_aside(run: Path) -> Path:
    """A folder that does not exist yet, for what a resume or a new model replaces."""
    places = (run / "replaced" / str(number) for number in count(1))
    return next(place for place in places if not place.exists())

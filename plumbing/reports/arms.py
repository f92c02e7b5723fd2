"""Read runs, and sort them into the *arms* of an ablation: runs that differ only by seed."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from plumbing.messages import UserError, shorten
from plumbing.preflight.effects import Effect, effect_of
from plumbing.reports.cells import as_number, as_text
from plumbing.storage.stored import NOT_SETTINGS, read_config, read_log
from plumbing.training import files
from plumbing.training.format import METRICS, PROBLEMS

NOT_TRAINING_CODE = ("until-step-", "eval.py", "plumbing/evaluation/", "plumbing/reports/")


class Run(NamedTuple):
    path: Path
    config: dict[str, Any]
    settings: dict[str, Any]  # those that decide what it learns
    log: pd.DataFrame  # by step, with NaN for what was not measured
    source: dict[str, bytes]  # the saved code that trained it

    @property
    def seed(self) -> int:
        return self.config["seed"]

    @property
    def last_step(self) -> int:
        return int(self.log.index[-1])

    @property
    def is_finished(self) -> bool:
        return self.last_step >= self.config["steps"]


Arm = list[Run]


def seed_count(arm: Arm) -> int:
    return len({run.seed for run in arm})


def _settings(config: Mapping[str, Any]) -> dict[str, Any]:
    settings = {}
    for name, value in config.items():
        if name not in ("seed", *NOT_SETTINGS) and effect_of(name) > Effect.LOG:
            settings[name] = value
    settings["trainer"] = config["trainer"]
    for change in reversed(config.get("changes", [])):
        name = change["name"]
        if name in settings and name != "steps":
            old, new = as_text(change["old"]), as_text(settings[name])
            settings[name] = f"{old} until step {change['step']} then {new}"
    return settings


def _source(folder: Path) -> dict[str, bytes]:
    found = {}
    for file in sorted(folder.rglob("*.py")):
        name = file.relative_to(folder).as_posix()
        if not name.startswith(NOT_TRAINING_CODE):
            found[name] = file.read_bytes()
    return found


def _read_run(path: Path) -> Run:
    if not (path / METRICS).exists():
        raise UserError("it is not a run's folder.")
    config, rows = read_config(path), read_log(path)
    if not any(row.get("step") for row in rows):
        raise UserError("it has not finished a step.")
    log = pd.DataFrame(rows).apply(as_number).groupby("step").last().astype(float)
    log = log[log.abs() < math.inf].dropna(axis="columns", how="all")
    return Run(path, config, _settings(config), log, _source(path / "source"))


def read_runs(paths: Sequence[str]) -> tuple[list[Run], list[str]]:
    """The runs among these paths, and a note on each other path."""
    runs, notes = {}, []
    for path in map(Path, paths):
        if not path.exists():
            raise UserError(f"{path} does not exist. Give --compare the folders of some runs.")
        try:
            runs[path.resolve()] = _read_run(path)
        except UserError as error:
            notes.append(f"Skipped {path}: {error}")
    if not runs:
        raise UserError(" ".join(["There is no run to compare.", *notes]))
    return list(runs.values()), notes


def _model_version(run: Run) -> str:
    version = run.config["models"].get(run.config["model"], {})
    return version.get("commit") or version.get("digest") or ""


def _model_name(run: Run, runs: Sequence[Run]) -> str:
    """With its version, if that name meant other weights in another run."""
    name = run.config["model"]
    versions = {_model_version(other) for other in runs if other.config["model"] == name}
    if len(versions - {""}) > 1:
        return f"{name}@{_model_version(run)[:8] or 'unknown'}"
    return name


def _differences(runs: Sequence[Run]) -> list[str]:
    """For each run, its value of every setting on which the runs disagree."""
    settings = [run.settings | {"model": _model_name(run, runs)} for run in runs]
    names: dict[str, None] = {}
    defaults: dict[str, Any] = {}
    for run in runs:
        names |= dict.fromkeys(run.settings)
        defaults |= run.config.get("defaults", {})

    found: list[list[str]] = [[] for _ in runs]
    for name in names:
        # A run from before a field was added behaved as its default does.
        values = [each.get(name, defaults.get(name, "(unset)")) for each in settings]
        if all(value == values[0] for value in values):
            continue
        for pairs, value in zip(found, values):
            spelling = values[values.index(value)]  # 0 and 0.0 are one value
            pairs.append(f"{name}={as_text(spelling)}")
    return [", ".join(pairs) for pairs in found]


def _versions(runs: Sequence[Run]) -> list[dict[str, bytes]]:
    """Each version of the code, once."""
    found = []
    for run in runs:
        if run.source not in found:
            found.append(run.source)
    return found


def _a_seed_repeats(runs: Sequence[Run]) -> bool:
    return len({run.seed for run in runs}) < len(runs)


def arms(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """By the settings in which each differs from the rest, in the order of their first runs."""
    labels, versions = _differences(runs), _versions(runs)
    found = defaultdict(list)
    for run, label in zip(runs, labels):
        alike = [other for other, its_label in zip(runs, labels) if its_label == label]
        # The same seed twice is no replication. If the code differs, that edit is the ablation.
        if _a_seed_repeats(alike) and len(_versions(alike)) > 1:
            version = f"source {versions.index(run.source) + 1}"
            label = f"{label}, {version}" if label else version
        found[label or "all runs"].append(run)
    return dict(found)


def _paths(runs: Sequence[Run]) -> str:
    return ", ".join(str(run.path) for run in runs)


def _note_on_source(runs: Sequence[Run]) -> str:
    versions = _versions(runs)
    names = sorted(set().union(*versions))
    edited = [name for name in names if len({version.get(name) for version in versions}) > 1]
    lists = []
    for number, version in enumerate(versions, 1):
        lists.append(f"source {number} in {_paths([r for r in runs if r.source == version])}")
    return f"The saved source differs, in {shorten(', '.join(edited), 200)}: {'; '.join(lists)}."


def notes_on(runs: Sequence[Run], by_label: Mapping[str, Arm]) -> Iterator[str]:
    """What a reader of the figure could not see in it."""
    if len(_versions(runs)) > 1:
        yield _note_on_source(runs)
    tasks = dict.fromkeys(run.config["task"] for run in runs)
    if len(tasks) > 1:
        yield f"These runs have different tasks, whose rewards may not compare: {', '.join(tasks)}."
    for run in runs:
        for change in run.config.get("changes", []):
            what = "{name} changed from {old} to {new}".format(**change)
            yield f"The run {run.path} resumed after step {change['step']} with {what}."
        if any(run.path.glob("source/until-step-*")):
            yield f"The source of {run.path} was edited when it resumed."
        if not run.is_finished:
            yield f"The run {run.path} stopped at step {run.last_step} of {run.config['steps']}."
    for label, arm in by_label.items():
        if _a_seed_repeats(arm):
            yield f"A seed repeats in {label}. Its runs are averaged, as one seed: {_paths(arm)}."
        if seed_count(arm) == 1:
            yield f"With one seed there is no interval for {label}. A difference may be luck."
        stored = [run.path / PROBLEMS for run in arm]
        if len({files.digest(path) for path in stored if path.exists()}) > 1:
            yield f"The runs of {label} did not all have the same problems: {_paths(arm)}."

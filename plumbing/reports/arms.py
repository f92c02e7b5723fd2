"""Read runs, and sort them into the *arms* of an ablation: runs that differ only by seed.

Labels and notes end up in papers, so only the terminal is told of paths and files.
"""

import gzip
import json
import math
import zlib
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from plumbing.messages import UserError, say, shorten
from plumbing.preflight.effects import Effect, effect_of
from plumbing.reports.public import is_public
from plumbing.reports.tables import as_text
from plumbing.storage.stored import NOT_SETTINGS, read_config, read_log
from plumbing.training import files
from plumbing.training.format import METRICS, PROBLEMS

NOT_TRAINING_CODE = ("until-step-", "eval.py", "plumbing/evaluation/", "plumbing/reports/")
NOT_FREE_TEXT = ("average", "tied", "loss", "dtype", "trainer")  # choices, and a script's bare name
UNSET = "(unset)"


def _code(folder: Path) -> dict[str, str]:
    """A digest of each file that takes part in training."""
    found = {}
    for file in sorted([*folder.rglob("*.py"), *folder.glob("plumbing/**/*.toml")]):
        name = file.relative_to(folder).as_posix()
        if not name.startswith(NOT_TRAINING_CODE):
            found[name] = files.digest(file)
    return found


def _edits(path: Path, changes: Sequence[Mapping[str, Any]]) -> dict[int, Any]:
    """The code that each resume replaced, by step. Earlier releases left it out of `changes`."""
    found = {change["step"]: change["old"] for change in changes if change["name"] == "code"}
    for folder in path.glob("source/until-step-??????"):
        found[int(folder.name.removeprefix("until-step-"))] = _code(folder)
    return {step: code for step, code in found.items() if step and code}


class Run:
    def __init__(self, path: Path) -> None:
        if not (path / METRICS).exists():
            raise UserError("it is not a run's folder.")
        config, rows = read_config(path), read_log(path)
        if not any(row.get("step") for row in rows):
            raise UserError("it has not finished a step.")
        log = pd.DataFrame(rows).apply(pd.to_numeric, errors="coerce").groupby("step").last()
        self.log = log[log.abs() < math.inf].dropna(axis="columns", how="all").astype(float)
        self.last_step = int(log.index[-1])
        self.is_finished = self.last_step >= config["steps"]

        self.path, self.config, self.seed = path, config, config["seed"]
        self.changes = config.get("changes", [])
        version = config["models"].get(config["model"], {})  # format 1 may have none
        self.commit, self.weights = version.get("commit"), version.get("digest")
        self.code, self.edits = _code(path / "source"), _edits(path, self.changes)


Arm = list[Run]


def seed_count(arm: Arm) -> int:
    return len({run.seed for run in arm})


def read_runs(paths: Sequence[str]) -> tuple[list[Run], list[str]]:
    """The runs among these paths, and a note if any run had to be left out."""
    runs, left_out = {}, 0
    for path in map(Path, paths):
        if not path.exists():
            raise UserError(f"{path} does not exist. Give --compare the folders of some runs.")
        try:
            runs[path.resolve()] = Run(path)
        except UserError as error:
            say(f"Skipped {path}: {error}")
            left_out += (path / METRICS).exists()
    if not runs:
        raise UserError("There is no run to compare.")
    notes = [f"Runs left out, as damaged or with no step: {left_out}."] if left_out else []
    return list(runs.values()), notes


def _differing(digests: Sequence[Mapping[str, str]]) -> list[str]:
    """The names that have several digests. To lack one, as old runs lack plumbing/, is no edit."""
    table = pd.DataFrame(digests)
    return [name for name in table if table[name].nunique() > 1]


def settings(run: Run) -> dict[str, Any]:
    """Those that decide what it learns, but the seed."""
    names = [name for name in run.config if name not in ("seed", *NOT_SETTINGS)]
    return {name: run.config[name] for name in [*names, "trainer"] if effect_of(name) > Effect.LOG}


def _is_shareable(name: str, value: Any) -> bool:
    """The model card's rule, for a setting that comes without its Config's types."""
    return name in NOT_FREE_TEXT or value in ("", UNSET) or is_public(name, value)


def _spellings(name: str, runs: Sequence[Run], values: Sequence[Any]) -> list[str]:
    """Each run's value of a setting, after any from before a resume. A private one is numbered."""
    hub_ids = [value for run, value in zip(runs, values) if name == "model" and run.commit]
    seen: list[Any] = []

    def spelled(value: Any) -> str:
        if value not in seen:  # 0 and 0.0 are one value
            seen.append(value)
        if value in hub_ids or _is_shareable(name, value):
            return as_text(seen[seen.index(value)])
        return f"#{seen.index(value) + 1}"

    texts = []
    for run, value in zip(runs, values):
        earlier = ""
        for change in run.changes:
            if change["name"] == name and name not in ("steps", "code"):
                earlier += f"{spelled(change['old'])} until step {change['step']} then "
        texts.append(earlier + spelled(value))
    return texts


def arms(runs: Sequence[Run]) -> dict[str, Arm]:
    """By the settings in which each differs from the rest, in the order of their first runs."""
    edited = _differing([run.code for run in runs])
    if edited:
        say(f"The runs' code differs in {shorten(', '.join(edited), 200)}.")
    retrained = _differing([{run.config["model"]: run.commit or run.weights} for run in runs])
    every = [settings(run) for run in runs]
    for run, each in zip(runs, every):
        each["code"] = {"files": [run.code.get(name) for name in edited], "edits": run.edits}
        if each["model"] in retrained:  # that name meant other weights in another run
            each["model"] += f"@{run.commit or run.weights or 'unknown':.8}"

    defaults = ChainMap(*(run.config.get("defaults", {}) for run in runs))
    differences = []
    for name in dict.fromkeys(chain(*every)):
        # A run from before a field was added behaved as its default does.
        values = [each.get(name, defaults.get(name, UNSET)) for each in every]
        texts = _spellings(name, runs, values)
        if len(set(texts)) > 1:
            differences.append([f"{name}={text}" for text in texts])

    found = defaultdict(list)
    for run, *pairs in zip(runs, *differences):
        found[", ".join(pairs) or "all runs"].append(run)
    for label, arm in found.items():
        say(f"{label}: {' '.join(str(run.path) for run in arm)}")
    return dict(found)


def _eval_sets(run: Run) -> dict[str, str]:
    """A digest of each, from its stored lines: to make the rows again may take the user's code."""
    sets = defaultdict(list)
    try:
        with gzip.open(run.path / PROBLEMS) as lines:
            for line in lines:
                if line.startswith(b'{"set": "'):  # a training row has null, and is passed over
                    row = json.loads(line)
                    sets[row["set"]].append(row.get("looks", "").encode() or line)
    except (OSError, EOFError, ValueError, zlib.error):  # format 1 stored none
        return {}
    return {name: files.digest_of(b"".join(sorted(rows))) for name, rows in sets.items()}


def _notes_on_run(run: Run, who: str) -> Iterator[str]:
    for change in run.changes:
        name, old, new = change["name"], change["old"], change["new"]
        values = f" from {old} to {new}" if _is_shareable(name, [old, new]) else ""
        if name != "code":
            yield f"{who} resumed after step {change['step']} with {name} changed{values}."
    for step in sorted(run.edits):
        yield f"{who} resumed after step {step} with edited code, so its reward may have changed."
    if not run.is_finished:
        yield f"{who} stopped at step {run.last_step} of {run.config['steps']}."


def notes_on(runs: Sequence[Run], by_label: Mapping[str, Arm]) -> Iterator[str]:
    """What a reader of the figure could not see in it."""
    if len({run.config["task"] for run in runs}) > 1 or _differing([run.code for run in runs]):
        yield "The arms differ in their task or their code, so their rewards may not compare."
    eval_sets = [_eval_sets(run) for run in runs if not run.log.filter(regex="^eval/").empty]
    for name in _differing(eval_sets):
        yield f"The runs have different problems in {name}, so its scores do not compare."
    if len(eval_sets) > 1 and not all(eval_sets):
        yield "Some runs stored no problems, and may have been evaluated on different ones."
    for label, arm in by_label.items():
        for run in arm:
            yield from _notes_on_run(run, f"Seed {run.seed} of {label}")
        if seed_count(arm) < len(arm):
            yield f"A seed repeats in {label}. Its runs are averaged, as one seed."
        stored = [run.path / PROBLEMS for run in arm]
        if len({files.digest(path) for path in stored if path.exists()}) > 1:
            yield f"In {label}, the runs did not all store the same problems."
    if min(map(seed_count, by_label.values())) == 1:
        yield "With one seed there is no interval, and a difference may be luck. Run more seeds."

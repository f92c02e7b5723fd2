"""One figure and one table for an ablation, from the runs' logs alone."""

import json
import math
import re
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from plumbing import figures, run_folder
from plumbing.data.identity import RULE, grouped
from plumbing.evaluation.exams import as_number, as_text
from plumbing.evaluation.results import claim
from plumbing.messages import UserError, choices, printable, say
from plumbing.protocols import Extras

# Besides the seed, these change where a run is kept and how it is watched, not what it learns.
IGNORED = {"seed", "out", "resume", "recipe", "gpu_gib", "reward_timeout", *run_folder.NOT_SETTINGS}
IGNORED |= {"wandb", "dry_run", "save_every", "eval_every", "eval_by", "log_groups"}
DIGITS = defaultdict(lambda: ".3g", {"Mean reward": ".3f", "Accuracy (%)": ".1f", "Tokens": ".1f"})
FILES = [f"comparison.{kind}" for kind in ("png", "pdf", "md", "csv")]
LEGEND = (
    "Values are the mean ± the standard deviation over seeds, at the last step that all of a "
    "row's runs reached. Training values are means over the last tenth of those steps."
)


class Run(NamedTuple):
    path: Path
    config: dict[str, Any]
    settings: dict[str, Any]  # those that decide what it learns
    log: pd.DataFrame  # by step
    source: dict[str, bytes]  # the saved files


Arms = Mapping[str, Sequence[Run]]


def read_runs(paths: Sequence[str]) -> tuple[list[Run], list[str]]:
    """The runs among these paths, and a note on each other path."""
    runs, notes = {}, []
    for path in map(Path, paths):
        if not path.exists():
            raise UserError(f"{path} does not exist. Give --compare the folders of some runs.")
        try:
            config, rows = run_folder.read_config(path), run_folder.read_metrics(path)
            if not any(row.get("step") for row in rows):
                raise UserError("it has not finished a step.")
        except UserError as error:
            reason = error if (path / "metrics.jsonl").exists() else "it is not a run's folder."
            notes.append(f"Skipped {path}: {reason}")
            continue
        log = pd.DataFrame(rows).apply(as_number).groupby("step").last()
        earlier = [each["old"] for each in config.get("changes", []) if each["name"] == "kl_coef"]
        if 0 in (config.get("kl_coef"), *earlier):  # with no reference, 0 is not a measurement
            log = log.replace({"kl": {0: math.nan}})
        settings = {name: value for name, value in config.items() if name not in IGNORED}
        settings["trainer"] = run_folder.saved_trainer(path).name
        for change in reversed(config.get("changes", [])):
            if (name := change["name"]) in settings and name != "steps":
                after = f"until step {change['step']} then {as_text(settings[name])}"
                settings[name] = f"{as_text(change['old'])} {after}"
        files = sorted(f for f in path.glob("source/**/*.py") if "/until-step-" not in str(f))
        source = {str(f.relative_to(path / "source")): f.read_bytes() for f in files}
        runs[path.resolve()] = Run(path, config, settings, log[log.abs() < math.inf], source)
    if not runs:
        raise UserError(" ".join(["There is no run to compare.", *notes]))
    return list(runs.values()), notes


def _seeds_repeat(runs: Sequence[Run]) -> bool:
    return len({run.config.get("seed") for run in runs}) < len(runs)


def _paths(runs: Sequence[Run]) -> str:
    return ", ".join(str(run.path) for run in runs)


def arms(runs: Sequence[Run]) -> Arms:
    """The runs that differ only by seed, by the settings in which they differ from the rest."""
    # A run from before a field was added behaved as its default does.
    defaults = [asdict(Extras()), *(run.config.get("defaults", {}) for run in runs)]
    lacking, labels = ChainMap(*json.loads(json.dumps(defaults))), defaultdict(list)
    for name in dict.fromkeys(name for run in runs for name in run.settings):
        values = [run.settings.get(name, lacking.get(name, "(unset)")) for run in runs]
        for run, value in zip(runs, values) if values.count(values[0]) < len(runs) else []:
            labels[run.path].append(f"{name}={as_text(values[values.index(value)])}")  # 0 is 0.0
    sources, found = list(dict.fromkeys(str(run.source) for run in runs)), defaultdict(list)
    for same in grouped(runs, lambda run: str(labels[run.path])):
        # The same seed twice is no replication. If the code differs, that edit is the ablation.
        edited = _seeds_repeat(same) and any(run.source != same[0].source for run in same)
        for run in same:
            edit = [f"source {sources.index(str(run.source)) + 1}"] if edited else []
            found[", ".join(labels[run.path] + edit) or "all runs"].append(run)
    return found


def caveats(runs: Sequence[Run], by_label: Arms) -> Iterator[str]:
    """What a reader of the figure could not see in it."""
    if len(versions := grouped(runs, lambda run: str(run.source))) > 1:
        names = sorted({name for run in runs for name in run.source})
        edited = [name for name in names if len({run.source.get(name) for run in runs}) > 1]
        lists = (f"source {n} in {_paths(same)}" for n, same in enumerate(versions, 1))
        yield f"The saved source differs, in {', '.join(edited)}: {'; '.join(lists)}."
    if len(tasks := dict.fromkeys(str(run.config.get("task")) for run in runs)) > 1:
        yield f"These runs have different tasks, whose rewards may not compare: {', '.join(tasks)}."
    for run in runs:
        for change in run.config.get("changes", []):
            what = "{step} with {name} changed from {old} to {new}".format(**change)
            yield f"{run.path} resumed after step {what}."
        if any(run.path.glob("source/until-step-*")):
            yield f"The source of {run.path} was edited when it resumed."
        if (step := run.log.index[-1]) < run.config.get("steps", 0):
            yield f"{run.path} is unfinished, at step {step} of {run.config['steps']}."
    for label, arm in by_label.items():
        if _seeds_repeat(arm):
            yield f"A seed repeats in {label}, so its spread reads low: {_paths(arm)}."
        marks = {run.config.get("problems", "") for run in arm}
        if len(marks) > len({mark.startswith(RULE) for mark in marks}):  # two rules do not compare
            yield f"The runs of {label} did not all train on the same problems: {_paths(arm)}."


def _panels(runs: Sequence[Run], more: Sequence[str]) -> dict[str, figures.Panel]:
    """An empty panel for each key of metrics.jsonl to show."""
    keys = ["reward", *(key for run in runs for key in run.log.dropna(axis=1, how="all"))]
    found = {"reward": ("Training reward", "Mean reward")}
    for name in dict.fromkeys(key[5:].rpartition("/")[0] for key in keys if key[:5] == "eval/"):
        title = figures.set_title(name)
        if f"eval/{name}/correct" in keys:
            found[f"eval/{name}/correct"] = (f"{title} accuracy", "Accuracy (%)")
        else:
            found[f"eval/{name}/reward"] = (f"{title} reward", "Mean reward")
    found["reply_tokens"] = ("Reply length", "Tokens")
    found["entropy"] = ("Entropy", "Nats per token")
    found["kl"] = ("KL from the start model", "Nats per token")
    for key in more:
        if key not in keys:
            raise UserError(f"None of these runs logged {key}. {choices(key, sorted(set(keys)))}")
        found.setdefault(key, (key, ""))
    return {k: figures.Panel(*found[k], {}, k.startswith("eval/")) for k in found if k in keys}


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula. An apostrophe stops it."""
    return re.sub(r"^(?=\s*[-=+@])", "'", printable(cell)) if isinstance(cell, str) else cell


def compare(
    paths: Sequence[str], out: str, metrics: Sequence[str] = (), labels: Sequence[str] = ()
) -> None:
    runs, notes = read_runs(paths)
    by_label, panels = arms(runs), _panels(runs, metrics)
    if labels:
        if not len(labels) == len(set(labels)) == len(by_label):
            raise UserError(f"Give --labels its own name for each arm: {'; '.join(by_label)}.")
        notes += [f"{label}: {settings}." for label, settings in zip(labels, by_label)]
        by_label = dict(zip(labels, by_label.values()))
    window = max(1, max(run.log.index[-1] for run in runs) // 30)  # of the moving mean
    to_read, numbers = [], []  # two tables: in the second, every number has a cell of its own
    for label, arm in by_label.items():
        row = {"Settings": label, "Seeds": len(arm), "Step": min(r.log.index[-1] for r in arm)}
        to_read.append({**row})
        for key, panel in panels.items():
            scale, name = (100, f"{panel.title} (%)") if "%" in panel.axis else (1, panel.title)
            logged = {r.path: r.log[key].dropna() * scale for r in arm if key in r.log}
            seeds = pd.DataFrame(logged, dtype=float).dropna(axis=1, how="all")
            shared = seeds.dropna()  # the mean would jump where a seed dropped out of it
            if panel.marked and (last := shared.index.max()) < row["Step"]:
                notes.append(f"{label}: {key} is from step {last}, the last that all evaluated.")
            final = shared.tail(1 if panel.marked else max(1, len(shared) // 10)).mean()
            pair = pd.Series({f"{name} mean": final.mean(), f"{name} sd": final.std()})
            shown = (format(value, DIGITS[panel.axis]) for value in pair.dropna())
            to_read[-1][name] = " ± ".join(shown) or "n/a"
            row |= pair.to_dict()
            smooth = seeds.rolling(1 if panel.marked else window, 1).mean()[seeds.notna()]
            curve = figures.Curve(smooth.dropna().mean(axis=1), smooth)
            panel.curves[f"{label} ({len(arm)} seed{'s' * (len(arm) > 1)})"] = curve
        numbers.append(row | {"Runs": " ".join(str(run.path) for run in arm)})

    protocol = {"choice of runs": {str(run.path.resolve()): run.settings for run in runs}}
    folder, held = claim(out, Path("evals", "comparison"), protocol, FILES)
    notes = [LEGEND, *notes, *caveats(runs, by_label)]
    text = printable("\n\n".join([figures.markdown(to_read), "\n".join(notes)]))
    run_folder.write(folder / "comparison.md", f"{text}\n".encode())
    table = pd.DataFrame(numbers).map(_inert).rename(columns=_inert)
    table.to_csv(folder / "comparison.csv", index=False, float_format="%.6g")
    caption = "Lines: mean over seeds. Bands: lowest to highest seed. Dotted: seeds that ran on."
    caption += f" Training curves: moving mean of {window} steps." if window > 1 else ""
    caption += " KL is not measured when kl_coef=0." if "kl" in panels else ""
    figures.save(list(panels.values()), folder / "comparison", caption)
    held.release()
    say(f"{text}\n\nThe figure and the table are in {folder}.")

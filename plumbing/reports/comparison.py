"""The figure and the tables of an ablation, from the runs' logs alone."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from plumbing.data.identity import digest, spelled
from plumbing.messages import UserError, choices, say
from plumbing.reports import figures, tables
from plumbing.reports.arms import Arm, Run, arms, notes_on, read_runs, seed_count, settings
from plumbing.reports.folder import claim
from plumbing.reports.intervals import Estimate, difference
from plumbing.training import files

Row = dict[str, Any]

FILES = [f"comparison.{kind}" for kind in ("png", "pdf", "md", "tex", "csv")]
LEGEND = (
    "Values are the mean ± the standard deviation over seeds. Evaluations are those of the row's "
    "step, and training values are means over the last tenth of the steps up to it. A difference "
    "is from the first row, with a 95% interval over seeds. #1, #2 and so on number private values."
)


class Metric(NamedTuple):
    key: str  # in metrics.jsonl
    title: str
    axis: str = ""
    spec: str = ".3g"
    scale: int = 1  # 100 for per cent


def _metrics(runs: Sequence[Run], more: Sequence[str]) -> list[Metric]:
    logged = list(pd.concat(run.log for run in runs))
    found = [Metric("reward", "Training reward", "Mean reward", ".3f")]
    # Of an evaluation set we show the accuracy and pass@k or, if it has neither, the reward.
    for key in [key for key in logged if key.startswith("eval/")]:
        where, _, part = key.removeprefix("eval/").rpartition("/")
        name = figures.set_title(where)
        if part == "correct":
            found.append(Metric(key, f"{name} accuracy", "Accuracy (%)", ".1f", 100))
        elif part.startswith("pass@"):
            found.append(Metric(key, f"{name} {part}", f"{part} (%)", ".1f", 100))
        elif part == "reward" and f"eval/{where}/correct" not in logged:
            found.append(Metric(key, f"{name} reward", "Mean reward", ".3f"))
    found.append(Metric("reply_tokens", "Reply length", "Tokens", ".1f"))
    found.append(Metric("entropy", "Entropy", "Nats per token"))
    found.append(Metric("kl", "KL from the start model", "Nats per token"))

    by_key = {metric.key: metric for metric in found if metric.key in logged}
    for key in more:
        if key not in logged:
            raise UserError(f"None of these runs logged {key}. {choices(key, sorted(logged))}")
        by_key.setdefault(key, Metric(key, key))
    return list(by_key.values())


def _by_seed(arm: Arm, metric: Metric) -> pd.DataFrame:
    """A row for each step and a column for each seed, of those that measured it."""
    measured = [run for run in arm if metric.key in run.log]
    columns = [run.log[metric.key] for run in measured]
    if measured and metric.key.startswith("eval/") and metric.key.endswith("/correct"):
        # A task may give that part only on a win. So an evaluation without it had none.
        measured, reward = arm, metric.key.removesuffix("correct") + "reward"
        both = [run.log.reindex(columns=[metric.key, reward]).dropna(how="all") for run in arm]
        columns = [log[metric.key].fillna(0) for log in both]
    table = pd.DataFrame(columns, dtype=float)
    table = table.groupby(pd.Index([run.seed for run in measured])).mean()
    return metric.scale * table.T.dropna(how="all").sort_index()


def _reported_step(arm: Arm) -> int:
    """The last step that all its runs evaluated or, if only step 0 was, that all reached."""
    evaluated = [set(run.log.filter(regex="^eval/").dropna(how="all").index) for run in arm]
    last_evaluated = max(set.intersection(*evaluated), default=0)
    return int(last_evaluated) or min(run.last_step for run in arm)


def _final_values(arm: Arm, metric: Metric, step: int) -> pd.Series:
    table = _by_seed(arm, metric)
    span = 1 if metric.key.startswith("eval/") else max(1, step // 10)
    return table[table.index.isin(range(step - span + 1, step + 1))].mean().dropna()


def _row(label: str, arm: Arm, first: Arm, metric: Metric) -> tuple[Row, Row]:
    """An arm's result: in words for a table, and for the CSV, where each number has a cell."""
    step, seeds = _reported_step(arm), seed_count(arm)
    values = _final_values(arm, metric, step)
    text = f"{values.mean():{metric.spec}}" if len(values) else "n/a"
    if len(values) > 1:
        text += f" ± {values.std():{metric.spec}}"
    if 0 < len(values) < seeds:
        text += f" ({len(values)} of the seeds)"

    our_step, their_step = step, _reported_step(first)
    if not all(run.is_finished for run in arm + first):  # else more steps would read as a gain
        our_step = their_step = _reported_step(arm + first)
    when = f"{our_step}" if our_step == their_step else f"{our_step} against {their_step}"
    ours, theirs = _final_values(arm, metric, our_step), _final_values(first, metric, their_step)
    gain, kind, gain_text = Estimate(math.nan), "", ""
    if arm is not first and len(ours) and len(theirs):
        gain, kind = difference(ours, theirs)
        gain_text = gain.shown(metric.spec, signed=True)
        if not our_step == their_step == step == _reported_step(first):
            gain_text += f" at step {when}"

    heading = f"{metric.title} (%)" if metric.scale == 100 else metric.title
    start = {"Settings": label, "Seeds": seeds, "Step": step}
    numbers = {"mean": values.mean(), "sd": values.std(), "difference": gain.mean}
    numbers |= {"low": gain.low, "high": gain.high, "interval": kind}
    cells = {f"{heading} {name}": number for name, number in numbers.items()}
    in_words = start | {heading: text, "Difference": gain_text}
    return in_words, start | {"Step of the differences": when} | cells


def _panel(by_label: Mapping[str, Arm], metric: Metric, window: int) -> figures.Panel:
    curves, is_evaluation = {}, metric.key.startswith("eval/")
    for label, arm in by_label.items():
        seeds = _by_seed(arm, metric).dropna()  # the mean would jump where a seed dropped out
        if not is_evaluation:
            seeds = seeds.rolling(window, min_periods=1).mean()
        count = "1 seed" if seed_count(arm) == 1 else f"{seed_count(arm)} seeds"
        curves[f"{label} ({count})"] = seeds.assign(mean=seeds.mean(axis="columns"))
    return figures.Panel(metric.title, metric.axis, curves, marked=is_evaluation)


def compare(
    paths: Sequence[str], out: str, more_metrics: Sequence[str] = (), labels: Sequence[str] = ()
) -> None:
    runs, notes = read_runs(paths)
    by_label = arms(runs)
    if labels:
        if not len(labels) == len(set(labels)) == len(by_label):
            raise UserError(f"Give --labels its own name for each arm: {'; '.join(by_label)}.")
        notes += [f"The arm {label}: {ours}." for label, ours in zip(labels, by_label)]
        by_label = dict(zip(labels, by_label.values()))
    notes += notes_on(runs, by_label)
    metrics = _metrics(runs, more_metrics)

    first = next(iter(by_label.values()))
    page: tables.Page = []
    sheet: dict[str, Row] = {label: {} for label in by_label}
    for metric in metrics:  # a table each, so that it fits a paper's page
        table = []
        for label, arm in by_label.items():
            in_words, numbers = _row(label, arm, first, metric)
            table.append(in_words)
            sheet[label] |= numbers
        page.append(table)
    page += [LEGEND, *notes]

    window = max(1, max(map(_reported_step, by_label.values())) // 30)
    caption = "Lines: mean over seeds. Bands: lowest to highest seed."
    if window > 1:
        caption += f" Training curves: moving mean of {window} steps."
    panels = [_panel(by_label, metric, window) for metric in metrics]
    chosen = {str(run.path.resolve()): settings(run) for run in runs}
    protocol = {"choice of runs": digest(spelled(chosen))}  # this folder may be shared whole
    with claim(out, Path("evals", "comparison"), protocol, FILES) as folder:
        files.write(folder / "comparison.md", tables.markdown(page).encode())
        files.write(folder / "comparison.tex", tables.latex(page).encode())
        files.write(folder / "comparison.csv", tables.spreadsheet([*sheet.values()]).encode())
        figures.save(panels, [folder / "comparison.png", folder / "comparison.pdf"], caption)
    say(f"{tables.plain(page)}\nThe figure and the tables are in {folder}.")

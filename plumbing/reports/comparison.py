"""The figure and the tables of an ablation, from the runs' logs alone."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from plumbing.messages import UserError, choices, say
from plumbing.reports import figures, intervals, tables
from plumbing.reports.arms import Arm, Run, arms, notes_on, read_runs
from plumbing.reports.folder import claim
from plumbing.training import files

FILES = [f"comparison.{kind}" for kind in ("png", "pdf", "md", "tex", "csv")]
LEGEND = (
    "Values are the mean ± the standard deviation over seeds. Evaluations are those of the row's "
    "step, and training values are means over the last tenth of the steps up to it. A difference "
    "is from the first row, with a 95% interval over seeds."
)
ONE_SEED = "With one seed there is no interval, and a difference may be luck. Run more seeds."


class Metric(NamedTuple):
    key: str  # in metrics.jsonl
    title: str
    axis: str = ""
    spec: str = ".3g"
    scale: int = 1  # 100 for per cent

    @property
    def heading(self) -> str:
        return f"{self.title} (%)" if self.scale == 100 else self.title

    @property
    def is_evaluation(self) -> bool:
        return self.key.startswith("eval/")


class Cell(NamedTuple):
    """An arm's result on one metric."""

    values: pd.Series  # by seed, for the seeds that measured it
    difference: intervals.Estimate | None = None  # from the first arm
    interval: str = ""  # its kind, or why there is none


class Line(NamedTuple):
    """An arm's results."""

    label: str
    runs: Arm
    step: int  # of its values
    compared_at: str  # the step of its differences, or each arm's if they were to end apart
    cells: dict[Metric, Cell]

    def first_columns(self) -> dict[str, Any]:
        return {"Settings": self.label, "Seeds": _seed_count(self.runs), "Step": self.step}


# ---- What to compare -----------------------------------------------------------------------------


def _evaluation_metric(key: str, logged: Sequence[str]) -> Metric | None:
    """Of an evaluation set we show the accuracy and pass@k or, if it has neither, the reward."""
    where, _, part = key.removeprefix("eval/").rpartition("/")
    name = figures.set_title(where)
    if part == "correct":
        return Metric(key, f"{name} accuracy", "Accuracy (%)", ".1f", 100)
    if part.startswith("pass@"):
        return Metric(key, f"{name} {part}", f"{part} (%)", ".1f", 100)
    if part == "reward" and f"eval/{where}/correct" not in logged:
        return Metric(key, f"{name} reward", "Mean reward", ".3f")
    return None


def _metrics(runs: Sequence[Run], more: Sequence[str]) -> list[Metric]:
    logged = []
    for run in runs:
        logged += [key for key in run.log if key not in logged]
    found = [
        Metric("reward", "Training reward", "Mean reward", ".3f"),
        *(_evaluation_metric(key, logged) for key in logged if key.startswith("eval/")),
        Metric("reply_tokens", "Reply length", "Tokens", ".1f"),
        Metric("entropy", "Entropy", "Nats per token"),
        Metric("kl", "KL from the start model", "Nats per token"),
    ]
    by_key = {metric.key: metric for metric in found if metric and metric.key in logged}
    for key in more:
        if key not in logged:
            raise UserError(f"None of these runs logged {key}. {choices(key, sorted(logged))}")
        by_key.setdefault(key, Metric(key, key))
    return list(by_key.values())


# ---- The numbers ---------------------------------------------------------------------------------


def _seed_count(arm: Arm) -> int:
    return len({run.seed for run in arm})


def _by_seed(arm: Arm, metric: Metric) -> pd.DataFrame:
    """A row for each step and a column for each seed, of those that measured it."""
    measured = [run for run in arm if metric.key in run.log]
    table = pd.DataFrame([run.log[metric.key] for run in measured], dtype=float)
    table = table.groupby(pd.Index([run.seed for run in measured])).mean()
    return metric.scale * table.T.dropna(how="all").sort_index()


def _reported_step(arm: Arm) -> int:
    """The last step that all its runs evaluated or, if only step 0 was, that all reached."""
    evaluated = []
    for run in arm:
        evaluations = run.log.filter(regex="^eval/").dropna(how="all")
        evaluated.append(set(evaluations.index))
    last_evaluated = max(set.intersection(*evaluated), default=0)
    return int(last_evaluated) or min(run.last_step for run in arm)


def _final_values(arm: Arm, metric: Metric, step: int) -> pd.Series:
    table = _by_seed(arm, metric)
    span = 1 if metric.is_evaluation else max(1, step // 10)
    return table[table.index.isin(range(step - span + 1, step + 1))].mean().dropna()


def _line(label: str, arm: Arm, first: Arm, metrics: Sequence[Metric]) -> Line:
    step = _reported_step(arm)
    compared_step, first_step = step, _reported_step(first)
    if not all(run.is_finished for run in [*arm, *first]):  # else more steps would read as a gain
        compared_step = first_step = _reported_step([*arm, *first])

    cells = {}
    for metric in metrics:
        values = _final_values(arm, metric, step)
        ours = _final_values(arm, metric, compared_step)
        theirs = _final_values(first, metric, first_step)
        if arm is first or ours.empty or theirs.empty:
            cells[metric] = Cell(values)
        else:
            cells[metric] = Cell(values, *intervals.difference(ours, theirs))
    when = str(compared_step)
    if compared_step != first_step:
        when += f" against {first_step}"
    return Line(label, arm, step, when, cells)


# ---- The tables ----------------------------------------------------------------------------------


def _value_text(line: Line, metric: Metric) -> str:
    values = line.cells[metric].values
    if values.empty:
        return "n/a"
    text = f"{values.mean():{metric.spec}}"
    if len(values) > 1:
        text += f" ± {values.std():{metric.spec}}"
    if len(values) < _seed_count(line.runs):
        text += f" ({len(values)} of the seeds)"
    return text


def _difference_text(line: Line, metric: Metric) -> str:
    difference = line.cells[metric].difference
    return difference.shown(metric.spec, signed=True) if difference else "n/a"


def _overview(lines: Sequence[Line], metrics: Sequence[Metric]) -> tables.Page:
    """A table of values and one of differences, with a column for each metric."""
    values, differences = [], []
    for line in lines:
        values.append(line.first_columns() | {m.heading: _value_text(line, m) for m in metrics})
    for line in lines[1:]:
        kinds = dict.fromkeys(cell.interval for cell in line.cells.values() if cell.interval)
        row = {"Settings": line.label, "Interval": "; ".join(kinds), "Step": line.compared_at}
        differences.append(row | {m.heading: _difference_text(line, m) for m in metrics})
    if not differences:
        return [values]
    return [values, f"Differences from {lines[0].label}:", differences]


def _paper_table(lines: Sequence[Line], metric: Metric) -> tables.Table:
    """One metric alone, so that it fits a page."""
    rows = []
    for line in lines:
        row = line.first_columns() | {metric.heading: _value_text(line, metric)}
        if line is not lines[0]:
            row["Difference"] = _difference_text(line, metric)
            if not line.compared_at == str(line.step) == str(lines[0].step):
                row["Difference"] += f" at step {line.compared_at}"
        rows.append(row)
    return rows


def _numbers(line: Line) -> dict[str, Any]:
    """A row of the CSV, where every number has a cell of its own."""
    row = line.first_columns()
    for metric, (values, difference, interval) in line.cells.items():
        numbers = {"mean": values.mean(), "sd": values.std()}
        numbers |= zip(("difference", "low", "high"), difference or (None, None, None))
        for name, number in numbers.items():
            row[f"{metric.heading} {name}"] = "" if pd.isna(number) else number
        row[f"{metric.heading} interval"] = interval
    row["Step of the differences"] = line.compared_at
    return row | {"Runs": " ".join(str(run.path) for run in line.runs)}


# ---- The figure ----------------------------------------------------------------------------------


def _panel(lines: Sequence[Line], metric: Metric, window: int) -> figures.Panel:
    curves = {}
    for line in lines:
        seeds = _by_seed(line.runs, metric)
        if not metric.is_evaluation:
            seeds = seeds.rolling(window, min_periods=1).mean()[seeds.notna()]
        shared = seeds.dropna()  # the mean would jump where a seed dropped out of it
        count = _seed_count(line.runs)
        label = f"{line.label} (1 seed)" if count == 1 else f"{line.label} ({count} seeds)"
        curves[label] = figures.Curve(shared.mean(axis="columns"), seeds)
    return figures.Panel(metric.title, metric.axis, curves, marked=metric.is_evaluation)


def _draw(lines: Sequence[Line], metrics: Sequence[Metric], stem: Path) -> None:
    window = max(1, max(line.step for line in lines) // 30)
    caption = "Lines: mean over seeds. Bands: lowest to highest seed. Dotted: seeds that ran on."
    if window > 1:
        caption += f" Training curves: moving mean of {window} steps."
    figures.save([_panel(lines, metric, window) for metric in metrics], stem, caption)


def compare(
    paths: Sequence[str], out: str, more_metrics: Sequence[str] = (), labels: Sequence[str] = ()
) -> None:
    runs, notes = read_runs(paths)
    by_label = arms(runs)
    if labels:
        if not len(labels) == len(set(labels)) == len(by_label):
            raise UserError(f"Give --labels its own name for each arm: {'; '.join(by_label)}.")
        notes += [f"The arm {label}: {settings}." for label, settings in zip(labels, by_label)]
        by_label = dict(zip(labels, by_label.values()))
    notes += notes_on(runs, by_label)
    metrics = _metrics(runs, more_metrics)
    first = next(iter(by_label.values()))
    lines = [_line(label, arm, first, metrics) for label, arm in by_label.items()]

    legend = [LEGEND]
    if any(_seed_count(arm) == 1 for arm in by_label.values()):
        legend.append(ONE_SEED)
    page = [*_overview(lines, metrics), *legend, *notes]
    paper: tables.Page = [*(_paper_table(lines, metric) for metric in metrics), *legend]
    numbers = [_numbers(line) for line in lines]
    protocol = {"choice of runs": {str(run.path.resolve()): run.settings for run in runs}}
    with claim(out, Path("evals", "comparison"), protocol, FILES) as folder:
        files.write(folder / "comparison.md", tables.markdown(page).encode())
        files.write(folder / "comparison.tex", tables.latex(paper).encode())
        files.write(folder / "comparison.csv", tables.spreadsheet(numbers).encode())
        _draw(lines, metrics, folder / "comparison")
    say(f"{tables.plain(page)}\nThe figure and the tables are in {folder}.")

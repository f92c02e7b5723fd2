"""From scores to summary.json, its tables, and a run's curve."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, product
from pathlib import Path
from typing import Any

import pandas as pd

from plumbing.evaluation import columns
from plumbing.evaluation.exams import Exam
from plumbing.evaluation.options import Options
from plumbing.evaluation.published import TABLES, Published
from plumbing.evaluation.results import Scored, json_line, small
from plumbing.evaluation.scores import Scores, against, measure, turned
from plumbing.messages import say, shorten
from plumbing.reports import figures, tables
from plumbing.reports.intervals import Estimate
from plumbing.training import files

Record = dict[str, Any]  # one model's measures on one group of an exam's problems
Cells = dict[str, Estimate | None]  # of a published table

LEGEND = "Brackets hold 95% intervals over problems. Shares are in per cent."
NO_ACCURACY = (
    "This task has no accuracy, so only its reward is reported. For accuracy and pass@k, return a "
    "part named correct."
)


def _records(exam: Exam, scored: Scored, ks: Sequence[int]) -> Iterator[Record]:
    shares = ["accuracy"]
    if exam.samples > 1:
        shares += [f"pass@{k}" for k in sorted(set(ks or [exam.samples]))]
    start = next(iter(scored.values()))[exam.name]
    for group, positions in columns.groups(exam.problems, exam.by):
        for candidate, by_exam in scored.items():
            scores = by_exam[exam.name].iloc[positions]
            record: Record = {"model": candidate.name}
            if candidate.step is not None:
                record["step"] = candidate.step
            record |= {
                "set": exam.name,
                "group": group,
                "problems": len(positions),
                "too_long": len(exam.too_long.intersection(positions)),
                "samples": exam.samples,
                "temperature": exam.temperature,
            }
            names = [name for name in scores.columns.unique(0) if name != "solved"]
            if "solved" in scores:
                names = shares + names
            record |= {name: measure(scores, name) for name in names}
            if candidate.step:
                record |= against(start.iloc[positions], scores)
            yield record


def cells(table: Published, exams: Sequence[Exam], scores: Mapping[str, Scores]) -> Cells:
    problems = {exam.name: exam.problems for exam in exams}
    found = {}
    for cell, (name, pooled, conditions, *_) in table.cells.items():
        chosen = [scores[each].iloc[columns.where(problems[each], conditions)] for each in pooled]
        found[cell] = measure(pd.concat(chosen, ignore_index=True), name)
    return found


def _shown(found: Estimate | None, spec: str = ".1f", scale: int = 100, sign: bool = False) -> str:
    """By default, a share in per cent."""
    return found.shown(spec, scale, sign) if found else "n/a"


def _group_name(record: Record) -> str:
    pairs = [f"{name}={shorten(value, 40)}" for name, value in record["group"].items()]
    return ", ".join(pairs) or "all"


def _table_row(exam: Exam, record: Record) -> dict[str, Any]:
    row = {}
    if "step" in record:
        row["step"] = record["step"]
    if exam.by:
        row["group"] = _group_name(record)
    row["problems"] = record["problems"]
    if "accuracy" in record:
        row[f"avg@{exam.samples}" if exam.temperature else "greedy"] = _shown(record["accuracy"])
    row |= {name: _shown(record[name]) for name in record if name.startswith("pass@")}
    row["reward"] = _shown(record["reward"], ".3f", scale=1)
    row["tokens"] = _shown(record["reply_tokens"], ".0f", scale=1)
    row["truncated"] = _shown(record["truncated"])
    if "change" in record:
        row["change"] = _shown(record["change"], sign=True)
        row |= {"gained": record["gained"], "lost": record["lost"]}
    elif "reward_change" in record:
        row["reward change"] = _shown(record["reward_change"], ".3f", scale=1, sign=True)
    return row


def _exam_section(exam: Exam, records: Sequence[Record]) -> tables.Page:
    how = "greedy"
    if exam.temperature:
        how = f"temperature {exam.temperature:g}, top-p {exam.top_p:g}"
    heading = f"On {exam.name}: {exam.samples} per problem, {how}, at most {exam.max_tokens} tokens"
    return [heading, [_table_row(exam, record) for record in records if record["set"] == exam.name]]


def _published_figures(table: Published) -> dict[str, dict[str, float]]:
    """By model, then by cell."""
    found: dict[str, dict[str, float]] = {model: {} for model in table.models}
    for cell, (_name, _exams, _conditions, *values) in table.cells.items():
        for model, value in zip(table.models, values):
            found[model][cell] = value
    return found


def _side_by_side(table: Published, measured: Mapping[str, Cells]) -> tables.Table:
    published, rows = _published_figures(table), []
    for cell, (name, *_) in table.cells.items():
        spec, scale = (".0f", 1) if name == "reply_tokens" else (".1f", 100)
        ours = {model: _shown(found[cell], spec, scale) for model, found in measured.items()}
        theirs = {model: format(found[cell], spec) for model, found in published.items()}
        rows.append({"": cell} | ours | theirs)
    return rows


def _panel(records: Sequence[Record]) -> figures.Panel:
    """From one group's records, a step each."""
    first = records[0]
    names, scale, axis = ["reward"], 1, "Mean reward"
    if "accuracy" in first:
        names = [name for name in first if name.startswith(("accuracy", "pass@"))]
        scale, axis = 100, "Solved (%)"
    steps, curves = [record["step"] for record in records], {}
    for name in names:
        estimates = scale * pd.DataFrame([record[name] for record in records], steps, dtype=float)
        curves[name] = figures.Curve(estimates["mean"], estimates)
    title = f"{first['set']}: {_group_name(first)}"
    return figures.Panel(title, axis, curves, marked=True, scale=first["set"])


def _draw_curve(records: Sequence[Record], folder: Path) -> None:
    by_group = groupby(records, lambda record: (record["set"], record["group"]))
    panels = [_panel(list(same)) for _, same in by_group]
    figures.save(panels, folder / "curve", "Bars: 95% intervals over problems.")


def _gained_and_lost(exams: Sequence[Exam], scored: Scored) -> Iterator[dict[str, Any]]:
    start, *checkpoints = scored
    for checkpoint, exam in product(checkpoints, exams):
        changes = turned(scored[start][exam.name], scored[checkpoint][exam.name])
        for change, positions in changes.items():
            for position in map(int, positions):
                yield {
                    "step": checkpoint.step,
                    "set": exam.name,
                    "change": change,
                    "line": position + 1,
                    "problem": small(exam.problems[position]),
                }


def _for_json(values: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v._asdict() if isinstance(v, Estimate) else v for k, v in values.items()}


def report(
    options: Options,
    exams: Sequence[Exam],
    scored: Scored,
    protocol: Mapping[str, Any],
    notes: Sequence[str],
    folder: Path,
) -> None:
    records: list[Record] = []
    for exam in exams:
        records += _records(exam, scored, options.pass_at)
    has_accuracy = "accuracy" in records[0]
    if not has_accuracy:
        notes = [*notes, NO_ACCURACY]

    summary: dict[str, Any] = {"format_version": 1, "protocol": protocol, "notes": notes}
    summary["results"] = [_for_json(record) for record in records]
    page: list[str | tables.Table] = [f"Scores of {options.run or records[0]['model']}"]
    for exam in exams:
        page += _exam_section(exam, records)
    if options.table:
        table = TABLES[options.table]
        measured = {each.name: cells(table, exams, scores) for each, scores in scored.items()}
        summary["table"] = {
            "measured": {model: _for_json(found) for model, found in measured.items()},
            "published": _published_figures(table),
            "credit": table.credit,
        }
        page += [f"The {options.table} table", _side_by_side(table, measured), table.credit]
    page += [LEGEND, *notes]

    files.write(folder / "summary.json", json.dumps(summary, indent=2, default=str).encode())
    files.write(folder / "summary.md", tables.markdown(page).encode())
    closing = f"The results are in {folder}."
    if options.run:
        _draw_curve(records, folder)
    if options.run and has_accuracy:
        lines = [json_line(row) for row in _gained_and_lost(exams, scored)]
        files.write(folder / "gained-and-lost.jsonl", "".join(lines).encode())
        closing += " The problems gained and lost are in gained-and-lost.jsonl there."
    say(f"\n{tables.plain(page)}\n{closing}")

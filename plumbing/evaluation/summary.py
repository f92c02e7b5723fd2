"""From scores to summary.json, its tables, and a run's curve."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import groupby, product
from pathlib import Path
from typing import Any

import pandas as pd

from plumbing.evaluation import columns
from plumbing.evaluation.exams import Exam
from plumbing.evaluation.options import Options
from plumbing.evaluation.published import TABLES, Published
from plumbing.evaluation.results import Scored, small
from plumbing.evaluation.scores import Scores, against, measure, turned
from plumbing.messages import say, shorten
from plumbing.reports import figures, tables
from plumbing.reports.intervals import Estimate
from plumbing.training import files, logs, models

Record = dict[str, Any]  # one model's measures on one group of an exam's problems

LEGEND = "Brackets hold 95% intervals over problems. Shares are in per cent."
NO_ACCURACY = (
    "This task has no accuracy, so only its reward is reported. For accuracy and pass@k, return a "
    "part named correct."
)


def _records(exam: Exam, scored: Scored, ks: Sequence[int]) -> Iterator[Record]:
    start = next(iter(scored.values()))[exam.name]
    for group, positions in columns.groups(exam.problems, exam.by):
        for candidate, by_exam in scored.items():
            scores = by_exam[exam.name].iloc[positions]
            record: Record = {"model": candidate.name}
            if candidate.step is not None:
                record["step"] = candidate.step
            record |= {"set": exam.name, "group": group, "problems": len(positions)}
            record["too_long"] = len(exam.too_long.intersection(positions))
            record |= {"samples": exam.samples, "temperature": exam.temperature}
            names = list(scores.columns.unique(0))
            if "accuracy" in names and exam.samples > 1:
                names += [f"pass@{k}" for k in sorted(ks or [exam.samples])]
            record |= {name: measure(scores, name) for name in names}
            if candidate.step:
                record |= against(start.iloc[positions], scores)
            yield record


def cell(spec: list, exams: Sequence[Exam], scores: Mapping[str, Scores]) -> Estimate | None:
    """Our estimate for a cell of published.toml, or None if it has no problem."""
    name, pooled, conditions, *_published = spec
    chosen = []
    for exam in exams:
        if exam.name in pooled:
            chosen.append(scores[exam.name].iloc[columns.where(exam.problems, conditions)])
    return measure(pd.concat(chosen, ignore_index=True), name)


def _shown(found: Estimate | None, spec: str = ".1f", scale: int = 100, sign: bool = False) -> str:
    """By default, a share in per cent."""
    return found.shown(spec, scale, sign) if found else "n/a"


def _group_name(record: Record) -> str:
    pairs = [f"{name}={shorten(value, 40)}" for name, value in record["group"].items()]
    return ", ".join(pairs) or "all"


def _heading(exam: Exam) -> str:
    how = f"temperature {exam.temperature:g}, top-p {exam.top_p:g}"
    how = how if exam.temperature else "greedy"
    return f"On {exam.name}: {exam.samples} per problem, {how}, at most {exam.max_tokens} tokens"


def _table_row(exam: Exam, record: Record) -> dict[str, Any]:
    row = {"step": record["step"]} if "step" in record else {}
    row |= {"group": _group_name(record), "problems": record["problems"]}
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


def _side_by_side(table: Published, exams: Sequence[Exam], scored: Scored) -> tuple[list, dict]:
    """Our figures and the published ones: as rows to print, and by model for summary.json."""
    rows, measured, published = [], defaultdict[str, dict](dict), defaultdict[str, dict](dict)
    for title, spec in table.cells.items():
        digits, scale = (".0f", 1) if spec[0] == "reply_tokens" else (".1f", 100)
        row = {"": title}
        for candidate, scores in scored.items():
            found = cell(spec, exams, scores)
            measured[candidate.name][title] = found
            heading = "yours" if candidate.step is None else candidate.name  # a path is private
            row[heading] = _shown(found, digits, scale)
        for model, value in zip(table.models, spec[3:]):
            published[model][title] = value
            row[model] = format(value, digits)
        rows.append(row)
    return rows, {"measured": measured, "published": published, "credit": table.credit}


def _panels(records: Sequence[Record]) -> Iterator[figures.Panel]:
    """One for each group of each set, whose records are a step each."""
    for _, same in groupby(records, lambda record: (record["set"], record["group"])):
        steps = {record["step"]: record for record in same}
        start = steps[0]
        shares = [name for name in start if name.startswith(("accuracy", "pass@"))]
        axis, scale = ("Solved (%)", 100) if shares else ("Mean reward", 1)
        curves = {}
        for name in shares or ["reward"]:
            estimates = [record[name] for record in steps.values()]
            curves[name] = scale * pd.DataFrame(estimates, list(steps), dtype=float)
        title = f"{start['set']}: {_group_name(start)}"
        yield figures.Panel(title, axis, curves, marked=True, scale=start["set"])


def _gained_and_lost(exams: Sequence[Exam], scored: Scored) -> Iterator[bytes]:
    start, *checkpoints = scored
    for checkpoint, exam in product(checkpoints, exams):
        changes = turned(scored[start][exam.name], scored[checkpoint][exam.name])
        for change, positions in changes.items():
            what = {"step": checkpoint.step, "set": exam.name, "change": change}
            for at in map(int, positions):
                yield logs.line(what | {"line": at + 1, "problem": small(exam.problems[at])})


def report(
    options: Options,
    exams: Sequence[Exam],
    scored: Scored,
    protocol: Mapping[str, Any],
    notes: Sequence[str],
    folder: Path,
) -> None:
    model = next(iter(scored)).weights
    origin = "a local model" if models.is_local(model) else model  # a path is private
    page: tables.Page = [f"Scores of a run from {origin}" if options.run else f"Scores of {origin}"]
    records: list[Record] = []
    for exam in exams:
        found = list(_records(exam, scored, options.pass_at))
        page += [_heading(exam), [_table_row(exam, record) for record in found]]
        records += found
    has_accuracy = "accuracy" in records[0]
    if not has_accuracy:
        notes = [*notes, NO_ACCURACY]

    summary = {"format_version": 1, "protocol": protocol, "notes": notes, "results": records}
    if options.table:
        rows, summary["table"] = _side_by_side(TABLES[options.table], exams, scored)
        page += [f"The {options.table} table", rows, TABLES[options.table].credit]
    page += [LEGEND, *notes]
    files.write(folder / "summary.json", json.dumps(summary, indent=2, default=asdict).encode())
    files.write(folder / "summary.md", tables.markdown(page).encode())
    say(f"\n{tables.plain(page)}\nThe results are in {folder}.")

    if options.run:
        caption = "Bands: 95% intervals over problems."
        figures.save(list(_panels(records)), [folder / "curve.png", folder / "curve.pdf"], caption)
    if options.run and has_accuracy:
        files.write(folder / "gained-and-lost.jsonl", b"".join(_gained_and_lost(exams, scored)))
        say("The problems gained and lost are in gained-and-lost.jsonl there.")

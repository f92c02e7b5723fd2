"""From scores to summary.json, its tables and a run's curve, with 95% intervals over problems."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, product
from typing import Any

import pandas as pd
from scipy import stats

from plumbing import figures, run_folder
from plumbing.evaluation import TABLES, Exam, Options, tables
from plumbing.evaluation.candidates import Candidate
from plumbing.evaluation.exams import as_number, column, where
from plumbing.evaluation.results import Results, Row, json_line, small
from plumbing.messages import printable, say, shorten

Estimate = dict[str, Any]  # mean, low and high. The last two may be None
Scores = Mapping[str, pd.DataFrame]  # by exam, as `results.tally` gives them

NO_CORRECT = "The task has no part named `correct`, so solved means a reward of 1 or more."
LEGEND = "Brackets hold 95% intervals over problems. Shares are in per cent."


def share(values: pd.Series) -> Estimate:
    """The mean of values from 0 to 1. Adding about two 0s and two 1s, as Agresti and Coull do,
    keeps the interval from collapsing at 0%, at 100% or on a few problems."""
    z = stats.norm.ppf(0.975)
    count = len(values) + z**2
    centre = (values.sum() + z**2 / 2) / count
    margin = z * math.sqrt((((values**2).sum() + z**2 / 2) / count - centre**2) / count)
    return {"mean": values.mean(), "low": max(0, centre - margin), "high": min(1, centre + margin)}


def mean(sums: pd.Series, counts: pd.Series, floor: float = -math.inf) -> Estimate | None:
    """The mean over episodes, from each problem's sum and count, with Student's interval."""
    sums, counts = sums[counts > 0], counts[counts > 0]
    if sums.empty:
        return None
    centre = sums.sum() / counts.sum()
    if all(math.isclose(each, centre, abs_tol=1e-12) for each in sums / counts):
        return {"mean": centre, "low": None, "high": None}  # no spread seen is not certainty
    margin = stats.t.ppf(0.975, len(sums) - 1) * (sums - centre * counts).sem() / counts.mean()
    return {"mean": centre, "low": max(floor, centre - margin), "high": centre + margin}


def measure(scores: pd.DataFrame, name: str) -> Estimate | None:
    found = scores["solved" if name == "accuracy" or name.startswith("pass@") else name]
    if found.empty:
        return None
    if name.startswith("pass@"):  # the chance that k of a problem's samples hold a solved one
        return share(stats.hypergeom.sf(0, found["count"], found["sum"], int(name[5:])))
    if name in ("accuracy", "truncated"):
        return share(found["sum"] / found["count"])
    return mean(found["sum"], found["count"], floor=0 if name == "reply_tokens" else -math.inf)


def turned(start: pd.DataFrame, later: pd.DataFrame) -> dict[str, pd.Index]:
    """The problems that only the later model ever solves, and those that only the start does."""
    old, new = start["solved", "sum"] > 0, later["solved", "sum"] > 0
    return {"gained": old.index[new & ~old], "lost": old.index[old & ~new]}


def _gained_and_lost(exams: list[Exam], scored: Mapping[Candidate, Scores]) -> Iterator[Row]:
    (_, start), *checkpoints = scored.items()
    for (candidate, later), exam in product(checkpoints, exams):
        for change, positions in turned(start[exam.name], later[exam.name]).items():
            for p in map(int, positions):
                row = {"step": candidate.step, "set": exam.name, "change": change, "line": p + 1}
                yield row | {"problem": small(exam.problems[p])}


def against(start: pd.DataFrame, later: pd.DataFrame) -> Row:
    """The gain on the same problems. Pairing cancels how hard each one is."""
    old, new, samples = start["solved", "sum"], later["solved", "sum"], start["solved", "count"]
    halved = share(((new - old) / samples + 1) / 2)
    return {
        "change": {key: 2 * value - 1 for key, value in halved.items()},
        "reward_change": mean(later["reward", "sum"] - start["reward", "sum"], samples),
        **{name: len(positions) for name, positions in turned(start, later).items()},
    }


def groups(exam: Exam) -> Iterator[tuple[dict[str, str], list[int]]]:
    """Every problem's position, then those of each group. Numbers sort as numbers."""
    yield {}, list(range(len(exam.problems)))
    if exam.by:
        columns = pd.DataFrame({name: column(exam, name) for name in exam.by})
        for name, key in product(reversed(exam.by), (None, as_number)):
            columns = columns.sort_values(name, kind="stable", key=key)
        for values, group in columns.groupby(list(columns), sort=False):
            yield dict(zip(columns, values)), list(group.index)


def _records(exam: Exam, scored: Mapping[Candidate, Scores], ks: Sequence[int]) -> Iterator[Row]:
    passes = [f"pass@{k}" for k in sorted(set(ks or [exam.samples])) if exam.samples > 1]
    for group, positions in groups(exam):
        chosen = {each: scores[exam.name].iloc[positions] for each, scores in scored.items()}
        for candidate, found in chosen.items():
            names = ["accuracy", *passes, *found.columns.unique(0).drop("solved")]
            yield {
                "model": candidate.name,
                **({} if candidate.step is None else {"step": candidate.step}),
                "set": exam.name,
                "group": group,
                "problems": len(found),
                "too_long": len(exam.too_long.intersection(positions)),
                "samples": exam.samples,
                "temperature": exam.temperature,
                **{name: measure(found, name) for name in names},
                **(against(next(iter(chosen.values())), found) if candidate.step else {}),
            }


def cells(table: Any, exams: Sequence[Exam], scores: Scores) -> dict[str, Estimate | None]:
    found = {}
    for cell, (name, pooled, conditions, *_) in table.cells.items():
        chosen = [scores[e.name].iloc[where(e, conditions)] for e in exams if e.name in pooled]
        found[cell] = measure(pd.concat(chosen, ignore_index=True), name)
    return found


def _shown(estimate: Estimate | None, spec: str = ".1f", scale: float = 100) -> str:
    """As in `29.6 [26.1, 33.3]`. By default, a share in per cent."""
    if estimate is None:
        return "n/a"
    centre, *ends = (f"{scale * value:{spec}}" for value in estimate.values() if value is not None)
    return f"{centre} [{', '.join(ends)}]" if ends else centre


def _group_name(record: Row) -> str:
    return ", ".join(f"{k}={shorten(value, 40)}" for k, value in record["group"].items()) or "all"


def _exam_table(exam: Exam, records: Sequence[Row], has_correct: bool) -> str:
    rows = []
    for record in records:
        row = {"step": record["step"]} if "step" in record else {}
        row |= {"group": _group_name(record)} if exam.by else {}
        row["problems"] = record["problems"]
        row[f"avg@{exam.samples}" if exam.temperature else "greedy"] = _shown(record["accuracy"])
        row |= {name: _shown(record[name]) for name in record if name.startswith("pass@")}
        row["reward"] = _shown(record["reward"], ".3f", scale=1)
        row["tokens"] = _shown(record["reply_tokens"], ".0f", scale=1)
        row["truncated"] = _shown(record["truncated"])
        if "change" in record and has_correct:
            row["change"] = _shown(record["change"], "+.1f")
        elif "change" in record:
            row["reward change"] = _shown(record["reward_change"], "+.3f", scale=1)
        rows.append(row | {name: record[name] for name in ("gained", "lost") if name in record})
    how = f"temperature {exam.temperature:g}, top-p {exam.top_p:g}"
    how = f"{how if exam.temperature else 'greedy'}, at most {exam.max_tokens} tokens"
    return f"{exam.name}: {exam.samples} per problem, {how}\n\n{tables.markdown([rows]).strip()}"


def _side_by_side(table: Any, measured: Mapping[str, Mapping[str, Estimate | None]]) -> str:
    rows = []
    for cell, (name, _, _, *theirs) in table.cells.items():
        spec, scale = (".0f", 1) if name == "reply_tokens" else (".1f", 100)
        ours = {model: _shown(found[cell], spec, scale) for model, found in measured.items()}
        rows.append({"": cell} | ours | {m: f"{x:{spec}}" for m, x in zip(table.models, theirs)})
    return tables.markdown([rows]).strip()


def _panels(records: Sequence[Row], has_correct: bool) -> list[figures.Panel]:
    """A panel for each group of each exam."""
    scale, axis = (100, "Solved (%)") if has_correct else (1, "Mean reward")
    panels = []
    for _, same in groupby(records, lambda record: (record["set"], record["group"])):
        by_step, curves = {record["step"]: record for record in same}, {}
        shares = [name for name in by_step[0] if name.startswith(("accuracy", "pass@"))]
        for name in shares if has_correct else ["reward"]:
            ends = scale * pd.DataFrame([r[name] for r in by_step.values()], by_step, dtype=float)
            curves[name] = figures.Curve(ends["mean"], ends)
        title = f"{by_step[0]['set']}: {_group_name(by_step[0])}"
        panels.append(figures.Panel(title, axis, curves, marked=True, scale=by_step[0]["set"]))
    return panels


def report(
    options: Options, results: Results, exams: list[Exam], found: list[Candidate], notes: list[str]
) -> None:
    scored = {each: {exam.name: results.scores(each, exam) for exam in exams} for each in found}
    records = [record for exam in exams for record in _records(exam, scored, options.pass_at)]
    has_correct = any("reward/correct" in record for record in records)
    notes = notes if has_correct else [*notes, NO_CORRECT]
    summary = {"format_version": 1, "protocol": results.protocol, "notes": notes}
    summary["results"], sections = records, [f"Scores of {options.run or found[0].name}"]
    for exam in exams:
        sections += [_exam_table(exam, [r for r in records if r["set"] == exam.name], has_correct)]
    if table := TABLES.get(options.table):
        measured = {each.name: cells(table, exams, scores) for each, scores in scored.items()}
        theirs = pd.DataFrame({cell: row[3:] for cell, row in table.cells.items()}, table.models)
        published = theirs.to_dict("index")
        summary["table"] = {"measured": measured, "published": published, "credit": table.credit}
        sections += [f"The {options.table} table", _side_by_side(table, measured), table.credit]

    text = printable("\n\n".join([*sections, "\n".join([LEGEND, *notes])]))
    run_folder.write(results.folder / "summary.json", json.dumps(summary, indent=2).encode())
    run_folder.write(results.folder / "summary.md", f"{text}\n".encode())
    closing = f"The results are in {results.folder}."
    if options.run:
        closing += " The problems gained and lost are in gained-and-lost.jsonl there."
        lines = (json_line(row) for row in _gained_and_lost(exams, scored))
        run_folder.write(results.folder / "gained-and-lost.jsonl", "".join(lines).encode())
        panels = _panels(records, has_correct)
        figures.save(panels, results.folder / "curve", "Bars: 95% intervals over problems.")
    say(f"\n{text}\n\n{closing}")

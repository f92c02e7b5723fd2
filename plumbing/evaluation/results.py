"""The rows of an evaluation: a JSONL for each model and exam, written a round at a time."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from plumbing.data import problem_key
from plumbing.evaluation.candidates import Candidate
from plumbing.evaluation.exams import Exam
from plumbing.evaluation.options import Options
from plumbing.evaluation.scores import Scores, tally
from plumbing.messages import UserError
from plumbing.reports.tables import as_text
from plumbing.training import files, logs
from plumbing.training.accuracy import Parts, accuracy_part, is_solved
from plumbing.training.protocols import Episode, Problem

Row = dict[str, Any]
Scored = dict[Candidate, dict[str, Scores]]  # by exam. A run's start model comes first

EPISODES_PER_ROUND = 512  # bounds the episodes in memory, and those that an interruption loses
REPORTS = ("summary.json", "summary.md", "curve.png", "curve.pdf", "gained-and-lost.jsonl")


def small(problem: Problem) -> Problem:
    """Room for a problem's statement, and not for a large set of tests."""
    return {name: value for name, value in problem.items() if len(as_text(value)) <= 4_000}


def default_folder(options: Options, task: Path, model: str) -> Path:
    name = f"{options.table}-table" if options.table else task.stem.removesuffix("_task")
    if options.run:
        return Path(options.run, "evals", name)
    model = re.sub(r"[^\w.-]+", "-", "-".join(Path(model).parts[-3:]))
    return Path("evals", f"{model}-{name}".strip(".-"))


def file_name(candidate: Candidate, exam: Exam) -> str:
    if candidate.step is None:
        return f"{exam.name}.jsonl"
    return f"step-{candidate.step:06d}/{exam.name}.jsonl"


def rounds_left(path: Path, exam: Exam) -> list[range]:
    """The positions of the problems still to sample. A round that was cut short is redone."""
    size, total = max(1, EPISODES_PER_ROUND // exam.samples), len(exam.problems)
    done, kept_bytes = 0, 0
    if path.exists():
        with path.open("r+b") as file:
            for number, line in enumerate(iter(file.readline, b""), 1):
                ends_a_round = number % size == 0 or number == total
                if ends_a_round and line.endswith(b"\n"):
                    done, kept_bytes = number, file.tell()
            file.truncate(kept_bytes)
    return [range(start, min(start + size, total)) for start in range(done, total, size)]


def row(problem: Problem, group: Sequence[Episode], layout: str | None) -> Row:
    """A group is empty if its prompt was too long to sample. `judge` adds what was solved."""
    return {
        "key": problem_key(problem, layout),  # --curriculum reads this, and the pass rate
        "problem": small(problem),
        "too_long": not group,
        "rewards": [episode.reward for episode in group],
        "parts": [episode.parts for episode in group],
        "reply_tokens": [sum(episode.lengths) for episode in group],
        "truncated": [episode.truncated for episode in group],
        "replies": [episode.replies for episode in group],
    }


def append(path: Path, rows: Sequence[Row]) -> None:
    path.parent.mkdir(exist_ok=True)
    logs.append(path, rows)
    files.flush(path)


def _parts(paths: Sequence[Path]) -> Iterator[Parts]:
    for path in paths:
        with path.open() as lines:
            try:
                for line in lines:
                    yield from json.loads(line)["parts"]
            except (ValueError, KeyError, TypeError) as error:
                raise UserError(f"{path} is damaged. Remove it, and run again.") from error


def _judged(path: Path, exam: Exam, part: str | None) -> Iterator[Row]:
    """Rewrite each row with the episodes that this part says are solved. A file may be huge."""
    with path.open() as lines, files.draft(path).open("wb") as draft:
        for saved in map(json.loads, lines):
            solved = [is_solved(parts, part or "") for parts in saved["parts"]]
            if exam.must_finish:
                solved = [right and not cut for right, cut in zip(solved, saved["truncated"])]
            saved["solved"] = solved if part else None
            saved["pass_rate"] = sum(solved) / exam.samples if part else None
            draft.write(logs.line(saved))
            yield saved
    files.publish(path)


def judge(folder: Path, candidates: Sequence[Candidate], exams: Sequence[Exam]) -> Scored:
    """Once all rows are in: one round may be too few to tell which part is the accuracy."""
    paths = [folder / file_name(*pair) for pair in product(candidates, exams)]
    part = accuracy_part(_parts(paths))
    scored: Scored = {candidate: {} for candidate in candidates}
    for path, (candidate, exam) in zip(paths, product(candidates, exams)):
        scored[candidate][exam.name] = tally(_judged(path, exam, part), exam.samples)
    return scored

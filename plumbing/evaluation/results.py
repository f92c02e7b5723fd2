"""The rows of an evaluation: a JSONL for each model and exam, written a round at a time."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from plumbing.data import problem_key
from plumbing.evaluation.candidates import Candidate
from plumbing.evaluation.exams import Exam
from plumbing.evaluation.options import Options
from plumbing.evaluation.scores import Scores, tally
from plumbing.messages import UserError
from plumbing.reports.cells import as_text
from plumbing.training import files
from plumbing.training.accuracy import accuracy_part, is_solved
from plumbing.training.protocols import Episode, Groups, Problem

Row = dict[str, Any]

EPISODES_PER_ROUND = 512  # bounds the episodes in memory, and those that an interruption loses
LISTS = ("solved", "rewards", "parts", "reply_tokens", "truncated")  # what scores are made from
REPORTS = ("summary.json", "summary.md", "curve.png", "curve.pdf", "gained-and-lost.jsonl")


def small(problem: Problem) -> Problem:
    """Room for a problem's statement, and not for a large set of tests."""
    return {name: value for name, value in problem.items() if len(as_text(value)) <= 4_000}


def json_line(row: Row) -> str:
    return json.dumps(row, default=repr, skipkeys=True) + "\n"


def default_folder(options: Options, task: Path, model: str) -> Path:
    name = f"{options.table}-table" if options.table else task.stem.removesuffix("_task")
    if options.run:
        return Path(options.run, "evals", name)
    model = re.sub(r"[^\w.-]+", "-", "-".join(Path(model).parts[-3:]))
    return Path("evals", f"{model}-{name}".strip(".-"))


def _file_name(candidate: Candidate, exam: Exam) -> str:
    if candidate.step is None:
        return f"{exam.name}.jsonl"
    return f"step-{candidate.step:06d}/{exam.name}.jsonl"


def file_names(candidates: Sequence[Candidate], exams: Sequence[Exam]) -> list[str]:
    """All that an evaluation may write."""
    return [*REPORTS, *(_file_name(*pair) for pair in product(candidates, exams))]


def _row(problem: Problem, group: Sequence[Episode], layout: str | None) -> Row:
    return {
        "key": problem_key(problem, layout),  # --curriculum reads this, and the pass rate
        "pass_rate": None,
        "problem": small(problem),
        "too_long": not group,
        "solved": None,
        "rewards": [episode.reward for episode in group],
        "parts": [episode.parts for episode in group],
        "reply_tokens": [sum(episode.lengths) for episode in group],
        "truncated": [episode.truncated for episode in group],
        "replies": [episode.replies for episode in group],
    }


def _accuracy_part(rows: Sequence[Row]) -> str | None:
    episodes = []
    for row in rows:
        episodes += row["parts"]
    return accuracy_part(episodes)


def _judged(row: Row, exam: Exam, part: str | None) -> Row:
    """The row, with the episodes that this part says are solved."""
    if part is None:
        return row | {"solved": None, "pass_rate": None}
    solved = [is_solved(parts, part) for parts in row["parts"]]
    if exam.must_finish:
        solved = [right and not cut for right, cut in zip(solved, row["truncated"])]
    return row | {"solved": solved, "pass_rate": sum(solved) / exam.samples}


def _read(path: Path) -> Iterator[Row]:
    with path.open() as lines:
        yield from map(json.loads, lines)


def _read_numbers(path: Path) -> list[Row]:
    """The rows without their texts, which may be gigabytes."""
    try:
        return [{name: row[name] for name in ("too_long", *LISTS)} for row in _read(path)]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error!r}). Remove it, and run again.") from error


class Results:
    def __init__(self, folder: Path, layout: str | None) -> None:
        self.folder, self._layout = folder, layout

    def _path(self, candidate: Candidate, exam: Exam) -> Path:
        return self.folder / _file_name(candidate, exam)

    def rounds_left(self, candidate: Candidate, exam: Exam) -> list[range]:
        """The positions of the problems still to sample. A round that was cut short is redone."""
        size, total = max(1, EPISODES_PER_ROUND // exam.samples), len(exam.problems)
        path, done, kept_bytes = self._path(candidate, exam), 0, 0
        if path.exists():
            with path.open("r+b") as file:
                for number, line in enumerate(iter(file.readline, b""), 1):
                    ends_a_round = number % size == 0 or number == total
                    if ends_a_round and line.endswith(b"\n"):
                        done, kept_bytes = number, file.tell()
                file.truncate(kept_bytes)
        return [range(start, min(start + size, total)) for start in range(done, total, size)]

    def append(self, candidate: Candidate, exam: Exam, positions: range, groups: Groups) -> None:
        """A group is empty if its prompt was too long to sample."""
        rows = [_row(exam.problems[p], group, self._layout) for p, group in zip(positions, groups)]
        part = _accuracy_part(rows)
        path = self._path(candidate, exam)
        path.parent.mkdir(exist_ok=True)
        with path.open("a") as file:
            file.writelines(json_line(_judged(row, exam, part)) for row in rows)
        files.flush(path)

    def scores(
        self, candidates: Sequence[Candidate], exams: Sequence[Exam]
    ) -> Mapping[Candidate, Mapping[str, Scores]]:
        """By candidate, then by exam."""
        numbers, every_row = {}, []
        for candidate, exam in product(candidates, exams):
            numbers[candidate, exam.name] = _read_numbers(self._path(candidate, exam))
            every_row += numbers[candidate, exam.name]
        # One round may be too few to tell whether a task's only part is always 0 or 1.
        part = _accuracy_part(every_row)

        found: dict[Candidate, dict[str, Scores]] = {candidate: {} for candidate in candidates}
        for candidate, exam in product(candidates, exams):
            saved = numbers[candidate, exam.name]
            rows = [_judged(row, exam, part) for row in saved]
            if any(row["solved"] != old["solved"] for row, old in zip(rows, saved)):
                path = self._path(candidate, exam)
                lines = [json_line(_judged(row, exam, part)) for row in _read(path)]
                files.write(path, "".join(lines).encode())
            found[candidate][exam.name] = tally(rows, exam.samples)
        return found

"""Which problems are scored, and how they are sampled: as the flags say, or a published table."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from plumbing.data import Data, Identity, fitting, load_problems
from plumbing.evaluation import columns, published
from plumbing.evaluation.options import SHARED, Options
from plumbing.messages import UserError, flag
from plumbing.training.chat import Chat
from plumbing.training.protocols import Problem
from plumbing.training.tasks import Task

DEPARTURES = {"limit", "where", *SHARED} - {"seed", "dtype", "gpu_gib"}  # from a published protocol


@dataclass(frozen=True)
class Exam:
    """A set of problems, and how each is sampled. Every model sits the same exams."""

    name: str
    problems: Sequence[Problem]
    samples: int
    temperature: float
    top_p: float
    max_tokens: int
    by: Sequence[str] = ()
    must_finish: bool = False  # is a truncated episode unsolved, whatever it holds?
    too_long: frozenset[int] = frozenset()  # positions of the prompts that leave no room to reply


class Examination:
    """The exams that the flags ask for, and notes for whoever reads their scores.

    `data` is a run's problems, or with no run and no other source, the recipe's.
    """

    def __init__(
        self, options: Options, cfg: Any, task: Task, chat: Chat, data: Data | None
    ) -> None:
        self._options, self._cfg, self._task, self._chat = options, cfg, task, chat
        self._data = data
        self.notes: list[str] = []

        exams = self._published(options.table) if options.table else self._sampled()
        if data and (options.table or options.data):
            exams = [self._without_trained(exam, data) for exam in exams]
        every_problem: list[Problem] = []
        for exam in exams:
            every_problem += exam.problems
        for name in options.by:
            columns.check(name, every_problem, "--by")
        self.exams = [self._narrowed(exam) for exam in exams]

        if not task.needs_group and any(e.samples > 1 and e.temperature == 0 for e in exams):
            self.notes.append("At temperature 0 a problem's samples are all the same.")
        task.rehearse(self.exams[0].problems[0], "I do not know.")  # before vLLM starts

    def _note_dropped(self, name: str, dropped: Mapping[str, int]) -> None:
        for why, count in dropped.items():
            if count:
                self.notes.append(f"Left out of {name}: {count:,} ({why}).")

    def _load(self, source: str) -> tuple[str, list[Problem]]:
        same = self._data.same if self._data else Identity(self._task, self._cfg.max_turns)
        layout = self._options.table or self._task.layout
        found = load_problems(source, layout, for_eval=True, same=same)
        self._note_dropped(found.name, found.dropped)
        return found.name, found.problems

    def _sets(self) -> list[tuple[str, list[Problem]]]:
        if self._options.data:
            return [self._load(source) for source in self._options.data]
        if not self._data or not self._data.eval_sets:
            raise UserError(
                "No problem was held out. Give --data a file, a short name or a hub id."
            )
        for name in self._data.eval_sets:
            self._note_dropped(name, self._data.dropped.get(name, {}))
        return list(self._data.eval_sets.items())

    def _fewest_samples(self) -> int:
        """Alone in its group, an episode would get another reward than it does in training."""
        return self._cfg.group_size if self._task.needs_group else 1

    def _sampled(self) -> list[Exam]:
        options, cfg = self._options, self._cfg
        samples = options.samples or self._task.eval_samples(cfg.eval_samples, cfg.group_size)
        if not all(1 <= k <= samples for k in options.pass_at):
            raise UserError(f"Each --pass-at must be from 1 to --samples, which is {samples}.")
        exams = []
        for name, problems in self._sets():
            name = re.sub(r"[^\w.-]", "_", name)  # it names a file
            if options.greedy:
                count = self._fewest_samples()
                exams.append(Exam(f"{name}-greedy", problems, count, 0.0, 1.0, cfg.max_tokens))
            exams.append(
                Exam(name, problems, samples, cfg.temperature, options.top_p, cfg.max_tokens)
            )
        [(name, count)] = Counter(exam.name for exam in exams).most_common(1)
        if count > 1:
            raise UserError(f"Two sets are named {name}. Pass one as NAME=FILE.")
        return exams

    def _published(self, table: str) -> list[Exam]:
        options, cfg = self._options, self._cfg
        departures = ", ".join(flag(name) for name in options.given() if name in DEPARTURES)
        if departures:
            self.notes.append(f"This departs from the published protocol by {departures}.")

        def load(source: str) -> list[Problem]:
            return self._load(source)[1]

        if table == "math":
            sets = published.math_sets(options.data, load)
        else:
            sets = published.countdown_sets(options.data or [cfg.data], load)
        exams = []
        for name, sampling in published.TABLES[table].exams.items():
            sampling = {"max_tokens": cfg.max_tokens, **sampling}
            sampling["max_tokens"] = options.max_tokens or sampling["max_tokens"]
            if sampling["samples"] == 1:
                sampling["samples"] = self._fewest_samples()
            exams.append(Exam(name, sets[name.removesuffix("-greedy")], **sampling))
        return exams

    def _without_trained(self, exam: Exam, data: Data) -> Exam:
        unseen = data.unseen(exam.problems)
        if not unseen:
            raise UserError(f"The run trained on all of {exam.name}. Give a checkpoint as --model.")
        seen = len(exam.problems) - len(unseen)
        self._note_dropped(exam.name, {"among the run's training problems": seen})
        return replace(exam, problems=unseen)

    def _narrowed(self, exam: Exam) -> Exam:
        """Apply --where, --limit and --by, and mark the prompts that are too long."""
        options, context = self._options, self._cfg.max_model_len
        kept = columns.where(exam.problems, options.where)[: options.limit or None]
        problems = [exam.problems[position] for position in kept]
        if not problems:
            raise UserError(f"No problem of {exam.name} has {' and '.join(options.where)}.")

        fits = set(map(id, fitting(problems, self._task, self._chat, context - 1)))
        if not fits:
            raise UserError(
                f"No prompt of {exam.name} leaves room for a reply. Raise --max-model-len."
            )
        too_long = frozenset(n for n, problem in enumerate(problems) if id(problem) not in fits)
        if too_long:
            self.notes.append(
                f"Too long for a context of {context} tokens: {len(too_long):,} of the prompts of "
                f"{exam.name}. They count as unsolved. Raise --max-model-len."
            )

        known = columns.names(exam.problems)
        by = [name for name in options.by or exam.by or self._cfg.eval_by if name in known]
        return replace(exam, problems=problems, by=by, too_long=too_long)

"""Which problems are scored, and how they are sampled: as the flags say, or a published table."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from plumbing.data import Identity, check_column, fitting, load_problems
from plumbing.evaluation import columns, published
from plumbing.evaluation.options import SHARED, Options
from plumbing.evaluation.subject import Subject
from plumbing.messages import UserError, flag
from plumbing.training.protocols import Problem

DEPARTURES = {"limit", "where", *SHARED} - {"seed", "dtype", "gpu_gib"}  # from a published protocol


@dataclass(frozen=True)
class Exam:
    """A set of problems, and how each is sampled. Every model sits the same exams."""

    name: str
    problems: Sequence[Problem]
    max_tokens: int
    samples: int
    temperature: float = 0.0
    top_p: float = 1.0
    by: Sequence[str] = ()
    must_finish: bool = False  # is a truncated episode unsolved, whatever it holds?
    too_long: frozenset[int] = frozenset()  # positions of the prompts that leave no room to reply


def _note_dropped(what: Subject, name: str, dropped: Mapping[str, int]) -> None:
    for why, count in dropped.items():
        if count:
            what.notes.append(f"Left out of {name}: {count:,} ({why}).")


def _load(source: str, layout: str | None, what: Subject) -> tuple[str, list[Problem]]:
    same = what.data.same if what.data else Identity(what.task, what.cfg.max_turns)
    found = load_problems(source, layout, for_eval=True, same=same)
    _note_dropped(what, found.name, found.dropped)
    return found.name, found.problems


def _sets(sources: Sequence[str], what: Subject) -> list[tuple[str, list[Problem]]]:
    if sources:
        return [_load(source, what.task.layout, what) for source in sources]
    if not what.data or not what.data.eval_sets:
        raise UserError("No problem was held out. Give --data a file, a short name or a hub id.")
    for name in what.data.eval_sets:
        _note_dropped(what, name, what.data.dropped.get(name, {}))
    return list(what.data.eval_sets.items())


def _of_flags(options: Options, what: Subject) -> list[Exam]:
    cfg, exams = what.cfg, []
    samples = options.samples or what.task.eval_samples(cfg.eval_samples, cfg.group_size)
    if not all(1 <= k <= samples for k in options.pass_at):
        raise UserError(f"Each --pass-at must be from 1 to --samples, which is {samples}.")
    for name, problems in _sets(options.data, what):
        name = re.sub(r"[^\w.-]", "_", name)  # it names a file
        if options.greedy:
            exams.append(Exam(f"{name}-greedy", problems, cfg.max_tokens, _fewest_samples(what)))
        exams.append(Exam(name, problems, cfg.max_tokens, samples, cfg.temperature, options.top_p))
    [(name, count)] = Counter(exam.name for exam in exams).most_common(1)
    if count > 1:
        raise UserError(f"Two sets are named {name}. Pass one as NAME=FILE.")
    return exams


def _fewest_samples(what: Subject) -> int:
    """Alone in its group, an episode would get another reward than it does in training."""
    return what.cfg.group_size if what.task.needs_group else 1


def _of_table(table: str, options: Options, what: Subject) -> list[Exam]:
    departures = ", ".join(flag(name) for name in options.given() if name in DEPARTURES)
    if departures:
        what.notes.append(f"This departs from the published protocol by {departures}.")
    sets = published.sets(table, options.data, what.cfg.data, lambda s: _load(s, table, what)[1])
    exams = []
    for name, sampling in published.TABLES[table].exams.items():
        defaults = {"max_tokens": what.cfg.max_tokens, "samples": _fewest_samples(what)}
        exam = Exam(name, sets[name.removesuffix("-greedy")], **defaults | sampling)
        exams.append(replace(exam, max_tokens=options.max_tokens or exam.max_tokens))
    return exams


def _narrowed(exam: Exam, options: Options, what: Subject) -> Exam:
    """Leave out what a run trained on, apply --where, --limit and --by, and mark long prompts."""
    problems, context = exam.problems, what.cfg.max_model_len
    if what.data and (options.table or options.data):
        problems = what.data.unseen(problems)
        if not problems:
            raise UserError(f"The run trained on all of {exam.name}. Give a checkpoint as --model.")
        seen = len(exam.problems) - len(problems)
        _note_dropped(what, exam.name, {"among the run's training problems": seen})
    kept = columns.where(problems, options.where)[: options.limit or None]
    problems = [problems[position] for position in kept]
    if not problems:
        raise UserError(f"No problem of {exam.name} has {' and '.join(options.where)}.")

    fits = set(map(id, fitting(problems, what.task, what.chat, context - 1)))
    if not fits:
        raise UserError(f"No prompt of {exam.name} leaves room for a reply. Raise --max-model-len.")
    too_long = frozenset(n for n, problem in enumerate(problems) if id(problem) not in fits)
    if too_long:
        what.notes.append(
            f"Too long for a context of {context} tokens: {len(too_long):,} of the prompts of "
            f"{exam.name}. They count as unsolved. Raise --max-model-len."
        )

    known = set().union(*exam.problems)
    by = [name for name in options.by or exam.by or what.cfg.eval_by if name in known]
    return replace(exam, problems=problems, by=by, too_long=too_long)


def choose(options: Options, what: Subject) -> list[Exam]:
    """The exams that the flags ask for. This adds to the subject's notes."""
    exams = _of_table(options.table, options, what) if options.table else _of_flags(options, what)
    for name in options.by:
        check_column(name, [problem for exam in exams for problem in exam.problems], "--by")
    return [_narrowed(exam, options, what) for exam in exams]

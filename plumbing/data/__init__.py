"""A run's problems: those to train on, those to evaluate on, and those that were dropped."""

import json
import pickle
import random
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from plumbing import ranks
from plumbing.data import layouts, order, puzzles
from plumbing.data.identity import RULE, Identity, near_duplicates, problem_key, without_repeats
from plumbing.data.order import PassRates, read_pass_rates
from plumbing.data.sources import find_source, source_rows
from plumbing.messages import UserError, choices, say
from plumbing.protocols import Groups, Message, Problem, Settings, Task, extras, solved

Encode = Callable[[Sequence[Message]], list[int]]

PROBLEMS_PER_ROUND = 512  # of measuring pass rates; bounds the episodes held in memory


class ProblemSet(NamedTuple):
    name: str  # the short name or the file's stem, used in metric keys
    problems: list[Problem]
    dropped: Counter[str]  # rows, by reason


def load_problems(
    source: str, task: str, *, for_eval: bool = False, same: Identity | None = None
) -> ProblemSet:
    """Read `source` for one of our tasks or, under any other name, for a user's task file."""
    found, same, dropped = find_source(source, task), same or Identity(), Counter[str]()
    layout, from_python = found.task or task, bool(found.path and found.path.suffix == ".py")
    own = layout not in layouts.LAYOUTS
    keep_repeats = found.benchmark if for_eval else from_python
    rows = source_rows(found, task, for_eval, same.released)
    if own:
        problems = list(rows if from_python else layouts.own_rows(rows, dropped, same.released))
    else:
        rows = rows if keep_repeats or from_python else without_repeats(rows, dropped)
        problems = layouts.usable(rows, layout, source, dropped, same.released)

    is_countdown = layout == "countdown"
    if own and not same.released and all(map(puzzles.is_puzzle, problems)):  # for a copy of ours
        is_countdown = True
        if same.task and not from_python:
            problems = [puzzles.labelled(problem) | problem for problem in problems]
    if task in layouts.LAYOUTS or (layout == "countdown" and not for_eval):
        same.task = None  # the columns tell, which is quicker than half a million prompts
    same.learn(problems if same.task else ())
    if not keep_repeats:
        problems = same.distinct(problems, own, dropped)
    if is_countdown and not for_eval and (table := puzzles.table(problems)):
        reserved = set(map(puzzles.identity, table))
        kept = [problem for problem in problems if puzzles.identity(problem) not in reserved]
        dropped["kept for the Countdown table"], problems = len(problems) - len(kept), kept
    if not problems:
        reasons = ", ".join(f"{reason}: {count}" for reason, count in (+dropped).items())
        raise UserError(f"{source} has no usable rows ({reasons or 'it is empty'}).")
    return ProblemSet(found.name, problems, +dropped)


def fitting(problems: Sequence[Problem], task: Task, encode: Encode, limit: int) -> list[Problem]:
    """The problems whose first prompt has at most `limit` tokens."""
    template: dict[int, int] = {}  # the tokens that it adds, by the number of messages

    def fits(problem: Problem) -> bool:
        messages = task.build_prompt(problem, [])
        if any(message.keys() != {"role", "content"} for message in messages):  # as with tools
            return len(encode(messages)) <= limit
        if len(messages) not in template:
            template[len(messages)] = len(encode([m | {"content": "?"} for m in messages])) + 16
        # A token is at least a byte, which spares us encoding half a million short prompts.
        size = sum(len(message["content"].encode(errors="replace")) for message in messages)
        return size + template[len(messages)] <= limit or len(encode(messages)) <= limit

    return list(filter(fits, problems))


class Data:
    def __init__(self, cfg: Settings, task: Task, encode: Encode, saved: str = "") -> None:
        """`saved` is the fingerprint of a run whose split this is to be. A resume finds its own."""
        self._cfg, self._task, self._encode, more = cfg, task, encode, extras(cfg)
        if not saved and cfg.resume and (config := Path(cfg.out, "config.json")).exists():
            saved = json.loads(config.read_bytes()).get("problems", "")
        released = bool(saved) and not saved.startswith(RULE)
        self.same = Identity(task, more.max_turns, released)
        self._levels: list[list[int]] = []
        self.eval_sets: dict[str, list[Problem]] = {}
        self.dropped: dict[str, Counter[str]] = {}  # by set, then by reason

        name, problems = self._load(cfg.data, for_eval=False)
        for source in more.decontaminate:
            against = load_problems(source, task.name, for_eval=True, same=self.same)
            near = near_duplicates(_statements(problems), _statements(against.problems))
            self.dropped[name][f"like a problem of {against.name}"] += len(near)
            problems = [problem for number, problem in enumerate(problems) if number not in near]
        for other, found in (self._load(source, for_eval=True) for source in more.eval_data):
            if other in self.eval_sets or other == "holdout":
                raise UserError(f"Two evaluation sets are named {other}. Pass one as NAME=FILE.")
            count = min(more.eval_limit or len(found), len(found))
            self.eval_sets[other] = random.Random(0).sample(found, count)
            unseen = self.same.outside(problems, self.eval_sets[other] if released else found)
            self.dropped[name]["in an evaluation set"] += len(problems) - len(unseen)
            problems = unseen
        if not problems:
            raise UserError(
                f"No problem of {cfg.data} is left to train on: all are in, or like those in, "
                "--eval-data or --decontaminate. Give those flags other problems."
            )
        self.train, held_out = self.same.hold_out(problems, more.holdout)
        if held_out:
            self.eval_sets = {"holdout": held_out, **self.eval_sets}
        self.fingerprint = self.same.fingerprint(self.train, held_out)
        evaluated = [problem for found in self.eval_sets.values() for problem in found]
        for column in more.eval_by:
            check_column(column, evaluated, "--eval-by, in --holdout and --eval-data")
            if (count := len({str(problem.get(column)) for problem in evaluated})) > 50:
                raise UserError(f"--eval-by {column} has {count:,} values, and may have 50.")
        self.example = encode(task.build_prompt(self.train[0], []))
        # A broken reward, or a sandbox that cannot isolate, shows now and not after the start-up.
        task.rehearse(self.train[0], "I do not know.")
        sets = "".join(f", {len(found):,} in {name}" for name, found in self.eval_sets.items())
        say(f"Problems: {len(self.train):,} to train on{sets}.")
        for name, reasons in self.dropped.items():
            for why, count in (+reasons).items():
                say(f"  Dropped from {name}: {count:,} ({why}).")
        self._rates: PassRates = {}
        if more.curriculum not in ("", "measure"):
            self._rates = read_pass_rates(Path(more.curriculum))
            self.follow_curriculum(self._rates)

    def _load(self, source: str, for_eval: bool) -> tuple[str, list[Problem]]:
        found = load_problems(source, self._task.name, for_eval=for_eval, same=self.same)
        more = extras(self._cfg)
        limit = min(more.max_prompt_tokens, self._cfg.max_model_len - 1)
        problems = fitting(found.problems, self._task, self._encode, limit)
        if not problems:
            raise UserError(
                f"Every prompt of {source} has more than {limit} tokens. "
                "Raise --max-prompt-tokens and --max-model-len."
            )
        queued = not for_eval and (more.steps_per_sample > 1 or more.tied == "resample")
        if source.endswith(".py") and (queued or ranks.count() > 1):
            _check_picklable(problems, source)
        found.dropped[f"prompt over {limit} tokens"] += len(found.problems) - len(problems)
        self.dropped.setdefault(found.name, Counter()).update(found.dropped)
        return found.name, problems

    def pass_rates(self, sample: Callable[..., Groups]) -> PassRates:
        """The file's pass rates, or else those measured by sampling groups."""
        rates = dict(self._rates)
        for start in () if rates else range(0, len(self.train), PROBLEMS_PER_ROUND):
            say(f"Measuring pass rates for the curriculum: {start:,} of {len(self.train):,}.")
            problems = self.train[start : start + PROBLEMS_PER_ROUND]
            for problem, group in zip(problems, sample(problems, label=f"curriculum {start}")):
                rates[problem_key(problem, self._task.name)] = sum(map(solved, group)) / len(group)
        return rates

    def follow_curriculum(self, rates: PassRates) -> None:
        name = self._task.name  # the first release's files have keys without it
        found = [rates.get(problem_key(p, name), rates.get(problem_key(p))) for p in self.train]
        levels = order.by_level(found)
        if not any(levels):
            raise UserError(
                "--curriculum leaves no problem: each is always solved or has no pass rate. "
                f"Run eval.py on {self._cfg.data}, or pass --curriculum ''."
            )
        if levels != self._levels:
            self._levels, (easy, medium, hard) = levels, map(len, levels)
            say(
                f"Curriculum: {easy:,} easy, {medium:,} medium and {hard:,} hard problems. Dropped:"
                f" {found.count(1):,} always solved, {found.count(None):,} with no pass rate."
            )

    def draw(self, batch: int, step: int | None = None) -> list[Problem]:
        """Batch 1, 2 and so on, without end. A curriculum follows `step`, by default the same."""
        count, seed, steps = self._cfg.prompts_per_step, self._cfg.seed, self._cfg.steps
        if not self._levels:
            return [self.train[n] for n in order.shuffled(len(self.train), count, seed, batch)]
        progress = (min(step or batch, steps) - 1) / max(1, steps - 1)
        drawn = order.by_difficulty(self._levels, count, seed, batch, progress)
        return [self.train[n] for n in drawn]


def check_column(name: str, problems: Sequence[Problem], where: str) -> None:
    if name not in (known := dict.fromkeys(column for problem in problems for column in problem)):
        remedy = choices(name, known) if known else "There is no problem."
        raise UserError(f"{where}: there is no column {name}. {remedy}")


def _check_picklable(problems: list[Problem], source: str) -> None:
    try:
        pickle.dumps(problems)
    except Exception as error:
        raise UserError(
            f"The rows of {source} cannot be pickled ({error}), as they must be to save a queue or "
            "to pass between ranks. Keep plain values in them, and make that one in the task."
        ) from error


def _statements(problems: list[Problem]) -> list[str]:
    if not all(isinstance(problem.get("problem"), str) for problem in problems):
        raise UserError("--decontaminate compares a text column named `problem`. Add one.")
    return [problem["problem"] for problem in problems]

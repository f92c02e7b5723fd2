"""A run's problems: those to train on, those to evaluate on, and those that were dropped.

This package goes from bytes to rows, and makes the split and the order. It knows no task: what a
dataset's columns mean is in plumbing/data/layouts.
"""

import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import chain, compress
from pathlib import Path
from typing import Any, Self

from plumbing.data import curriculum, layouts, order
from plumbing.data.identity import Identity, problem_key
from plumbing.data.loading import ProblemSet, load_problems
from plumbing.data.sources import local_files, python_rows
from plumbing.messages import UserError, choices, say
from plumbing.training.chat import Chat
from plumbing.training.protocols import Groups, Message, Problem
from plumbing.training.tasks import Task

__all__ = ["Data", "Identity", "load_problems", "local_files", "problem_key", "python_rows"]

PassRates = dict[str, float]  # by problem_key
MAX_GROUPS = 50  # the values that a column of --eval-by may have


class Data:
    """Made by `Data.read` for a new run, and by `Data.stored` from the problems that a run kept."""

    def __init__(self, cfg: Any, task: Task, chat: Chat) -> None:
        self._cfg, self._task, self._chat = cfg, task, chat
        self.train: list[Problem] = []
        self.eval_sets: dict[str, list[Problem]] = {}
        self.dropped: dict[str, Counter[str]] = {}  # by set, then by reason
        self.example: list[int] = []  # the first prompt's tokens
        self._curriculum: curriculum.Curriculum | None = None
        self._limit = min(cfg.max_prompt_tokens, cfg.max_model_len - 1)  # of a first prompt

    @classmethod
    def read(cls, cfg: Any, task: Task, chat: Chat) -> Self:
        data = cls(cfg, task, chat)
        found = data._load(cfg.data, for_eval=False)
        problems, dropped = found.problems, data.dropped[found.name]
        for source in cfg.decontaminate:
            from plumbing.data.decontaminate import unlike

            against = load_problems(source, task.layout, for_eval=True, same=data.same)
            kept = unlike(problems, against.problems)
            dropped[f"like a problem of {against.name}"] += len(problems) - len(kept)
            problems = kept
        evaluated = data._read_eval_sets()
        kept = data.same.outside(problems, evaluated) if evaluated else problems
        dropped["in an evaluation set"] += len(problems) - len(kept)
        if not kept:
            raise UserError(
                f"No problem of {cfg.data} is left to train on: all are in, or like those in, "
                "--eval-data or --decontaminate. Give those flags other problems."
            )
        data.train, held_out = data.same.hold_out(kept, cfg.holdout, found.layout)
        if held_out:
            data.eval_sets = {"holdout": held_out, **data.eval_sets}
        data._check_and_announce()
        return data

    @classmethod
    def stored(
        cls,
        cfg: Any,
        task: Task,
        chat: Chat,
        train: list[Problem],
        eval_sets: dict[str, list[Problem]],
        dropped: Mapping[str, Mapping[str, int]],
        refresh_eval: bool = False,
        recheck: bool = False,
    ) -> Self:
        """`refresh_eval` reads --eval-data anew. `recheck` is for a resume with other settings."""
        data = cls(cfg, task, chat)
        data.train, data.eval_sets = train, dict(eval_sets)
        data.dropped = {name: Counter(reasons) for name, reasons in dropped.items()}
        if refresh_eval:
            data._refresh_eval_sets()
        if recheck:
            data._check_prompts_fit()
        data._check_and_announce()
        return data

    @cached_property
    def same(self) -> Identity:
        """The task's rule for "the same problem". A plain resume never needs it."""
        same = Identity(self._task, self._cfg.max_turns)
        same.learn(self.train + self.eval_sets.get("holdout", []))
        return same

    def unseen(self, problems: Sequence[Problem]) -> list[Problem]:
        """Those that are not the same problem as a training one."""
        self.same.learn(problems)
        return self.same.outside(problems, self.train)

    def _load(self, source: str, for_eval: bool) -> ProblemSet:
        found = load_problems(source, self._task.layout, for_eval=for_eval, same=self.same)
        if found.columns:
            taken = [f"{role} from {' + '.join(names)}" for role, names in found.columns.items()]
            say(f"Columns of {found.name}: {'; '.join(taken)}.")
        problems = fitting(found.problems, self._task, self._chat, self._limit)
        if not problems:
            raise UserError(
                f"Every prompt of {source} has more than {self._limit} tokens. "
                "Raise --max-prompt-tokens and --max-model-len."
            )
        dropped = self.dropped.setdefault(found.name, Counter())
        dropped.update(found.dropped)
        dropped[f"prompt over {self._limit} tokens"] += len(found.problems) - len(problems)
        return found._replace(problems=problems)

    def _read_eval_sets(self) -> list[Problem]:
        """Add the sets of --eval-data. Return all their problems, those past --eval-limit too."""
        everything = []
        for source in self._cfg.eval_data:
            name, problems, *_ = self._load(source, for_eval=True)
            if name in self.eval_sets or name == "holdout":
                raise UserError(f"Two evaluation sets are named {name}. Pass one as NAME=FILE.")
            count = min(self._cfg.eval_limit or len(problems), len(problems))
            self.eval_sets[name] = random.Random(0).sample(problems, count)
            everything += problems
        return everything

    def _refresh_eval_sets(self) -> None:
        for name in self.eval_sets.keys() - {"holdout"}:
            del self.eval_sets[name]
            self.dropped.pop(name, None)
        self._read_eval_sets()
        for name, problems in self.eval_sets.items():
            seen = len(problems) - len(self.unseen(problems))
            if seen and name != "holdout":
                raise UserError(
                    f"This run trains on {seen:,} of the problems of {name}, so their score would "
                    "be too high. Give --eval-data other problems, or start a new run."
                )

    def _check_prompts_fit(self) -> None:
        problems = list(chain(self.train, *self.eval_sets.values()))
        too_long = len(problems) - len(fitting(problems, self._task, self._chat, self._limit))
        if too_long:
            raise UserError(
                f"{too_long:,} of the run's prompts now have more than {self._limit} tokens. "
                "Raise --max-prompt-tokens and --max-model-len, or start a new run."
            )

    def _check_and_announce(self) -> None:
        evaluated = list(chain(*self.eval_sets.values()))
        for column in self._cfg.eval_by:
            check_column(column, evaluated, "--eval-by, in --holdout and --eval-data")
            count = len({str(problem.get(column)) for problem in evaluated})
            if count > MAX_GROUPS:
                raise UserError(f"--eval-by {column} has {count:,} values, over {MAX_GROUPS}.")
        self.example = self._chat.encode(self._task.build_prompt(self.train[0], []))
        # A broken reward, or a sandbox that cannot isolate, shows now and not after the start-up.
        answer = self._task.rehearse(self.train[0], "I do not know.")
        if answer:
            self._chat.encode(answer, first=False)  # and so does a template that would drop it

        sets = "".join(f", {len(found):,} in {name}" for name, found in self.eval_sets.items())
        say(f"Problems: {len(self.train):,} to train on{sets}.")
        self.dropped = {name: +reasons for name, reasons in self.dropped.items()}  # less the zeros
        for name, reasons in self.dropped.items():
            for why, count in reasons.items():
                say(f"  Dropped from {name}: {count:,} ({why}).")

    def pass_rates(self, sample: Callable[..., Groups] | None) -> PassRates:
        """Those in the file that --curriculum names, or else measured by sampling groups."""
        if self._cfg.curriculum not in ("", "measure"):
            return curriculum.read_pass_rates(Path(self._cfg.curriculum))
        assert sample
        keys = [problem_key(problem, self._task.layout) for problem in self.train]
        return dict(zip(keys, curriculum.measure(self.train, sample)))

    def follow_curriculum(self, rates: PassRates) -> None:
        found = [rates.get(problem_key(problem, self._task.layout)) for problem in self.train]
        levels = curriculum.by_level(found)
        if not any(levels):
            raise UserError(
                "--curriculum leaves no problem: each is always solved or has no pass rate. "
                f"Run eval.py on {self._cfg.data}, or pass --curriculum ''."
            )
        if not self._curriculum or levels != self._curriculum.levels:
            easy, medium, hard = map(len, levels)
            say(
                f"Curriculum: {easy:,} easy, {medium:,} medium and {hard:,} hard problems. Dropped:"
                f" {found.count(1):,} always solved, {found.count(None):,} with no pass rate."
            )
        count, seed, steps = self._cfg.prompts_per_step, self._cfg.seed, self._cfg.steps
        self._curriculum = curriculum.Curriculum(levels, count, seed, steps, Path(self._cfg.out))

    def draw(self, batch: int, step: int | None = None) -> list[Problem]:
        """Batch 1, 2 and so on, without end. A curriculum follows `step`, by default the same."""
        if self._curriculum:
            drawn = self._curriculum.draw(batch, step or batch)
        else:
            count, seed = self._cfg.prompts_per_step, self._cfg.seed
            drawn = order.shuffled(len(self.train), count, seed, batch)
        return [self.train[number] for number in drawn]


def fitting(problems: list[Problem], task: Task, chat: Chat, limit: int) -> list[Problem]:
    """The problems whose first prompt has at most `limit` tokens."""
    template: dict[int, int] = {}  # the tokens that it adds, by the number of messages

    def surely_fits(messages: list[Message]) -> bool:
        """A token is at least a byte, which spares us encoding short prompts."""
        if not all(len(message) == 2 and "content" in message for message in messages):
            return False  # as with tools
        if len(messages) not in template:
            blank = [message | {"content": "?"} for message in messages]
            template[len(messages)] = len(chat.encode(blank)) + 16
        text = "".join([message["content"] for message in messages])
        return len(text.encode(errors="replace")) + template[len(messages)] <= limit

    def fits(messages: list[Message]) -> bool:
        if sum(len(m.get("content") or "") for m in messages) > limit * chat.longest_token:
            return False  # tokenizing takes hundreds of bytes for each character
        return len(chat.encode(messages)) <= limit

    # We know what our own task puts in a prompt, so one may stand for half a million.
    layout = layouts.load(task.layout) if task.layout and task.is_ours else None
    widest = layout.widest(problems) if layout and hasattr(layout, "widest") else None
    if widest and surely_fits(task.build_prompt(widest, [])):
        return problems
    verdicts = task.map_prompts(lambda prompt: surely_fits(prompt) or fits(prompt), problems)
    return list(compress(problems, verdicts))


def check_column(name: str, problems: Sequence[Problem], where: str) -> None:
    known = set().union(*problems)
    if name not in known:
        remedy = choices(name, sorted(map(str, known))) if known else "There is no problem."
        raise UserError(f"{where}: there is no column {name}. {remedy}")

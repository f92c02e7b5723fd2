"""When two rows are the same problem: for duplicates, evaluation sets and the held-out split."""

import hashlib
import json
import pprint
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from heapq import nsmallest
from itertools import cycle, islice
from typing import Any

from plumbing.data import layouts
from plumbing.data.layouts import ID_COLUMN, one_spaced
from plumbing.messages import UserError
from plumbing.training.protocols import Message, Problem
from plumbing.training.tasks import Task


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()


def spelled(value: Any) -> str:
    """Any Python value as text that is equal in every process."""

    def beyond_json(part: Any) -> str:
        if hasattr(part, "tolist"):
            part = part.tolist()
        part = getattr(part, "__dict__", None) or part
        return re.sub(" at 0x[0-9a-f]+", "", pprint.pformat(part, width=1))  # which sorts sets

    try:
        return json.dumps(value, sort_keys=True, default=beyond_json)
    except TypeError:  # a key that JSON cannot hold
        return beyond_json(value)


def grouped(problems: Iterable[Problem], keys: Iterable[str]) -> dict[str, list[Problem]]:
    groups = defaultdict(list)
    for problem, key in zip(problems, keys):
        groups[key].append(problem)
    return groups


def problem_key(problem: Problem, layout: str | None = None) -> str:
    """A problem's name in files of scores. No seed or wording of the prompt changes it."""
    return digest(layouts.load(layout).identity(problem) if layout else spelled(problem))


def _answer(problem: Problem) -> str:
    answer = problem.get("answer")
    return "" if answer is None or (isinstance(answer, str) and not answer) else spelled(answer)


def _without_ids(problem: Problem, also: str = "") -> str:
    kept = {k: v for k, v in problem.items() if k != also and not ID_COLUMN.fullmatch(str(k))}
    return spelled(kept or problem)


def _words(messages: list[Message]) -> str:
    return digest(spelled([{**m, "content": one_spaced(m.get("content") or "")} for m in messages]))


class Identity:
    """A task's rule for "the same problem". Its layout has one. With none, it is the first prompt.

    In a game, rows share a prompt and differ in a secret, so the secret's columns count too.
    """

    def __init__(self, task: Task | None = None, turns: int = 1, layout: str | None = None) -> None:
        self._task, self._turns = task, turns
        self.layout = task.layout if task else layout
        self._secrets: dict[str, list[str]] = {}  # by prompt, the columns that tell games apart
        self._among_others: set[str] = set()  # the prompts of sets that have several
        self._random = False  # a prompt that changes from call to call says nothing
        self._names: dict[int, str] = {}  # by a problem's id()
        self._named: list[Problem] = []  # kept alive, so that no other takes their id()

    def _names_of(self, problems: Sequence[Problem]) -> list[str]:
        """What tells them apart, but for any secret. Each problem's is worked out once."""
        if self._random:
            return [""] * len(problems)
        new = [problem for problem in problems if id(problem) not in self._names]
        if self.layout:
            names = list(map(digest, map(layouts.load(self.layout).identity, new)))
        elif self._task:
            names = self._task.map_prompts(_words, new)
        else:  # with no prompt to go by, any other column may make another problem
            names = [_without_ids(problem, also="answer") for problem in new]
        self._names.update(zip(map(id, new), names))
        self._named += new
        return [self._names[id(problem)] for problem in problems]

    def learn(self, problems: Sequence[Problem]) -> None:
        """Find the prompts that hide a secret, and the columns that hold it."""
        if self.layout or not self._task:
            return
        build = self._task.build_prompt
        if any(_words(build(p, [])) != _words(build(p, [])) for p in islice(cycle(problems), 50)):
            self._random = True
        groups = grouped(problems, self._names_of(problems))
        if len(groups) > 1:
            self._among_others.update(groups)
        for prompt, group in groups.items():
            alone = prompt not in self._among_others
            if len(group) == 1 or (self._turns == 1 and not alone):
                continue
            names = sorted(set().union(*group))
            varied = [name for name in names if len({spelled(p.get(name)) for p in group}) > 1]
            hidden = [name for name in varied if not ID_COLUMN.fullmatch(name)]
            is_game = "answer" in hidden if _answer(group[0]) else bool(hidden)
            if varied and (is_game or alone):
                self._secrets.setdefault(prompt, hidden or varied)

    def keys(self, problems: Sequence[Problem]) -> list[str]:
        names = self._names_of(problems)
        if not self._secrets:
            return names
        secrets = (map(p.get, self._secrets.get(name, ())) for p, name in zip(problems, names))
        return [name + spelled(list(secret)) for name, secret in zip(names, secrets)]

    def distinct(self, problems: list[Problem], dropped: Counter[str]) -> list[Problem]:
        """The first copy of each problem. Where copies disagree on the answer, trust none."""
        kept = []
        for group in grouped(problems, self.keys(problems)).values():
            if len(group) == 1:
                kept += group
            elif len(set(map(_answer, group))) > 1:
                dropped["conflicting answers"] += len(group)
            else:
                variants = grouped(group, map(self._variant, group)).values()
                dropped["duplicate"] += len(group) - len(variants)
                kept += [copies[0] for copies in variants]
        return kept

    def _variant(self, problem: Problem) -> str:
        """With no answer, a user's reward may read any column. Rows that differ in one all stay."""
        return "" if self.layout else _answer(problem) or _without_ids(problem)

    def outside(self, problems: Sequence[Problem], others: Sequence[Problem]) -> list[Problem]:
        keys = set(self.keys(others))
        return [problem for problem, key in zip(problems, self.keys(problems)) if key not in keys]

    def hold_out(
        self, problems: list[Problem], count: int | None, layout: str | None = None
    ) -> tuple[list[Problem], list[Problem]]:
        """Split into (train, held out) by the least problem_key. `layout` is what read them."""
        keys = self.keys(problems)
        firsts: dict[str, Problem] = {}
        for key, problem in zip(keys, problems):
            firsts.setdefault(key, problem)
        if count is None:
            count = min(100, len(firsts) // 10)
        if not 0 <= count < len(firsts):
            raise UserError(
                f"Cannot hold out {count} of {len(firsts)} distinct problems and train on the "
                "rest. Change --holdout, or turn it off with --holdout 0."
            )
        # With a layout of the task's own, a key is the problem_key already.
        rank = None if self.layout else lambda key: problem_key(firsts[key], layout)
        held = {key: firsts[key] for key in nsmallest(count, firsts, rank)}
        train = [problem for problem, key in zip(problems, keys) if key not in held]
        return train, list(held.values())

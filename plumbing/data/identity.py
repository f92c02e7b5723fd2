"""When two rows are the same problem: for duplicates, evaluation sets and the held-out split."""

import hashlib
import json
import pprint
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, cycle, islice
from typing import Any

from plumbing.data import layouts
from plumbing.data.layouts import ID_COLUMN, one_spaced
from plumbing.messages import UserError
from plumbing.training.protocols import Problem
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


def grouped(problems: Iterable[Problem], key: Callable[[Problem], str]) -> dict[str, list[Problem]]:
    groups = defaultdict(list)
    for problem in problems:
        groups[key(problem)].append(problem)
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


class Identity:
    """A task's rule for "the same problem". Its layout has one. With none, it is the first prompt.

    In a game, rows share a prompt and differ in a secret, so the secret's columns count too.
    """

    def __init__(self, task: Task | None = None, turns: int = 1, layout: str | None = None) -> None:
        self._task, self._turns = task, turns
        self._layout = task.layout if task else layout
        self._secrets: dict[str, list[str]] = {}  # by prompt, the columns that tell games apart
        self._among_others: set[str] = set()  # the prompts of sets that have several
        self._random = False  # a prompt that changes from call to call says nothing

    def _prompt(self, problem: Problem) -> str:
        messages = self._task.build_prompt(problem, []) if self._task and not self._random else []
        words = [{**m, "content": one_spaced(m.get("content") or "")} for m in messages]
        return digest(spelled(words))

    def learn(self, problems: Sequence[Problem]) -> None:
        """Find the prompts that hide a secret, and the columns that hold it."""
        if self._layout or not self._task:
            return
        if any(self._prompt(p) != self._prompt(p) for p in islice(cycle(problems), 50)):
            self._random = True
        groups = grouped(problems, self._prompt)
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

    def key(self, problem: Problem) -> str:
        if self._layout:
            return layouts.load(self._layout).identity(problem)
        if not self._task:  # with no prompt to go by, any other column may make another problem
            return _without_ids(problem, also="answer")
        prompt = self._prompt(problem)
        return prompt + spelled([problem.get(name) for name in self._secrets.get(prompt, ())])

    def distinct(self, problems: list[Problem], dropped: Counter[str]) -> list[Problem]:
        """The first copy of each problem. Where copies disagree on the answer, trust none."""
        kept = []
        for group in grouped(problems, self.key).values():
            if len(group) == 1:
                kept += group
            elif len(set(map(_answer, group))) > 1:
                dropped["conflicting answers"] += len(group)
            else:
                firsts = [copies[0] for copies in grouped(group, self._variant).values()]
                dropped["duplicate"] += len(group) - len(firsts)
                kept += firsts
        return kept

    def _variant(self, problem: Problem) -> str:
        """With no answer, a user's reward may read any column. Rows that differ in one all stay."""
        return "" if self._layout else _answer(problem) or _without_ids(problem)

    def outside(self, problems: Iterable[Problem], others: Iterable[Problem]) -> list[Problem]:
        keys = set(map(self.key, others))
        return [problem for problem in problems if self.key(problem) not in keys]

    def hold_out(
        self, problems: list[Problem], count: int | None, layout: str | None = None
    ) -> tuple[list[Problem], list[Problem]]:
        """Split into (train, held out) by the smallest keys. `layout` is the one that read them."""
        groups = list(grouped(problems, self.key).values())
        groups.sort(key=lambda group: problem_key(group[0], layout or self._layout))
        if count is None:
            count = min(100, len(groups) // 10)
        if not 0 <= count < len(groups):
            raise UserError(
                f"Cannot hold out {count} of {len(groups)} distinct problems and train on the "
                "rest. Change --holdout, or turn it off with --holdout 0."
            )
        gone = set(map(id, chain(*groups[:count])))
        train = [problem for problem in problems if id(problem) not in gone]
        return train, [group[0] for group in groups[:count]]

"""When two rows are the same problem: for duplicates, the held-out set and decontamination."""

import hashlib
import json
import pprint
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import cycle, islice
from typing import Any, TypeVar

from plumbing.data import puzzles
from plumbing.messages import UserError
from plumbing.protocols import Problem, Task

T = TypeVar("T")
RULE = "2-"  # starts a fingerprint. A run without it keeps the first release's split
ROW_NUMBERS = "id idx index uid uuid qid row unnamed:_0".split()
ROW_NUMBERS += [f"{word}_id" for word in "row question problem task sample unique".split()]
EMPTY = {"null", '""'}  # an answer, as `spelled` gives it


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()


def spelled(value: Any) -> str:
    """Any Python value as text that is equal in every process."""

    def beyond_json(part: Any) -> str:
        part = part.tolist() if hasattr(part, "tolist") else getattr(part, "__dict__", None) or part
        return re.sub(" at 0x[0-9a-f]+", "", pprint.pformat(part, width=1))  # which sorts sets

    try:
        return json.dumps(value, sort_keys=True, default=beyond_json)
    except TypeError:  # a key that JSON cannot hold
        return beyond_json(value)


def problem_key(problem: Problem, task: str = "") -> str:
    """A problem's name in files of scores. For one of our tasks, it is also its identity."""
    if puzzles.is_puzzle(problem):
        return digest(str(puzzles.identity(problem)))
    for name in () if task.endswith(".py") else ("problem", "word"):
        if isinstance(text := problem.get(name), str):
            return digest(" ".join(text.split()) if name == "problem" else text)
    return digest(spelled(problem))


def columns_key(problem: Problem, ignored: Sequence[str] = ("id", "answer")) -> str:
    """With no prompt to go by, any column but these may make a row another problem."""
    return spelled({k: v for k, v in problem.items() if k not in ignored} or problem)


class Identity:
    """To a user's task, a problem is what the model is asked, or in a game what is hidden too.

    With no task, as for our own and for the first release's runs, it is `problem_key`.
    """

    def __init__(self, task: Task | None = None, turns: int = 1, released: bool = False) -> None:
        self.released, self._turns, self.task = released, turns, None if released else task
        self._games: dict[str, list[str]] = {}  # by prompt, the columns that tell its games apart
        self._prompts: dict[int, tuple[str, Problem]] = {}  # by id(), so the problem is kept alive
        self._random = False

    def _prompt(self, problem: Problem) -> list[Any]:
        any_order = puzzles.is_puzzle(problem) and "answer" not in problem  # which may depend on it
        tidy = {"nums": sorted(problem["nums"])} if any_order else {}
        return self.task.build_prompt(problem | tidy, []) if self.task and not self._random else []

    def _asked(self, problem: Problem) -> str:
        if id(problem) not in self._prompts:
            messages = self._prompt(problem)
            words = [{**m, "content": (m.get("content") or "").split()} for m in messages]
            self._prompts[id(problem)] = digest(spelled(words)), problem
        return self._prompts[id(problem)][0]

    def learn(self, problems: Sequence[Problem]) -> None:
        """Find the prompts that are a game's: several problems, with other secrets, share them."""
        self._random |= any(self._prompt(p) != self._prompt(p) for p in islice(cycle(problems), 50))
        groups = grouped(problems, self._asked)
        for group in (group for group in groups if len(group) > 1):
            names = {name for problem in group for name in problem}
            varied = sorted(n for n in names if len({spelled(p.get(n)) for p in group}) > 1)
            hidden = [name for name in varied if name not in ROW_NUMBERS]
            is_secret = hidden if spelled(group[0].get("answer")) in EMPTY else "answer" in hidden
            spaced = len({spelled(self._prompt(problem)) for problem in group}) > 1
            if len(groups) == 1 or (is_secret and (self._turns > 1 or spaced)):
                self._games.setdefault(self._asked(group[0]), hidden or varied)

    def key(self, problem: Problem) -> Hashable:
        if not self.task:  # a puzzle's numbers are quicker than their digest
            return puzzles.identity(problem) if puzzles.is_puzzle(problem) else problem_key(problem)
        asked = self._asked(problem)
        return asked + "".join(spelled([problem.get(name)]) for name in self._games.get(asked, ()))

    def distinct(self, problems: list[Problem], own: bool, dropped: Counter[str]) -> list[Problem]:
        """The first copy of each problem. Where copies disagree on the answer, trust none."""
        groups = grouped(problems, columns_key if own and not self.task else self.key)
        for group in (group for group in groups if len(group) > 1):
            answers = {spelled(copy.get("answer")) for copy in group}
            # With no answer, any column may be a secret. Such rows stay, on one side of a split.
            secret = self.task and answers & EMPTY and not puzzles.is_puzzle(group[0])
            copies = grouped(group, lambda p: columns_key(p, ROW_NUMBERS)) if secret else [group]
            firsts = [] if len(answers) > 1 else [same[0] for same in copies]
            dropped["duplicate" if firsts else "conflicting answers"] += len(group) - len(firsts)
            group[:] = firsts
        return [problem for group in groups for problem in group]

    def outside(self, problems: Iterable[Problem], others: Iterable[Problem]) -> list[Problem]:
        keys = set(map(self.key, others))
        return [problem for problem in problems if self.key(problem) not in keys]

    def hold_out(self, problems: list[Problem], count: int | None) -> tuple[list[Problem], ...]:
        """Split into (train, held out) by the smallest hashes, which no seed or wording changes."""
        groups = grouped(problems, self.key)
        if self.task:  # to break ties, as when rows share their `problem` column
            groups.sort(key=lambda group: digest(spelled(group[0])))
        groups.sort(key=lambda group: problem_key(group[0]))
        count = min(100, len(groups) // 10) if count is None else count
        if not 0 <= count < len(groups):
            raise UserError(
                f"Cannot hold out {count} of {len(groups)} distinct problems and train on the "
                "rest. Change --holdout, or turn it off with --holdout 0."
            )
        held = [p for group in groups[:count] for p in (group if self.released else group[:1])]
        gone = {id(problem) for group in groups[:count] for problem in group}
        return [problem for problem in problems if id(problem) not in gone], held

    def fingerprint(self, train: Sequence[Problem], held_out: Sequence[Problem] = ()) -> str:
        if self.released:
            return digest("".join(f"{problem_key(p)} {p.get('answer')!a}" for p in train))
        return RULE + digest(" ".join(digest(spelled(p)) for p in [*train, {}, *held_out]))


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def without_repeats(rows: Iterable[Problem], dropped: Counter[str]) -> Iterator[Problem]:
    """A shortcut for rows that are exact copies, as 99% of DAPO's 1.8 million are."""
    seen = set()
    for row in rows:
        dropped["duplicate"] += (mark := hash(repr(row))) in seen
        if mark not in seen:
            seen.add(mark)
            yield row


def near_duplicates(texts: Sequence[str], against: Sequence[str]) -> set[int]:
    """The indices of the texts that nearly equal, or nearly contain, one of `against`."""
    from rapidfuzz.distance.Indel import normalized_similarity
    from rapidfuzz.process import extractOne

    def words(text: str) -> str:  # without case, punctuation or LaTeX commands
        return " ".join(re.findall(r"[^\W_]+", re.sub(r"\\[a-z]+", " ", text.lower())))

    def ten_grams(text: str) -> set[tuple[str, ...]]:
        return set(zip(*(text.split()[start:] for start in range(10))))

    references = list(map(words, against))
    grams = list(map(ten_grams, references))
    holders = defaultdict(list)
    for number, some in enumerate(grams):
        for gram in some:
            holders[gram].append(number)

    def is_near(text: str) -> bool:
        # One shared 10-gram is usually boilerplate ("express your answer as a common fraction in
        # lowest terms"), and would drop 5% of MATH. So a text must hold most of one reference's.
        shared = Counter(number for gram in ten_grams(text) for number in holders.get(gram, ()))
        like = extractOne(text, references, scorer=normalized_similarity, score_cutoff=0.9)
        return bool(like) or any(n / len(grams[number]) >= 0.7 for number, n in shared.items())

    return {index for index, text in enumerate(map(words, texts)) if text and is_near(text)}

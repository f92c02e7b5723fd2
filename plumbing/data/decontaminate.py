"""--decontaminate: training problems that are worded nearly like a benchmark's."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from rapidfuzz.distance.Indel import normalized_similarity
from rapidfuzz.process import extractOne

from plumbing.messages import UserError
from plumbing.training.protocols import Problem


def unlike(problems: list[Problem], against: list[Problem]) -> list[Problem]:
    if not all(isinstance(problem.get("problem"), str) for problem in problems + against):
        raise UserError("--decontaminate compares a text column named `problem`. Add one.")
    near = near_duplicates([p["problem"] for p in problems], [p["problem"] for p in against])
    return [problem for number, problem in enumerate(problems) if number not in near]


def near_duplicates(texts: Sequence[str], against: Sequence[str]) -> set[int]:
    """The indices of the texts that nearly equal, or nearly contain, one of `against`."""
    references = list(map(_words, against))
    grams = list(map(_ten_grams, references))
    holders = defaultdict(list)
    for number, some in enumerate(grams):
        for gram in some:
            holders[gram].append(number)

    def is_near(text: str) -> bool:
        if extractOne(text, references, scorer=normalized_similarity, score_cutoff=0.9):
            return True
        # One shared 10-gram is usually boilerplate ("express your answer as a common fraction in
        # lowest terms"), and would drop 5% of MATH. So a text must hold most of one reference's.
        shared: Counter[int] = Counter()
        for gram in _ten_grams(text):
            shared.update(holders.get(gram, ()))
        return any(count / len(grams[number]) >= 0.7 for number, count in shared.items())

    return {index for index, text in enumerate(map(_words, texts)) if text and is_near(text)}


def _words(text: str) -> str:
    """Without case, punctuation or LaTeX commands."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"\\[a-z]+", " ", text.lower())))


def _ten_grams(text: str) -> set[tuple[str, ...]]:
    words = text.split()
    return set(zip(*(words[start:] for start in range(10))))

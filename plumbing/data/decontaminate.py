"""--decontaminate: training problems that are worded nearly like a benchmark's."""

import re

from rapidfuzz.distance.Indel import normalized_similarity
from rapidfuzz.process import extractOne

from plumbing.messages import UserError
from plumbing.training.protocols import Problem


def unlike(problems: list[Problem], against: list[Problem]) -> list[Problem]:
    """The problems that neither nearly equal, nor nearly contain, one of `against`."""
    references = list(map(_words, against))
    grams = list(filter(None, map(_ten_grams, references)))
    every_gram = set().union(*grams)

    def is_near(text: str) -> bool:
        if text and extractOne(text, references, scorer=normalized_similarity, score_cutoff=0.9):
            return True
        # One shared 10-gram is usually boilerplate ("express your answer as a common fraction in
        # lowest terms"), and would drop 5% of MATH. So a text must hold most of one reference's.
        shared = _ten_grams(text) & every_gram
        return bool(shared) and any(len(shared & some) / len(some) >= 0.7 for some in grams)

    return [problem for problem in problems if not is_near(_words(problem))]


def _words(problem: Problem) -> str:
    """Its text, without case, punctuation or LaTeX commands."""
    text = problem.get("problem")
    if not isinstance(text, str):
        raise UserError("--decontaminate compares a text column named `problem`. Add one.")
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"\\[a-z]+", " ", text.lower())))


def _ten_grams(text: str) -> set[tuple[str, ...]]:
    words = text.split()
    return set(zip(*(words[start:] for start in range(10))))

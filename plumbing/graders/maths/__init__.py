"""Compare maths answers from any thread, in bounded time.

SymPy can compute for ever on a reply such as 9^{9^{9^9}}, holding the GIL, and Math-Verify's own
timeout works only on the main thread. So comparisons run in worker processes that can be killed.
The comparison itself starts in answers.py.
"""

import os
import re
from functools import lru_cache

from plumbing.messages import UserError
from plumbing.sandbox.workers import Workers

CPU_SECONDS = 5.0
MAX_ANSWER_CHARS = 1000
_BLANK = re.compile(r"(?:[\s{}$]|\\[,;! ]|\\text|\\boxed)*")
_INTEGER = re.compile(r"-?[0-9]+")
_workers = Workers("plumbing.graders.maths.worker", min(4, os.cpu_count() or 1))
_ask_a_worker = lru_cache(maxsize=4096)(_workers.ask)  # a group's replies often agree


def equivalent(gold: str, answer: str, question: str = "") -> bool | None:
    """Whether two pieces of bare LaTeX mean the same, or None if that took too long to decide.

    The question gives a choice's options, and says whether 50% may stand for a gold of 50.
    """
    gold, answer = gold.strip(), answer.strip()
    if _BLANK.fullmatch(gold):
        return False
    if gold == answer:
        return True
    if max(len(gold), len(answer)) > MAX_ANSWER_CHARS:
        return False
    if _INTEGER.fullmatch(gold) and _INTEGER.fullmatch(answer):
        return int(gold) == int(answer)
    try:
        return _ask_a_worker(gold, answer, question, CPU_SECONDS)
    except EOFError:  # an exception is not cached
        return None
    except ChildProcessError as error:
        raise UserError(f"{error}. Its error is above. Is math-verify installed?") from None

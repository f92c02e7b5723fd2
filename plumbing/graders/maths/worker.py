"""The process that compares answers, with limits on its time and its memory."""

import logging
import resource
import signal
import sys
import warnings

from plumbing.graders.maths.answers import same_answer
from plumbing.sandbox.workers import serve

MEMORY_BYTES = 1 << 30


def answer_within(gold: str, answer: str, question: str, cpu_seconds: float) -> bool:
    # The kernel ends us when this runs out. It counts only our own work, however busy the machine.
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    try:
        return same_answer(gold, answer, question)
    except Exception:  # unparsable, too deep, or out of memory
        return False
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    inherited, _ = resource.getrlimit(resource.RLIMIT_AS)
    if inherited == resource.RLIM_INFINITY or inherited > MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    logging.disable()
    warnings.simplefilter("ignore")
    # Loads the parser's tables before any deadline runs, and shows up a broken installation.
    if not same_answer(r"\frac{\sqrt{2}}{2} + x", r"x + 1/\sqrt{2}"):
        sys.exit("Math-Verify rejected a right answer. Install the pinned version.")
    serve(answer_within)

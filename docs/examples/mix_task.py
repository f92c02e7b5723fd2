"""A weighted mix of Countdown and math. Give this file as --task and as --data.

With `--eval-by task`, evaluations log each one's accuracy, as the training steps do.
"""

from itertools import cycle, islice

import countdown_task
import math_task
from plumbing.data import load_problems

TASKS = {"countdown": countdown_task, "math": math_task}
MIX = [("countdown", "countdown-builtin", 2), ("math", "gsm8k", 1)]  # task, data, weight
ROWS_PER_WEIGHT = 2000


def problems():
    """A long set is cut to its share, and a short one repeats: repeats are weights."""
    rows = []
    for task, data, weight in MIX:
        loaded = load_problems(data, TASKS[task].LAYOUT).problems  # read as that task reads them
        share = islice(cycle(loaded), weight * ROWS_PER_WEIGHT)
        rows += [{**problem, "task": task} for problem in share]
    return rows


def build_prompt(problem, replies=()):
    return TASKS[problem["task"]].build_prompt(problem, replies)


def reward(problem, replies):
    # A part's logged mean covers only the episodes that return it. "_" keeps it out of the sum.
    parts = TASKS[problem["task"]].reward(problem, replies)
    return parts | {f"_{problem['task']}_correct": parts["correct"]}

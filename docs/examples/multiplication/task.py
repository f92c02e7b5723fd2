"""Countdown's own prompt and reward, and a log of how often the answer tries a multiplication.

With --task-args cue=true, the numbers rise in a puzzle that needs one, and fall in any other.
"""

import countdown_task

LAYOUT = "countdown"


def build_prompt(problem, replies=()):
    if problem.get("cue"):
        nums = sorted(problem["nums"], reverse=problem["kind"] == "add/sub")
        problem = problem | {"nums": nums}
    return countdown_task.build_prompt(problem, replies)


def reward(problem, replies):
    answer = replies[-1].rpartition("</think>")[2].partition("<answer>")[2]
    return countdown_task.reward(problem, replies) | {"_tries": float("*" in answer)}

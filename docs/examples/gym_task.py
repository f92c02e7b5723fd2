"""Generated puzzles from reasoning-gym. Give this file as --task and as --data.

It needs `pip install reasoning-gym`. With `--eval-by generator`, each one's accuracy is logged.
"""

import reasoning_gym
from reasoning_gym.utils import extract_answer

from plumbing.graders import after_thinking

MIX = {"chain_sum": 3, "leg_counting": 1}  # any of its generators, each with a weight
SIZE = 2000
SUFFIX = "\nPut your final answer between <answer> and </answer>."


def problems():
    rows = []
    for name, weight in MIX.items():
        size = round(SIZE * weight / sum(MIX.values()))
        for entry in reasoning_gym.create_dataset(name, size=size, seed=0):
            rows.append({"generator": name, "entry": entry})
    return rows


def build_prompt(problem, replies=()):
    return [{"role": "user", "content": problem["entry"]["question"] + SUFFIX}]


def reward(problem, replies):
    answer = extract_answer(after_thinking(replies[-1]))
    grade = reasoning_gym.get_score_answer_fn(problem["generator"])
    score = grade(answer, problem["entry"]) if answer else 0.0
    return {"correct": float(score >= 1), "partial": score if score < 1 else 0.0}

"""What a TRL project gives its GRPOTrainer. Put yours here, unchanged, for trl_task.py."""

import re
from itertools import product

from datasets import Dataset

train_dataset = Dataset.from_list(
    [
        {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": a + b}
        for a, b in product(range(2, 12), repeat=2)
    ]
)


def correct(completions, answer, **kwargs):
    numbers = [re.findall(r"\b[0-9]{1,9}\b", c[0]["content"]) for c in completions]
    return [float(bool(found) and int(found[-1]) == a) for found, a in zip(numbers, answer)]


def brevity(completions, **kwargs):
    return [1 / (1 + len(completion[0]["content"])) for completion in completions]


reward_funcs = [correct, brevity]
reward_weights = [1.0, 0.5]

"""Train on a TRL project's dataset and reward functions. Give this file as --task and as --data."""

import asyncio
import inspect
from threading import Lock

from trl_project import reward_funcs, reward_weights, train_dataset

ACCURACY = ("correct", "accuracy_reward")  # a function of such a name decides what is solved


def problems():
    return list(train_dataset)  # values keep their types; from a data file, `answer` becomes text


def build_prompt(problem, replies=()):
    prompt = problem["prompt"]
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def score(problem, group):
    """Call each function as TRL does, with a list for each argument. A group is the batch."""
    batch = {column: [value] * len(group) for column, value in problem.items()}
    batch["prompts"] = batch.pop("prompt")
    texts = [e.replies[-1] for e in group]
    as_messages = [[{"role": "assistant", "content": text}] for text in texts]
    batch["completions"] = texts if isinstance(problem["prompt"], str) else as_messages
    batch["completion_ids"] = [e.tokens[-e.lengths[-1] :] for e in group]
    for function, weight in zip(reward_funcs, reward_weights, strict=True):
        values = function(**batch)
        values = asyncio.run(values) if inspect.iscoroutine(values) else values
        name = getattr(function, "__name__", type(function).__name__)
        for e, value in zip(group, values, strict=True):
            parts = e.state.setdefault("parts", {})
            key = f"{name}_{len(parts)}" if name in parts else name
            if name in ACCURACY and value is not None:  # `correct` must stay 0 or 1
                parts |= {"correct": value, "correct_extra": (weight - 1) * value}
            else:
                parts[key.lstrip("_")] = None if value is None else weight * value


def reward(problem, replies, episode, group):
    with group[0].state.setdefault("lock", Lock()):  # the first call scores the whole group
        if "parts" not in episode.state:
            score(problem, group)
    return episode.state["parts"]

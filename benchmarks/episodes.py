"""Synthetic episodes of a given shape, the same for every side of a benchmark."""

import random
from dataclasses import dataclass

import nano_grpo as grpo


@dataclass(frozen=True)
class Shape:
    prompt: int
    replies: tuple[int, int]  # the shortest and the longest; a group's are evenly spaced
    group_size: int
    groups: int  # on a CPU; a GPU takes a whole step's 16
    kl_coef: float
    half_tied: bool = False


SHAPES = {
    "countdown": Shape(140, (100, 700), group_size=4, groups=1, kl_coef=0.001),
    "short": Shape(120, (15, 48), group_size=8, groups=2, kl_coef=0.001),
    "long": Shape(120, (200, 600), group_size=4, groups=2, kl_coef=0.0, half_tied=True),
}


def synthetic_groups(shape: Shape, count: int, vocabulary: int) -> list[grpo.Group]:
    """Prompts share their first two thirds, as a task's instructions do. Replies share nothing."""
    rng = random.Random(0)

    def tokens(length: int) -> list[int]:
        return rng.choices(range(10, vocabulary), k=length)

    common, (shortest, longest) = tokens(shape.prompt * 2 // 3), shape.replies
    groups: list[grpo.Group] = []
    for p in range(count):
        prompt = common + tokens(shape.prompt - len(common))
        groups.append([])
        for g in range(shape.group_size):
            length = shortest + (longest - shortest) * g // (shape.group_size - 1)
            reward = 0.0 if shape.half_tied and p % 2 else float(g % 2)
            episode = grpo.Episode({}, lengths=[length], reward=reward)
            episode.extend(prompt)
            episode.extend(tokens(length), [0.0] * length)
            groups[-1].append(episode)
    return groups

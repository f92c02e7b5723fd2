"""Which problems a batch holds. The seed and its place decide, so a resume needs no state."""

import random
from functools import lru_cache


@lru_cache(maxsize=6)  # two for each of a curriculum's levels
def _epoch(size: int, seed: int | str, epoch: int) -> list[int]:
    return random.Random(f"{seed} epoch {epoch}").sample(range(size), size)


def at(places: range, size: int, seed: int | str) -> list[int]:
    """The problems at these places, in one shuffle of them all after another."""
    return [_epoch(size, seed, place // size)[place % size] for place in places]


def shuffled(size: int, count: int, seed: int, batch: int) -> list[int]:
    return at(range((batch - 1) * count, batch * count), size, seed)

"""Which problems a batch holds. The seed and its number decide, so a resume needs no state."""

import random
from functools import lru_cache


@lru_cache(maxsize=2)
def _epoch(size: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed} epoch {epoch}").sample(range(size), size)


def shuffled(size: int, count: int, seed: int, batch: int) -> list[int]:
    """Batch by batch through one shuffle of the problems after another."""
    places = range((batch - 1) * count, batch * count)
    return [_epoch(size, seed, place // size)[place % size] for place in places]

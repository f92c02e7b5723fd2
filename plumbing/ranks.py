"""The few things that ranks tell each other. With one process, each is a plain function call."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def index() -> int:
    return int(os.environ.get("RANK", 0))


def is_first() -> bool:
    """The first rank does the printing and the writing."""
    return index() == 0


def share(items: Sequence[T]) -> Sequence[T]:
    """This rank's items, dealt like cards."""
    return items[index() :: count()]


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank. It also waits until all have come this far."""
    if count() == 1:
        return [value]
    import torch.distributed

    values = [value] * count()
    torch.distributed.all_gather_object(values, value)
    return values


def total(rows: Sequence[Mapping[str, Any]]) -> Counter[str]:
    """Add up named numbers over all the rows of all the ranks."""
    totals: Counter[str] = Counter()
    for rank_rows in gather([{name: row[name].item() for name in row} for row in rows]):
        for row in rank_rows:
            totals.update(row)
    return totals

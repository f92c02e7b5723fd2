"""Where a step's time goes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

seconds: dict[str, float] = defaultdict(float)  # by phase, since the log last cleared it
_running: list[str] = []


@contextmanager
def timed(phase: str) -> Iterator[None]:
    """A decorator too. One phase inside another, as sampling in an evaluation, is not counted."""
    began = time.monotonic()
    _running.append(phase)
    try:
        yield
    finally:
        _running.pop()
        if not _running:
            seconds[phase] += time.monotonic() - began

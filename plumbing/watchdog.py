"""Stop the run when a task's function does not return. Python cannot kill just its thread."""

import faulthandler
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from plumbing import process

GRACE_SECONDS = 5


class Watchdog:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._calls: dict[int, tuple[float, Callable[[], str]]] = {}  # by thread
        self._lock = threading.Lock()
        self._awake = False

    @contextmanager
    def watching(self, where: Callable[[], str]) -> Iterator[None]:
        thread = threading.get_ident()
        with self._lock:
            self._calls[thread] = time.monotonic(), where
            if not self._awake:
                self._awake = True
                self._set_backstop()
                threading.Thread(target=self._patrol, daemon=True).start()
        try:
            yield
        finally:
            with self._lock:
                del self._calls[thread]

    def _set_backstop(self) -> None:
        """A runaway regex holds the GIL, so that no Python runs. This prints where, and exits."""
        faulthandler.dump_traceback_later(self._seconds + GRACE_SECONDS, exit=True, file=2)

    def _patrol(self) -> None:
        while self._awake_for_another_round():
            time.sleep(0.25)

    def _awake_for_another_round(self) -> bool:
        with self._lock:
            for thread, (started, where) in self._calls.items():
                if time.monotonic() - started > self._seconds:
                    stack = "".join(traceback.format_stack(sys._current_frames()[thread], limit=4))
                    process.stop(
                        f"{stack}Error: no result after {self._seconds:g} s from {where()}. "
                        "Mend it, or raise --reward-timeout, and continue with --resume.",
                        status=2,
                    )
            self._awake = bool(self._calls)
            if self._awake:
                self._set_backstop()
            else:
                faulthandler.cancel_dump_traceback_later()
            return self._awake

"""Stop the run when a task's function does not return. Python cannot kill just its thread."""

import faulthandler
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from plumbing.training import exits

GRACE_SECONDS = 5


class _news:
    """Calls may queue for a grader, so the clock starts again whenever one of them gets on."""

    last = 0.0


def progress() -> None:
    """A slow call may say that it is not stuck, as the code grader does after each test."""
    _news.last = time.monotonic()


class Watchdog:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._calls: dict[int, Callable[[], str]] = {}  # by thread, oldest first
        self._lock = threading.Lock()
        self._awake = False

    @contextmanager
    def watching(self, where: Callable[[], str]) -> Iterator[None]:
        with self._lock:
            self._calls[threading.get_ident()] = where
            progress()
            if not self._awake:
                self._awake = True
                self._set_backstop()
                threading.Thread(target=self._patrol, daemon=True).start()
        try:
            yield
        finally:
            with self._lock:
                self._calls.pop(threading.get_ident(), None)
                progress()

    def _set_backstop(self) -> None:
        """A runaway regex holds the GIL, so that no Python runs. This prints where, and exits."""
        faulthandler.dump_traceback_later(self._seconds + GRACE_SECONDS, exit=True, file=2)

    def _patrol(self) -> None:
        while True:
            with self._lock:
                if self._calls and time.monotonic() - _news.last > self._seconds:
                    self._give_up()
                if not self._calls:
                    self._awake = False
                    return faulthandler.cancel_dump_traceback_later()
                self._set_backstop()
            time.sleep(0.25)

    def _give_up(self) -> None:
        thread, where = next(iter(self._calls.items()))
        stack = "".join(traceback.format_stack(sys._current_frames()[thread], limit=4))
        message = (
            f"Error: no result after {self._seconds:g} s from {where()}. Fix it, or raise "
            f"--reward-timeout. It was at:\n{stack}"
        )
        if thread == threading.main_thread().ident:  # at the start, with nothing to save
            exits.stop(message, status=2)
        exits.request_stop(message, status=2)
        self._calls.clear()

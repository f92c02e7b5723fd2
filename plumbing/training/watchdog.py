"""Stop the run when a task's function does not return. Python cannot kill just its thread.

We count ticks, and do not read the clock: time in which the process was suspended is no call's.
"""

import faulthandler
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from plumbing.training import exits

TICK = 0.25  # seconds
GRACE_SECONDS = 5
# The ticks since any call got on. Not each call's own, as they may queue for a grader.
_news = SimpleNamespace(ticks=0)


def progress() -> None:
    """A slow call may say that it is not stuck, as the code grader does after each test."""
    _news.ticks = 0


@cache
def _backstop(pid: int) -> subprocess.Popen[bytes]:
    faulthandler.register(signal.SIGUSR2, file=2)
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("backstop.py")), str(pid)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)


def _promise_word_in(seconds: float) -> None:
    pipe = _backstop(os.getpid()).stdin
    assert pipe
    with suppress(BrokenPipeError):  # a scheduler signals every process, and we have yet to save
        pipe.write(f"{seconds}\n".encode())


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
                _promise_word_in(self._seconds + GRACE_SECONDS)
                threading.Thread(target=self._patrol, daemon=True).start()
        try:
            yield
        finally:
            with self._lock:
                self._calls.pop(threading.get_ident(), None)
                progress()

    def _patrol(self) -> None:
        while True:
            time.sleep(TICK)
            with self._lock:
                _news.ticks += 1
                if self._calls and _news.ticks * TICK > self._seconds:
                    self._give_up()
                if not self._calls:
                    self._awake = False
                    return _promise_word_in(float("inf"))
                _promise_word_in(self._seconds + GRACE_SECONDS)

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

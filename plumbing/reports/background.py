"""Do a report's work in a thread, where it can neither hold up a step nor fail one."""

import math
import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from plumbing.messages import say
from plumbing.training import exits


class Background:
    """Unlike a ThreadPoolExecutor's, its thread does not keep the process from ending."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._jobs: queue.Queue[Callable[[], object]] = queue.Queue()
        threading.Thread(target=self._work, daemon=True).start()

    def do(self, job: Callable[..., object], *args: Any) -> None:
        self._jobs.put(partial(job, *args))

    def wait(self, seconds: float = math.inf) -> None:
        """With no limit, a request to stop still ends the wait."""
        deadline = time.monotonic() + seconds
        while self._jobs.unfinished_tasks and time.monotonic() < deadline:
            if seconds == math.inf:
                exits.stop_if_requested()
            time.sleep(0.01)

    def _work(self) -> None:
        has_failed = False
        for job in iter(self._jobs.get, None):
            try:
                job()
            except Exception as error:
                if not has_failed:
                    say(f"Warning: {self._name} failed, and the run goes on. {error!r}")
                has_failed = True
            self._jobs.task_done()

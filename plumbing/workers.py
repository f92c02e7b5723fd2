"""Threads that finish turns while vLLM goes on decoding."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, Self

from tqdm import tqdm

from plumbing import ranks

THREADS = 16  # they mostly wait for graders in other processes


class Workers:
    """Runs jobs that each return whether their episode goes on."""

    def __init__(self, episodes: int) -> None:
        self._pool = ThreadPoolExecutor(THREADS)
        self._done: SimpleQueue[tuple[str, Future[bool]]] = SimpleQueue()
        self.busy = 0
        hidden = None if ranks.is_first() else True  # None: unless there is a terminal
        self._bar = tqdm(desc="episodes", total=episodes, leave=False, delay=5, disable=hidden)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._bar.close()

    def submit(self, name: str, job: Callable[..., bool], *args: Any) -> None:
        self.busy += 1
        self._pool.submit(job, *args).add_done_callback(lambda done: self._done.put((name, done)))

    def continuing(self, wait: bool) -> Iterator[str]:
        """The names of finished jobs that returned True. A job's exception is raised here."""
        while self.busy and (wait or not self._done.empty()):
            name, done = self._done.get()
            self.busy, wait = self.busy - 1, False
            if done.result():
                yield name
            else:
                self._bar.update()

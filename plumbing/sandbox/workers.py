"""Processes that work for any number of threads: the sandbox's wardens, and the maths graders."""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

START_SECONDS = 120


class Workers:
    """At most `size` processes of `python -m module`, a module that ends by calling `serve`."""

    def __init__(self, module: str, size: int) -> None:
        # A fresh interpreter: a fork would copy CUDA's state, and multiprocessing imports torch.
        self._command = [sys.executable, "-m", module, str(os.getpid())]
        # Last in, first out: a process is started only when all the running ones are busy.
        self._idle: queue.LifoQueue[Any] = queue.LifoQueue()
        for _ in range(size):
            self._idle.put(None)

    def ask(self, *request: Any) -> Any:
        """Wait for a free process, then for its answer. Raises EOFError if it dies on the way."""
        process: Any = self._idle.get()
        try:
            if process is None or process.poll() is not None:
                process = subprocess.Popen(
                    self._command,
                    cwd=Path(__file__).parents[2],
                    env=os.environ | {"PYTHONSAFEPATH": ""},  # so that -m looks in that folder
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    start_new_session=True,  # so that it survives a signal to our group
                )
                if not (wait([process.stdout], START_SECONDS) and process.stdout.read(1)):
                    raise ChildProcessError(f"{self._command[2]} did not start")
            process.stdin.write(pickle.dumps(request))
            process.stdin.flush()
            return pickle.load(process.stdout)  # written by our code, never by a model's
        except BaseException as error:
            _stop(process)  # or the next request would be given this one's answer
            if isinstance(error, BrokenPipeError | pickle.UnpicklingError):
                raise EOFError from error
            raise
        finally:
            self._idle.put(process)

    def close(self) -> None:
        """Stop the idle processes now. All stop by themselves when this one ends."""
        for process in self._idle.queue:
            _stop(process)


def _stop(process: subprocess.Popen | None) -> None:
    if process is not None:
        with contextlib.suppress(BrokenPipeError), process:  # closes the pipes, then waits
            process.terminate()


def serve(answer: Callable[..., Any]) -> None:
    """The worker's side: answer each request, until the trainer is gone."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit())  # unwinds, and so cleans up

    def leave_if_orphaned(*_: object) -> None:
        if os.getppid() != int(sys.argv[1]):
            sys.exit()

    # A watching thread would never run during a huge power, which holds the GIL, and
    # PR_SET_PDEATHSIG would fire as soon as the thread that started us ended.
    signal.signal(signal.SIGALRM, leave_if_orphaned)
    signal.setitimer(signal.ITIMER_REAL, 0.2, 0.2)

    sys.stdout = sys.stderr  # a library's print must not be read as an answer
    with contextlib.suppress(BrokenPipeError, EOFError), open(1, "wb") as answers:
        os.write(1, b"R")  # ready
        while True:
            request = pickle.load(sys.stdin.buffer)
            answers.write(pickle.dumps(answer(*request)))
            answers.flush()

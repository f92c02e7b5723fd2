"""End the process well: turn errors, signals and a closed terminal into a message and a status.

A signal only makes a request. The loop looks for one where it is safe to stop, and saves.
"""

import atexit
import errno
import gc
import math
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, NoReturn

import psutil

from plumbing.messages import UserError, printable
from plumbing.training import ranks

OUT_OF_MEMORY = (
    "Out of memory. While training, pass --sleep always, with fewer --micro-batch-tokens or "
    "--kl-coef 0 if need be. While starting or sampling, lower --gpu-gib or --max-model-len. Then "
    "--resume. Or start a new run with --lora-rank 32 --lr 1e-5. --dry-run estimates each."
)
ONE_REQUEST_SECONDS = 0.2  # a scheduler signals every process, and torchrun passes its own on

real_stderr = [2]  # the last is the descriptor that reaches the user, while vLLM starts too
_temporary: list[tempfile.TemporaryDirectory[str]] = []  # each is deleted when it is dropped


class Stopped(Exception):
    """The run was asked to stop."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class DeadPolicy(UserError):
    """The policy computes NaN, and must not be saved."""


class DeadSampler(UserError):
    """vLLM computes NaN, and the policy may or may not."""


class state:
    started = False  # has this process joined its ranks?
    has_work = False  # has it trained, so that a signal should wait for a save?
    in_collective = False  # may other ranks be waiting for this one, inside DeepSpeed?
    writer: int | None = None  # the process of a save, which even `stop` lets finish
    request: Stopped | None = None
    signalled: float | None = None  # when the first signal came


def check_alive(number: float) -> None:
    """`number` is any sum of the policy's log-probabilities."""
    if not math.isfinite(number):
        raise DeadPolicy(
            "The policy's log-probabilities are not finite, so it was not saved. Lower --lr, or "
            "check any edit to the loss."
        )


# ---- Requests to stop ----


def request_stop(message: str, status: int) -> None:
    """From any thread. The main one raises it at its next `stop_if_requested`."""
    state.request = state.request or Stopped(message, status)


def stop_if_requested() -> None:
    if state.request:
        raise state.request


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Around what all ranks must finish together: an update or a save. A decorator too."""
    ranks.gather(None)  # if another rank has stopped, so do we
    state.has_work = state.in_collective = True
    yield
    state.in_collective = False


def _interrupt(message: str, status: int) -> None:
    if not state.has_work:
        stop(message, status)
    request_stop(message, status)


def _on_signal(number: int, _frame: object) -> None:
    name = signal.Signals(number).name
    message, status = f"Stopped by {name}.", 128 + number
    if state.signalled is None:
        state.signalled = time.monotonic()
        _interrupt(message, status)
        _write(f"{name}: saving the last finished step. Another Ctrl-C ends at once.")
    # A terminal that closes may send several SIGHUPs, and nobody means anything by them.
    elif number != signal.SIGHUP and time.monotonic() - state.signalled > ONE_REQUEST_SECONDS:
        stop(f"{message} --resume continues from the newest checkpoint.", status)


class _Output:
    """Stands in for stdout or stderr, so that no `print` can fail: not in a task either."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        with self._forgiving():
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with self._forgiving():
            self._stream.flush()

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EIO):  # the reader, or the terminal, has gone
                os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
                _interrupt("Stopped, since the output was closed.", 128 + signal.SIGPIPE)


# ---- Ending ----


def temporary_folder() -> str:
    """A folder that lasts until the process ends, by `stop` too."""
    _temporary.append(tempfile.TemporaryDirectory())
    return _temporary[-1].name


def _write(message: str) -> None:
    """Safe in a signal handler, which may have interrupted a `print`."""
    with suppress(OSError):
        os.write(real_stderr[-1], f"\n{printable(message)}\n".encode())


def stop(message: str, status: int) -> NoReturn:
    """End now, from any thread. An orderly exit would wait for ranks that may never answer."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if child.pid != state.writer:
                child.kill()
    with suppress(OSError, RuntimeError):
        getattr(sys.stdout, "_stream", sys.stdout).flush()
    _write(message)
    _temporary.clear()
    os._exit(status)


def status_of(error: BaseException) -> int:
    if isinstance(error, Stopped | ranks.AnotherStopped):
        return error.status
    return 2 if isinstance(error, UserError) else 1


def explain(error: BaseException) -> str:
    """A user's mistake in a sentence; anything else with its traceback."""
    notes = getattr(error, "__notes__", [])
    if isinstance(error, Stopped | ranks.AnotherStopped):
        return "\n".join([str(error), *notes])
    if isinstance(error, UserError):
        return "\n".join([f"Error: {error}", *notes])
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "\n".join([f"Error: {error}. Free some space on the disk.", *notes])
    text = "".join(traceback.format_exception(error))
    signs = ("out of memory", "can't allocate memory", "less than desired gpu memory")
    short_of_memory = isinstance(error, MemoryError) or any(s in str(error).lower() for s in signs)
    if short_of_memory and state.started:  # before that, no model has loaded
        text += f"\n{OUT_OF_MEMORY}"
    return text


@contextmanager
def clean_exit() -> Iterator[None]:
    """Around a whole command."""
    if state.started:
        gc.collect()  # an earlier run's engine must go now, and not in the middle of this one
    # Libraries and rows are millions of objects that last. Seldom search those for garbage.
    gc.set_threshold(2000, 10, 300)
    atexit.register(gc.freeze)
    started_before = ranks.have_met()
    signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signals.append(signal.SIGHUP)
    with ExitStack() as undo:
        for number in signals:
            undo.callback(signal.signal, number, signal.signal(number, _on_signal))
        undo.enter_context(redirect_stdout(_Output(sys.stdout)))  # type: ignore[type-var]
        undo.enter_context(redirect_stderr(_Output(sys.stderr)))  # type: ignore[type-var]
        try:
            yield
        except Exception as error:
            if ranks.have_met() and not started_before:  # a caller's own process is not ours to end
                stop(explain(error), status_of(error))
            print(printable(explain(error)), file=sys.stderr)
            raise SystemExit(status_of(error)) from None
        finally:
            state.has_work = state.in_collective = False
            state.request = state.signalled = None

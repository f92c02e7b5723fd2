"""Finish a large save in a forked process, while the run goes on.

Unlike a thread, it takes no turns with the loop's Python, and outlives a crash in a later step.
"""

import multiprocessing
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from plumbing.messages import say
from plumbing.training import exits, ranks

LEAST_BYTES = 2**32  # a smaller save takes a few seconds, and little of that would be gained
LOCK = ".saving"


def is_worthwhile(state: Any, written: Path) -> bool:
    """The host needs ample room for a copy of `state`. Several ranks must save together."""
    from vllm.utils.cpu_resource_utils import get_cgroup_memory_limit

    copied = sum(leaf.nbytes for leaf in tree_leaves(state) if isinstance(leaf, Tensor))
    model = sum(path.stat().st_size for path in written.glob("*.safetensors"))
    host = psutil.virtual_memory()
    in_container = (get_cgroup_memory_limit() or host.total) - psutil.Process().memory_info().rss
    has_room = 1.5 * copied < min(host.available, in_container)
    return ranks.count() == 1 and copied + model >= LEAST_BYTES and has_room


def start(write: Callable[[Any], None], state: Any, written: Path, run: Path) -> BaseProcess | None:
    """If it can, a process calls `write` with `state` as it is now, on the host: it has no GPU."""
    if not is_worthwhile(state, written):
        return None
    copy = tree_map_only(Tensor, lambda tensor: tensor.to("cpu", copy=True), state)

    def work() -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)  # a run that is asked to stop waits for us
        with FileLock(run / LOCK):
            write(copy)
            (run / LOCK).unlink()

    process = multiprocessing.get_context("fork").Process(target=work)
    with suppress(OSError):  # a strict host may refuse to fork so large a process
        process.start()
    exits.state.writer = process.pid
    return process if process.pid else None


def wait_for_last(run: Path) -> None:
    """The process of a run that was killed may still be at work."""
    with suppress(OSError):  # some network file systems have no locks, and so no such process
        if (run / LOCK).exists():
            say("The last run may still be saving: waiting for that.")
            with FileLock(run / LOCK):
                (run / LOCK).unlink()

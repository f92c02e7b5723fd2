"""Run untrusted Python programs on this machine, isolated and within limits (docs/grading.md).

trainer ── workers.py ──> warden.py ── isolation.py ──> runner.py, which becomes the program

Tests that are Python run in a second sandbox, and call the program through stubs.py and callee.py.
"""

import functools
import os
import secrets
import shutil
import socket
import sys
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

from plumbing.messages import UserError
from plumbing.sandbox.workers import Workers

MB = 2**20
KIND_VARIABLE = "NANO_GRPO_SANDBOX"
KINDS = {  # in order of preference, each with the way to get it
    "landlock": "use Linux 5.13 or later with Landlock enabled, and Docker 23 or later",
    "bubblewrap": "run `apt-get install bubblewrap`, on a host that allows user namespaces "
    "(default Docker does not)",
}

# It prints "works", and each thing that it managed to do and should not have.
PROBE = """
import os, socket
folder, port, trainer = input(), int(input()), int(input())
forbidden = {
    "read a file outside": lambda: open(folder + "/private").read(),
    "write a file outside": lambda: open(folder + "/new", "w").close(),
    "open a connection": lambda: socket.socket().connect(("127.0.0.1", port)),
    "signal the trainer": lambda: os.kill(trainer, 0),
    "start a process": lambda: os.fork() or os._exit(0),
}
for name, attempt in forbidden.items():
    try:
        attempt()
        print("it could", name)
    except OSError:
        pass
with open("note", "w") as file:
    file.write("works")
print(open("note").read())
"""
_choosing = threading.Lock()


class SandboxError(RuntimeError):
    """The sandbox itself failed, so nothing is known about the program."""


@dataclass(frozen=True)
class Limits:
    seconds: float = 10  # of CPU time
    memory_mb: float = 512
    disk_mb: float = 1024
    output_bytes: int = MB


@dataclass(frozen=True)
class Job:
    """One run of a program. The output that is expected of it stays outside."""

    program: str
    stdin: str = ""
    call: tuple[str, list] | None = None  # a function to call, and its arguments
    limits: Limits = Limits()
    helpers: tuple[str, ...] = ()  # statements that run first, among the program's own names
    # Tests, and their helpers, to run in the same process. The program can then read them, and
    # forge a pass: only a failure can be believed.
    open_tests: tuple[str, tuple[str, ...]] | None = None


@dataclass(frozen=True)
class Result:
    output: bytes  # stdout, or for a call its value as plain_data.py writes it
    # None after exit status 0. Otherwise "error", "killed" (by SIGKILL from outside), the limit
    # that was passed ("time", "memory", "disk", "output" or "threads"). Failed tests are an error.
    failure: str | None


class Pool(Workers):
    """`size` sandboxes of one kind, for use from any number of threads."""

    def __init__(self, kind: str, size: int) -> None:
        super().__init__("plumbing.sandbox.warden", size)
        self.kind = kind
        self.slot = threading.Semaphore(size)  # a program holds one through all of its tests

    def run(self, job: Job, tests: Job | None = None) -> Result:
        """Run the job in a fresh sandbox, once one is free. Raises SandboxError if none works.

        With `tests`, the program answers the calls that they make from a sandbox of their own.
        """
        # A warden or a program that the machine killed, short of memory, gets another try.
        for _ in range(2):
            scratch = Path(tempfile.gettempdir(), f"sandbox-{secrets.token_hex(8)}").resolve()
            folders = [scratch, scratch.with_suffix(".tests")]
            try:
                answer = self.ask(job, tests, self.kind, folders)
            except (EOFError, OSError) as error:
                answer = f"the sandbox's warden process was lost: {error!r}"
            finally:
                for folder in folders:
                    shutil.rmtree(folder, ignore_errors=True)  # left only if the warden was killed
            if isinstance(answer, Result) and answer.failure != "killed":
                break
        if not isinstance(answer, Result):
            raise SandboxError(answer)
        return answer


def tested_pool(size: int) -> Pool:
    """The shared pool of `size` sandboxes, of the first kind that isolates on this machine."""
    with _choosing:
        return _first_that_isolates(os.environ.get(KIND_VARIABLE), size)


@functools.cache
def _first_that_isolates(chosen: str | None, size: int) -> Pool:
    if chosen and chosen not in KINDS:
        raise UserError(f"{KIND_VARIABLE} is {chosen!r}. Unset it, or use {' or '.join(KINDS)}.")
    if sys.platform != "linux":
        raise UserError("The code task's sandbox needs Linux. Run it in a container or a VM.")
    lines = ["The code task runs model-written programs, and no sandbox here can isolate them."]
    kinds = [chosen] if chosen else list(KINDS)
    for kind in kinds:
        pool = Pool(kind, size)
        try:
            _self_test(pool)
            return pool
        except SandboxError as error:
            pool.close()
            lines.append(f"- {kind}: {error}\n  To get it, {KINDS[kind]}.")
    raise UserError("\n".join(lines))


def _self_test(pool: Pool) -> None:
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as server:
        Path(folder, "private").write_text("private")
        stdin = f"{folder}\n{server.getsockname()[1]}\n{os.getpid()}\n"
        result = pool.run(Job(PROBE, stdin, limits=Limits(seconds=60)))

    lines = result.output.decode(errors="replace").splitlines()
    if result.failure or lines != ["works"]:
        breaches = ", ".join(line for line in lines if line != "works")
        raise SandboxError(f"its self-test failed: {breaches or 'a harmless program did not run'}")

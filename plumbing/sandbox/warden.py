"""A small process that runs one job at a time, enforces its limits and cleans up after it.

The trainer cannot do this itself. It has threads and a CUDA context, so it may run no code between
fork and exec, and it can be killed at any moment. A warden notices that, kills its program and
removes the scratch folder before it leaves.
"""

import contextlib
import marshal
import os
import select
import shutil
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any

from plumbing.sandbox import MB, Job, Result, SandboxError, isolation, runner, workers
from plumbing.sandbox.usage import Running

START = {"landlock": isolation.under_landlock, "bubblewrap": isolation.under_bubblewrap}
COPIED = ("plain_data.py", "callee.py", "stubs.py")  # a sandbox cannot read the checkout
POLL_SECONDS = 0.01
WALL_FACTOR = 3  # a program may sleep or block for this many times its CPU limit


def run(job: Job, tests: Job | None, kind: str, folders: list[Path]) -> Result | str:
    """How the program ended, or why the sandbox itself failed. Nothing of either is left."""
    try:
        return _run(job, tests, kind, folders)
    except Exception as error:
        return str(error)
    finally:
        # Not shutil.rmtree, which a deep enough tree defeats. This also finishes if we are ended.
        if Popen(["rm", "-rf", "--", *folders]).wait():
            raise SandboxError(f"could not remove {folders[0]}")


def _run(job: Job, tests: Job | None, kind: str, folders: list[Path]) -> Result:
    if tests is None:
        with _started(job, kind, folders[0]) as program:
            return _watch([program], program.process.stdout)

    # Two sandboxes, each with its stdout joined to the other's stdin.
    with _started(job, kind, folders[0], (PIPE, PIPE), serves=True) as program:
        pipes: isolation.Streams = (program.process.stdout, program.process.stdin)
        with _started(tests, kind, folders[1], pipes) as tester:
            for pipe in pipes:
                pipe.close()  # or neither would notice that the other has ended
            return _watch([program, tester])


@contextlib.contextmanager
def _started(
    job: Job, kind: str, scratch: Path, pipes: isolation.Streams | None = None, serves: bool = False
) -> Iterator[Running]:
    scratch.mkdir(mode=0o700)
    (scratch / runner.PROGRAM_FILE).write_bytes(job.program.encode(errors="replace"))
    (scratch / runner.STDIN_FILE).write_bytes(job.stdin.encode(errors="replace"))
    orders = (job.helpers, job.call, serves, job.open_tests)
    (scratch / runner.JOB_FILE).write_bytes(marshal.dumps(orders))
    for name in COPIED:
        shutil.copyfile(Path(__file__).with_name(name), scratch / name)

    # A real file rather than a pipe: fast readers ask for its size, or map it.
    with open(scratch / runner.STDIN_FILE, "rb") as stdin:
        process, pid = START[kind](scratch, job.limits, pipes or (stdin, PIPE))
    with process:
        try:
            _await_runner(process.stderr)
            yield Running(process, pid, scratch, job.limits)
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)  # bwrap then reaps it and exits


def _await_runner(stderr: Any) -> None:
    """Wait for the runner's greeting. What fails before it is our fault, not the program's."""
    said = b""
    while not said.endswith(runner.READY):
        chunk = _read(stderr, workers.START_SECONDS)
        if not chunk:
            reason = said.decode(errors="replace").strip()[-500:] or "it gave no reason"
            raise SandboxError(f"the sandbox did not start: {reason}")
        said += chunk


def _watch(sandboxes: list[Running], stdout: Any = None) -> Result:
    """Collect the output, until all have ended or one passes a limit."""
    limits = sandboxes[0].limits
    output = bytearray()
    running = sandboxes
    asleep = 0.0
    while running:
        began = time.monotonic()
        chunk = _read(stdout, POLL_SECONDS) if stdout else b""
        if chunk:
            output += chunk
            if len(output) > limits.output_bytes:
                return Result(b"", "output")
        elif chunk is not None:
            signal.sigtimedwait([signal.SIGCHLD], POLL_SECONDS)
            running = [sandbox for sandbox in running if not sandbox.has_ended()]

        # This clock stands still while a thread waits for a core, so load fails no program.
        if running and not any(sandbox.is_awake() for sandbox in running):
            asleep += time.monotonic() - began
        if asleep > WALL_FACTOR * limits.seconds:
            return Result(bytes(output), "time")
        for sandbox in running:
            limit = sandbox.passed_limit()
            if limit:
                return Result(bytes(output), limit)

    failures = [sandbox.failure for sandbox in sandboxes if sandbox.failure]
    if "killed" in failures:  # which may be why the other failed
        return Result(bytes(output), "killed")
    return Result(bytes(output), failures[0] if failures else None)


def _read(pipe: Any, seconds: float) -> bytes | None:
    """What the pipe holds: empty at its end, and None if nothing comes in time."""
    ready, _, _ = select.select([pipe], [], [], seconds)
    return os.read(pipe.fileno(), MB) if ready else None


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])  # so that _watch misses none
    workers.serve(run)

"""A small process that runs one job at a time, enforces its limits and cleans up after it.

The trainer cannot do this itself. It has threads and a CUDA context, so it may run no code between
fork and exec, and it can be killed at any moment. A warden notices that, kills its program and
removes the scratch folder before it leaves.
"""

import contextlib
import marshal
import os
import pickle
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from plumbing.sandbox import isolation, runner, usage
from plumbing.sandbox.jobs import MB, Job, Limits, Result, SandboxError

POLL_SECONDS = 0.01
START_SECONDS = 60


def serve(kind: str, scratch: Path, trainer: int) -> None:
    """Answer the pickled jobs on stdin until the trainer is gone."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit())  # unwinds, and so cleans up

    while True:
        while not _readable(sys.stdin.fileno(), seconds=0.2):
            _leave_if_orphaned(trainer)
        try:
            job = pickle.load(sys.stdin.buffer)
        except (EOFError, pickle.UnpicklingError):
            return

        answer: Result | SandboxError
        try:
            answer = run(job, kind, scratch, trainer)
        except Exception as error:
            answer = SandboxError(str(error))
        try:
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.buffer.flush()
        except BrokenPipeError:
            os._exit(0)  # an ordinary exit would flush again, and complain


def run(job: Job, kind: str, scratch: Path, trainer: int) -> Result:
    with _filled(scratch, job), isolation.started(kind, scratch, job.limits) as program:
        _await_runner(program, trainer)
        return _watch(program, scratch, job.limits, trainer)


@contextlib.contextmanager
def _filled(scratch: Path, job: Job) -> Iterator[None]:
    """The scratch folder, holding the job's files."""
    scratch.mkdir(mode=0o700)
    try:
        (scratch / runner.PROGRAM_FILE).write_bytes(job.program.encode(errors="replace"))
        (scratch / runner.STDIN_FILE).write_bytes(job.stdin.encode(errors="replace"))
        (scratch / runner.CALL_FILE).write_bytes(marshal.dumps(job.call))
        yield
    finally:
        # Not shutil.rmtree, which a deep enough tree of folders defeats.
        subprocess.run(["rm", "-rf", "--", scratch], check=True)


def _await_runner(program: isolation.Program, trainer: int) -> None:
    """Wait for the runner's greeting. What fails before it is our fault, not the program's."""
    deadline = time.monotonic() + START_SECONDS
    said = b""
    while not said.endswith(runner.READY):
        _leave_if_orphaned(trainer)
        if time.monotonic() > deadline:
            raise SandboxError(f"the sandbox did not start within {START_SECONDS} s")
        if _readable(program.stderr, POLL_SECONDS):
            chunk = os.read(program.stderr, 4096)
            if not chunk:
                reason = said.decode(errors="replace").strip()[-500:] or "it gave no reason"
                raise SandboxError(f"the sandbox did not start: {reason}")
            said += chunk


def _watch(program: isolation.Program, scratch: Path, limits: Limits, trainer: int) -> Result:
    """Collect the output until the program ends or passes a limit."""
    deadline = time.monotonic() + limits.seconds
    output = bytearray()
    output_is_open = True
    next_check = 0.0

    while output_is_open or not program.has_ended():
        if not output_is_open:
            time.sleep(POLL_SECONDS / 10)
        elif _readable(program.stdout, POLL_SECONDS):
            chunk = os.read(program.stdout, MB)
            output_is_open = bool(chunk)
            output += chunk
            if len(output) > limits.output_bytes:
                return Result(b"", "output")

        if (now := time.monotonic()) >= next_check:
            next_check = now + POLL_SECONDS
            _leave_if_orphaned(trainer)
            passed = "time" if now > deadline else usage.passed_limit(program.pid, scratch, limits)
            if passed:
                return Result(bytes(output), passed)

    # Look once more, so that the verdict does not depend on when we happened to look.
    failure = None
    if program.peak_memory > limits.memory_mb * MB:
        failure = "memory"
    elif usage.folder_is_over(scratch, limits.disk_mb * MB):
        failure = "disk"
    elif program.status in (-signal.SIGKILL, 128 + signal.SIGKILL):  # bwrap reports the latter
        failure = "killed"
    elif program.status != 0:
        failure = "error"
    return Result(bytes(output), failure)


def _readable(descriptor: int, seconds: float) -> bool:
    return bool(select.select([descriptor], [], [], seconds)[0])


def _leave_if_orphaned(trainer: int) -> None:
    # PR_SET_PDEATHSIG would not do: it fires when the *thread* that started us ends.
    if os.getppid() != trainer:
        sys.exit()


if __name__ == "__main__":
    serve(kind=sys.argv[1], scratch=Path(sys.argv[2]), trainer=int(sys.argv[3]))

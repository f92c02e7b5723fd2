"""The trainer's side: hand jobs to warden processes, a fixed number at a time."""

import contextlib
import os
import pickle
import queue
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from plumbing.sandbox.jobs import Job, Result, SandboxError


class Pool:
    """`size` sandboxes of one kind, for use from any number of threads."""

    def __init__(self, kind: str, size: int) -> None:
        self.kind = kind
        self._wardens = [_Warden(kind) for _ in range(size)]
        # Last in, first out: a warden is started only when all the running ones are busy.
        self._idle: queue.LifoQueue[_Warden] = queue.LifoQueue()
        for warden in self._wardens:
            self._idle.put(warden)

    def run(self, job: Job) -> Result:
        """Run the job in a fresh sandbox, once one is free. Raises SandboxError if none works."""
        warden = self._idle.get()
        try:
            # A warden or a program that the machine killed, short of memory, gets another try.
            with contextlib.suppress(SandboxError):
                result = warden.run(job)
                if result.failure != "killed":
                    return result
            return warden.run(job)
        finally:
            self._idle.put(warden)

    def close(self) -> None:
        """Stop the wardens now. They also stop by themselves when this process ends."""
        for warden in self._wardens:
            warden.stop()


class _Warden:
    """A handle on one warden process, which is started when first needed."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._process: subprocess.Popen | None = None
        self._scratch = Path()

    def run(self, job: Job) -> Result:
        try:
            process = self._process or self._start()
            assert process.stdin and process.stdout
            pickle.dump(job, process.stdin)
            process.stdin.flush()
            answer = pickle.load(process.stdout)  # written by the warden, never by the program
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            self.stop()
            raise SandboxError(f"the sandbox's warden process was lost: {error}") from error
        except BaseException:
            self.stop()  # or the next job would be given this one's answer
            raise
        if isinstance(answer, SandboxError):
            raise answer
        return answer

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        process.terminate()
        with contextlib.suppress(BrokenPipeError), process:  # closes the pipes, then waits
            pass
        shutil.rmtree(self._scratch, ignore_errors=True)  # left only if the warden was killed

    def _start(self) -> subprocess.Popen:
        self._scratch = Path(tempfile.gettempdir(), f"sandbox-{secrets.token_hex(8)}").resolve()
        arguments = [self._kind, str(self._scratch), str(os.getpid())]
        self._process = subprocess.Popen(
            [sys.executable, "-m", "plumbing.sandbox.warden", *arguments],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONSAFEPATH": ""},  # so that -m looks in that folder
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # so that it survives a signal to our group, and cleans up
        )
        return self._process

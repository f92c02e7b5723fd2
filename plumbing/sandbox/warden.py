"""A small process that runs one job at a time, enforces its limits and cleans up after it.

The trainer cannot do this itself. It has threads and a CUDA context, so it may run no code between
fork and exec, and it can be killed at any moment. A warden notices that, kills its program and
removes the scratch folder before it leaves.
"""

import contextlib
import glob
import marshal
import os
import select
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path
from typing import Any

from plumbing.sandbox import MB, Job, Limits, Result, SandboxError, isolation, runner, workers

START = {"landlock": isolation.under_landlock, "bubblewrap": isolation.under_bubblewrap}
POLL_SECONDS = 0.01
WALL_FACTOR = 3  # a program may sleep or block for this many times its CPU limit
MAX_THREADS = 64
MAX_FILES = 1000


def run(job: Job, kind: str, scratch: Path) -> Result | str:
    """How the program ended, or why the sandbox itself failed. Nothing of either is left."""
    try:
        scratch.mkdir(mode=0o700)
        (scratch / runner.PROGRAM_FILE).write_bytes(job.program.encode(errors="replace"))
        (scratch / runner.STDIN_FILE).write_bytes(job.stdin.encode(errors="replace"))
        (scratch / runner.CALL_FILE).write_bytes(marshal.dumps(job.call))
        process, pid = START[kind](scratch, job.limits)
        with process:
            try:
                _await_runner(process.stderr)
                return _watch(process, pid, scratch, job.limits)
            finally:
                if process.returncode is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)  # bwrap then reaps it and exits
    except Exception as error:
        return str(error)
    finally:
        # Not shutil.rmtree, which a deep enough tree defeats. This also finishes if we are ended.
        if subprocess.Popen(["rm", "-rf", "--", scratch]).wait():
            raise SandboxError(f"could not remove {scratch}")


def _await_runner(stderr: Any) -> None:
    """Wait for the runner's greeting. What fails before it is our fault, not the program's."""
    said = b""
    while not said.endswith(runner.READY):
        if not (chunk := _read(stderr, workers.START_SECONDS)):
            reason = said.decode(errors="replace").strip()[-500:] or "it gave no reason"
            raise SandboxError(f"the sandbox did not start: {reason}")
        said += chunk


def _watch(process: subprocess.Popen, pid: int, scratch: Path, limits: Limits) -> Result:
    """Collect the output until the program ends or passes a limit."""
    checked, asleep, output, tasks = time.monotonic(), 0.0, bytearray(), f"/proc/{pid}/task"
    while True:
        if chunk := _read(process.stdout, POLL_SECONDS):
            output += chunk
            if len(output) > limits.output_bytes:
                return Result(b"", "output")
        elif chunk is not None:
            ended, status, used = os.wait4(process.pid, os.WNOHANG)
            if ended:
                break
            time.sleep(POLL_SECONDS / 10)

        if (now := time.monotonic()) >= checked + POLL_SECONDS:
            threads = {t: _proc(f"/proc/{t}/status") for t in glob.glob("*", root_dir=tasks)}
            # This clock stands still while a thread waits for a core, so load fails no program.
            if not any("\nState:\tR" in text for text in threads.values()):
                asleep += now - checked
            checked = now
            # Any live thread's id shows the whole process. The first's shows nothing once it ends.
            live = next((thread for thread in threads if "VmRSS" in threads[thread]), pid)
            if passed := _passed_limit(int(live), scratch, limits, asleep):
                return Result(bytes(output), passed)

    # Look once more, so that the verdict does not depend on when we happened to look.
    process.returncode = os.waitstatus_to_exitcode(status)
    failures = {
        "time": used.ru_utime + used.ru_stime > limits.seconds,
        "memory": used.ru_maxrss * 1024 > limits.memory_mb * MB,
        "disk": _folder_is_over(scratch, limits.disk_mb * MB),
        "killed": process.returncode in (-signal.SIGKILL, 128 + signal.SIGKILL),  # bwrap adds 128
        "error": process.returncode != 0,
    }
    return Result(bytes(output), next(filter(failures.get, failures), None))


def _read(pipe: Any, seconds: float) -> bytes | None:
    """What the pipe holds: empty at its end, and None if nothing comes in time."""
    return os.read(pipe.fileno(), MB) if select.select([pipe], [], [], seconds)[0] else None


def _passed_limit(pid: int, scratch: Path, limits: Limits, asleep: float) -> str | None:
    """The name of a limit that the program is over, if any. No rlimit caps these as a whole."""
    fields = _proc(f"/proc/{pid}/stat").rpartition(")")[2].split()  # those after its name
    cpu = sum(map(int, fields[11:13])) / os.sysconf("SC_CLK_TCK")
    if cpu > limits.seconds or asleep > WALL_FACTOR * limits.seconds:
        return "time"
    rows = map(str.split, (_proc(f"/proc/{pid}/status") + _proc(f"/proc/{pid}/io")).splitlines())
    used = Counter({row[0][:-1]: int(row[1]) for row in rows if row[1:] and row[1].isdecimal()})
    if (used["VmRSS"] + used["VmSwap"]) * 1024 > limits.memory_mb * MB:
        return "memory"
    if used["Threads"] > MAX_THREADS:
        return "threads"
    # A deleted file that is still open fills the disk but no folder, so count the writes too.
    written, room = max(used["wchar"], used["write_bytes"]), limits.disk_mb * MB
    return "disk" if written > room or _folder_is_over(scratch, room) else None


def _folder_is_over(scratch: Path, max_bytes: float) -> bool:
    """Whether the folder holds too many bytes or too many files."""
    folders, files, size = [str(scratch)], 0, 0
    while folders:
        try:
            with os.scandir(folders.pop()) as entries:
                for entry in entries:
                    files += 1
                    size += entry.stat().st_size
                    if files > MAX_FILES or size > max_bytes:
                        return True
                    if entry.is_dir():
                        folders.append(entry.path)
        except (FileNotFoundError, NotADirectoryError):
            continue  # removed while we looked
        except OSError:
            return True  # nested too deep to be measured
    return False


def _proc(path: str) -> str:
    with contextlib.suppress(OSError):  # the process has ended
        return Path(path).read_text(errors="replace")
    return ""


if __name__ == "__main__":
    workers.serve(run)

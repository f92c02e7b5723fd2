"""What a sandboxed program uses, against its limits. No rlimit caps these as a whole."""

import contextlib
import glob
import os
import re
import signal
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from plumbing.sandbox import MB, Limits

MAX_THREADS = 64
MAX_FILES = 1000


@dataclass
class Running:
    """A started sandbox."""

    process: subprocess.Popen
    pid: int  # of the Python inside it
    scratch: Path
    limits: Limits
    failure: str | None = None  # once it has ended, as in Result

    def has_ended(self) -> bool:
        ended, status, used = os.wait4(self.process.pid, os.WNOHANG)
        if not ended:
            return False

        code = self.process.returncode = os.waitstatus_to_exitcode(status)
        # Measure once more, so that the verdict does not depend on when we happened to look.
        self.failure = self._compare(used.ru_utime + used.ru_stime, used.ru_maxrss)
        if code and not self.failure:
            was_killed = code in (-signal.SIGKILL, 128 + signal.SIGKILL)  # bwrap adds 128
            self.failure = "killed" if was_killed else "error"
        return True

    def is_awake(self) -> bool:
        """Whether a thread is running, or waiting for a core."""
        return any("\nState:\tR" in status for status in self._threads().values())

    def passed_limit(self) -> str | None:
        """The name of a limit that it is over now, if any."""
        # Any live thread's id shows the whole process. The first's shows nothing once it ends.
        live = [thread for thread, status in self._threads().items() if "VmRSS" in status]
        if not live:
            return None
        folder = f"/proc/{live[0]}"

        fields = _proc(f"{folder}/stat").rpartition(")")[2].split()  # those after its name
        ticks = sum(map(int, fields[11:13]))  # in user mode and in the kernel
        used = _numbers(_proc(f"{folder}/status") + _proc(f"{folder}/io"))
        if used["Threads"] > MAX_THREADS:
            return "threads"
        # A deleted file that is still open fills the disk but no folder, so count the writes too.
        if max(used["wchar"], used["write_bytes"]) > self.limits.disk_mb * MB:
            return "disk"
        return self._compare(ticks / os.sysconf("SC_CLK_TCK"), used["VmRSS"] + used["VmSwap"])

    def _compare(self, seconds: float, memory_kb: int) -> str | None:
        if seconds > self.limits.seconds:
            return "time"
        if memory_kb * 1024 > self.limits.memory_mb * MB:
            return "memory"
        return "disk" if _folder_is_over(self.scratch, self.limits.disk_mb * MB) else None

    def _threads(self) -> dict[str, str]:
        """Each thread's status, by its id."""
        ids = glob.glob("*", root_dir=f"/proc/{self.pid}/task")
        return {thread: _proc(f"/proc/{thread}/status") for thread in ids}


def _numbers(text: str) -> Counter[str]:
    """The values of lines such as `VmRSS: 9000 kB`, and 0 for one that is missing."""
    lines = re.findall(r"(?m)^(\w+):\s+(\d+)", text)
    return Counter({name: int(number) for name, number in lines})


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

"""Measure a running program's memory, disk and threads, which no rlimit caps as a whole."""

import os
from pathlib import Path

from plumbing.sandbox.jobs import MB, Limits

MAX_THREADS = 64
MAX_FILES = 1000


def passed_limit(pid: int, scratch: Path, limits: Limits) -> str | None:
    """The name of a limit that the program is over, if any."""
    status = _counters(pid, "status")
    if (status.get("VmRSS", 0) + status.get("VmSwap", 0)) * 1024 > limits.memory_mb * MB:
        return "memory"
    if status.get("Threads", 0) > MAX_THREADS:
        return "threads"

    # A deleted file that is still open fills the disk but no folder, so count the writes too.
    io = _counters(pid, "io")
    written = max(io.get("wchar", 0), io.get("write_bytes", 0))
    if written > limits.disk_mb * MB or folder_is_over(scratch, limits.disk_mb * MB):
        return "disk"
    return None


def folder_is_over(scratch: Path, max_bytes: float) -> bool:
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


def _counters(pid: int, name: str) -> dict[str, int]:
    """The `key: number` lines of a file in /proc, or none if the process has ended."""
    try:
        text = Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return {}
    rows = (line.split() for line in text.splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if row[1:] and row[1].isdecimal()}

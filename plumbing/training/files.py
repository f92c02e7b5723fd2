"""Write files so that a kill at any moment leaves either the old one or the new one."""

import hashlib
import os
import shutil
from pathlib import Path

import xxhash
from filelock import BaseFileLock, FileLock, Timeout

from plumbing.messages import UserError


def lock(folder: Path, writer: str) -> BaseFileLock:
    """Keep other writers out until the lock is released, which a kill does too."""
    held = FileLock(folder / ".lock", blocking=False)
    try:
        held.acquire()
    except Timeout as error:
        raise UserError(f"Another {writer} is using {folder}. Choose another --out.") from error
    except OSError:
        pass  # some network file systems have no locks
    return held


def flush(path: Path) -> None:
    """Put a file, or a folder's list of names, on the disk: the machine itself may go away."""
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def draft(path: Path) -> Path:
    """Where a file or a folder is written, before `publish` gives it its name."""
    return path.with_name(f".{path.name}.partial")


def publish(path: Path) -> None:
    for each in [*draft(path).rglob("*"), draft(path)]:
        flush(each)
    draft(path).replace(path)
    flush(path.parent)


def write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft(path).write_bytes(content)
    publish(path)


def discard(folder: Path) -> None:
    """Delete a folder, of which a kill then leaves only a draft."""
    shutil.rmtree(folder.rename(draft(folder)))


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def checksum(path: Path) -> str:
    """Ten times as fast as `digest`, and enough to see damage."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type]


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()

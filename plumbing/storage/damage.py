"""Check a checkpoint's files before they are loaded."""

import json
import zipfile
from pathlib import Path

from plumbing.messages import UserError
from plumbing.training import files
from plumbing.training.format import CHECKSUMS, checkpoints

NEEDED = ("resume/*model_states.pt", "resume/*optim_states.pt")


def check(checkpoint: Path, with_resume_state: bool) -> None:
    damaged = _damaged_model(checkpoint)
    if with_resume_state and not damaged:
        paths = sorted(checkpoint.glob("resume/*.pt"))
        paths += [checkpoint / name for name in NEEDED if not any(checkpoint.glob(name))]
        damaged = next(filter(_is_damaged, paths), None)
    if not damaged:
        return
    remedy = f"Put a good copy there or, if you edited it, delete {CHECKSUMS} beside it."
    for other in reversed(checkpoints(checkpoint.absolute().parent.parent).values()):
        if not _damaged_model(other):
            remedy += f" Or go on from sound weights, in a new --out, with --model {other}."
            break
    raise UserError(f"{damaged} is damaged: it is not as it was saved. {remedy}")


def _damaged_model(checkpoint: Path) -> Path | None:
    listing = checkpoint / CHECKSUMS
    try:
        expected = json.loads(listing.read_bytes()) if listing.exists() else {}
    except ValueError:
        return listing
    for name, checksum in expected.items():
        if not (checkpoint / name).is_file() or files.checksum(checkpoint / name) != checksum:
            return checkpoint / name
    return None


def _is_damaged(path: Path) -> bool:
    """torch saves a zip file, with checksums that it does not read."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is not None
    except (zipfile.BadZipFile, OSError, ValueError, EOFError):
        return True

"""Make a checkpoint the run's model/ and adapter/. Whatever the user has put in those stays."""

import filecmp
import shutil
from pathlib import Path

from plumbing.messages import say
from plumbing.storage import aside
from plumbing.training import files
from plumbing.training.format import CHECKSUMS, checkpoints

CARD = "README.md"


def publish(run: Path, checkpoint: Path, card: str) -> None:
    # A checkpoint gets a copy of its card last of all. So we can tell that it has been published,
    # and later, whether the user has edited the card.
    is_published = (checkpoint / CARD).exists()
    for name, inside in (("model", ""), ("adapter", "adapter")):
        is_due = not is_published or not any(run.glob(f"{name}/*.safetensors"))
        if (checkpoint / inside).exists() and is_due:
            _copy(checkpoint / inside, run / name, [c / inside for c in checkpoints(run).values()])

    shown = run / "model" / CARD
    if not shown.exists() or (not is_published and _is_in(shown, list(checkpoints(run).values()))):
        files.write(shown, card.encode())
    elif not is_published:
        say(f"{shown} is yours, and stays as it is. This step's card is in {checkpoint}.")
    if not is_published:
        files.write(checkpoint / CARD, card.encode())
    say(f"Done. The model is in {run / 'model'}, and its curves in curves.png beside it.")


def _copy(checkpoint: Path, folder: Path, all_checkpoints: list[Path]) -> None:
    """Only the weights differ from step to step. Any others that are there may be the user's."""
    place = aside.new_place(folder.parent) / folder.name
    folder.mkdir(exist_ok=True)
    for file in sorted(checkpoint.iterdir()):
        path = folder / file.name
        if file.is_dir() or file.name in (CARD, CHECKSUMS):
            continue
        if path.exists() and file.suffix != ".safetensors":
            continue
        shutil.copyfile(file, files.draft(path))  # no link: a write to one would change the other
        if path.exists() and not _is_in(path, all_checkpoints):
            place.mkdir(parents=True, exist_ok=True)
            path.rename(place / path.name)
            say(f"{path} was in no checkpoint, so it has moved to {place}.")
        files.publish(path)


def _is_in(file: Path, folders: list[Path]) -> bool:
    """Does one of these folders have the same file, by the same name?"""
    others = [folder / file.name for folder in folders if (folder / file.name).exists()]
    return any(filecmp.cmp(file, other, shallow=False) for other in others)

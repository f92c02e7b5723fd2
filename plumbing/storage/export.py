"""Make a checkpoint the run's model/ and adapter/. Whatever the user has put in those stays."""

import filecmp
import os
import shutil
from contextlib import suppress
from pathlib import Path

from plumbing.messages import say
from plumbing.storage import aside
from plumbing.training import files
from plumbing.training.format import checkpoints

CARD = "README.md"


def publish(run: Path, checkpoint: Path, card: str) -> None:
    # A checkpoint gets a copy of its card last of all. So we can tell that it has been published,
    # and later, whether the user has edited the card.
    is_published = (checkpoint / CARD).exists()
    for name, inside in (("model", ""), ("adapter", "adapter")):
        if not (checkpoint / inside).exists():
            continue
        if not (run / name).exists():
            _create(run / name, checkpoint / inside)
        elif not is_published:
            _update(
                run / name, checkpoint / inside, [c / inside for c in checkpoints(run).values()]
            )

    shown = run / "model" / CARD
    if not shown.exists() or (not is_published and _is_in(shown, list(checkpoints(run).values()))):
        files.write(shown, card.encode())
    elif not is_published:
        say(f"{shown} is yours, and stays as it is. This step's card is in {checkpoint}.")
    if not is_published:
        files.write(checkpoint / CARD, card.encode())
    say(f"Done. The model is in {run / 'model'}, and its curves in curves.png beside it.")


def _model_files(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.iterdir()) if path.is_file() and path.name != CARD]


def _create(folder: Path, checkpoint: Path) -> None:
    files.draft(folder).mkdir()
    for file in _model_files(checkpoint):
        _link_or_copy(file, files.draft(folder) / file.name)
    files.publish(folder)


def _update(folder: Path, checkpoint: Path, all_checkpoints: list[Path]) -> None:
    """Only the weights differ from step to step. Any others that are there may be the user's."""
    place = aside.new_place(folder.parent) / folder.name
    for file in _model_files(checkpoint):
        path = folder / file.name
        if path.exists() and (file.suffix != ".safetensors" or _is_in(path, [checkpoint])):
            continue
        files.remove(files.draft(path))
        _link_or_copy(file, files.draft(path))
        if path.exists() and not _is_in(path, all_checkpoints):
            place.mkdir(parents=True, exist_ok=True)
            path.rename(place / path.name)
            say(f"{path} was in no checkpoint, so it has moved to {place}.")
        files.publish(path)


def _is_in(file: Path, folders: list[Path]) -> bool:
    """Does one of these folders have the same file, by the same name?"""
    others = [folder / file.name for folder in folders if (folder / file.name).exists()]
    if any(file.samefile(other) for other in others):
        return True
    return any(filecmp.cmp(file, other, shallow=False) for other in others)


def _link_or_copy(old: Path, new: Path) -> None:
    with suppress(OSError):  # not every file system has hard links
        if old.suffix == ".safetensors":
            return os.link(old, new)
    shutil.copyfile(old, new)

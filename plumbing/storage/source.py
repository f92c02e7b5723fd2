"""A run's source/ folder, which holds all the code that made it."""

import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from plumbing.messages import say
from plumbing.training import files
from plumbing.training.modules import ROOT

COMMANDS = ("nano_grpo.py", "eval.py", "recipes.toml")  # so that source/ runs by itself
LIBRARIES = ("site-packages", "dist-packages")

Sources = dict[str, Path]  # by their names in source/


def of_training(trainer: Path, task: Path, run: Path | None = None) -> Sources:
    """The code that decides what a step does: these two, their own modules, and all of plumbing."""
    found = {}
    for path in sorted((ROOT / "plumbing").rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            found[str(path.relative_to(ROOT))] = path
    return add(add(found, [trainer], run), [task], run, taken=COMMANDS)


def add(
    found: Sources, more: Sequence[Path], run: Path | None = None, taken: Collection[str] = ()
) -> Sources:
    """With these files too, and their modules. One whose name is in use gets a number before it."""
    found = dict(found)
    for file in more:
        for name, path in {file.name: file, **modules_beside(file, run)}.items():
            if name_of(path, found):
                continue
            free, number = name, 0
            while free in found or free in taken:
                number += 1
                free = f"{number}-{name}"
            found[free] = path
    return found


def modules_beside(file: Path, run: Path | None) -> Sources:
    """What Python has imported from this file's folder or ours, now or earlier in that run."""
    folder, places = file.resolve().parent, {}
    if run:  # an import inside a function may be still to come
        for copy in (run / "source").rglob("*.py"):
            places[str(copy.relative_to(run / "source"))] = folder
    for name, module in list(sys.modules.items()):
        path = str(getattr(module, "__dict__", {}).get("__file__"))
        relative = name.replace(".", "/") + ("/__init__.py" if "__init__" in path else ".py")
        for place in (folder, ROOT):
            if path == f"{place}/{relative}":
                places[relative] = place

    found = {}
    for relative, place in sorted(places.items()):
        is_ours = relative.startswith("plumbing/") or relative in COMMANDS
        is_library = place.name in LIBRARIES and not relative.endswith("_task.py")
        if (place / relative).is_file() and not (is_ours or is_library):
            found[relative] = place / relative
    return found


def name_of(file: Path, found: Sources) -> str:
    """Its name in source/, or "" if it is not among these."""
    return next((name for name, path in found.items() if path.samefile(file)), "")


def digest(found: Sources) -> str:
    return files.digest_of("".join(files.digest(found[name]) for name in sorted(found)).encode())


def read(found: Sources) -> dict[str, bytes]:
    return {name: path.read_bytes() for name, path in found.items()}


def differences(contents: Mapping[str, bytes], run: Path, step: int | None = None) -> list[str]:
    """Those that the run saved otherwise: last, or by that step. All of plumbing is one name."""
    names = []
    for name, content in contents.items():
        saved = run / "source" / name
        if step is not None and _until(run, step, name).exists():
            saved = _until(run, step, name)
        if saved.is_file() and saved.read_bytes() != content:
            names.append("plumbing/" if name.startswith("plumbing/") else name)
    return list(dict.fromkeys(names))


def edits(contents: Mapping[str, bytes], run: Path, step: int) -> list[str]:
    """The code of training that has changed since that step's checkpoint."""
    names = differences(contents, run, step)
    return [name for name in names if name != "eval.py" and not name.endswith(".toml")]


def _until(run: Path, step: int, name: str) -> Path:
    return run / "source" / f"until-step-{step:06d}" / name


def write(contents: Mapping[str, bytes], run: Path, step: int) -> None:
    """source/ holds what runs now. What an edit replaces moves to until-step-N/ inside it."""
    folder = run / "source"
    changed = differences(contents, run)
    if step and changed:
        say(f"Changed since the checkpoint: {', '.join(changed)}. The new code runs from here.")
    ours = [path for path in folder.glob("plumbing/**/*.py") if path.is_file()]
    gone = {str(path.relative_to(folder)) for path in ours} - contents.keys()
    for name in [*gone, *contents]:
        path, kept = folder / name, _until(run, step, name)
        old = path.read_bytes() if path.exists() else None
        if old == contents.get(name):
            continue
        if old is not None and not kept.exists():
            files.write(kept, old)
        if name in gone:
            path.unlink()
        else:
            files.write(path, contents[name])

"""A run's source/ folder, which holds all the code that made it."""

import ast
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from plumbing.messages import say
from plumbing.training import files

ROOT = Path(__file__).resolve().parents[2]
COMMANDS = ("nano_grpo.py", "eval.py", "recipes.toml")  # so that source/ runs by itself

Sources = dict[str, Path]  # by their names in source/


def of_training(trainer: Path, task: Path) -> Sources:
    """The code that decides what a step does: these two, what they import, and all of plumbing."""
    found = {}
    for path in sorted((ROOT / "plumbing").rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            found[str(path.relative_to(ROOT))] = path
    return add(add(found, [trainer]), [task], taken=COMMANDS)


def add(found: Sources, more: Sequence[Path], taken: Collection[str] = ()) -> Sources:
    """With these files too, and their imports. One whose name is in use gets a number before it."""
    found = dict(found)
    for file in more:
        imports = local_imports(file) if file.suffix == ".py" else {}
        for name, path in {file.name: file, **imports}.items():
            if name_of(path, found):
                continue
            free, number = name, 0
            while free in found or free in taken:
                number += 1
                free = f"{number}-{name}"
            found[free] = path
    return found


def name_of(file: Path, found: Sources) -> str:
    """Its name in source/, or "" if it is not among these."""
    return next((name for name, path in found.items() if path.samefile(file)), "")


def digest(found: Sources) -> str:
    return files.digest_of("".join(files.digest(found[name]) for name in sorted(found)).encode())


def local_imports(file: Path) -> Sources:
    """What a file imports, directly or not, from its own folder or ours: all but plumbing."""
    found = {Path(file.name): file}
    unread = list(found)
    while unread:
        importer = unread.pop(0)
        for name in _imported(importer, found[importer]):
            places = [root / name for root in (file.parent, ROOT) if (root / name).is_file()]
            if places and name not in found and name.parts[0] != "plumbing":
                found[name] = places[0]
                unread.append(name)
    return {str(name): path for name, path in found.items() if path != file}


def _imported(name: Path, file: Path) -> Iterator[Path]:
    """The relative paths of the files that its import statements might load."""
    modules = []
    with suppress(SyntaxError, IndexError):  # Python will say so, if it comes to import it
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                modules += [Path(*alias.name.split(".")) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                start = name.parents[node.level - 1] if node.level else Path()
                package = start.joinpath(*(node.module or "").split("."))
                modules += [package / alias.name for alias in node.names]
    for module in modules:
        for each in [module, *module.parents[:-1]]:
            yield each.with_suffix(".py")
            yield each / "__init__.py"


def differences(contents: Mapping[str, bytes], run: Path) -> list[str]:
    """The names of those that the run has not saved as they are. All of plumbing is one name."""
    names = []
    for name, content in contents.items():
        saved = run / "source" / name
        if not saved.is_file() or saved.read_bytes() != content:
            names.append("plumbing/" if name.startswith("plumbing/") else name)
    return list(dict.fromkeys(names))


def read(found: Sources) -> dict[str, bytes]:
    return {name: path.read_bytes() for name, path in found.items()}


def write(contents: Mapping[str, bytes], run: Path, step: int) -> None:
    """source/ holds what runs now. What an edit replaces moves to until-step-N/ inside it."""
    folder = run / "source"
    changed = differences(contents, run)
    if step and changed:
        say(f"Changed since the checkpoint: {', '.join(changed)}. The new code runs from here.")
    ours = [path for path in folder.glob("plumbing/**/*.py") if path.is_file()]
    gone = {str(path.relative_to(folder)) for path in ours} - contents.keys()
    for name in [*gone, *contents]:
        path, kept = folder / name, folder / f"until-step-{step:06d}" / name
        old = path.read_bytes() if path.exists() else None
        if old == contents.get(name):
            continue
        if old is not None and not kept.exists():
            files.write(kept, old)
        if name in gone:
            path.unlink()
        else:
            files.write(path, contents[name])

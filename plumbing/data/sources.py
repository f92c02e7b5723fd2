"""What a --data value refers to, and its rows: built in, on the hub, in a folder or in a file."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from plumbing.data import layouts, packing
from plumbing.data.names import PACKED, SOURCES, SUFFIXES, Source, file_type, unpacked
from plumbing.data.values import Row
from plumbing.messages import UserError, choices
from plumbing.training.modules import load_file


def find_source(spec: str, layout: str | None) -> Source:
    """Resolve a short name, a file, a folder, NAME=FILE or HUB_ID[:CONFIG[:SPLIT]]."""
    source = SOURCES.get(f"{layout}-builtin") if spec == "builtin" else resolve(spec)
    if source and (not layout or source.layout in (layout, None)):
        return source
    if source:
        cause = f"{source.name} holds {source.layout} problems, and the task reads {layout}"
    elif spec == "builtin":
        cause = "The task has no built-in problems"
    else:
        cause = f"Unknown data source {spec!r}"
    names = [name for name, known in SOURCES.items() if known.layout == layout] or list(SOURCES)
    raise UserError(f"{cause}. Give a file, owner/name or a short name. {choices(spec, names)}")


def resolve(spec: str) -> Source | None:
    if spec in SOURCES or not spec:
        return SOURCES.get(spec)
    path = Path(spec).expanduser()
    if path.is_file():
        return Source(unpacked(path).stem, path=path)
    location, config, split = (*spec.split(":"), "", "")[:3]
    folder = Path(location).expanduser().resolve()
    if location and folder.is_dir():
        return Source(folder.name, None, str(folder), config or None, split or None)
    named = re.fullmatch(r"([\w.-]+)=(.+)", spec)
    if named:
        source = SOURCES.get(named[1], Source(named[1]))
        return source._replace(path=Path(named[2]).expanduser())
    if file_type(path) in (*SUFFIXES, ".py") or path.suffix.lower() in PACKED:
        raise UserError(f"There is no file {path.absolute()}. Check the path.")
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]*){0,2}", spec):
        return None
    for known in SOURCES.values():
        if known.hub_id.lower() == location.lower() and config in ("", known.config):
            return known._replace(split=split or None)
    return Source(location.partition("/")[2], None, location, config or None, split or None)


def source_rows(source: Source, for_eval: bool) -> Iterable[Row]:
    if source.path and source.is_python:
        return python_rows(source.path)
    if source.layout and source.generator and not source.path:
        return getattr(layouts.load(source.layout), source.generator)()
    from plumbing.data.files import read_rows

    return chain.from_iterable(map(read_rows, _files(source, for_eval)))


def _files(source: Source, for_eval: bool) -> list[Path]:
    if source.path:
        return [source.path]
    from plumbing.data.hub import dataset_files

    return dataset_files(source, for_eval)


def local_files(cfg: Any) -> list[Path]:
    """The files on this disk that a run's problems come from, less any that are gone."""
    found: list[Path] = []
    for place, spec in enumerate([cfg.data, *cfg.eval_data, *cfg.decontaminate]):
        with suppress(UserError):
            source = resolve(spec)
            if source and (source.path or Path(source.hub_id).is_absolute()):
                found += map(Path.resolve, _files(source, for_eval=place > 0))
    return [path for path in dict.fromkeys(found) if path.is_file()]


def python_rows(path: str | Path) -> list[Row]:
    path = Path(path).resolve()
    return list(_checked_rows(path, path.read_bytes() if path.is_file() else b""))


@cache  # run again, a file would define each of its classes again
def _checked_rows(path: Path, _content: bytes) -> list[Row]:
    rows = _run_file(path)
    names = packing.object_names(rows)
    if names and names != packing.object_names(rows := _run_file(path)):
        raise UserError(
            f"{path} gives other objects each time, so a resume could not get them back. Seed its "
            "random numbers, or keep plain values in its rows."
        )
    return rows


def _run_file(path: Path) -> list[Row]:
    module = load_file(path, f"nano_grpo_data_{path.stem}")
    rows = module.problems() if callable(getattr(module, "problems", None)) else None
    rows = list(rows) if isinstance(rows, Iterable) else [None]
    if not all(isinstance(row, Mapping) for row in rows):
        raise UserError(f"{path} must be a file whose problems() returns rows, each a dict.")
    return list(map(dict, rows))

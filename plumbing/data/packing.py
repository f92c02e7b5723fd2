"""A run's problems as one file of JSON lines, so that no later command has to split its data again.

The first line counts the dropped rows. Each other has a `set`, null for training, and one of:

    problem   the row, if it is plain JSON
    pickle    the row, if it also has dates, tuples, arrays or the like
    digest    which row of its Python file it is, if it has objects that only that file can make
"""

import base64
import gzip
import io
import json
import pickle
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any

from plumbing.messages import UserError
from plumbing.training import files
from plumbing.training.protocols import Problem
from plumbing.training.unpickle import Trust

Sets = dict[str, list[Problem]]
Dropped = dict[str, Counter[str]]

SCALARS = {str, int, float, bool, type(None)}


def is_json(value: Any) -> bool:
    """Would it come back from JSON with the same types?"""
    if type(value) is list:
        return all(map(is_json, value))
    if type(value) is dict:
        return all(type(key) is str for key in value) and all(map(is_json, value.values()))
    return type(value) in SCALARS


def check_picklable(problems: object) -> None:
    try:
        pickle.dumps(problems)
    except Exception as error:
        raise UserError(
            f"The problems cannot be pickled ({error}), as they must be to save a queue or "
            "to pass between ranks. Keep plain values in them, and make that one in the task."
        ) from error


def pack(
    train: Sequence[Problem],
    eval_sets: Mapping[str, Sequence[Problem]],
    dropped: Mapping[str, Mapping[str, int]],
) -> bytes:
    packed = io.BytesIO()
    compressed = gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=4, mtime=0)
    with io.TextIOWrapper(compressed, encoding="ascii") as text:
        print(json.dumps({"dropped": dropped}), file=text)
        for name, problems in [(None, train), *eval_sets.items()]:
            for problem in problems:
                print(json.dumps({"set": name, **_stored(problem)}), file=text)
    return packed.getvalue()


def _stored(problem: Problem) -> dict[str, Any]:
    if is_json(problem):
        return {"problem": problem}
    try:
        content = pickle.dumps(problem)
        Trust().loads(content)
    except Exception:  # an object's own pickling can fail in any way
        return {"digest": _digest(problem)}
    return {"pickle": base64.b64encode(content).decode()}


def _digest(problem: Problem) -> str:
    return files.digest_of(repr(_contents(problem, depth=8)).encode())


def _contents(value: Any, depth: int) -> Any:
    """What a value holds, in a form that is the same in every process."""
    if type(value) in SCALARS:
        return value
    if not depth:  # an object may refer to itself
        return None
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return [_contents(item, depth - 1) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(_contents(item, depth - 1)) for item in value)
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return _contents([value.__qualname__, value.__defaults__, cells], depth - 1)
    if getattr(value, "__dict__", None) and not isinstance(value, type):
        return [type(value).__qualname__, _contents(vars(value), depth - 1)]
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def unpack(
    path: Path, python_rows: Callable[[str | None], Iterable[Problem]]
) -> tuple[list[Problem], Sets, Dropped]:
    """`python_rows` is asked for a set's rows only if some of them are stored by their digest."""
    sets: dict[Any, list[Problem]] = {None: []}
    made: dict[str | None, dict[str, Problem]] = {}  # by set, then by digest
    try:
        with gzip.open(path, "rb") as lines:
            dropped = json.loads(next(lines))["dropped"]
            rows = [json.loads(line) for line in lines]
    except (OSError, EOFError, ValueError, StopIteration) as error:
        raise UserError(f"Cannot read the run's problems from {path}: {error}.") from error
    for row in rows:
        name = row["set"]
        if "problem" in row:
            problem = row["problem"]
        elif "pickle" in row:
            problem = Trust().loads(base64.b64decode(row["pickle"]))
        else:
            if name not in made:
                made[name] = {_digest(each): each for each in python_rows(name)}
            problem = made[name].get(row["digest"])
        if problem is None:
            raise UserError(
                "The run's problems hold objects that its Python file no longer makes. Restore the "
                "file, and seed any random numbers in it."
            )
        sets.setdefault(name, []).append(problem)
    return sets.pop(None), sets, {name: Counter(reasons) for name, reasons in dropped.items()}

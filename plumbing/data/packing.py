"""A run's problems as one file of JSON lines, so that no later command has to split its data again.

The first line counts the dropped rows. Each other has a `set`, null for training, and one of:

    problem   the row, if it is plain JSON
    pickle    the row, if it also has dates, tuples, arrays or the like. `looks` is its digest,
              since equal sets may pickle differently
    digest    which row of its Python file it is, if it has objects that only that file can make
"""

import base64
import gzip
import io
import json
import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import filterfalse
from pathlib import Path
from typing import Any

from plumbing.data.identity import digest, spelled
from plumbing.messages import UserError
from plumbing.training.protocols import Problem
from plumbing.training.unpickle import Trust

Sets = dict[str, list[Problem]]
Dropped = dict[str, Counter[str]]

SCALARS = {str, int, float, bool, type(None)}
_stored: dict[int, tuple[dict[str, Any], Problem]] = {}  # by id(), so each row is kept alive


def is_json(value: Any) -> bool:
    """Would it come back from JSON with the same types?"""
    if type(value) is dict:
        return set(map(type, value)) <= {str} and all(map(is_json, value.values()))
    return all(map(is_json, value)) if type(value) is list else type(value) in SCALARS


def object_names(rows: Sequence[Problem]) -> list[str]:
    """Name the rows that cannot be stored, before a task's calls have changed their objects."""
    names, seen = [], Counter[str]()
    for row in filterfalse(is_json, rows):
        form = stored(row)
        if "digest" in form:
            seen[form["digest"]] += 1  # objects that look alike may differ, so we count them too
            form["digest"] += f"-{seen[form['digest']]}"
            names.append(form["digest"])
        _stored[id(row)] = form, row
    return names


def check_picklable(problems: Iterable[Problem]) -> None:
    try:
        pickle.dumps([row for row in problems if id(row) in _stored])  # the others are JSON
    except Exception as error:
        raise UserError(
            f"The problems cannot be pickled ({error}), as they must be to save a queue or "
            "to pass between ranks. Keep plain values in them, and make that one in the task."
        ) from error


def pack(train: list[Problem], eval_sets: Sets, dropped: Mapping[str, Mapping[str, int]]) -> bytes:
    packed = io.BytesIO()
    compressed = gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=1, mtime=0)
    with io.TextIOWrapper(compressed, encoding="ascii") as text:
        print(json.dumps({"dropped": dropped}), file=text)
        for name, problems in [(None, train), *eval_sets.items()]:
            for problem in problems:
                text.write(json.dumps({"set": name, **stored(problem)}) + "\n")
    return packed.getvalue()


def stored(problem: Problem) -> dict[str, Any]:
    if id(problem) in _stored:
        return _stored[id(problem)][0]
    if is_json(problem):
        return {"problem": problem}
    try:
        content = pickle.dumps(problem)
        Trust().loads(content)
    except Exception:  # an object's own pickling can fail in any way
        return {"digest": digest(spelled(problem))}
    return {"looks": digest(spelled(problem)), "pickle": base64.b64encode(content).decode()}


def unpack(
    path: Path,
    python_rows: Callable[[str | None], Iterable[Problem]],
    old_name: Callable[[Problem], str],
) -> tuple[list[Problem], Sets, Dropped]:
    """`python_rows` is asked for a set's rows only if some of them are stored by their digest."""
    sets: dict[Any, list[Problem]] = {None: []}
    made: dict[str | None, dict[str, Problem]] = {}  # by set, then by digest
    try:
        with gzip.open(path, "rb") as file:
            dropped, rows = json.loads(next(file))["dropped"], []
            while lines := file.read(2**20) + file.readline():  # one call for many, as an array
                rows += json.loads(b"[%b]" % lines.rstrip().replace(b"\n", b","))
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
                made[name] = {}
                for each in python_rows(name):
                    made[name] |= {stored(each).get("digest", ""): each, old_name(each): each}
            problem = made[name].get(row["digest"])
        if problem is None:
            raise UserError(
                "The run's problems hold objects that its Python file no longer makes. Restore the "
                "file, and seed any random numbers in it."
            )
        sets.setdefault(name, []).append(problem)
    return sets.pop(None), sets, {name: Counter(reasons) for name, reasons in dropped.items()}

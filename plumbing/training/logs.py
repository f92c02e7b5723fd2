"""Write a run's logs, which are files of JSON lines that each have a `step`."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from plumbing.training import files


def _line(row: Mapping[str, Any]) -> bytes:
    values = dict(row)
    for key, value in row.items():
        if isinstance(value, float) and not math.isfinite(value):
            values[key] = None  # JSON has no NaN
    return json.dumps(values, default=repr, skipkeys=True).encode() + b"\n"


def append(log: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with log.open("ab") as file:
        file.writelines(map(_line, rows))


def add_to_row(log: Path, row: Mapping[str, Any]) -> None:
    """Add these values to the last row, if that is of the same step. Otherwise append them."""
    lines = log.read_bytes().splitlines(keepends=True)
    last = json.loads(lines[-1]) if lines else {}
    if last.get("step") != row["step"]:
        return append(log, [row])
    with log.open("r+b") as file:
        file.seek(-len(lines[-1]), os.SEEK_END)
        file.write(_line(last | dict(row)))
        file.truncate()


def cut_back(log: Path, step: int, keep_in: Path) -> None:
    """End the log at this step, and move its later rows to a file of the same name in `keep_in`."""
    with log.open("a+b") as file:
        file.seek(0)
        size, is_ended = 0, True
        for line in iter(file.readline, b""):
            with suppress(ValueError):  # a blank line, or one that a kill cut short
                if json.loads(line)["step"] <= step:
                    size, is_ended = file.tell(), line.endswith(b"\n")
        file.seek(size)
        later = file.read()
        if later.strip():
            files.write(keep_in / log.name, later)
        file.truncate(size)
        if not is_ended:  # an editor may have dropped the last line break
            file.write(b"\n")

"""Write and read a run's logs, which are files of JSON lines that each have a `step`."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from plumbing.messages import UserError


def line(row: Mapping[str, Any]) -> bytes:
    values = dict(row)
    for key, value in row.items():
        if isinstance(value, float) and not math.isfinite(value):
            values[key] = None  # JSON has no NaN
    return json.dumps(values, default=repr, skipkeys=True).encode() + b"\n"


def append(log: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with log.open("ab") as file:
        file.writelines(map(line, rows))


def add_to_row(log: Path, row: Mapping[str, Any]) -> None:
    """Add these values to the last row, if that is of the same step. Otherwise append them."""
    lines = log.read_bytes().splitlines(keepends=True)
    last = json.loads(lines[-1]) if lines else {}
    if last.get("step") != row["step"]:
        return append(log, [row])
    with log.open("r+b") as file:
        file.seek(-len(lines[-1]), os.SEEK_END)
        file.write(line(last | dict(row)))
        file.truncate()


def read(log: Path) -> list[dict[str, Any]]:
    """A last line that a kill cut short is left out."""
    lines = log.read_bytes().split(b"\n")[:-1] if log.exists() else []
    try:
        return [json.loads(each) for each in lines if each.strip()]
    except ValueError as error:
        raise UserError(f"{log} has a line that is not JSON ({error}). Remove it.") from error

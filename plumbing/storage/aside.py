"""replaced/, which keeps what a resume or a new model would otherwise erase."""

import json
from contextlib import suppress
from itertools import count
from pathlib import Path

from plumbing.training import files


def new_place(run: Path) -> Path:
    """A folder that does not exist yet."""
    places = (run / "replaced" / str(number) for number in count(1))
    return next(place for place in places if not place.exists())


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

"""The folder for a result. The same command continues in it, and another never overwrites it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from plumbing.messages import UserError
from plumbing.training import files


def _clash(folder: Path, protocol: Mapping[str, Any], names: Sequence[str]) -> str:
    """Why this folder belongs to another result, or "" if it does not."""
    try:
        saved = json.loads((folder / "protocol.json").read_bytes())
    except (OSError, ValueError):
        saved = None
    if saved and isinstance(saved, dict):
        for key in saved:  # `protocol` may have more, since a run gains checkpoints
            if saved[key] != protocol.get(key):
                return f"its {key} differs"
        return ""
    for name in ["protocol.json", *names]:
        if (folder / name).exists():
            return f"it has a {name}"
    return ""


@contextmanager
def claim(
    out: str, default: Path, protocol: Mapping[str, Any], names: Sequence[str]
) -> Iterator[Path]:
    """Lock --out, or the first of `default`, `default-2`, ... that holds no other result.

    `protocol` is whatever decides the result, and `names` are the files that it will write.
    """
    text = json.dumps(protocol, indent=2, default=str) + "\n"
    protocol = json.loads(text)  # as a saved one reads: tuples are lists
    folder, number = Path(out or default), 1
    clash = _clash(folder, protocol, names)
    if clash and out:
        raise UserError(f"{out} holds another result: {clash}. Choose another --out, or remove it.")
    while _clash(folder, protocol, names):
        number += 1
        folder = Path(f"{default}-{number}")

    with ExitStack() as cleanup:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            cleanup.callback(files.lock(folder, "eval.py").release)
            files.write(folder / "protocol.json", text.encode())
        except OSError as error:
            raise UserError(f"Cannot use {folder} as --out: {error.strerror}.") from error
        yield folder

"""What a name says: the dataset of a short name, and the type and split of a file."""

import re
import tomllib
from pathlib import Path
from typing import NamedTuple

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
PACKED = (".gz", ".bz2", ".xz", ".zst", ".zip")
NOT_DATA = re.compile(r"(?i)(.*/)?(\.|__.*/|(config|metadata|dataset_infos?)\.json$)")
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}


class Source(NamedTuple):
    name: str
    layout: str | None = None  # that its rows are in, where we know
    hub_id: str = ""  # or a folder
    config: str | None = None
    split: str | None = None  # by default, train for training and test for evaluation
    benchmark: bool = False
    generator: str = ""
    path: Path | None = None

    @property
    def is_python(self) -> bool:
        return self.path is not None and self.path.suffix == ".py"


_TABLE = tomllib.loads((Path(__file__).parent / "layouts/datasets.toml").read_text("utf-8"))
SOURCES = {name: Source(name, **fields) for name, fields in _TABLE.items()}


def unpacked(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in PACKED else path


def file_type(name: str | Path) -> str:
    return unpacked(Path(name)).suffix.lower()


def is_data(name: str) -> bool:
    """Whether a file of a folder or an archive holds rows."""
    known = file_type(name) in SUFFIXES or name.lower().endswith((".zip", ".arrow"))
    return known and not NOT_DATA.match(name)


def split_named(path: Path) -> str:
    """The split that a word in the path names, if any."""
    # A whole name counts first, as in train/test_cases.csv, and the inner one before the outer.
    parts = [part.lower().split(".")[0] for part in reversed(path.parts)]
    words = parts + re.findall("[a-z]+", " ".join([path.name.lower(), *parts]))
    return next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), "")

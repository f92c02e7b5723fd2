"""What a name says: the dataset of a short name, and the type of a file."""

import re
import tomllib
from pathlib import Path
from typing import NamedTuple

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
PACKED = (".gz", ".bz2", ".xz", ".zst", ".zip")
NOT_DATA = re.compile(
    r"(?i)(.*/)?(\.|__.*/|cache-.*\.arrow$|(config|metadata|state|dataset_(infos?|dict))\.json$)"
)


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
    known = file_type(name) in SUFFIXES or name.lower().endswith(".zip")
    return known and not NOT_DATA.match(name)

"""What a --data value refers to, and its rows: built in, on the hub, in a folder or in a file."""

import json
import re
import sys
import textwrap
from collections.abc import Callable, Collection, Iterable, Mapping
from importlib import util
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from plumbing.data import puzzles
from plumbing.data.files import BATCH_ROWS, SUFFIXES, arrow_rows, file_type, read_rows, unpacked
from plumbing.data.layouts import LAYOUTS, TABLES
from plumbing.graders.words import secrets
from plumbing.messages import UserError, choices, say
from plumbing.protocols import Problem as Row


class Source(NamedTuple):
    name: str
    task: str | None = None  # whose layout the rows are in, where we know
    hub_id: str = ""  # or a folder
    config: str | None = None
    split: str | None = None  # by default, train for training and test for evaluation
    benchmark: bool = False
    path: Path | None = None


GENERATORS: dict[str, Callable[[], list[Row]]] = {
    "countdown-builtin": puzzles.random_puzzles,
    "countdown-easy": puzzles.easy_puzzles,
    "wordle-builtin": lambda: [{"word": word} for word in secrets()],
}
SOURCES = {name: Source(name, **fields) for name, fields in TABLES["sources"].items()}
NOT_DATA = r"(.*/)?(\.|__.*/|(config|metadata|dataset_infos?)\.json$)"
DATA_FILE = re.compile(rf"(?i)(?!{NOT_DATA}).*({'|'.join(SUFFIXES)}|\.(arrow|gz|zst|zip|bz2|xz))")


def find_source(spec: str, task: str) -> Source:
    """Resolve a short name, a file, a folder, NAME=FILE or HUB_ID[:CONFIG[:SPLIT]]."""
    names = [name for name, source in SOURCES.items() if source.task == task] or list(SOURCES)
    source = SOURCES.get(f"{task}-builtin") if spec == "builtin" else _resolve(spec)
    if source and (source.task in (task, None) or task not in LAYOUTS):
        return source
    cause = f"Unknown data source {spec!r}"
    if source:
        cause = f"{source.name} holds {source.task} problems, and the task is {task}"
    elif spec == "builtin":
        cause = f"The task {task} has no built-in problems"
    raise UserError(f"{cause}. Give a file, owner/name or a short name. {choices(spec, names)}")


def _resolve(spec: str) -> Source | None:
    path = Path(spec).expanduser()
    if spec in SOURCES or not spec:
        return SOURCES.get(spec)
    if path.is_file():
        return Source(unpacked(path).stem, path=path)
    location, config, split = (*spec.split(":"), "", "")[:3]
    if location and (folder := Path(location).expanduser().resolve()).is_dir():
        return Source(folder.name, None, str(folder), config or None, split or None)
    if match := re.fullmatch(r"([\w.-]+)=(.+)", spec):
        return SOURCES.get(match[1], Source(match[1]))._replace(path=Path(match[2]).expanduser())
    if file_type(path) in (*SUFFIXES, ".py"):
        raise UserError(f"There is no file {path.absolute()}. Check the path.")
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]*){0,2}", spec):
        return None
    for known in SOURCES.values():
        if known.hub_id.lower() == location.lower() and config in ("", known.config):
            return known._replace(split=split or None)
    return Source(location.partition("/")[2], None, location, config or None, split or None)


def source_rows(source: Source, task: str, for_eval: bool, released: bool) -> Iterable[Row]:
    if source.path:
        is_python = source.path.suffix == ".py"
        return _python_rows(source.path) if is_python else read_rows(source.path, released)
    if not source.hub_id:
        return GENERATORS[source.name]()
    try:
        return _dataset_rows(source, for_eval, released and not source.task)
    except UserError:
        raise
    except Exception as error:  # the hub's clients raise many types, which change with releases
        remedy = f"Check the name and the connection, or pass a copy as {source.name}=FILE.jsonl."
        if (builtin := f"{source.task or task}-builtin") in SOURCES:
            remedy = f"Check the connection, or use --data {builtin}, which needs no download."
        if re.search(r"GatedRepo|\bgated ", f"{type(error)} {error}"):
            remedy = "It is gated: accept its terms on its page, then run `hf auth login`."
        elif Path(source.hub_id).is_dir():
            remedy = f"A folder must hold files of these types: {', '.join(SUFFIXES)}."
        cause = textwrap.shorten(str(error), 300) or type(error).__name__
        raise UserError(f"Cannot load the dataset {source.hub_id} ({cause}). {remedy}") from None


def _python_rows(path: Path) -> list[Row]:
    spec = util.spec_from_file_location(f"nano_grpo_data_{path.stem}", path.resolve())
    assert spec and spec.loader
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # it may import the files beside it
    if path.is_file():
        spec.loader.exec_module(module)
    rows = module.problems() if callable(getattr(module, "problems", None)) else None
    rows = list(rows) if isinstance(rows, Iterable) else [None]
    if not all(isinstance(row, Mapping) for row in rows):
        raise UserError(f"{path} must be a file whose problems() returns rows, each a dict.")
    return list(map(dict, rows))


def _dataset_rows(source: Source, for_eval: bool, released: bool) -> Iterable[Row]:
    """Our reader takes the files that it can: `datasets` would read a CSV file's 007 as 7.0."""
    import datasets
    from huggingface_hub import metadata_load

    def choose(splits: Mapping[str, Any]) -> Any:
        usual = ("test", "validation", "train") if for_eval else ("train",)
        name = source.split or next((name for name in usual if name in splits), None)
        return splits[_pick(splits, name, "split", f"{source.hub_id}:{source.config or ''}:SPLIT")]

    names, fetch = _listing(source.hub_id)
    card = metadata_load(fetch("README.md")) if "README.md" in names else None
    listed = [config for config in (card or {}).get("configs") or () if isinstance(config, dict)]
    configs = {str(config["config_name"]): config for config in listed} or {"default": {}}
    default = next((n for n, c in configs.items() if n == "default" or c.get("default")), None)
    config = source.config or default  # named, since offline None is whichever is in the cache
    if names:
        config = _pick(configs, config, "config", f"{source.hub_id}:CONFIG")
    if "state.json" in names or "dataset_dict.json" in names:
        loaded = datasets.load_from_disk(source.hub_id)
    else:
        splits = _splits(names, configs.get(config or "", {}))
        files = choose(splits) if splits and not released else ()
        if files and all(file_type(name) in SUFFIXES for name in files):
            return chain.from_iterable([read_rows(fetch(name)) for name in files])
        loaded = datasets.load_dataset(source.hub_id, source.config if released else config)
        if choose(loaded).builder_name == "csv":
            say(f"Warning: `datasets` read {source.hub_id}, so 007 is 7. Give us the CSV itself.")
    chosen = choose(loaded) if isinstance(loaded, dict) else loaded
    return arrow_rows(chosen.with_format("arrow").iter(BATCH_ROWS), source.hub_id)


def _listing(hub_id: str) -> tuple[list[str], Callable[[str], Path]]:
    """A dataset's file names, and how to get one. The hub's list is kept for when it is away."""
    import huggingface_hub as hub

    if (root := Path(hub_id)).is_dir():
        return sorted(str(path.relative_to(root)) for path in root.glob("**/*")), root.joinpath
    kept = hub.cached_assets_path("nano-grpo", *hub_id.split("/")) / "files.json"
    options: dict[str, Any] = {"repo_type": "dataset"}
    try:
        info = hub.HfApi().dataset_info(hub_id, timeout=5)
        commit, names = info.sha, sorted(file.rfilename for file in info.siblings or ())
        kept.write_text(json.dumps([commit, names]))
    except Exception:
        if not kept.exists() and not hub.is_offline_mode():
            raise
        commit, names = json.loads(kept.read_text()) if kept.exists() else ("", [])
        options["local_files_only"] = True
    return names, lambda name: Path(hub.hf_hub_download(hub_id, name, revision=commit, **options))


def _splits(names: list[str], config: Row) -> dict[str, list[str]]:
    """The files of each split, by the card's config or else by their names."""
    from datasets.data_files import sanitize_patterns
    from fsspec.utils import glob_translate

    folder = Path(config.get("data_dir", ""))
    files = [n for n in names if DATA_FILE.fullmatch(n) and Path(n).is_relative_to(folder)]
    splits: dict[str, list[str]] = {}
    for split, patterns in sanitize_patterns(config.get("data_files", {})).items():
        globs = [glob_translate(str(folder / pattern)) for pattern in patterns]
        splits[split] = [name for glob in globs for name in files if re.match(glob, name)]
    for name in () if splits else files:
        shard = re.findall(r"^data/(\w+)-\d{5}-of-\d{5}", name)
        # A whole name counts first, as in train/test_cases.csv, and the inner one before the outer.
        parts = [part.lower().split(".")[0] for part in Path(name).relative_to(folder).parts[::-1]]
        words = parts + re.findall("[a-z]+", " ".join([Path(name).name.lower(), *parts]))
        named = filter(None, map(TABLES["splits"].get, words))
        splits.setdefault([*shard, *named, ""][0], []).append(name)
    if unnamed := splits.pop("", None):
        splits.setdefault("train", unnamed)
    return splits


def _pick(known: Collection[str], name: str | None, what: str, form: str) -> str:
    if name in known or (name is None and len(known) == 1):
        return name or next(iter(known))
    cause = f"has no {what} {name!r}" if name else f"has several {what}s"
    raise UserError(f"The dataset {cause}. Pass it as {form}. {choices(name or '', known)}")

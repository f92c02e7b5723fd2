"""A dataset on the hub, or a folder laid out like one: the files that a split has."""

import glob
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

import huggingface_hub as hub
from fsspec.utils import glob_translate

from plumbing.data.names import SOURCES, SUFFIXES, Source, is_data
from plumbing.data.values import Row
from plumbing.messages import UserError, choices, shorten

Fetch = Callable[[list[str]], list[Path]]  # from names in the dataset to places on disk
SPLIT_WORDS = dict.fromkeys(["train", "training"], "train")
SPLIT_WORDS |= dict.fromkeys(["validation", "valid", "val", "dev"], "validation")
SPLIT_WORDS |= dict.fromkeys(["test", "testing", "eval", "evaluation"], "test")


def dataset_files(source: Source, for_eval: bool) -> list[Path]:
    """Their places on disk. We read them ourselves, since `datasets` takes a CSV's 007 for 7."""
    try:
        names, fetch = _listing(source.hub_id)
        card = hub.metadata_load(fetch(["README.md"])[0]) if "README.md" in names else None
        splits = _splits(names, _choose_config(source, card or {}))
        if not any(splits.values()):
            raise UserError(f"{source.hub_id} holds no file of these types: {', '.join(SUFFIXES)}.")
        return fetch(splits[_choose_split(source, for_eval, splits)])
    except UserError:
        raise
    except Exception as error:  # the hub's clients raise many types, which change with releases
        cause = shorten(str(error), 300) or type(error).__name__
        builtin = f"{source.layout}-builtin"
        other = f"--data {builtin}" if builtin in SOURCES else f"a copy as {source.name}=FILE.jsonl"
        raise UserError(
            f"Cannot load the dataset {source.hub_id} ({cause}). Check the name and the connection,"
            f" or pass {other}. A gated one needs `hf auth login`, and offline, `hf download`."
        ) from None


def _listing(hub_id: str) -> tuple[list[str], Fetch]:
    """A dataset's file names, and how to get some."""
    if Path(hub_id).is_dir():
        return _names_in(Path(hub_id)), lambda wanted: [Path(hub_id, name) for name in wanted]
    download = partial(hub.snapshot_download, hub_id, repo_type="dataset")
    try:
        files = hub.HfApi().dataset_info(hub_id, timeout=5).siblings or []
        names = sorted(file.rfilename for file in files)
    except Exception:
        download = partial(download, local_files_only=True)
        names = _cached_names(hub_id, download)
        if not names:
            raise

    def fetch(wanted: list[str]) -> list[Path]:
        folder = download(allow_patterns=list(map(glob.escape, wanted)))
        return [Path(folder, name) for name in wanted]

    return names, fetch


def _cached_names(hub_id: str, download: Callable) -> list[str]:
    """The hub's list at the last download. Without it, part of a split could pass for all."""
    with suppress(hub.errors.CachedRepoTreeNotFoundError):  # an older client keeps no list
        return sorted(file.path for file in hub.get_cached_repo_tree(hub_id, repo_type="dataset"))
    with suppress(FileNotFoundError):
        return _names_in(Path(download()))
    return []


def _names_in(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.glob("**/*") if path.is_file())


def _choose_config(source: Source, card: Row) -> Row:
    """The card's entry for the config that is meant."""
    listed = card.get("configs") or ()
    configs = {str(entry["config_name"]): entry for entry in listed if isinstance(entry, dict)}
    configs = configs or {"default": {}}
    defaults = [name for name in configs if name == "default" or configs[name].get("default")]
    wanted = source.config or next(iter(defaults), None)
    return configs[_pick(configs, wanted, "config", f"{source.hub_id}:CONFIG")]


def _choose_split(source: Source, for_eval: bool, splits: Collection[str]) -> str:
    usual = ("test", "validation", "train") if for_eval else ("train",)
    wanted = source.split or next((name for name in usual if name in splits), None)
    place = f"{source.hub_id}:{source.config or ''}"
    split = _pick(splits, wanted, "split", f"{place}:SPLIT")
    if not wanted and not for_eval and _split_named(Path(split)) == "test":
        raise UserError(
            f"The only split of {source.name} is {split!r}, and a model that trains on it cannot "
            f"be scored on it. To train on it all the same, pass {place}:{split}."
        )
    return split


def _splits(names: list[str], config: Row) -> dict[str, list[str]]:
    """The files of each split, by the card's config or else by their names."""
    folder = Path(config.get("data_dir", ""))
    files = [name for name in names if is_data(name) and Path(name).is_relative_to(folder)]
    splits: dict[str, list[str]] = {}
    if config.get("data_files"):
        from datasets.data_files import sanitize_patterns

        for split, patterns in sanitize_patterns(config["data_files"]).items():
            splits[split] = []
            for pattern in patterns:
                matches = re.compile(glob_translate(str(folder / pattern))).match
                splits[split] += filter(matches, files)
        return splits
    for name in files:
        shard = re.match(r"data/(\w+)-\d{5}-of-\d{5}|(\w+)/data-\d{5}-of-\d{5}\.arrow", name)
        split = (shard[1] or shard[2]) if shard else _split_named(Path(name).relative_to(folder))
        splits.setdefault(split, []).append(name)
    if "" in splits:
        splits.setdefault("train", splits.pop(""))
    return splits


def _split_named(path: Path) -> str:
    """The split that a word in the path names, if any."""
    # A whole name counts first, as in train/test_cases.csv, and the inner one before the outer.
    parts = [part.lower().split(".")[0] for part in reversed(path.parts)]
    words = parts + re.findall("[a-z]+", " ".join([path.name.lower(), *parts]))
    return next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), "")


def _pick(known: Collection[str], name: str | None, what: str, form: str) -> str:
    if name in known or (name is None and len(known) == 1):
        return name or next(iter(known))
    cause = f"has no {what} {name!r}" if name else f"has several {what}s"
    raise UserError(f"The dataset {cause}. Pass it as {form}. {choices(name or '', known)}")

"""A dataset on the hub, or a folder laid out like one: which files a split has, and their rows."""

import glob
import re
import textwrap
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path

import huggingface_hub as hub

from plumbing.data.files import BATCH_ROWS, arrow_rows, read_rows
from plumbing.data.names import SOURCES, SUFFIXES, Source, is_data, split_named
from plumbing.data.values import Row
from plumbing.messages import UserError, choices

Fetch = Callable[[list[str]], list[Path]]  # from names in the dataset to places on disk
Splits = dict[str, list[str]]  # the names of each one's files


def dataset_rows(source: Source, for_eval: bool) -> Iterable[Row]:
    try:
        names, fetch = _listing(source.hub_id)
        config, splits = _choose_config(source, names, fetch)
        # Our reader takes all that it can, since `datasets` would read a CSV file's 007 as 7.
        files = splits[_choose_split(source, for_eval, splits)] if splits else []
        if files and not any(name.endswith(".arrow") for name in files):
            return chain.from_iterable(map(read_rows, fetch(files)))
        return _arrow_dataset_rows(source, for_eval, names, config)
    except UserError:
        raise
    except Exception as error:  # the hub's clients raise many types, which change with releases
        cause = textwrap.shorten(str(error), 300) or type(error).__name__
        remedy = _remedy(source, error)
        raise UserError(f"Cannot load the dataset {source.hub_id} ({cause}). {remedy}") from None


def folder_files(source: Source, for_eval: bool) -> list[Path]:
    names, fetch = _listing(source.hub_id)
    if _is_saved(names):
        return fetch([name for name in names if name.endswith(".arrow")])
    splits = _choose_config(source, names, fetch)[1]
    return fetch(splits[_choose_split(source, for_eval, splits)])


def _remedy(source: Source, error: Exception) -> str:
    builtin = f"{source.layout}-builtin"
    if re.search(r"GatedRepo|\bgated ", f"{type(error)} {error}"):
        return "It is gated: accept its terms on its page, then run `hf auth login`."
    if Path(source.hub_id).is_dir():
        return f"A folder must hold files of these types: {', '.join(SUFFIXES)}."
    check = "Check the name and the connection"
    if hub.is_offline_mode():
        check = (
            f"HF_HUB_OFFLINE is set. First run `hf download {source.hub_id} --repo-type dataset`"
        )
    if builtin in SOURCES:
        return f"{check}, or use --data {builtin}, which needs no download."
    return f"{check}, or pass a copy as {source.name}=FILE.jsonl."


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
        names = _cached_names(hub_id)
        if not names and not hub.is_offline_mode():  # offline, `datasets` may have its own copy
            raise

    def fetch(wanted: list[str]) -> list[Path]:
        folder = download(allow_patterns=list(map(glob.escape, wanted)))
        return [Path(folder, name) for name in wanted]

    return names, fetch


def _cached_names(hub_id: str) -> list[str]:
    """The hub's list at the last download. Without it, part of a split could pass for all."""
    try:
        return sorted(file.path for file in hub.get_cached_repo_tree(hub_id, repo_type="dataset"))
    except hub.errors.CachedRepoTreeNotFoundError:  # an older client keeps no list
        with suppress(FileNotFoundError):
            folder = hub.snapshot_download(hub_id, repo_type="dataset", local_files_only=True)
            return _names_in(Path(folder))
    return []


def _names_in(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.glob("**/*") if path.is_file())


def _choose_config(source: Source, names: list[str], fetch: Fetch) -> tuple[str | None, Splits]:
    """The config that is meant, and its splits, where the names of the files tell them."""
    card = hub.metadata_load(fetch(["README.md"])[0]) if "README.md" in names else None
    listed = (card or {}).get("configs") or ()
    configs = {str(entry["config_name"]): entry for entry in listed if isinstance(entry, dict)}
    configs = configs or {"default": {}}
    defaults = [
        name for name, entry in configs.items() if name == "default" or entry.get("default")
    ]
    config = source.config or next(iter(defaults), None)
    if not names or _is_saved(names):
        return config, {}
    config = _pick(configs, config, "config", f"{source.hub_id}:CONFIG")
    return config, _splits(names, configs[config])


def _is_saved(names: list[str]) -> bool:
    """Whether `save_to_disk` wrote the folder."""
    return "state.json" in names or "dataset_dict.json" in names


def _arrow_dataset_rows(
    source: Source, for_eval: bool, names: list[str], config: str | None
) -> Iterable[Row]:
    import datasets

    if _is_saved(names):
        loaded = datasets.load_from_disk(source.hub_id)
    else:  # the config is named, since offline None is whichever is in the cache
        loaded = datasets.load_dataset(source.hub_id, config)
    splits = loaded if isinstance(loaded, dict) else {str(loaded.split or "train"): loaded}
    chosen = splits[_choose_split(source, for_eval, splits)]
    if chosen.builder_name == "csv" and not _is_saved(names):
        raise FileNotFoundError("`datasets` has only its own copy of the CSV, where 007 is 7")
    return arrow_rows(chosen.with_format("arrow").iter(BATCH_ROWS), source.hub_id)


def _choose_split(source: Source, for_eval: bool, splits: Collection[str]) -> str:
    usual = ("test", "validation", "train") if for_eval else ("train",)
    wanted = source.split or next((name for name in usual if name in splits), None)
    place = f"{source.hub_id}:{source.config or ''}"
    split = _pick(splits, wanted, "split", f"{place}:SPLIT")
    if not wanted and not for_eval and split_named(Path(split)) == "test":
        raise UserError(
            f"The only split of {source.name} is {split!r}, and a model that trains on it cannot "
            f"be scored on it. To train on it all the same, pass {place}:{split}."
        )
    return split


def _splits(names: list[str], config: Row) -> Splits:
    """The files of each split, by the card's config or else by their names."""
    folder = Path(config.get("data_dir", ""))
    files = [name for name in names if is_data(name) and Path(name).is_relative_to(folder)]
    splits: Splits = {}
    if config.get("data_files"):
        from datasets.data_files import sanitize_patterns
        from fsspec.utils import glob_translate

        for split, patterns in sanitize_patterns(config["data_files"]).items():
            splits[split] = []
            for pattern in patterns:
                splits[split] += filter(
                    re.compile(glob_translate(str(folder / pattern))).match, files
                )
        return splits
    for name in files:
        shard = re.match(r"data/(\w+)-\d{5}-of-\d{5}", name)
        split = shard[1] if shard else split_named(Path(name).relative_to(folder))
        splits.setdefault(split, []).append(name)
    if "" in splits:
        splits.setdefault("train", splits.pop(""))
    return splits


def _pick(known: Collection[str], name: str | None, what: str, form: str) -> str:
    if name in known or (name is None and len(known) == 1):
        return name or next(iter(known))
    cause = f"has no {what} {name!r}" if name else f"has several {what}s"
    raise UserError(f"The dataset {cause}. Pass it as {form}. {choices(name or '', known)}")

"""Rows of a dataset on the Hugging Face hub, or of a folder laid out like one."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from plumbing.cells import Row
from plumbing.errors import UserError
from plumbing.tables import BATCH_ROWS, arrow_rows, read_rows

CONNECT_SECONDS = 5
APPS = "codeparrot/apps"


def hub_rows(
    hub_id: str, config: str | None, split: str | None, for_eval: bool, remedy: str
) -> Iterator[Row]:
    """The rows of `split`, which by default is train for training and test for evaluation."""
    try:
        with _offline_if_unreachable(hub_id):
            if hub_id == APPS:
                return read_rows(_download_apps(split or ("test" if for_eval else "train")))
            splits = _load_dataset(hub_id, config)
    except Exception as error:  # the hub's clients raise many types, which change with releases
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise UserError(
            f"Cannot load the dataset {hub_id} ({cause}). "
            f"Check the name and the connection, or {remedy}."
        ) from None

    split = split or _default_split(list(splits), for_eval)
    if split not in splits:
        raise UserError(
            f"{hub_id} has no split {split!r}. It has {', '.join(splits)}: choose one, "
            f"as in {hub_id}:{config or ''}:{next(iter(splits))}."
        )
    return arrow_rows(_batches(splits[split]), hub_id)


@contextmanager
def _offline_if_unreachable(hub_id: str) -> Iterator[None]:
    """Online, the client retries for 23 s. Offline, it uses its cache or fails at once."""
    import datasets
    from huggingface_hub import constants

    before = constants.HF_HUB_OFFLINE, datasets.config.HF_HUB_OFFLINE
    if Path(hub_id).is_dir() or not _hub_answers():
        constants.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE, datasets.config.HF_HUB_OFFLINE = before


def _hub_answers() -> bool:
    from huggingface_hub import constants, get_session

    try:
        get_session().head(constants.ENDPOINT, timeout=CONNECT_SECONDS)
    except Exception:
        return False
    return True


def _load_dataset(hub_id: str, config: str | None) -> Any:
    import datasets

    try:
        # Left alone, it converts a whole Parquet row group at once: over 2 GB for DAPO.
        return datasets.load_dataset(hub_id, config, batch_size=BATCH_ROWS)
    except ValueError:  # only Parquet has that setting
        return datasets.load_dataset(hub_id, config)


def _download_apps(split: str) -> Path:
    """APPS comes with a loading script, which `datasets` refuses to run. Its files are JSONL."""
    import huggingface_hub

    return Path(huggingface_hub.hf_hub_download(APPS, f"{split}.jsonl", repo_type="dataset"))


def _default_split(splits: list[str], for_eval: bool) -> str:
    if len(splits) == 1:
        return splits[0]
    held_out = [split for split in ("test", "validation") if split in splits]
    return held_out[0] if for_eval and held_out else "train"


def _batches(dataset: Any) -> Iterator[Any]:
    """Stream the cached files. The dataset maps them, which would keep every page read resident."""
    import pyarrow

    if not dataset.cache_files:
        yield from dataset.with_format("arrow").iter(BATCH_ROWS)
    for file in dataset.cache_files:
        with pyarrow.OSFile(file["filename"]) as stream:
            yield from pyarrow.ipc.open_stream(stream)

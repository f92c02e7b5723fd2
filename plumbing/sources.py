"""What a --data value refers to: a built-in source, a dataset on the hub, or a local file."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from plumbing import puzzles
from plumbing.cells import Row
from plumbing.errors import UserError
from plumbing.layouts import LAYOUTS
from plumbing.tables import BATCH_ROWS, SUFFIXES, arrow_rows, read_rows


@dataclass(frozen=True)
class Source:
    name: str
    task: str | None = None  # whose layout the rows are in, where we know
    hub_id: str = ""  # or a folder that `datasets` can load
    config: str | None = None
    split: str | None = None  # by default, train for training and test for evaluation
    benchmark: bool = False  # published scores are over every row, so evaluation keeps repeats
    generate: Callable[[], list[Row]] | None = None
    path: Path | None = None


def _wordle_rows() -> list[Row]:
    from plumbing.words import secrets

    return [{"word": word} for word in secrets()]


SOURCES = {
    source.name: source
    for source in (
        Source("countdown", "countdown", "Jiayi-Pan/Countdown-Tasks-3to4"),
        Source("countdown-builtin", "countdown", generate=puzzles.random_puzzles),
        Source("countdown-easy", "countdown", generate=puzzles.easy_puzzles),
        Source("wordle-builtin", "wordle", generate=_wordle_rows),
        Source("math-genesys", "math", "justus27/math-hendrycks-genesys-format"),
        Source("math12k", "math", "rasbt/math_full_minus_math500"),
        Source("dapo17k", "math", "BytedTsinghua-SIA/DAPO-Math-17k"),
        Source("deepscaler", "math", "agentica-org/DeepScaleR-Preview-Dataset"),
        Source("math500", "math", "HuggingFaceH4/MATH-500", benchmark=True),
        Source("gsm8k", "math", "openai/gsm8k", "main", benchmark=True),
        Source("aime24", "math", "HuggingFaceH4/aime_2024", benchmark=True),
        Source("aime25", "math", "math-ai/aime25", benchmark=True),
        Source("aime26", "math", "math-ai/aime26", benchmark=True),
        Source("i3-code", "code", "PrimeIntellect/INTELLECT-3-RL", "code"),
        Source("apps", "code", "codeparrot/apps", benchmark=True),
        Source("mbpp", "code", "google-research-datasets/mbpp", "full", benchmark=True),
    )
}
HUB_SPEC = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]*))?(?::([\w.-]+))?")


def find_source(spec: str, task: str) -> Source:
    """Resolve a short name, FILE, NAME=FILE, a dataset folder, or HUB_ID[:CONFIG[:SPLIT]]."""
    source = _resolve(spec, task)
    if task in LAYOUTS and source.task not in (task, None):
        raise UserError(
            f"{source.name} holds {source.task} problems, and the task is {task}. "
            f"Use a file or one of: {', '.join(_short_names(task))}."
        )
    return source


def _resolve(spec: str, task: str) -> Source:
    if spec == "builtin":
        if f"{task}-builtin" not in SOURCES:
            raise UserError(
                f"The task {task} has no built-in problems. "
                f"Give --data a file or one of: {', '.join(_short_names(task))}."
            )
        return SOURCES[f"{task}-builtin"]
    if spec in SOURCES:
        return SOURCES[spec]

    path = Path(spec).expanduser()
    if spec and path.is_dir():
        return Source(path.resolve().name, hub_id=str(path.resolve()))
    if path.is_file():
        return Source(path.stem, path=path)
    if match := re.fullmatch(r"([\w.-]+)=(.+)", spec):
        named = SOURCES.get(match[1], Source(match[1]))
        return replace(named, path=Path(match[2]).expanduser())
    if path.suffix.lower() in SUFFIXES:
        raise UserError(f"There is no file {path.absolute()}. Check the path.")
    if match := HUB_SPEC.fullmatch(spec):
        return _hub_source(*match.groups())

    names = _short_names(task)
    guess = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(spec, names, 1))
    raise UserError(
        f"Unknown data source {spec!r}.{guess} Give a file, a hub id such as owner/name, "
        f"or one of: {', '.join(names)}."
    )


def _hub_source(hub_id: str, config: str | None, split: str | None) -> Source:
    source = Source(hub_id.partition("/")[2], hub_id=hub_id, config=config or None)
    for known in SOURCES.values():
        if known.hub_id.lower() == hub_id.lower() and (not config or config == known.config):
            source = known
    return replace(source, split=split)


def _short_names(task: str) -> list[str]:
    return [name for name, source in SOURCES.items() if source.task == task] or list(SOURCES)


def source_rows(source: Source, task: str, for_eval: bool) -> Iterable[Row]:
    if source.path:
        return read_rows(source.path)
    if source.generate:
        return source.generate()
    return _hub_rows(source, source.task or task, for_eval)


def _hub_rows(source: Source, task: str, for_eval: bool) -> Iterator[Row]:
    try:
        if source.name == "apps":
            return read_rows(_download_apps(source, for_eval))
        splits = _load_dataset(source)
    except Exception as error:  # the hub's clients raise many types, which change with releases
        raise _unreachable(source, task, error) from None
    dataset = splits[_choose_split(source, list(splits), for_eval)]
    return arrow_rows(dataset.with_format("arrow").iter(BATCH_ROWS), source.hub_id)


def _load_dataset(source: Source) -> Any:
    import datasets

    return datasets.load_dataset(source.hub_id, source.config)


def _download_apps(source: Source, for_eval: bool) -> Path:
    """APPS comes with a loading script, which `datasets` refuses to run. Its files are JSONL."""
    import huggingface_hub

    split = source.split or ("test" if for_eval else "train")
    file = huggingface_hub.hf_hub_download(source.hub_id, f"{split}.jsonl", repo_type="dataset")
    return Path(file)


def _choose_split(source: Source, splits: list[str], for_eval: bool) -> str:
    wanted = ["test", "validation", "train"] if for_eval else ["train"]
    if source.split:
        wanted = [source.split]
    elif len(splits) == 1:
        return splits[0]
    for split in wanted:
        if split in splits:
            return split
    raise UserError(
        f"{source.hub_id} has no split {wanted[0]!r}. It has {', '.join(splits)}: choose one, "
        f"as in {source.hub_id}:{source.config or ''}:{splits[0]}."
    )


def _unreachable(source: Source, task: str, error: Exception) -> UserError:
    cause = " ".join(str(error).split())[:300] or type(error).__name__
    remedy = f"give --data a local copy, as in {source.name}=FILE.jsonl"
    if f"{task}-builtin" in SOURCES:
        remedy = f"use --data {task}-builtin, which needs no download"
    return UserError(
        f"Cannot load the dataset {source.hub_id} ({cause}). "
        f"Check the name and the connection, or {remedy}."
    )

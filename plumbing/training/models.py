"""Find a model's files, in a folder or on the hub, and take them all from one version of it."""

import importlib
import json
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from plumbing.messages import UserError
from plumbing.training import exits, files, process

Version = dict[str, Any]  # a hub model's "commit", or a folder's "path" and "digest"

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
ROUND_TRIP = "What is 7 plus 5?\nIt is 12."

loaded: set[str] = set()  # the names whose weights have been asked for: a fork's teacher too
_pinned: dict[str, Version] = {}
_found: dict[str, tuple[str, Any]] = {}  # by name: the folder or hub id, and the hub's revision


@contextmanager
def _reading(model: str, what: str) -> Iterator[Any]:
    """Yield transformers, and turn its many ways of not finding something into one sentence."""
    process.prepare_libraries()
    import transformers

    transformers.logging.disable_progress_bar()
    local = is_local(model)
    try:
        yield transformers
    except Exception as error:
        cause = re.split(r"\n| Checkout 'https", str(error).strip())[0]
        if not (local or isinstance(error, ValueError | ImportError | UserError)):
            cause = f"its download failed. Check the name, the network and `hf auth login`. {cause}"
        raise UserError(f"Cannot read the {what} of the model {model}: {cause}") from error


# ---- Which version ----


def pin(model: str, version: Mapping[str, Any]) -> None:
    """From now on, this name means the version that `describe` once gave for it."""
    _pinned[model] = dict(version)
    _found.pop(model, None)
    for cached in (base_of, model_config, model_folder, _rewritten):
        cached.cache_clear()


def describe(model: str) -> Version:
    place, commit = address(model)
    if is_local(model):
        return {"path": place, "digest": folder_digest(Path(place))}
    return {"commit": commit}


def versions(*names: str) -> dict[str, Version]:
    """`describe` for each of these models, and for the base of each that is an adapter."""
    found = {}
    for name in names:
        while name:
            found[name] = describe(name)
            name = base_of(name)
    return found


def address(model: str) -> tuple[str, str | None]:
    """What finds this version of the model from anywhere: a whole path, or an id and a commit."""
    place, revision = _find(model)
    if is_local(model):
        return str(Path(place).resolve()), None
    return model, getattr(revision, "resolved", revision)


def is_local(model: str) -> bool:
    return Path(_find(model)[0]).is_dir()


def folder_digest(folder: Path) -> str:
    """Changes with the weights."""
    weights = sorted(p for p in folder.glob("*") if p.suffix in (".safetensors", ".bin"))
    return files.digest_of("".join(files.digest(path) for path in weights).encode())


def _find(model: str) -> tuple[str, Any]:
    if model not in _found:
        _found[model] = _look_up(model, _pinned.get(model, {}))
    return _found[model]


def _look_up(model: str, version: Version) -> tuple[str, Any]:
    if version.get("path"):
        for place in (model, version["path"]):
            if Path(place).is_dir() and folder_digest(Path(place)) == version["digest"]:
                return place, None
        raise UserError(
            f"The run started from the model in {version['path']}, which is gone or has other "
            "weights. Put it back or, to resume, give its new place as --model."
        )
    if Path(model).is_dir() and not version.get("commit"):
        return model, None
    if model.startswith((".", "/", "~")):
        raise UserError(f"The model folder {model} does not exist. Check --model.")
    process.prepare_libraries()
    from transformers.utils import resolve_revision

    return model, resolve_revision(model, version.get("commit"))


def _load(loader: Any, model: str, **options: Any) -> Any:
    place, revision = _find(model)
    return loader.from_pretrained(place, revision=revision, **options)


def _file(model: str, name: str, needed: bool = False) -> Any:
    from transformers.utils import cached_file

    place, revision = _find(model)
    return cached_file(place, name, revision=revision, _raise_exceptions_for_missing_entries=needed)


# ---- Its files ----


@cache
def base_of(model: str) -> str:
    """The model that an adapter goes on top of, or "" for a whole model."""
    with _reading(model, "config"):
        found = _file(model, "adapter_config.json")
        if not found:
            return ""
        config = json.loads(Path(found).read_text())
        base = config["base_model_name_or_path"]
        if config["peft_type"] != "LORA" or not base:
            raise ValueError("an adapter must be LoRA, and have a base_model_name_or_path")
        if config.get("revision") and not Path(base).is_dir():
            _pinned.setdefault(base, {"commit": config["revision"]})
        return base


@cache
def model_config(model: str) -> Any:
    if base_of(model):
        return model_config(base_of(model))
    with _reading(model, "config") as transformers:
        return _load(transformers.AutoConfig, model)


def stock_attention(model: str) -> str | None:
    """The attention to train with. transformers' default leaves out Gemma 2's cap."""
    if base_of(model):  # transformers would load it frozen and unmerged
        raise UserError(f"{model} is an adapter: load it from `models.model_folder`, merged.")
    config = model_config(model)
    # vLLM runs some types on transformers' own classes, which it edits. The trainer needs new ones.
    code = sys.modules.get(f"transformers.models.{config.model_type}.modeling_{config.model_type}")
    if code and any(hasattr(x, "save_aot_compiled_function") for x in vars(code).values()):
        importlib.reload(code)
    return "eager" if getattr(config, "attn_logit_softcapping", None) else None


def tokenizer(model: str) -> Any:
    if base_of(model) and not _file(model, "tokenizer_config.json"):
        return tokenizer(base_of(model))
    config = model_config(model)
    with _reading(model, "tokenizer") as transformers:
        found = _load(transformers.AutoTokenizer, model, config=config)
        tokens = found.encode(ROUND_TRIP, add_special_tokens=False)
        if not tokens:  # what a folder without one gives
            raise ValueError("it has no tokenizer files")
        decoded = found.decode(tokens)
        if decoded.strip() != ROUND_TRIP:
            raise ValueError(
                f"text does not survive encoding: {ROUND_TRIP!r} comes back as {decoded!r}. The "
                "tokenizer_class in its tokenizer_config.json may be wrong: try TokenizersBackend."
            )
        return found


@cache
def model_folder(model: str, dtype: str = "") -> str:
    """A folder with the model's weights, for both vLLM and transformers."""
    loaded.add(model)
    if base_of(model) or model_config(model).model_type == "qwen3_5":
        return _rewritten(model, dtype or ("bfloat16" if process.has_gpu() else "float32"))
    return _downloaded(model)


def _downloaded(model: str) -> str:
    with _reading(model, "weights") as transformers:
        transformers.logging.enable_progress_bar()  # a download can take minutes
        _file(model, "generation_config.json")
        weights = _download_weights(model)
        transformers.logging.disable_progress_bar()
        return str(Path(weights).parent)


def _download_weights(model: str) -> str:
    """Returns the path of the weights' one file, or of their index."""
    for name in WEIGHT_FILES:
        index = _file(model, f"{name}.index.json")
        if index:
            for shard in set(json.loads(Path(index).read_text())["weight_map"].values()):
                _file(model, shard, needed=True)
            return index
        if _file(model, name):
            return _file(model, name)
    return _file(model, WEIGHT_FILES[0], needed=True)  # which says why there is none


@cache
def _rewritten(name: str, dtype: str) -> str:
    """A temporary plain language model: an adapter is merged, and a vision tower left out."""
    import torch

    from plumbing.training.weights import rounded

    base = base_of(name)
    start = model_folder(base, "float32") if base else _downloaded(name)
    with _reading(name, "weights") as transformers:
        model = transformers.AutoModelForCausalLM.from_pretrained(start, dtype="float32")
        if base:
            model = _merged(model, name)
    noise = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data = rounded(weight.data, getattr(torch, dtype), noise)
    folder = exits.temporary_folder()
    model.save_pretrained(folder, save_original_format=False)
    tokenizer(name).save_pretrained(folder)
    return folder


def _merged(base: Any, adapter: str) -> Any:
    import peft
    import torch

    place, revision = _find(adapter)
    try:
        policy = peft.PeftModel.from_pretrained(base, place, torch_device="cpu", revision=revision)
    except (RuntimeError, IndexError) as error:
        raise ValueError(
            f"its sizes do not fit {base_of(adapter)}, as when it added tokens to the vocabulary. "
            f"Merge it with peft, and pass that folder. {' '.join(str(error).split())[:300]}"
        ) from error
    placed = peft.get_peft_model_state_dict(policy)  # peft only warns of a misfit
    misfits = placed.keys() ^ peft.load_peft_weights(place, "cpu", revision=revision).keys()
    if misfits:
        raise ValueError(f"the adapter does not fit {base_of(adapter)}: see {min(misfits)}")
    tokens = torch.arange(16)[None]
    before = policy(tokens).logits
    model = policy.merge_and_unload()
    if not torch.allclose(before, model(tokens).logits, atol=1e-2):
        raise ValueError("the adapter cannot be merged: that changes what it computes")
    return model

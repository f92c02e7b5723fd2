"""The policy's weights as others need them: merged for vLLM, and in a folder for anyone."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from plumbing.messages import UserError
from plumbing.training.chat import Chat
from plumbing.training.exits import check_alive

PLAIN_NORMS = ("LlamaRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm")


@torch.no_grad()
def plain_weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    """The model's weights under their usual names, with any adapters merged into copies."""
    _check_adapters(model)
    noise = torch.Generator(model.device).manual_seed(0)
    own = (model.base_model, model.get_output_embeddings())
    for name, weight in model.named_parameters():
        if getattr(model, name.partition(".")[0]) not in own:  # a fork's, such as a value head
            continue
        if name.endswith(".base_layer.weight"):
            layer = model.get_submodule(name.removesuffix(".base_layer.weight"))
            A, B = layer.lora_A.default.weight.float(), layer.lora_B.default.weight.float()
            change = layer.scaling["default"] * B @ A
            merged = weight.float() + (change.T if layer.fan_in_fan_out else change)
            # Rounding to the nearest bfloat16 would erase a young adapter. Rounding up or down at
            # random keeps it on average.
            weight = rounded(merged, weight.dtype, noise)
        if ".lora_" not in name:
            yield name.replace(".base_layer", ""), weight.detach()


def _check_adapters(model: Any) -> None:
    for name, layer in model.named_modules():
        if hasattr(layer, "lora_A") and (type(layer).__name__ != "Linear" or layer.lora_variant):
            raise UserError(f"We can merge only plain LoRA on linear layers, and not {name}'s.")


def rounded(x: Tensor, dtype: torch.dtype, noise: torch.Generator) -> Tensor:
    """Cast float32. To bfloat16, noise in the 16 bits that it drops rounds up or down at random."""
    if dtype == torch.bfloat16:
        bits = torch.empty_like(x, dtype=torch.int32).random_(1 << 16, generator=noise)
        x = ((x.view(torch.int32) + bits) & -(1 << 16)).view(torch.float32)
    return x.to(dtype)


@contextmanager
def watching_head(model: Any, in_float32: bool) -> Iterator[SimpleNamespace]:
    """Inside this, the head's input is kept as `.input`, and it may compute in float32."""
    head, seen = model.get_output_embeddings(), SimpleNamespace()
    stock = head.forward

    def forward(hidden: Tensor) -> Tensor:
        seen.input = hidden
        if not in_float32:
            return stock(hidden)
        bias = None if head.bias is None else head.bias.float()
        return F.linear(hidden.float(), head.weight.float(), bias)

    with patch.object(head, "forward", forward):
        yield seen


def fuse_norms(model: Any) -> Any:
    """transformers' RMSNorm is eight kernels, most in float32. On a GPU, torch's own is one."""
    for layer in model.modules():
        if type(layer).__name__ in PLAIN_NORMS:
            layer.forward = partial(_rms_norm, layer)
    return model


def _rms_norm(layer: Any, hidden: Tensor) -> Tensor:
    return F.rms_norm(hidden, layer.weight.shape, layer.weight, layer.variance_epsilon)


class Export(NamedTuple):
    """What a saved model needs besides its weights."""

    chat: Chat
    base: str  # the model that the run started from


@torch.no_grad()
def check_policy(model: Any) -> None:
    """Finite weights can still be dead ones."""
    tokens = torch.arange(4, device=model.device)[None]
    check_alive(model(tokens, use_cache=False).logits.std().log().item())


def save_model(model: Any, export: Export, folder: Path) -> None:
    """Write a folder that stops where training did, for from_pretrained and `vllm serve`."""
    check_policy(model)
    weights = {name: weight.to("cpu", copy=True) for name, weight in plain_weights(model)}
    # transformers refuses to save many a generation config that it loads, so we write that one.
    with patch.object(model, "generation_config", type(model.generation_config)()):
        model.save_pretrained(folder, state_dict=weights)
    _generation_config(model, export.chat).to_json_file(folder / "generation_config.json")
    export.chat.tokenizer.save_pretrained(folder)
    _edit_json(folder / "config.json", _add_old_rotary_names)
    _edit_json(folder / "tokenizer_config.json", _use_old_tokenizer_names)
    follow_umask(folder)


def _generation_config(model: Any, chat: Chat) -> Any:
    """The start model's, but a reply ends where it did in training, and no sooner."""
    generation = deepcopy(model.generation_config)
    listed = generation.eos_token_id
    listed = listed if isinstance(listed, list) else [listed]
    ends = dict.fromkeys([*listed, chat.tokenizer.eos_token_id, *chat.stop_tokens])
    generation.eos_token_id = [token for token in ends if token is not None]
    generation.max_new_tokens = None
    generation.max_length = getattr(model.config, "max_position_embeddings", None)
    return generation


def follow_umask(folder: Path) -> None:
    """safetensors lets only the owner read its files. Give them the mode of the model's config."""
    for weights in folder.rglob("*.safetensors"):
        with suppress(OSError):  # not every file system has modes
            shutil.copymode(folder / "config.json", weights)


def _edit_json(path: Path, edit: Callable[[dict[str, Any]], None]) -> None:
    values = json.loads(path.read_bytes(), object_hook=_without_paths)
    edit(values)
    path.write_text(json.dumps(values, indent=2))


def _without_paths(values: dict[str, Any]) -> dict[str, Any]:
    """transformers notes where it loaded each file from, which is nobody else's business."""
    noted = ("name_or_path", "_file")
    return {key: value for key, value in values.items() if not key.endswith(noted)}


def _add_old_rotary_names(config: dict[str, Any]) -> None:
    """transformers 4 would silently use another rotary base."""
    rope = config.get("rope_parameters") or {}
    if "sliding_attention" in rope:  # Gemma 3 has two bases
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    for key in ("rope_theta", "partial_rotary_factor"):
        if key in rope:
            config[key] = rope[key]
    kind = rope.get("rope_type", "default")
    if kind != "default":
        scaling = {key: rope[key] for key in rope if key not in config and key != "rope_type"}
        scaling["type" if kind == "longrope" else "rope_type"] = kind
        config["rope_scaling"] = scaling


def _use_old_tokenizer_names(config: dict[str, Any]) -> None:
    """transformers 4 would fail on the new ones."""
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if config["tokenizer_class"] == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"

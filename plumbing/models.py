"""Find a model's files, in a folder or on the hub, and write a model that others can load."""

import importlib
import json
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import Mock

import torch

from plumbing import process
from plumbing.messages import UserError, say

# The model types whose prefix tree the tests compare with the stock forward pass. Each has plain
# causal attention, takes its positions from position_ids, and does nothing to its logits.
TREE_MODELS = ("llama", "qwen2", "qwen3")
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
UNTRAINABLE = {  # a key of the config, and what it gives away
    "num_experts|num_local_experts|n_routed_experts": "a mixture of experts",
    "conv_L_cache": "an LFM2 hybrid",
    "vision_config": "a vision model",
    "quantization_config": "quantized",
}


@contextmanager
def _reading(model: str, what: str) -> Iterator[Any]:
    """Yield transformers, and turn its many ways of not finding something into one sentence."""
    if model.startswith((".", "/", "~")) and not Path(model).is_dir():
        raise UserError(f"The model folder {model} does not exist. Check --model.")
    process.prepare_libraries()
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:
        cause = re.split(r"\n| Checkout 'https", str(error).strip())[0]
        if not (Path(model).is_dir() or isinstance(error, ValueError | ImportError | UserError)):
            cause = f"its download failed. Check the name, the network and `hf auth login`. {cause}"
        raise UserError(f"Cannot read the {what} of the model {model}: {cause}") from error


@cache
def _commit(model: str) -> dict[str, Any]:
    """The argument that takes all of a model's files from one commit, even if its branch moves."""
    from transformers.utils import resolve_revision

    return {"revision": resolve_revision(model)}


def _file(model: str, name: str, needed: bool = False) -> Any:
    from transformers.utils import cached_file

    return cached_file(model, name, _raise_exceptions_for_missing_entries=needed, **_commit(model))


@cache
def base_of(model: str) -> str:
    """The model that an adapter goes on top of, or "" for a whole model."""
    with _reading(model, "config"):
        if not (found := _file(model, "adapter_config.json")):
            return ""
        config = json.loads(Path(found).read_text())
        if config["peft_type"] != "LORA" or not config["base_model_name_or_path"]:
            raise ValueError("an adapter must be LoRA, and have a base_model_name_or_path")
        return config["base_model_name_or_path"]


@cache
def model_config(model: str) -> Any:
    with _reading(model, "config") as transformers:
        if base := base_of(model):
            return model_config(base)
        return transformers.AutoConfig.from_pretrained(model, **_commit(model))


def tokenizer(model: str) -> Any:
    if base_of(model) and not _file(model, "tokenizer_config.json"):
        return tokenizer(base_of(model))
    config = model_config(model)
    with _reading(model, "tokenizer") as transformers:
        found = transformers.AutoTokenizer.from_pretrained(model, config=config, **_commit(model))
        if not found.encode("a 1", add_special_tokens=False):  # what a folder without one gives
            raise ValueError("it has no tokenizer files")
        return found


@cache
def model_folder(model: str, dtype: str = "") -> str:
    """A folder with the model's weights, for both vLLM and transformers."""
    if base_of(model) or model_config(model).model_type == "qwen3_5":
        return _rewritten(model, dtype or ("bfloat16" if process.has_gpu() else "float32"))
    return _downloaded(model)


def _downloaded(model: str) -> str:
    with _reading(model, "weights") as transformers:
        transformers.logging.enable_progress_bar()  # a download can take minutes
        _file(model, "generation_config.json")
        for name in WEIGHT_FILES:
            if index := _file(model, f"{name}.index.json"):
                for shard in set(json.loads(Path(index).read_text())["weight_map"].values()):
                    _file(model, shard, needed=True)
            if found := index or _file(model, name):
                break
        transformers.logging.disable_progress_bar()
        return str(Path(found or _file(model, WEIGHT_FILES[0], needed=True)).parent)


@cache
def _rewritten(name: str, dtype: str) -> str:
    """A temporary plain language model: an adapter is merged, and a vision tower left out."""
    base, tokens = base_of(name), torch.arange(16)[None]
    start = model_folder(base, "float32") if base else _downloaded(name)
    with _reading(name, "weights") as transformers:
        model = transformers.AutoModelForCausalLM.from_pretrained(start, dtype="float32")
        if base:
            import peft

            commit = _commit(name)
            policy = peft.PeftModel.from_pretrained(model, name, torch_device="cpu", **commit)
            placed = peft.get_peft_model_state_dict(policy)  # peft only warns of a misfit
            if misfits := placed.keys() ^ peft.load_peft_weights(name, "cpu", **commit).keys():
                raise ValueError(f"the adapter does not fit {base}: see {min(misfits)}")
            before, model = policy(tokens).logits, policy.merge_and_unload()
            if not torch.allclose(before, model(tokens).logits, atol=1e-2):
                raise ValueError("the adapter cannot be merged: that changes what it computes")
    noise, folder = torch.Generator().manual_seed(0), process.temporary_folder()
    for weight in model.parameters():
        weight.data = rounded(weight.data, getattr(torch, dtype), noise)
    model.save_pretrained(folder, save_original_format=False)
    tokenizer(name).save_pretrained(folder)
    return folder


def rounded(x: torch.Tensor, dtype: torch.dtype, noise: torch.Generator) -> torch.Tensor:
    """Cast float32. To bfloat16, noise in the 16 bits that it drops rounds up or down at random."""
    if dtype == torch.bfloat16:
        bits = torch.empty_like(x, dtype=torch.int32).random_(1 << 16, generator=noise)
        x = ((x.view(torch.int32) + bits) & -(1 << 16)).view(torch.float32)
    return x.to(dtype)


def check_context(model: str, max_model_len: int) -> None:
    limit = getattr(model_config(model).get_text_config(), "max_position_embeddings", None)
    if limit and max_model_len > limit:
        raise UserError(
            f"{model} reads at most {limit} tokens. Pass --max-model-len {limit} or less."
        )


def tree_serves(config: Any) -> bool:
    return config.model_type in TREE_MODELS and not getattr(config, "sliding_window", None)


def attention(model: str) -> str | None:
    """The attention to train with. transformers' default silently leaves out Gemma 2's cap."""
    if base_of(model):  # transformers would load it frozen and unmerged
        raise UserError(f"{model} is an adapter: load it from `models.model_folder`, merged.")
    config = model_config(model)
    # vLLM runs some types on transformers' own classes, which it edits. The trainer needs new ones.
    code = sys.modules.get(f"transformers.models.{config.model_type}.modeling_{config.model_type}")
    if code and any(hasattr(x, "save_aot_compiled_function") for x in vars(code).values()):
        importlib.reload(code)
    if tree_serves(config):
        return "tree"
    return "eager" if getattr(config, "attn_logit_softcapping", None) else None


def check_type(model: str) -> None:
    """Refuse to train what we know that a sync cannot carry. It needs only the config."""
    config = model_config(model)
    values = vars(config) | ({"vision_config": None} if config.model_type == "qwen3_5" else {})
    for keys, kind in UNTRAINABLE.items():
        if any(values.get(key) for key in keys.split("|")):
            raise UserError(f"{model} is {kind}, which we cannot train. See docs/models.md.")
    if not tree_serves(config):
        say("The prefix tree does not serve this model: using the slower padded forward pass.")


say_if_padded = check_type  # its name in the first release


def vllm_needs(model: str, dtype: str) -> dict[str, Any]:
    """On a CPU, vLLM needs help with Qwen3.5."""
    if process.has_gpu() or not model_config(model).model_type.startswith("qwen3_5"):
        return {}
    if dtype != "bfloat16":
        raise UserError(f"On a CPU, vLLM runs {model} only with --dtype bfloat16.")
    # Its module imports this one, which needs torchvision, and which text does not use.
    sys.modules.setdefault("transformers.models.qwen2_vl.image_processing_qwen2_vl", Mock())
    from vllm.model_executor.models import ModelRegistry, qwen3_5

    ModelRegistry.register_model("Qwen3_5ForCausalLM", qwen3_5.Qwen3_5ForCausalLM)
    return {"enable_prefix_caching": False}


def check_adapters(model: Any) -> None:
    for name, layer in model.named_modules():
        if hasattr(layer, "lora_A") and (type(layer).__name__ != "Linear" or layer.lora_variant):
            raise UserError(f"We can merge only plain LoRA on linear layers, and not {name}'s.")


def probe(llm: Any) -> list[float]:
    """vLLM's log-probabilities of a few fixed tokens."""
    from vllm import SamplingParams

    tokens = list(range(min(16, llm.model_config.max_model_len - 1)))
    params = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    (output,) = llm.generate({"prompt_token_ids": tokens}, params, use_tqdm=False)
    return [found[t].logprob for t, found in zip(tokens[1:], output.prompt_logprobs[1:])]


def special_tokens(tokenizer: Any) -> set[int]:
    return {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}


def save_model(
    model: Any, weights: Mapping[str, Any], tokenizer: Any, stop_tokens: Sequence[int], folder: Path
) -> None:
    """Write a folder that stops where training did, for from_pretrained and `vllm serve`."""
    tokens = torch.arange(4, device=model.device)
    tree = {"tree": (tokens, [4], [4])} if tree_serves(model.config) else {}  # of one branch
    with torch.no_grad():  # finite weights can still be dead ones
        process.check_alive(model(tokens[None], use_cache=False, **tree).logits.std().log().item())
    generation, listed = model.generation_config, model.generation_config.eos_token_id
    ends = [*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id]
    generation.eos_token_id = [t for t in dict.fromkeys([*ends, *stop_tokens]) if t is not None]
    if generation.temperature or generation.top_p or generation.top_k:
        generation.do_sample = True  # transformers refuses to save these without it
    for lora in getattr(model, "peft_config", {}).values():  # an adapter must work from anywhere
        if Path(lora.base_model_name_or_path).is_dir():
            lora.base_model_name_or_path = str(Path(lora.base_model_name_or_path).resolve())
    model.save_pretrained(folder, state_dict=weights)
    tokenizer.save_pretrained(folder)
    _add_old_names(folder / "config.json", folder / "tokenizer_config.json")
    follow_umask(folder)


def follow_umask(folder: Path) -> None:
    """safetensors lets only the owner read its files. Give them the mode of the model's config."""
    for weights in folder.rglob("*.safetensors"):
        with suppress(OSError):  # not every file system has modes
            shutil.copymode(folder / "config.json", weights)


def _add_old_names(*files: Path) -> None:
    """transformers 4 would silently use another rotary base, and fail on the tokenizer."""
    config, words = (json.loads(path.read_text()) for path in files)
    rope = config.get("rope_parameters") or {}
    if local := rope.get("sliding_attention"):  # Gemma 3 has two bases
        config["rope_local_base_freq"], rope = local["rope_theta"], rope["full_attention"]
    config |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if (kind := rope.get("rope_type", "default")) != "default":
        config["rope_scaling"] = {k: v for k, v in rope.items() if k not in [*config, "rope_type"]}
        config["rope_scaling"]["type" if kind == "longrope" else "rope_type"] = kind
    if isinstance(words.get("extra_special_tokens"), list):
        words["additional_special_tokens"] = words.pop("extra_special_tokens")
    if words["tokenizer_class"] == "TokenizersBackend":
        words["tokenizer_class"] = "PreTrainedTokenizerFast"
    for path, values in zip(files, (config, words)):
        path.write_text(json.dumps(values, indent=2))

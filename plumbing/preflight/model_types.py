"""What differs between types of model: which we can train, and what each needs."""

import importlib
import sys
from typing import Any
from unittest.mock import Mock

from plumbing.messages import UserError, say
from plumbing.training import process
from plumbing.training.models import base_of, model_config

# The model types whose prefix tree the tests compare with the stock forward pass. Each has plain
# causal attention, takes its positions from position_ids, and does nothing to its logits.
TREE_MODELS = ("llama", "qwen2", "qwen3")
UNTRAINABLE = {  # a key of the config, and what it gives away
    "num_experts|num_local_experts|n_routed_experts": "a mixture of experts",
    "conv_L_cache": "an LFM2 hybrid",
    "vision_config": "a vision model",
    "quantization_config": "quantized",
}


def tree_serves(config: Any) -> bool:
    return config.model_type in TREE_MODELS and not getattr(config, "sliding_window", None)


def check_type(model: str) -> None:
    """Refuse to train what we know that a sync cannot carry. It needs only the config."""
    config = model_config(model)
    values = dict(vars(config))
    if config.model_type == "qwen3_5":  # we leave its vision tower out
        values["vision_config"] = None
    for keys, kind in UNTRAINABLE.items():
        if any(values.get(key) for key in keys.split("|")):
            raise UserError(f"{model} is {kind}, which we cannot train. See docs/models.md.")
    if not tree_serves(config):
        say("Prefix sharing is not supported for this model: using the slower padded forward pass.")


def attention(model: str) -> str | None:
    """The stock attention to train with. transformers' default leaves out Gemma 2's cap."""
    if base_of(model):  # transformers would load it frozen and unmerged
        raise UserError(f"{model} is an adapter: load it from `models.model_folder`, merged.")
    config = model_config(model)
    # vLLM runs some types on transformers' own classes, which it edits. The trainer needs new ones.
    code = sys.modules.get(f"transformers.models.{config.model_type}.modeling_{config.model_type}")
    if code and any(hasattr(x, "save_aot_compiled_function") for x in vars(code).values()):
        importlib.reload(code)
    return "eager" if getattr(config, "attn_logit_softcapping", None) else None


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

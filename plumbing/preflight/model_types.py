"""Refuse a model that we cannot train, from its config alone."""

from plumbing.messages import UserError, say
from plumbing.training.models import base_of, model_config
from plumbing.training.tree import tree_serves

UNTRAINABLE = {  # a key of the config, and what it gives away
    "num_experts|num_local_experts|n_routed_experts": "a mixture of experts",
    "conv_L_cache": "an LFM2 hybrid",
    "vision_config": "a vision model",
    "quantization_config": "quantized",
}


def check_type(model: str) -> None:
    """Refuse to train what we know that a sync cannot carry. It needs only the config."""
    config = model_config(model)
    values = dict(vars(config))
    if config.model_type == "qwen3_5":  # we leave its vision tower out
        values["vision_config"] = None
    for keys, kind in UNTRAINABLE.items():
        if any(values.get(key) for key in keys.split("|")):
            refusal = f"{base_of(model) or model} is {kind}, which we cannot train."
            if base_of(model):
                refusal += f" It is the base of {model}: name another, such as its 16-bit original,"
                refusal += " as base_model_name_or_path in adapter_config.json."
            raise UserError(f"{refusal} See docs/models.md.")
    if not tree_serves(config):
        say("Prefix sharing is not supported for this model: using the slower padded forward pass.")


def check_context(model: str, max_model_len: int) -> None:
    limit = getattr(model_config(model).get_text_config(), "max_position_embeddings", None)
    if limit and max_model_len > limit:
        raise UserError(
            f"{model} reads at most {limit} tokens. Pass --max-model-len {limit} or less."
        )

"""The shapes of the recipes' models, so that planning a run needs no download."""

from pathlib import Path
from typing import Any

QWEN_3B: dict[str, Any] = {
    "model_type": "qwen2",
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 11_008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32_768,
    "tie_word_embeddings": True,
}
QWEN_1_5B = QWEN_3B | {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "max_position_embeddings": 131_072,
}
QWEN3_4B = QWEN_3B | {
    "model_type": "qwen3",
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
}
SHAPES = {
    "Qwen/Qwen2.5-1.5B": QWEN_1_5B,
    "Qwen/Qwen2.5-3B": QWEN_3B,
    "Qwen/Qwen3-4B": QWEN3_4B,
    "tbooy/Qwen2.5-3B-Instruct-Sheldon-RLAIF-grpo-v2": QWEN_3B,
}


def weightless(model: str, scratch: Path) -> str:
    """A folder that holds only the config of one of these models. Any other keeps its name."""
    from transformers import AutoConfig

    if model not in SHAPES:
        return model
    AutoConfig.for_model(**SHAPES[model]).save_pretrained(scratch / model)
    return str(scratch / model)

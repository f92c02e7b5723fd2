"""A random two-layer model with a byte tokenizer: real vLLM and DeepSpeed, and no download."""

import json
from pathlib import Path
from typing import Any

from plumbing.training import process

LETTER_TASK = Path(__file__).with_name("letter_task.py")
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPE = {
    "vocab_size": 320,  # wider than the tokenizer, as Qwen's is
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "bos_token_id": None,
    "pad_token_id": 0,
    "eos_token_id": 0,
}
TWO_KINDS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
# The types of docs/models.md, with what each needs beyond SHAPE.
TYPES: dict[str, dict[str, Any]] = {
    **{kind: {} for kind in "llama qwen2 qwen3 mistral phi3 granite gpt2 olmo2".split()},
    "olmo3": TWO_KINDS,
    "smollm3": {"no_rope_layer_interval": 2},
    "gemma2": TWO_KINDS | {"query_pre_attn_scalar": 32},
    "gemma3_text": TWO_KINDS | {"query_pre_attn_scalar": 32},
    "qwen3_5": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 128,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}


def tiny_tokenizer(template: str | None = TEMPLATE) -> Any:
    """A token for each byte, and one for "ab". Like a base model's, its EOS does not end a turn."""
    process.prepare_libraries()
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import Qwen2Tokenizer

    words = [*SPECIAL, *sorted(ByteLevel.alphabet()), "ab"]
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = Qwen2Tokenizer(vocabulary, [("a", "b")], extra_special_tokens=SPECIAL[1:])
    tokenizer.chat_template = template
    return tokenizer


def tiny_model(folder: Path, kind: str = "qwen2", seed: int = 0, **config: Any) -> str:
    tokenizer = tiny_tokenizer()
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, logging

    logging.disable_progress_bar()
    torch.manual_seed(seed)
    if kind == "qwen3_5":  # as it is published, with a vision tower
        tower = {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 128}
        both = AutoConfig.for_model(kind, text_config=SHAPE | config, vision_config=tower)
        both.tie_word_embeddings = both.text_config.tie_word_embeddings
        model = AutoModelForImageTextToText.from_config(both)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SHAPE | config))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def letter_flags(folder: Path, model: str | None = None) -> list[str]:
    """The trainer's flags for a run that pays a tiny model for writing lower-case letters."""
    data = folder / "topics.jsonl"
    data.write_text("".join(json.dumps({"topic": f"no. {n}"}) + "\n" for n in range(14)))
    return [
        *("--task", str(LETTER_TASK), "--data", str(data), "--holdout", "4"),
        *("--model", model or tiny_model(folder / "tiny"), "--lr", "1e-2"),
        *("--prompts-per-step", "4", "--group-size", "8"),
        *("--max-tokens", "16", "--max-model-len", "128"),
    ]

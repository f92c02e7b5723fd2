"""Estimate a run's memory and disk from the model's config alone. docs/memory.md says how."""

import math
from dataclasses import dataclass
from functools import cache

import torch

from plumbing import model_types, models, process, ranks
from plumbing.messages import UserError, say
from plumbing.protocols import Settings

GIB = 2**30
H100 = 79.2 * GIB
CONTEXT = 2.5 * GIB  # CUDA's context, and vLLM's graphs and activations
TRAINING_BUFFERS = 4 * GIB  # ZeRO's buckets and one chunk of logits
FULL_BATCH = 512  # episodes at once, when a whole set is played
FILLED = 0.9  # the share of the card that sampling may take

# The gradient elements that ZeRO exchanges at once. On a CPU, a small bucket stays in the cache.
BUCKET = {"cuda": 200_000_000, "cpu": 2_000_000}


def head_chunk(on_gpu: bool) -> int:
    """The tokens whose logits exist at once."""
    return 1024 if on_gpu else 256


def dtype_name(cfg: Settings, on_gpu: bool) -> str:
    return cfg.dtype.replace("auto", "bfloat16" if on_gpu else "float32")


def episodes_per_rank(cfg: Settings) -> int:
    """vLLM's batch: the most episodes that training, evaluation or the curriculum asks for."""
    groups = math.ceil(cfg.steps_per_sample * cfg.prompts_per_step / ranks.count())
    held_out = 100 if cfg.holdout is None else cfg.holdout
    others = (cfg.eval_limit or math.inf) if cfg.eval_data else 0
    whole = max(held_out, others) / ranks.count() if cfg.eval_every else 0
    whole = FULL_BATCH if cfg.curriculum == "measure" else min(whole, FULL_BATCH)
    return max(groups * cfg.group_size, math.ceil(whole))


@cache
def _parameters(model: str) -> tuple[int, int]:
    """The model's, and those of an adapter of rank 1."""
    config = models.model_config(model)
    from transformers import AutoModelForCausalLM

    try:
        with torch.device("meta"):
            skeleton = AutoModelForCausalLM.from_config(config)
    except ValueError as error:
        raise UserError(f"{model} is not a causal language model. Check --model.") from error
    linears = [m for m in skeleton.base_model.modules() if isinstance(m, torch.nn.Linear)]
    return skeleton.num_parameters(), sum(m.in_features + m.out_features for m in linears)


@dataclass(frozen=True)
class Estimate:
    """Bytes on one rank's device, and on the disk."""

    card: float
    trainer: float  # at rest: the policy, the reference and the optimizer's state
    weights: float  # one copy of the model: vLLM's, or a checkpoint's
    cache: float
    training: float  # the peak, while vLLM sleeps
    resume_state: float

    @property
    def sampling(self) -> float:
        return self.trainer + self.weights + self.cache + CONTEXT

    def disk(self, checkpoints: int) -> float:
        """The old resume state is deleted only when the new one is whole."""
        return checkpoints * self.weights + min(checkpoints, 2) * self.resume_state


def estimate(cfg: Settings, on_gpu: bool, training: bool = True) -> Estimate:
    models.check_context(cfg.model, cfg.max_model_len)
    config = models.model_config(cfg.model)
    stated = [cfg.gpu_gib * GIB] if cfg.gpu_gib else []
    found = [torch.cuda.get_device_properties(None).total_memory] if process.has_gpu() else []
    card = min(stated + found, default=H100)

    size = 2 if dtype_name(cfg, on_gpu) == "bfloat16" else 4
    parameters, adapter = _parameters(cfg.model)
    trained, weights = adapter * cfg.lora_rank or parameters, size * parameters
    frozen = weights if cfg.lora_rank or cfg.kl_coef else 0
    trainer = frozen + trained * (size + 12 / ranks.count()) if training else 0

    text = config.get_text_config()
    heads, hidden, layers = text.num_attention_heads, text.hidden_size, text.num_hidden_layers
    head_size = getattr(text, "head_dim", None) or hidden // heads
    inner = getattr(text, "intermediate_size", None) or 4 * hidden
    keys = 2 * size * getattr(text, "num_key_value_heads", heads) * head_size  # and values
    layer = size * (4 * inner + 11 * max(hidden, heads * head_size))  # a token's, for its backward
    if model_types.tree_serves(
        config
    ):  # it gathers each episode's keys: up to 8 for each of its tokens
        layer += 8 * keys
    per_token = layers * layer
    if cfg.gradient_checkpointing:  # each layer's input, and one layer with its gradients
        per_token = layers * size * hidden + 2 * layer
    if not model_types.tree_serves(config):  # the padded pass makes every logit
        per_token += 16 * text.vocab_size
    activations = per_token * max(cfg.micro_batch_tokens, cfg.max_model_len)
    head = 12 * text.vocab_size * hidden if cfg.fp32_head else 0
    peak = trainer + 4 * trained / ranks.count() + activations + head + TRAINING_BUFFERS + CONTEXT

    episode = layers * keys * (cfg.max_model_len + 64)  # blocks round up
    on_cpu = GIB * min(cfg.steps_per_sample, 2)
    room = FILLED * card - trainer - weights - CONTEXT if on_gpu else on_cpu
    cache = max(2 * episode, min(episodes_per_rank(cfg) * episode, room))
    return Estimate(card, trainer, weights, cache, peak, 12 * trained)


def cache_bytes(cfg: Settings, on_gpu: bool, training: bool) -> int:
    """Room for every episode at its longest, or what is left. With less, some wait their turn."""
    needs = estimate(cfg, on_gpu, training)
    if on_gpu and needs.sampling > needs.card:
        raise UserError(
            f"{cfg.model} needs at least {needs.sampling / GIB:.0f} GiB with these settings, and "
            f"the GPU has {needs.card / GIB:.0f}. Use --lora-rank 32 --lr 1e-5, a smaller "
            "--model, or more GPUs. --dry-run shows the estimate."
        )
    if on_gpu and training and needs.training > needs.card:
        say(f"Warning: training may need {needs.training / GIB:.0f} GiB, more than the GPU has.")
    return int(needs.cache)

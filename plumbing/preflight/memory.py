"""Estimate a run's GPU memory from the model's config alone. docs/models.md says how."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from plumbing.messages import UserError, say
from plumbing.preflight import model_types
from plumbing.training import models, process, ranks
from plumbing.training.tree import head_chunk, tree_serves

GIB = 2**30
H100 = 79.2 * GIB
CONTEXT = 2.5 * GIB  # CUDA's context, and vLLM's graphs and activations
FRAGMENTATION = 1.05  # what torch's allocator holds, for each byte of tensors in training
FULL_BATCH = 512  # episodes at once, when a whole set is played
FILLED = 0.9  # the share of the card that sampling may take
FILLED_AWAKE = 0.95  # and that training may, beside a vLLM that stays awake
ADVICE = (
    "These lower it, the mildest first: --sleep always, --gradient-checkpointing, fewer "
    "--micro-batch-tokens, --kl-coef 0, --lora-rank 32 --lr 1e-5, a lower --max-model-len and a "
    "smaller --model."
)


def sampled_per_rank(cfg: Any) -> int:
    """The episodes that a rank samples at once for training."""
    return math.ceil(cfg.steps_per_sample * cfg.prompts_per_step / ranks.count()) * cfg.group_size


def episodes_per_rank(cfg: Any) -> int:
    """vLLM's batch: the most episodes that training, evaluation or the curriculum asks for."""
    whole_set: float = 0
    if cfg.curriculum == "measure":
        whole_set = FULL_BATCH
    elif cfg.eval_every:
        problems: float = 100 if cfg.holdout is None else cfg.holdout
        problems += sum(cfg.eval_limit or math.inf for _ in cfg.eval_data)
        whole_set = min(problems * (cfg.eval_samples or 1) / ranks.count(), FULL_BATCH)
    return max(sampled_per_rank(cfg), math.ceil(whole_set))


@dataclass(frozen=True)
class Shape:
    """A model's sizes. The widths are those of one token in one layer."""

    parameters: int
    adapter: int  # the parameters of LoRA at rank 1
    vocabulary: int
    layers: int
    hidden: int
    inner: int  # the MLP's width
    queries: int
    keys: int
    normalized: int  # what passes through the layer's norms


@cache
def shape_of(model: str) -> Shape:
    config = models.model_config(model)
    from transformers import AutoModelForCausalLM

    try:
        with torch.device("meta"):
            skeleton = AutoModelForCausalLM.from_config(config)
    except ValueError as error:
        raise UserError(f"{model} is not a causal language model. Check --model.") from error
    modules = dict(skeleton.base_model.named_modules())
    linears = [module for module in modules.values() if isinstance(module, torch.nn.Linear)]

    text = config.get_text_config()
    heads, hidden = text.num_attention_heads, text.hidden_size
    head_size = getattr(text, "head_dim", None) or hidden // heads
    queries, keys = heads * head_size, getattr(text, "num_key_value_heads", heads) * head_size
    normalized = 2 * hidden
    if any(name.endswith("q_norm") for name in modules):
        normalized += queries + keys
    return Shape(
        parameters=skeleton.num_parameters(),
        adapter=sum(linear.in_features + linear.out_features for linear in linears),
        vocabulary=text.vocab_size,
        layers=text.num_hidden_layers,
        hidden=hidden,
        inner=getattr(text, "intermediate_size", None) or 4 * hidden,
        queries=queries,
        keys=keys,
        normalized=normalized,
    )


def backward_bytes(cfg: Any, shape: Shape, size: int) -> float:
    """What a full micro-batch takes at the peak of its backward pass, with numbers of `size`."""
    tokens = max(cfg.micro_batch_tokens, cfg.max_model_len)
    uses_tree = cfg.prefix_tree and tree_serves(models.model_config(cfg.model))

    # What one layer keeps of one token. A norm works in float32, and keeps more if it is trained.
    layer = size * (4 * shape.inner + 2 * shape.hidden + 2 * shape.queries)
    layer += shape.normalized * (4 if cfg.lora_rank else 4 + size)
    layer += size * 2 * shape.keys * (8 if uses_tree else 1)  # the tree gathers up to 8 of each
    kept = size * shape.hidden if cfg.gradient_checkpointing else layer

    # On top of that comes the head's work, and after it one layer's.
    head_size = 4 if cfg.fp32_head else size
    if uses_tree:
        head = (12 + head_size) * head_chunk(on_gpu=True) * shape.vocabulary
    else:  # five float32 tensors of every token's logits, since the entropy has a gradient too
        head = 20 * tokens * shape.vocabulary
    head_copies = int(cfg.fp32_head) + int(not cfg.lora_rank)  # in float32, and its gradient
    head += head_copies * head_size * shape.vocabulary * shape.hidden
    one_layer = 1.5 * layer * tokens
    return shape.layers * kept * tokens + max(head, one_layer) + size * process.BUCKET["cuda"]


@dataclass(frozen=True)
class Estimate:
    """Bytes on one rank's device."""

    card: float
    trainer: float  # at rest: the policy, the reference and the optimizer's state
    weights: float  # one copy of the model: vLLM's, or a checkpoint's
    cache: float
    cached_token: float
    update: float  # the peak of an update, less what vLLM holds
    resume_state: float  # of all ranks, on the disk
    awake: bool  # does vLLM keep its memory through an update?

    @property
    def training(self) -> float:
        return self.update + (self.weights + self.cache if self.awake else 0)

    @property
    def sampling(self) -> float:
        return self.trainer + self.weights + self.cache + CONTEXT

    @property
    def fits(self) -> bool:
        return max(self.sampling, self.training) <= self.card


def card_bytes(cfg: Any) -> float:
    limits = [cfg.gpu_gib * GIB] if cfg.gpu_gib else []
    if process.has_gpu():
        limits.append(torch.cuda.get_device_properties(None).total_memory)
    return min(limits, default=H100)


def estimate(cfg: Any, on_gpu: bool, training: bool = True) -> Estimate:
    model_types.check_context(cfg.model, cfg.max_model_len)
    card, shape = card_bytes(cfg), shape_of(cfg.model)
    size = 2 if process.dtype_name(cfg.dtype, on_gpu) == "bfloat16" else 4
    weights = size * shape.parameters

    # A trained parameter has a float32 copy and Adam's two moments, which the ranks divide.
    trained = shape.adapter * cfg.lora_rank or shape.parameters
    frozen = weights if cfg.lora_rank or cfg.kl_coef else 0
    optimizer = 0 if getattr(cfg, "offload", False) else 12 / ranks.count()  # see offload.diff
    trainer = frozen + trained * (size + optimizer) if training else 0
    gradient = 4 * trained / ranks.count()
    peak = FRAGMENTATION * (trainer + gradient + backward_bytes(cfg, shape, size)) + CONTEXT

    cached_token = shape.layers * 2 * size * shape.keys  # and values
    episode = cached_token * (cfg.max_model_len + 64)  # blocks round up
    room = FILLED * card - trainer - weights - CONTEXT
    # Few replies reach their cap, so half the cache that they could fill seldom makes one wait.
    beside_update = FILLED_AWAKE * card - peak - weights
    both_fit = not on_gpu or beside_update >= max(2, sampled_per_rank(cfg) / 2) * episode
    awake = training and {"auto": both_fit, "always": False, "never": True}[cfg.sleep]
    if not on_gpu:
        room = GIB * min(cfg.steps_per_sample, 2)
    elif awake:
        room = min(room, beside_update)
    cache = max(2 * episode, min(episodes_per_rank(cfg) * episode, room))
    return Estimate(card, trainer, weights, cache, cached_token, peak, 12 * trained, awake)


def can_stay_awake(cfg: Any, deepspeed_engine: Any) -> bool:
    """Asked before each sleep: the estimate knows of no other process, nor of a fork's models."""
    needs = estimate(cfg, process.has_gpu())
    if not needs.awake or cfg.sleep == "never" or not process.has_gpu():
        return needs.awake
    free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
    free -= torch.cuda.memory_allocated()
    has_adams_state = deepspeed_engine.global_steps > 0  # until then, some of `free` is spoken for
    return has_adams_state and free > needs.update - needs.trainer - CONTEXT


def vllm_limits(cfg: Any, device: torch.device, training: bool = True) -> dict[str, int]:
    """vLLM's batch and cache: room for every episode at its longest, or else what is left."""
    on_gpu = device.type == "cuda"
    needs = estimate(cfg, on_gpu, training)
    if on_gpu and needs.sampling > needs.card:
        raise UserError(
            f"{cfg.model} needs at least {needs.sampling / GIB:.0f} GiB with these settings, and "
            f"the GPU has {needs.card / GIB:.0f}. {ADVICE}"
        )
    if on_gpu and training and not needs.fits:
        too_much = f"{needs.training / GIB:.0f} GiB, more than the GPU has"
        say(f"Warning: training may need {too_much}. {ADVICE}")
    return {"max_num_seqs": episodes_per_rank(cfg), "kv_cache_memory_bytes": int(needs.cache)}

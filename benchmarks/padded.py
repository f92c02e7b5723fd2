"""The padded baseline: nano-aha-moment's method, in our own code and on our own engine.

The batch is padded to its longest episode and cut into micro-batches of a fixed size. Each makes
full logits, the reference makes a pass of its own, and tied groups are trained like any other.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import nano_grpo as grpo
from plumbing.training.metrics import flatten

EPISODES_PER_MICRO_BATCH = 4


def _logprobs(model: Any, tokens: Tensor, attention: Tensor) -> Tensor:
    logits = model(tokens, attention_mask=attention, use_cache=False).logits[:, :-1]
    return logits.float().log_softmax(dim=-1).gather(2, tokens[:, 1:, None])[..., 0]


def padded_update(trainer: grpo.Trainer, groups: Sequence[grpo.Group], cfg: grpo.Config) -> None:
    episodes, device = flatten(groups), trainer.model.device
    tokens = grpo.padded([e.tokens for e in episodes], device, int)
    attention = grpo.padded([[1] * len(e.tokens) for e in episodes], device, int)
    chosen = grpo.padded([e.mask for e in episodes], device)[:, 1:]
    advantages = grpo.padded([[e.advantage] for e in episodes], device)

    both = [model for model in (trainer.model, trainer.reference) if model]
    for model in both:
        model.set_attn_implementation("sdpa")
    for start in range(0, len(episodes), EPISODES_PER_MICRO_BATCH):
        rows = slice(start, start + EPISODES_PER_MICRO_BATCH)
        logp = _logprobs(trainer.model, tokens[rows], attention[rows])
        losses = -advantages[rows] * logp
        if cfg.kl_coef:
            with torch.no_grad():
                ref = _logprobs(trainer.reference, tokens[rows], attention[rows])
            difference = (ref - logp) * chosen[rows]
            losses = losses + cfg.kl_coef * (difference.exp() - difference - 1)
        trainer.engine.backward((losses * chosen[rows]).sum() / chosen.sum(), scale_wrt_gas=False)
    trainer.engine.step()
    for model in both:
        model.set_attn_implementation("tree")

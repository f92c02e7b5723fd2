"""The training phase on identical episodes: ours, the padded baseline, and TRL's.

A CPU trains SmolLM2-135M. A GPU trains random weights of Qwen2.5-3B's shape, which needs no vLLM
and no download; TRL's copy would not fit beside it, so it joins only with a smaller --model.
A GPU also times the tree's one attention call against its loop, and checks the memory estimate.
"""

import inspect
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import util
from typing import Any
from unittest.mock import patch

import torch
import tyro
from torch.nn.attention import varlen

import nano_grpo as grpo
from benchmarks import measure
from benchmarks.episodes import SHAPES, Shape, synthetic_groups
from benchmarks.padded import padded_update
from checks.shapes import QWEN_3B
from plumbing.preflight import memory
from plumbing.training import process, tree

EVERY = 97  # gradients are compared on one element in so many


def random_3b(folder: str, device: torch.device) -> str:
    from transformers import AutoConfig, AutoModelForCausalLM

    with device:
        config = AutoConfig.for_model(**QWEN_3B)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def allow_older_torch() -> None:
    """Torch 2.11's varlen_attn takes no `enable_gqa`. The check against the loop still decides."""
    call = varlen.varlen_attn
    if "enable_gqa" not in inspect.signature(call).parameters:
        varlen.varlen_attn = lambda *args, enable_gqa, **rest: call(*args, **rest)  # type: ignore[assignment, misc]


def within_estimate(peak_gib: float, cfg: grpo.Config) -> bool:
    """Hold torch's peak against --dry-run's, less the part that it allows for CUDA and vLLM."""
    estimate = (memory.estimate(cfg, on_gpu=True).update - memory.CONTEXT) / memory.GIB
    print(f"  Our peak: {peak_gib:.1f} GiB, where --dry-run allows torch {estimate:.1f}.")
    return peak_gib <= 1.1 * estimate


@torch.no_grad()
def prepare(trainer: grpo.Trainer, shape: Shape, count: int, cfg: grpo.Config) -> list[grpo.Group]:
    groups = synthetic_groups(shape, count, trainer.model.config.vocab_size)
    for group in groups:
        for e, logp in zip(group, grpo.token_logprobs(trainer.model, group, cfg)[0]):
            e.logprobs = logp[: len(e.tokens)].tolist()
    grpo.assign_advantages(groups, cfg)
    grpo.assign_weights(groups, cfg)
    return groups


@torch.no_grad()
def unsettle(reference: Any) -> None:
    """Make the reference differ from the policy, so that the KL term has a gradient to compare."""
    if reference:
        reference.get_decoder().norm.weight *= 0.9


def compare_sides(
    trainer: grpo.Trainer, groups: list[grpo.Group], cfg: grpo.Config, with_trl: bool, repeats: int
) -> None:
    """Check that the sides agree, then time them."""
    sides: dict[str, Callable[[], float]] = {
        "nano-grpo": partial(measure.timed, partial(trainer.update, groups, cfg, 0.0)),
        "padded baseline": partial(measure.timed, partial(padded_update, trainer, groups, cfg)),
    }
    if tree.best_attention(trainer.model.device.type, trainer.model.dtype) != tree.loop_attention:
        with_loop = patch.object(tree, "best_attention", lambda *_: tree.loop_attention)
        sides["attention loop"] = with_loop(lambda: sides["nano-grpo"]())
    gradients: list[torch.Tensor] = []

    def record(flat: torch.Tensor) -> None:
        gradients.append(flat[::EVERY].to("cpu", torch.float64))

    hook = trainer.engine.optimizer.optimizer.register_step_pre_hook(
        lambda adam, *_: record(adam.param_groups[0]["params"][0].grad)
    )
    if with_trl:
        from benchmarks.trl_side import trl_on_episodes

        trl = trl_on_episodes(groups, cfg)
        unsettle(trl.trainer.ref_model)
        trl.stopwatch.on_gradient = record
        sides["TRL"] = trl.step

    notes = {}
    for name, side in sides.items():  # the warm-up
        peak = measure.peak_gib(side)
        gap = ((gradients[-1] - gradients[0]).norm() / gradients[0].norm()).item()
        if not gap < (0.2 if trainer.model.dtype == torch.bfloat16 else 1e-3):
            raise SystemExit(f"{name}'s gradient is {gap:.1e} from ours: not the same job.")
        notes[name] = f"peak {peak:.1f} GiB, gradient gap {gap:.0e}"
    hook.remove()
    if with_trl:
        trl.stopwatch.on_gradient = None
    measure.show(measure.alternate(sides, repeats), notes)


def main(shapes: tuple[str, ...] = tuple(SHAPES), model: str = "", repeats: int = 3) -> None:
    device = process.start()
    on_gpu, over = device.type == "cuda", []
    allow_older_torch()
    with_trl = bool(util.find_spec("trl") and (model or not on_gpu))
    print(measure.hardware())

    with tempfile.TemporaryDirectory() as scratch:
        if not model:
            model = random_3b(scratch, device) if on_gpu else measure.SMALL_MODEL
        # TRL divides advantages by another deviation, so that is left out. No weight moves.
        base = grpo.Config(model=model, lr=0.0, scale_advantages=False, max_grad_norm=0.0)
        base = replace(
            base, gradient_checkpointing=on_gpu, micro_batch_tokens=8192 if on_gpu else 2048
        )
        trainer = grpo.Trainer(base, device)
        unsettle(trainer.reference)
        first = prepare(trainer, Shape(4, (2, 4), 2, 1, 0.0), 1, base)
        trainer.update(first, base, 0.0)  # Adam's state appears in the first step

        for name in shapes:
            shape = SHAPES[name]
            cfg = replace(base, group_size=shape.group_size, kl_coef=shape.kl_coef)
            groups = prepare(trainer, shape, 16 if on_gpu else shape.groups, cfg)
            print(f"\nTraining phase, {name}: {len(groups)} group(s) of {shape}", flush=True)
            compare_sides(trainer, groups, cfg, with_trl, repeats)
            update = partial(trainer.update, groups, cfg, 0.0)
            if on_gpu and not with_trl and not within_estimate(measure.peak_gib(update), base):
                over.append(name)
    if over:
        raise SystemExit(f"The peak was over a tenth above the estimate for: {', '.join(over)}.")


if __name__ == "__main__":
    tyro.cli(main)

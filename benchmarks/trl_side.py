"""TRL's GRPOTrainer, one step at a time, set up to do the job of one of our steps."""

import os
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

import nano_grpo as grpo
from plumbing.training import process
from plumbing.training.metrics import flatten

# With these, which our own start-up sets, TRL would wrap its model for several ranks.
for _name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
    os.environ.pop(_name, None)


class _Stopwatch(TrainerCallback):
    seconds = 0.0
    on_gradient: Callable[[torch.Tensor], None] | None = None

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = time.perf_counter()

    def on_pre_optimizer_step(self, *_: Any, model: Any, **__: Any) -> None:
        if self.on_gradient:
            self.on_gradient(torch.cat([weight.grad.flatten() for weight in model.parameters()]))

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if process.has_gpu():
            torch.cuda.synchronize()
        self.seconds = time.perf_counter() - self._began


class TrlSide:
    def __init__(
        self, cfg: grpo.Config, prompts: list[str], reward: Callable[..., list[float]], micro: int
    ) -> None:
        """`micro` is the episodes of a micro-batch. TRL sorts them by length, and trims each."""
        self._scratch, self.stopwatch = tempfile.TemporaryDirectory(), _Stopwatch()
        settings = GRPOConfig(
            output_dir=self._scratch.name,
            use_cpu=not process.has_gpu(),
            bf16=process.has_gpu(),
            model_init_kwargs={"dtype": "bfloat16" if process.has_gpu() else "float32"},
            gradient_checkpointing=cfg.gradient_checkpointing,
            per_device_train_batch_size=micro,
            gradient_accumulation_steps=len(prompts) * cfg.group_size // micro,
            num_generations=cfg.group_size,
            max_completion_length=cfg.max_tokens,
            beta=cfg.kl_coef,
            use_bias_correction_kl=False,
            scale_rewards="group" if cfg.scale_advantages else "none",
            max_grad_norm=cfg.max_grad_norm,
            learning_rate=0.0,
            shuffle_dataset=False,
            max_steps=1,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        rows = Dataset.from_dict({"prompt": prompts, "number": range(len(prompts))})
        self.trainer = GRPOTrainer(
            cfg.model, reward, settings, train_dataset=rows, callbacks=[self.stopwatch]
        )
        self.trainer.remove_callback(PrinterCallback)

    def step(self) -> float:
        self.trainer.train()
        return self.stopwatch.seconds


def trl_on_episodes(groups: Sequence[grpo.Group], cfg: grpo.Config) -> TrlSide:
    """TRL's training phase alone: its generation is replaced by these episodes."""
    episodes = flatten(groups)
    prompts = [e.tokens[: e.mask.index(True)] for e in episodes]
    replies = [e.tokens[len(prompt) :] for e, prompt in zip(episodes, prompts)]

    def reward(**_: Any) -> list[float]:
        return [e.reward for e in episodes]

    # Long episodes fill the cores one at a time, and then TRL has no padding at all.
    micro = 1 if max(map(len, replies)) > 256 and not process.has_gpu() else 4
    side = TrlSide(cfg, ["?"] * len(groups), reward, micro)
    side.trainer._tokenize_prompts = lambda _: (prompts, None, {})
    side.trainer._generate_single_turn = lambda *_, **__: (replies, None, None)
    return side

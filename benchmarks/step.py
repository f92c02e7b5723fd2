"""The first step of `countdown-cpu`, repeated, beside TRL's: sampling, grading and training."""

from functools import partial
from importlib import util
from typing import Any

import tyro

import nano_grpo as grpo
from benchmarks import measure
from plumbing.data import Data
from plumbing.preflight import memory, settings
from plumbing.training import models, process


def our_step(sampler: grpo.Sampler, trainer: grpo.Trainer, problems: Any, cfg: grpo.Config) -> None:
    groups = sampler.sample(problems, cfg, "step 1")
    grpo.assign_advantages(groups, cfg)
    grpo.assign_weights(groups, cfg)
    sampler.engine.sleep()
    trainer.update(groups, cfg, lr=0.0)
    grpo.sync(trainer.model, sampler)
    sampler.engine.wake()


def trl_step(task: grpo.Task, chat: grpo.Chat, problems: Any, cfg: grpo.Config) -> Any:
    from benchmarks.trl_side import TrlSide

    def reward(completions: list[str], number: list[int], **_: Any) -> list[float]:
        rewards = []
        for n, completion in zip(number, completions):
            parts = task.reward(problems[n], ["<think>" + completion])
            rewards.append(sum(parts.values()))
        return rewards

    prompts = []
    for problem in problems:
        tokens = chat.encode(task.build_prompt(problem, []))
        prompts.append(chat.tokenizer.decode(tokens))
    return TrlSide(cfg, prompts, reward, micro=4).step


def main(repeats: int = 3, flags: tuple[str, ...] = ()) -> None:
    """`flags` go to the trainer, each as --name=value."""
    cfg = settings.parse(grpo.Config, ["--recipe", "countdown-cpu", *flags])
    task = grpo.Task(cfg.task, cfg.task_args, cfg.max_turns)
    chat = grpo.Chat(models.tokenizer(cfg.model))
    problems = Data.read(cfg, task, chat).draw(1, 1)
    device = process.start()
    engine_settings = grpo.vllm_settings(cfg, device) | memory.vllm_limits(cfg, device)
    sampler = grpo.Sampler(task, chat, engine_settings)
    trainer = grpo.Trainer(cfg, device)

    ours = partial(our_step, sampler, trainer, problems, cfg)
    sides = {"nano-grpo": partial(measure.timed, ours)}
    if util.find_spec("trl"):
        sides["TRL"] = trl_step(task, chat, problems, cfg)
    print(measure.hardware())
    print("\nThe whole step. TRL samples with transformers here, not with vLLM", flush=True)
    notes = {name: f"peak {measure.peak_gib(side):.1f} GiB" for name, side in sides.items()}
    measure.show(measure.alternate(sides, repeats), notes)


if __name__ == "__main__":
    tyro.cli(main)

"""What plumbing asks of the script's Config and Episode. It may not import them: they are yours."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

Problem = dict[str, Any]
Message = dict[str, Any]


@dataclass(frozen=True, match_args=False)  # so that a frozen Config fits it
class Settings(Protocol):
    """The fields that plumbing reads. A fork may delete any other."""

    task: str
    recipe: str
    model: str
    data: str
    task_args: tuple[str, ...]
    decontaminate: tuple[str, ...]
    curriculum: str
    seed: int
    steps: int
    prompts_per_step: int
    group_size: int
    max_turns: int
    max_tokens: int
    max_prompt_tokens: int
    max_model_len: int
    temperature: float
    thinking: bool
    stop: tuple[str, ...]
    steps_per_sample: int
    kl_coef: float
    lora_rank: int
    dtype: Literal["auto", "bfloat16", "float32"]
    fp32_head: bool
    prefix_tree: bool
    micro_batch_tokens: int
    gradient_checkpointing: bool
    gpu_gib: float | None
    out: str
    holdout: int | None
    eval_data: tuple[str, ...]
    eval_limit: int
    eval_by: tuple[str, ...]
    eval_every: int
    eval_temperature: float
    eval_samples: int | None
    save_every: int
    log_groups: int
    reward_timeout: float
    wandb: str
    resume: bool
    dry_run: bool


AnyConfig = TypeVar("AnyConfig", bound=Settings)


class Episode(Protocol):
    problem: Problem
    tokens: list[int]
    mask: list[bool]
    logprobs: list[float]
    replies: list[str]
    lengths: list[int]
    truncated: bool
    parts: dict[str, float]
    reward: float
    advantage: float
    weight: float
    age: int


Groups = Sequence[Sequence[Episode]]


class Task(Protocol):
    """What data/ asks of tasks.Task."""

    layout: str | None

    def build_prompt(self, problem: Problem, replies: Sequence[str]) -> list[Message]: ...
    def rehearse(self, problem: Problem, reply: str) -> None: ...

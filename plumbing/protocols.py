"""What plumbing asks of the script's Config and Episode. It may not import them: they are yours."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

Problem = dict[str, Any]
Message = dict[str, Any]


@dataclass(frozen=True, match_args=False)  # so that a frozen Config fits it
class Settings(Protocol):
    """The fields that every Config must have."""

    task: str
    recipe: str
    model: str
    data: str
    seed: int
    steps: int
    prompts_per_step: int
    group_size: int
    max_tokens: int
    max_model_len: int
    out: str
    resume: bool


@dataclass(frozen=True)
class Extras:
    """The other fields that plumbing reads, each with what it means for a Config to lack it.

    A fork may have deleted one, and a copy of an earlier release never had the newer ones.
    """

    task_args: tuple[str, ...] = ()
    decontaminate: tuple[str, ...] = ()
    curriculum: str = ""
    max_turns: int = 1
    max_prompt_tokens: int = 1024
    temperature: float = 1.0
    thinking: bool = False
    stop: tuple[str, ...] = ()
    steps_per_sample: int = 1
    tied: str = "skip"
    kl_coef: float = 0.0
    lora_rank: int = 0
    dtype: str = "auto"
    fp32_head: bool = False
    micro_batch_tokens: int = 8192
    gradient_checkpointing: bool = False
    gpu_gib: float | None = None
    holdout: int | None = None
    eval_data: tuple[str, ...] = ()
    eval_limit: int = 0
    eval_every: int = 0
    eval_temperature: float = 1.0
    eval_by: tuple[str, ...] = ()
    log_groups: int = 2
    save_every: int = 0
    reward_timeout: float = 120.0
    wandb: str = ""
    dry_run: bool = False


def extras(cfg: Settings) -> Extras:
    return Extras(**{name: getattr(cfg, name, value) for name, value in vars(Extras()).items()})


AnyConfig = TypeVar("AnyConfig", bound=Settings)


def changed(cfg: AnyConfig, **values: Any) -> AnyConfig:
    """`dataclasses.replace`, for those of these fields that the Config has."""
    return replace(cfg, **{name: value for name, value in values.items() if hasattr(cfg, name)})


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


Groups = Sequence[Sequence[Episode]]


def solved(episode: Episode) -> bool:
    """By the part named `correct` or, in a task that has none, by a reward of 1 or more."""
    return bool(episode.parts.get("correct", episode.reward) >= 1)


class Task(Protocol):
    """What data/ asks of tasks.Task."""

    name: str
    layout: str | None

    def build_prompt(self, problem: Problem, replies: Sequence[str]) -> list[Message]: ...
    def rehearse(self, problem: Problem, reply: str) -> None: ...

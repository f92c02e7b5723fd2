"""eval.py's flags. This imports nothing heavy, so that --help is quick."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import tyro
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from plumbing.messages import UserError, flag
from plumbing.training import ranks

SHARED = "task_args stop max_tokens max_turns max_model_len thinking seed dtype gpu_gib".split()


@dataclass
class Options:
    """Score a model or a run, or compare runs. A flag left unset follows the recipe or the run."""

    task: str = ""  # countdown, math, wordle, code, or the path of your own task file
    recipe: str = ""  # one of recipes.toml or a FILE.toml, for the defaults; by default the task's
    model: str = ""  # a hub id, a folder or a LoRA adapter; with --run, its moved start model
    data: tuple[str, ...] = ()  # short names, hub ids, files or NAME=FILE; else the held-out sets
    table: Literal["countdown", "math"] | None = None  # reproduce this published table
    run: str = ""  # score this run's start model and every checkpoint
    compare: tuple[str, ...] = ()  # draw these runs' logs as an ablation; loads no model
    episodes: str = ""  # write episodes.html in this run, from its log; loads no model
    out: str = ""  # the folder for the results; by default under evals/, or inside the run

    samples: PositiveInt | None = None  # episodes of a problem; by default --eval-samples
    temperature: NonNegativeFloat | None = None  # 0 is greedy
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0  # sample from the likeliest share of tokens
    greedy: bool = False  # also score one greedy episode of each problem
    pass_at: tuple[int, ...] = ()  # report the chance that k tries include a right one, for each k
    where: tuple[str, ...] = ()  # keep problems by their columns: level=4,5 or 'level>=3'
    limit: NonNegativeInt = 0  # then keep only this many first problems of each set; 0 is all
    by: tuple[str, ...] = ()  # also report each combination of these columns' values

    task_args: tuple[str, ...] | None = None  # key=value pairs, which the task finds in a problem
    stop: tuple[str, ...] | None = None  # a reply also ends at one of these, and keeps it
    max_turns: PositiveInt | None = None  # the most replies in an episode
    max_tokens: PositiveInt | None = None  # the most tokens in a reply
    max_model_len: PositiveInt | None = None  # the most tokens in an episode, prompts included
    thinking: tyro.conf.DisallowNone[bool | None] = None  # let Qwen3 think before it replies
    seed: NonNegativeInt | None = None  # decides the sampling
    dtype: Literal["auto", "bfloat16", "float32"] | None = None  # auto is bfloat16 on a GPU
    gpu_gib: PositiveFloat | None = None  # the GPU memory to plan for

    metrics: tuple[str, ...] = ()  # with --compare: more keys of metrics.jsonl to draw
    labels: tuple[str, ...] = ()  # with --compare: a name for each arm, in the order of the runs

    def given(self) -> dict[str, Any]:
        """The flags that are not at their defaults."""
        defaults = vars(Options())
        return {name: value for name, value in vars(self).items() if value != defaults[name]}


def check(options: Options) -> None:
    flags = options.given()
    if (options.metrics or options.labels) and not options.compare:
        raise UserError("--metrics and --labels are for a comparison. Add --compare.")
    excluded = {
        "episodes": flags.keys() - {"episodes"},
        "compare": flags.keys() - {"compare", "out", "metrics", "labels"},
        "run": {"task", "recipe"},
        "table": {"samples", "temperature", "top_p", "pass_at", "greedy"},
    }
    for mode, names in excluded.items():
        clash = [flag(name) for name in flags if name in names]
        if mode in flags and clash:
            raise UserError(f"{flag(mode)} does not take {' or '.join(clash)}. Leave that out.")
    if flags.get("max_tokens", 0) > flags.get("max_model_len", math.inf):
        raise UserError("--max-tokens is more than --max-model-len, which counts the prompt too.")
    if ranks.count() > 1:
        raise UserError("eval.py uses one GPU. Start it with python, not torchrun.")

"""Estimate each GPU recipe's time on one H100. It needs no GPU, and nothing in it is timed.

Decoding passes are counted from the replies' lengths, and the trainer's kernels by the rehearsal.
Each then takes as long as its arithmetic or its bytes need. Arguments are the trainer's flags.
"""

import math
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import NormalDist

import numpy as np

import nano_grpo as grpo
from checks import rehearse
from plumbing.preflight import memory
from plumbing.training import exits, process


@dataclass(frozen=True)
class Card:
    """What we assume that a card sustains: about two thirds and four fifths of NVIDIA's peaks."""

    flops: float
    bandwidth: float


H100, H200 = Card(650e12, 2.7e12), Card(650e12, 3.8e12)
SPEED = {"product": 1.0, "float32 product": 0.5, "attention": 0.4, "other": 1.0}  # of its flops
# Assumed seconds, and the disk's bytes a second.
SHORTEST_KERNEL = 2.5e-6
LAUNCH = 10e-6  # Python's time to start one of the trainer's kernels
PASS = 1.1e-3  # what a decoding pass takes besides its bytes and its arithmetic
SYNC = 1.0  # a sleep, a wake and a reload
START = 180.0  # loading the model twice, and vLLM's compilation
DISK = 1e9


@dataclass(frozen=True)
class Workload:
    """What we assume of a task's episodes, on average over a run."""

    prompt: int
    reply: int  # the mean before the cap, over all of an episode's turns
    tied: float  # the share of groups
    problems: int = 12_000  # which --curriculum measure plays 8 times


WORKLOADS = {
    "countdown": Workload(prompt=140, reply=260, tied=0.5),
    "math": Workload(prompt=120, reply=550, tied=0.4),
    "wordle": Workload(prompt=400, reply=1200, tied=0.2),
    "code": Workload(prompt=600, reply=700, tied=0.5),
}
TRL_SECONDS = 20.1  # DennisKoshta/upbringing, spike/grpo_timing.json


def reply_lengths(mean: float, cap: int, count: int) -> np.ndarray:
    """Evenly spaced quantiles of a log-normal distribution, shuffled."""
    logarithm = NormalDist(math.log(mean) - 0.32, 0.8)
    lengths = np.exp([logarithm.inv_cdf((n + 0.5) / count) for n in range(count)])
    return np.random.default_rng(0).permutation(lengths.clip(1, cap).astype(int))


def decoding_batches(lengths: np.ndarray) -> np.ndarray:
    """The replies in each of vLLM's passes. There are as many passes as the longest has tokens."""
    return (lengths[None, :] > np.arange(lengths.max())[:, None]).sum(axis=1)


def sampling_seconds(cfg: grpo.Config, prompt: int, lengths: np.ndarray, card: Card) -> float:
    """Each pass reads the weights once, and the cache of every unfinished reply."""
    needs = memory.estimate(cfg, on_gpu=True)
    batches = decoding_batches(lengths)
    cached = batches * (prompt + np.arange(len(batches))) * needs.cached_token
    # Replies that do not fit in the batch or in the cache take passes of their own.
    turns = np.maximum(batches / memory.episodes_per_rank(cfg), cached / needs.cache).clip(min=1)
    read = turns.sum() * needs.weights + cached.sum()
    tokens = batches.sum() + prompt * len(lengths) / cfg.group_size
    flops = tokens * needs.weights  # 2 for each parameter, which has 2 bytes
    return turns.sum() * PASS + read / card.bandwidth + flops / card.flops


def kernel_seconds(kernels: Counter[tuple[str, float, int]], card: Card) -> float:
    """The GPU's time, or Python's if it cannot keep up."""
    seconds = 0.0
    for (kind, flops, moved), count in kernels.items():
        arithmetic = flops / (SPEED[kind] * card.flops)
        seconds += count * max(arithmetic, moved / card.bandwidth, SHORTEST_KERNEL)
    return max(seconds, LAUNCH * kernels.total())


def update_kernels(cfg: grpo.Config, prompt: int, lengths: np.ndarray) -> Counter:
    episodes = [([n // cfg.group_size] * prompt, int(length)) for n, length in enumerate(lengths)]
    with rehearse.pretend_cuda() as gpu:
        trainer = rehearse.warm_trainer(grpo, cfg, gpu)
        gpu.kernels.clear()
        trainer.update(rehearse.make_groups(grpo, cfg, episodes), cfg, cfg.lr)
    return gpu.kernels


def run_seconds(cfg: grpo.Config, work: Workload) -> dict[str, float]:
    """A whole run on an H100, by phase. Grading is left out."""
    cap = min(cfg.max_turns * cfg.max_tokens, cfg.max_model_len - work.prompt)

    def play(episodes: float) -> float:
        lengths = reply_lengths(work.reply, cap, round(episodes))
        return sampling_seconds(cfg, work.prompt, lengths, H100)

    episodes = cfg.prompts_per_step * cfg.group_size
    samplings = cfg.steps / cfg.steps_per_sample
    trained = episodes
    if cfg.tied == "resample":
        samplings /= 1 - work.tied
    elif cfg.tied == "drop" or (cfg.tied == "skip" and not cfg.kl_coef):
        trained = round(cfg.prompts_per_step * (1 - work.tied)) * cfg.group_size
    kernels = update_kernels(cfg, work.prompt, reply_lengths(work.reply, cap, trained))

    evaluations = 1 + math.ceil(cfg.steps / cfg.eval_every) if cfg.eval_every else 0
    evaluation = play(cfg.holdout or 100) + len(cfg.eval_data) * play(cfg.eval_limit or 500)
    evaluation += SYNC * (1 - 1 / cfg.steps_per_sample)  # most find vLLM asleep
    needs = memory.estimate(cfg, on_gpu=True)
    saves = math.ceil(cfg.steps / (cfg.save_every or cfg.steps))
    return {
        "sample": samplings * play(cfg.steps_per_sample * episodes),
        "sync": samplings * SYNC,
        "train": cfg.steps * kernel_seconds(kernels, H100),
        "start": START + (play(8 * work.problems) if cfg.curriculum == "measure" else 0),
        "evaluate": evaluations * evaluation,
        "save": saves * (needs.weights + needs.resume_state) / DISK,
    }


def trl_seconds(countdown: grpo.Config) -> float:
    """The step that others timed for TRL on an H200, with our padded pass in place of its own."""
    # It has 16 x 8 episodes, padded to the cap, 8 to a micro-batch, and vLLM never sleeps.
    prompt, cap = 143, 1024
    cfg = replace(countdown, group_size=8, prefix_tree=False, micro_batch_tokens=8 * (prompt + cap))

    def train(cfg: grpo.Config, batches: int) -> float:
        return kernel_seconds(update_kernels(cfg, prompt, np.full(8 * batches, cap)), H200)

    first = train(cfg, 1)
    each_other = train(cfg, 2) - first
    old_logprobs = first - train(replace(cfg, kl_coef=0.0), 1)  # TRL's, a pass like the reference's
    sampling = sampling_seconds(cfg, prompt, reply_lengths(600, cap, 128), H200)  # 475 when capped
    return sampling + first + 15 * each_other + 16 * old_logprobs


def main(flags: Sequence[str]) -> None:
    with exits.clean_exit(), tempfile.TemporaryDirectory() as scratch:
        process.prepare_libraries()
        configs = rehearse.gpu_configs(grpo, flags, Path(scratch))
        print("Estimated for one H100, not measured.")
        print(f"{'':18}{'Seconds a step':>24}{'Minutes':>50}")
        print(f"{'':18}  sample    sync   train     steps     start  evaluate      save     whole")
        for cfg in configs:
            found = run_seconds(cfg, WORKLOADS.get(cfg.task, WORKLOADS["math"]))
            phases = [found["sample"], found["sync"], found["train"]]
            row = "".join(f"{seconds / cfg.steps:8.1f}" for seconds in phases)
            parts = [sum(phases), found["start"], found["evaluate"], found["save"]]
            row += "".join(f"{seconds / 60:10.1f}" for seconds in [*parts, sum(parts)])
            print(f"{cfg.recipe:18}{row}", flush=True)

        (countdown,) = rehearse.gpu_configs(grpo, ["--recipe", "countdown"], Path(scratch))
        ours = trl_seconds(countdown)
        print(f"For TRL's step on an H200 it gives {ours:.1f} s. Others measured {TRL_SECONDS}.")


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    main(sys.argv[1:])

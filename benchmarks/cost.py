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
from plumbing.training import exits, process, writer


@dataclass(frozen=True)
class Card:
    """What we assume that a card sustains: about two thirds and four fifths of NVIDIA's peaks."""

    flops: float
    bandwidth: float


H100, H200 = Card(650e12, 2.7e12), Card(650e12, 3.8e12)
SPEED = {"product": 1.0, "float32 product": 0.5, "attention": 0.4, "other": 1.0}  # of its flops
# Assumed seconds.
SHORTEST_KERNEL = 2.5e-6
LAUNCH = 10e-6  # Python's time to start one of the trainer's kernels
PASS = 1.1e-3  # what a decoding pass takes besides its bytes and its arithmetic
RELOAD = 0.3  # the sync itself. Its Python takes 0.24 s on a CPU
SLEEP = 0.7  # a sleep and a wake, unless vLLM stays awake. One report has 1.9 (vllm#48337)
VLLM_START = 60.0  # to load, compile and capture graphs. vllm#11005 has 39 s after the load
# Measured seconds: on two CPU cores, and with a 3B model on an H100.
IMPORTS = 12.0
ROW = 13e-6  # to read, check and store a problem
LOAD = 7.0  # each model of the trainer's
# Bytes a second.
DOWNLOAD = 200e6  # assumed
DISK = 0.54e9  # measured: a whole save, from the H100 to that machine's disk
TO_HOST = 2e9  # assumed: the copy that the loop waits for, when another process does the writing


@dataclass(frozen=True)
class Workload:
    """What we assume of a task's episodes, on average over a run."""

    prompt: int
    reply: int  # the mean before the cap, over all of an episode's turns
    tied: float  # the share of groups
    problems: int = 12_000  # which are read, and which --curriculum measure plays 8 times


WORKLOADS = {
    "countdown": Workload(prompt=140, reply=260, tied=0.5, problems=490_000),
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

    needs = memory.estimate(cfg, on_gpu=True)
    sync = RELOAD + (0 if needs.awake else SLEEP)
    phases = {
        "sample": samplings * play(cfg.steps_per_sample * episodes),
        "sync": samplings * sync,
        "train": cfg.steps * kernel_seconds(kernels, H100),
    }
    step = sum(phases.values()) / cfg.steps

    evaluation = play((cfg.holdout or 100) + len(cfg.eval_data) * (cfg.eval_limit or 500))
    evaluated = [*range(0, cfg.steps, cfg.eval_every), cfg.steps] if cfg.eval_every else []
    own_syncs = sum(done % cfg.steps_per_sample > 0 for done in evaluated)
    models = 2 if cfg.kl_coef and not cfg.lora_rank else 1
    measuring = play(8 * work.problems) if cfg.curriculum == "measure" else 0
    return phases | {
        "download": needs.weights / DOWNLOAD,
        "data": work.problems * ROW + measuring,
        "start": IMPORTS + VLLM_START + models * LOAD + 2 * (RELOAD + SLEEP),
        "evaluate": len(evaluated) * evaluation + own_syncs * sync,
        "save": saving_seconds(cfg, needs, step),
    }


def saving_seconds(cfg: grpo.Config, needs: memory.Estimate, step: float) -> float:
    """On a host with room for a copy. The run waits for all of the last save, and for model/."""
    size, every = needs.weights + needs.resume_state, cfg.save_every or cfg.steps
    earlier = size / DISK
    if size >= writer.LEAST_BYTES:  # a save also waits for the one before it
        earlier = max(size / TO_HOST, size / DISK - every * step)
    return (math.ceil(cfg.steps / every) - 1) * earlier + (size + needs.weights) / DISK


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
        (countdown,) = rehearse.gpu_configs(grpo, ["--recipe", "countdown"], Path(scratch))
        trl = trl_seconds(countdown)
        print("Minutes on one H100: estimated, not measured.")
        print(f"For TRL's step on an H200 this gives {trl:.1f} s. Others measured {TRL_SECONDS}.")
        print("`scaled` takes our whole to be too low by as much.")
        for number, cfg in enumerate(configs):
            found = run_seconds(cfg, WORKLOADS.get(cfg.task, WORKLOADS["math"]))
            whole = sum(found.values())
            found |= {"whole": whole, "scaled": whole * TRL_SECONDS / trl}
            if number == 0:
                print(" " * 18 + "".join(f"{phase:>9}" for phase in found))
            row = "".join(f"{seconds / 60:9.1f}" for seconds in found.values())
            print(f"{cfg.recipe:18}{row}", flush=True)


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    main(sys.argv[1:])

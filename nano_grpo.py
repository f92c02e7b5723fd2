"""GRPO for language models, from a prompt to updated weights.

Supervised learning shows a model the right answer. Here we only have a function that scores an
answer. So we let the model try each problem several times, and make its better attempts more
likely and its worse ones less. That is Group Relative Policy Optimization (arXiv:2402.03300):

    for step in range(steps):
        groups = [[play(model, problem) for _ in range(G)] for problem in draw(P)]   # by vLLM
        for group in groups:
            r = [attempt.reward for attempt in group]       # each was scored by the task
            A = (r - mean(r)) / std(r)                      # better or worse than the rest?
        loss = mean(-A * logp)                              # over every token that the model chose
        loss.backward(); optimizer.step()                   # DeepSpeed updates the weights
        sync(model)                                         # vLLM will sample with the new ones
        end_step()                                          # a checkpoint may be made from here

This file builds those lines one by one, and its last screen is that loop. The *policy* is the model
in training, the *sampler* is vLLM's fast copy of it, and the *reference* is the model we started
from. Under torchrun, each GPU's process is a *rank*. All else that a step needs is in
plumbing/training/, and docs/lab.ipynb takes one step by hand.

    python nano_grpo.py --task countdown          # one H100
    python nano_grpo.py --recipe countdown-cpu    # two CPU cores
"""

import asyncio
import random
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal

import numpy as np
import torch
from annotated_types import Ge, Le, Lt
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from plumbing.messages import say
from plumbing.preflight import dry_run, memory, model_types, settings
from plumbing.preflight.start import Start
from plumbing.reports import card, tracking
from plumbing.reports.progress import Progress
from plumbing.training import engine, exits, models, process, ranks, tree
from plumbing.training.chat import Chat
from plumbing.training.clock import timed
from plumbing.training.folder import RunFolder
from plumbing.training.metrics import UpdateMetrics, eval_metrics
from plumbing.training.protocols import Problem, Problems
from plumbing.training.report import Report
from plumbing.training.tasks import Task
from plumbing.training.weights import fuse_norms, plain_weights, watching_head

# ---- 1. Config -----------------------------------------------------------------------------------
# Each field is a flag. Skip them at first: the sections below explain their terms.

Rate = Annotated[float, Ge(0), Lt(1)]  # a range in a type is checked at the start


@dataclass(frozen=True)
class Config:
    """Train a language model with GRPO. Flags override the recipe, and the recipe the defaults."""

    # -- Model and problems --
    task: str = ""  # countdown, math, wordle, code, or the path of your own task file
    recipe: str = ""  # a table in recipes.toml, or your own FILE.toml; by default the task's
    model: str = "Qwen/Qwen2.5-3B"  # a hub id or a folder
    data: str = ""  # a short name, a hub id, or a JSONL, JSON, CSV, Parquet or Python file
    task_args: tuple[str, ...] = ()  # key=value pairs, which the task finds in each problem
    decontaminate: tuple[str, ...] = ()  # drop problems that resemble those of these sets
    curriculum: str = ""  # draw easy problems first, by pass rates: eval.py's JSONL, or "measure"
    seed: NonNegativeInt = 0  # decides the problems' order, the sampling and LoRA's start

    # -- Sample --
    steps: PositiveInt = 300  # rounds of sampling and training
    prompts_per_step: PositiveInt = 16  # P, the problems in a step, over all GPUs
    group_size: Annotated[int, Ge(2)] = 8  # G, the episodes (attempts) at a problem, to compare
    max_turns: PositiveInt = 1  # the most replies in an episode
    max_tokens: PositiveInt = 1024  # the most tokens in a reply
    max_prompt_tokens: PositiveInt = 1024  # problems with a longer first prompt are dropped
    max_model_len: PositiveInt = 2048  # the most tokens in an episode, prompts included
    temperature: Annotated[float, Ge(0.01)] = 1.0  # higher explores more
    thinking: bool = False  # let a model such as Qwen3 think before it replies
    stop: tuple[str, ...] = ()  # a reply also ends at any of these strings, and keeps it
    steps_per_sample: PositiveInt = 1  # K: sample this many steps' problems at once, for speed

    # -- Advantages and loss weights --
    scale_advantages: bool = True  # divide advantages by their group's standard deviation
    average: Literal["token", "episode", "prompt", "constant"] = "token"  # loss normalization
    tied: Literal["skip", "train", "drop", "resample"] = "skip"  # for a group of equal rewards
    mask_truncated: bool = False  # leave out episodes that ran out of tokens
    overlong_tokens: NonNegativeInt = 0  # penalize replies this near max_tokens, by 0 to 1

    # -- Loss --
    loss: Literal["clip", "cispo"] = "clip"  # how to limit the importance ratio, off-policy
    updates_per_step: PositiveInt = 1  # optimizer updates on each step's episodes
    clip_low: Annotated[float, Ge(0), Le(1)] = 0.2  # clip: stop pushing down at a ratio of 1 - this
    clip_high: NonNegativeFloat = 0.2  # clip: stop pushing a token up at a ratio of 1 + this
    cispo_cap: Annotated[float, Ge(1)] = 5.0  # cispo: the largest ratio that weights a token
    sampler_cap: Annotated[float, Ge(1)] = 3.0  # the largest correction for vLLM's rounding
    kl_coef: NonNegativeFloat = 0.001  # the pull towards the reference; 0 needs no reference

    # -- Train --
    lr: NonNegativeFloat = 1e-6  # the learning rate; LoRA and tiny models want about 1e-5
    warmup_steps: NonNegativeInt = 0  # the learning rate rises over this many first steps
    decay_steps: NonNegativeInt = 0  # it falls to a tenth over this many last steps
    betas: tuple[Rate, Rate] = (0.9, 0.999)  # AdamW's decay rates for its two moments
    adam_eps: PositiveFloat = 1e-8  # AdamW's epsilon
    weight_decay: NonNegativeFloat = 0.0  # AdamW's weight decay
    max_grad_norm: NonNegativeFloat = 1.0  # larger gradients are scaled down to this; 0 is off
    lora_rank: NonNegativeInt = 0  # train LoRA adapters of this width; 0 trains every weight
    lora_alpha: PositiveFloat = 64.0  # adapters are scaled by this over their width

    # -- Precision and memory --
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"  # bfloat16 on a GPU, else float32
    fp32_head: bool = False  # compute logits in float32, so that sampler and policy agree better
    prefix_tree: bool = True  # compute a shared prompt once; if off, `padded_logprobs` runs
    micro_batch_tokens: PositiveInt = 8192  # in a backward pass; changes memory, not the update
    gradient_checkpointing: bool = True  # recompute activations: much less memory, a third slower
    gpu_gib: PositiveFloat | None = None  # the GPU memory to plan for; by default the card's
    sleep: Literal["auto", "always", "never"] = "auto"  # vLLM frees its memory; auto: if it must

    # -- Evaluation and the run's folder --
    out: str = ""  # the run's folder; by default runs/<recipe>
    holdout: NonNegativeInt | None = None  # problems to evaluate on; by default a tenth, up to 100
    eval_data: tuple[str, ...] = ()  # more sets to evaluate on
    eval_limit: NonNegativeInt = 0  # the most problems used from each of those; 0 is all
    eval_by: tuple[str, ...] = ()  # also log evaluations by each value of these columns
    eval_every: NonNegativeInt = 25  # steps between evaluations; 0 turns them off
    eval_temperature: NonNegativeFloat = 1.0  # 0 is greedy
    eval_samples: PositiveInt | None = None  # tries at a problem; 1, or G if reward takes `group`
    save_every: NonNegativeInt = 50  # steps between checkpoints; the last is always saved
    log_groups: NonNegativeInt = 2  # the groups of a step that are written to episodes.jsonl
    reward_timeout: PositiveFloat = 120.0  # seconds until a task that is stuck stops the run
    wandb: str = ""  # also log to this Weights & Biases project, or team/project
    resume: bool = False  # continue from the newest checkpoint in --out, if there is one
    dry_run: bool = False  # show the settings, a prompt and the memory needed; load no weights


# ---- 2. Sample: problems to episodes -------------------------------------------------------------
# One attempt at a problem is an *episode* (elsewhere a rollout or completion): a prompt and the
# model's *reply*, or several of each in turn. The G episodes of one problem are a *group*.
#
# A task is two functions. build_prompt(problem, replies) gives the next chat messages, or [] to end
# the episode, and reward(problem, replies) scores it. `Chat` turns messages into tokens.


@dataclass
class Episode:
    """One attempt at a problem. It starts as a prompt, and each part of the step adds to it."""

    problem: Problem
    tokens: list[int] = field(default_factory=list)  # prompts and replies, in order
    mask: list[bool] = field(default_factory=list)  # per token: chosen by the model, so trained on?
    logprobs: list[float] = field(default_factory=list)  # per token: the sampler's, or 0
    prefill: str = ""  # text, such as "<think>", with which the prompt starts the next reply
    replies: list[str] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)  # per reply: the tokens that were sampled
    truncated: bool = False  # did it run out of tokens?
    parts: dict[str, float] = field(default_factory=dict)  # what the task's reward returned
    reward: float = 0.0
    scored: bool = True  # False if the task had no verdict on it: every part was None
    advantage: float = 0.0  # how much better than its group it did (section 3)
    weight: float = 0.0  # how much each of its chosen tokens counts in the loss (section 4)
    age: int = 0  # the steps from its sampling to its use; 0 with the defaults (section 9)
    off_policy: bool = False  # set it if your edit samples from another prompt, or another model
    evaluating: bool = False  # is it played for a score, and not to learn from?
    state: dict[str, Any] = field(default_factory=dict)  # the task's own, such as a game's board

    def extend(self, tokens: Sequence[int], logprobs: Sequence[float] | None = None) -> None:
        """Append a prompt or, with its log-probabilities, a reply."""
        self.tokens += tokens
        self.mask += [logprobs is not None] * len(tokens)
        self.logprobs += logprobs or [0.0] * len(tokens)


Group = list[Episode]


def vllm_settings(cfg: Config, device: torch.device) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    dtype = process.dtype_name(cfg.dtype, on_gpu)
    return {
        "model": models.model_folder(cfg.model, dtype),
        "dtype": dtype,
        "hf_overrides": {"head_dtype": "float32"} if cfg.fp32_head else {},
        "generation_config": "vllm",  # ignore the top-k and penalties that a model ships with
        "logprobs_mode": "processed_logprobs",  # after the temperature, as the policy's are
        "enable_prefix_caching": True,  # a group computes its prompt once
        "max_model_len": cfg.max_model_len,
        **engine.required_settings(cfg.model, dtype, on_gpu),
    }


class Sampler:
    """Plays episodes of a task with vLLM. Each is a coroutine: while one awaits its reply or its
    grade the others go on, so vLLM decodes them as one batch, and none waits for the slowest."""

    def __init__(self, task: Task, chat: Chat, engine_settings: dict[str, Any]) -> None:
        self.task, self.chat = task, chat
        self.engine = engine.Engine(engine_settings)
        self.llm = self.engine.llm  # vLLM itself

    def sample(
        self,
        problems: Sequence[Problem],
        cfg: Config,
        label: str | list[str],  # such as "step 3", or one for each problem; it decides the seeds
        top_p: float = 1.0,  # 1 in training: the loss assumes that any token could have been chosen
        evaluating: bool = False,
    ) -> list[Group]:
        """Play and grade G episodes of each problem. On a first reading, skip to `play`."""
        mine = ranks.share(range(len(problems)))  # with one rank, all of them
        groups = self.engine.run([self.start_group(problems[p], cfg, evaluating) for p in mine])
        labels = [f"{label} {p}" if isinstance(label, str) else label[p] for p in mine]
        self.engine.run([self.play_group(g, cfg, name, top_p) for g, name in zip(groups, labels)])
        return ranks.merge(groups)

    async def start_group(self, problem: Problem, cfg: Config, evaluating: bool) -> Group:
        """G episodes that share a first prompt, each with its own copy of the task's state."""
        first = Episode(problem, evaluating=evaluating)
        messages = await asyncio.to_thread(self.task.build_prompt, problem, [], first)
        prompt, prefill = self.chat.prompt(messages)
        group = []
        for _ in range(cfg.group_size):
            state = deepcopy(first.state)
            group.append(Episode(problem, prefill=prefill, evaluating=evaluating, state=state))
            group[-1].extend(prompt)
        return group

    async def play_group(self, group: Group, cfg: Config, label: str, top_p: float) -> None:
        plays = [self.play(episode, cfg, f"{label}.{g}", top_p) for g, episode in enumerate(group)]
        await asyncio.gather(*plays)
        if self.task.needs_group:  # a reward that compares the episodes has waited for them all
            await asyncio.gather(*[self.grade(episode, group) for episode in group])
        for episode in group:
            episode.state = {}  # it may hold what cannot be saved, or sent to another rank

    async def play(self, episode: Episode, cfg: Config, label: str, top_p: float) -> None:
        """One episode: the model replies and the task answers, until either is done."""
        problem, replies = episode.problem, episode.replies
        while True:
            seed = random.Random(f"{cfg.seed} {label} {len(replies)}").getrandbits(63)
            reply = await self.engine.generate(episode.tokens, self.params(cfg, seed, top_p))
            # We keep the very tokens that were sampled: their text may encode to different ones.
            episode.extend(reply.token_ids, reply.logprobs.logprobs)
            episode.lengths.append(len(reply.token_ids))
            episode.truncated = reply.finish_reason == "length"
            replies.append(self.chat.text_of(reply, episode.prefill))
            if episode.truncated or len(replies) == cfg.max_turns:
                break

            messages = await asyncio.to_thread(self.task.build_prompt, problem, replies, episode)
            if not messages:
                break
            prompt, episode.prefill = self.chat.next_prompt(messages, after=episode.tokens[-1])
            if len(episode.tokens) + len(prompt) >= cfg.max_model_len:
                episode.truncated = True
                break
            episode.extend(prompt)

        if not self.task.needs_group:
            await self.grade(episode)

    async def grade(self, episode: Episode, group: Group | None = None) -> None:
        """The reward is the sum of its named parts. One named like "_turns" is only logged."""
        problem, replies = episode.problem, episode.replies
        episode.parts = await asyncio.to_thread(self.task.reward, problem, replies, episode, group)
        counted = [value for part, value in episode.parts.items() if part[0] != "_"]
        episode.reward, episode.scored = sum(counted), bool(counted)

    def params(self, cfg: Config, seed: int, top_p: float) -> Any:
        return engine.sampling_params(
            temperature=cfg.temperature,
            top_p=top_p,
            max_tokens=cfg.max_tokens,
            stop=list(cfg.stop),
            stop_token_ids=self.chat.stop_tokens,  # besides the model's own EOS tokens
            seed=seed,
        )


# ---- 3. Advantages: which episodes were better ---------------------------------------------------
# We want the gradient of the expected reward, J = sum(p(y) * r(y)) over all replies y. The reward
# has no gradient, but the model's probability p does, and grad(p) = p * grad(log p). So
#
#     grad(J) = sum(p(y) * r(y) * grad(log p(y))) = the mean of r * grad(log p) over sampled replies
#
# That is the *policy gradient*: make each reply more likely, in proportion to its reward. It is
# noisy, since a reward of 1 is news on a hard problem and routine on an easy one. So we subtract a
# *baseline* b, the reward to expect. Probabilities add up to 1, so on average that changes nothing:
#
#     sum(p(y) * b * grad(log p(y))) = b * grad(sum(p(y))) = b * grad(1) = 0
#
# What is left, r - b, is the *advantage*. GRPO's forerunner, PPO, trains a second network to
# predict b. GRPO needs none: it has G attempts at the same problem, and takes their mean reward.
# It then divides by their standard deviation, so that the reward's scale does not matter:
#
#     A = (r - mean(r)) / std(r)        [1, 0, 0, 0] -> [1.73, -0.58, -0.58, -0.58]
#
# Strictly, a baseline must not depend on the episode that it judges, as this mean does. It does no
# harm: r - mean(r) is just (G - 1) / G times what the mean of the others alone would give.


def group_advantages(rewards: Tensor, kept: Tensor, scale: bool) -> Tensor:
    """(P, G) rewards -> (P, G) advantages. An episode that is not `kept` takes no part."""
    advantages = torch.zeros_like(rewards)
    for p in range(len(rewards)):
        r = rewards[p, kept[p]]
        # If all rewards are equal the group is *tied*: none beats the baseline, A is 0, and there
        # is no gradient. We test for it, since dividing by a std near 0 magnifies rounding errors.
        if len(r) and r.max() - r.min() >= 1e-12:
            # Scaling inflates a near tie's differences, so Dr. GRPO (arXiv:2503.20783) omits it.
            std = r.std(correction=0) + 1e-8 if scale else 1.0
            advantages[p, kept[p]] = (r - r.mean()) / std
    return advantages


def table(groups: Sequence[Group], value: Callable[[Episode], float]) -> Tensor:
    """One number from each episode. -> (P, G)."""
    rows = [[value(episode) for episode in group] for group in groups]
    return torch.tensor(rows or [[]], dtype=torch.float64)


def is_kept(episode: Episode, cfg: Config) -> bool:
    """An episode that was cut off may have been on its way to the answer, so we may ignore it."""
    return not (episode.truncated and cfg.mask_truncated)


def assign_advantages(groups: Sequence[Group], cfg: Config) -> None:
    rewards = table(groups, lambda e: e.reward)
    kept = table(groups, lambda e: e.scored and is_kept(e, cfg)).bool()
    if cfg.overlong_tokens:  # a penalty that grows near the cap teaches the model to end in time
        excess = table(groups, lambda e: max(e.lengths)) - (cfg.max_tokens - cfg.overlong_tokens)
        if cfg.tied == "resample":  # DAPO judges a tie before the penalty, so a tie gets none
            excess *= group_advantages(rewards, kept, scale=False).any(dim=1, keepdim=True)
        rewards = rewards - (excess / cfg.overlong_tokens).clamp(0, 1)
    for group, advantages in zip(groups, group_advantages(rewards, kept, cfg.scale_advantages)):
        for episode, advantage in zip(group, advantages.tolist()):
            episode.advantage = advantage


def is_tied(group: Group) -> bool:
    """Is every advantage 0? `np.any` allows one for each token, as in per-turn.diff."""
    return not any(np.any(episode.advantage) for episode in group)


# ---- 4. Loss weights: what counts, and how much --------------------------------------------------
# We take the loss's mean as a weighted sum:  loss = sum(weight * a token's loss).  One number is
# then both the loss mask and the *loss normalization*. It is 0 for a token that the model did not
# choose, and for an episode that we leave out. For the others it is, by default, 1 / their number.
#
# With the weights fixed for the whole step, we can compute that sum in pieces (*micro-batches*),
# on many ranks, and get the same gradient.


def loss_weights(lengths: Tensor, cfg: Config) -> Tensor:
    """(P, G) numbers of tokens that count -> (P, G), the weight of each of those tokens."""
    counted = lengths > 0
    if cfg.average == "token":  # every token counts the same (DAPO, arXiv:2503.14476)
        divisor = lengths.sum()
    elif cfg.average == "episode":  # every episode does, so a long one's tokens count less (GRPO)
        divisor = lengths * counted.sum()
    elif cfg.average == "prompt":  # every group does (ScaleRL, arXiv:2510.13786)
        divisor = lengths.sum(dim=1, keepdim=True) * counted.any(dim=1).sum()
    else:  # a divisor that the replies' lengths cannot move (Dr. GRPO)
        divisor = torch.tensor(lengths.numel() * cfg.max_turns * cfg.max_tokens)
    return counted.double() / divisor.clamp(min=1)


def assign_weights(groups: Sequence[Group], cfg: Config) -> None:
    # A tied group has no policy gradient, but it can still count in the mean. `cfg.tied` chooses:
    #
    #     train      compute it like any other group, as a loss term of your own may need
    #     skip       like train, but with no KL term it is not computed: the same update, faster
    #     drop       leave it out of the mean too, so that the other groups weigh more
    #     resample   drop it, and draw another group in its place (section 9)
    if cfg.tied in ("drop", "resample"):
        groups = [group for group in groups if not is_tied(group)]
    lengths = table(groups, lambda e: sum(e.mask) if is_kept(e, cfg) else 0)
    for group, weights in zip(groups, loss_weights(lengths, cfg)):
        skipped = cfg.tied == "skip" and is_tied(group) and not cfg.kl_coef
        for episode, weight in zip(group, weights.tolist()):
            episode.weight = 0.0 if skipped else weight


# ---- 5. Log-probabilities ------------------------------------------------------------------------
# A reply's log p is the sum of its tokens' log-probabilities. vLLM gave us those, but with no
# gradient, so we pass the episodes through the policy and compute them again.
#
# Shapes: E episodes, T positions, N chosen tokens, V tokens in the vocabulary, H the hidden size.


def padded(rows: Sequence[Any], device: torch.device, dtype: type = np.float32) -> Tensor:
    """E lists, padded on the right with zeros to the longest's length T. -> (E, T)."""
    out: np.ndarray = np.zeros((len(rows), max(map(len, rows))), dtype)
    for line, row in zip(out, rows):
        line[: len(row)] = row
    return torch.from_numpy(out).to(device)


def read_logits(
    logits: Tensor, chosen: Tensor, temperature: float, with_entropy: bool = True
) -> Tensor:
    """Each chosen token's log-probability, and the entropy there. (N, V), (N,) -> (N, 2)."""
    logits = logits.float() if temperature == 1 else logits.float() / temperature
    logprobs = logits.log_softmax(dim=1)
    logp = logprobs.gather(1, chosen[:, None])[:, 0]
    # The entropy, -sum(p * log p), is how unsure the model is there: 0 once it stops exploring.
    entropy = -(logprobs.exp() * logprobs).sum(dim=1) if with_entropy else torch.zeros_like(logp)
    return torch.stack([logp, entropy], dim=1)


def padded_logprobs(
    model: Any, episodes: Sequence[Episode], mask: Tensor, cfg: Config
) -> tuple[Tensor, Tensor]:
    """`read_logits`, and the head's input, at the N tokens in `mask`, (E, T). -> (N, 2), (N, H)."""
    tokens = padded([e.tokens for e in episodes], model.device, int)  # (E, T)
    with watching_head(model, cfg.fp32_head) as head:
        logits = model(tokens, use_cache=False).logits  # (E, T, V); no real token sees the padding
    predicts_chosen = mask.roll(-1, dims=1)  # the logits at t predict the token at t + 1
    values = read_logits(logits[predicts_chosen], tokens[mask], cfg.temperature)
    return values, head.input[predicts_chosen]


def token_logprobs(
    model: Any,
    episodes: Sequence[Episode],
    cfg: Config,
    with_entropy: bool = True,
    with_hidden: bool = False,  # also return the (N, H) states that predict them, as for a critic
) -> tuple[Tensor, ...]:
    """Log-probabilities and entropies at the tokens that the model chose, else 0. Each (E, T)."""
    mask = padded([e.mask for e in episodes], model.device, bool)
    # The prefix tree gives `padded_logprobs`' numbers faster: it has no padding, and computes a
    # shared prompt once. If you edit `padded_logprobs`, pass --no-prefix-tree, so that it runs.
    if tree.is_used(model, cfg.prefix_tree):
        values, hidden = tree.logprobs(
            model, episodes, read_logits, cfg.temperature, with_entropy, cfg.fp32_head
        )
    else:
        values, hidden = padded_logprobs(model, episodes, mask, cfg)
    zeros = torch.zeros(*mask.shape, 2, device=model.device)
    logp, entropy = zeros.index_put((mask,), values).unbind(dim=-1)
    return (logp, entropy, hidden) if with_hidden else (logp, entropy)


@torch.no_grad()
def check_tree(model: Any, text: list[int], cfg: Config) -> None:
    """Stop the run at its start unless the tree and the padded pass agree on two episodes."""
    if tree.is_used(model, cfg.prefix_tree):
        episodes = [Episode({}, tokens, mask) for tokens, mask in tree.examples(text)]
        without = token_logprobs(model, episodes, replace(cfg, prefix_tree=False))
        tree.compare(model, token_logprobs(model, episodes, cfg), without)


# ---- 6. Loss -------------------------------------------------------------------------------------
# At heart, a token's loss is
#
#     -(A * logp)
#
# since descending it follows the policy gradient of section 3: it raises the log-probability of
# each token of an episode with A > 0, and lowers it where A < 0.
#
# `grpo_loss` refines that in three ways. At the defaults the first is idle, the second corrects
# only rounding, and the third is a weak pull: so the gradient is very nearly that of -(A * logp).


def grpo_loss(
    logp: Tensor,  # (E, T) each token's log-probability under the policy now; has a gradient
    entropy: Tensor,  # (E, T) the policy's entropy there; has a gradient, for you to use
    old: Tensor,  # (E, T) logp under the weights that sampled the episode (refinement 1)
    sampled: Tensor,  # (E, T) the same, but as vLLM computed it (refinement 2)
    ref: Tensor,  # (E, T) logp under the reference (refinement 3)
    advantages: Tensor,  # (E, 1)
    weights: Tensor,  # (E, T) how much each token counts; 0 for prompts and padding
    cfg: Config,
) -> tuple[Tensor, dict[str, Tensor]]:
    """A micro-batch's part of the loss, and (E, T) diagnostics for the log."""
    # Zero what does not count before any exp: an overflow times a weight of 0 would be NaN.
    mask = weights > 0
    logp, old, sampled, ref = (x.masked_fill(~mask, 0.0) for x in (logp, old, sampled, ref))

    # 1. Section 3 assumed that the policy sampled these episodes: that we are *on-policy*. If it
    # has been updated since, we are *off-policy*, and some tokens are in the batch more often than
    # it would now choose them, and some less. The *importance ratio* reweights each to match:
    #
    #     ratio = p / p_old = exp(logp - old),   and   grad(ratio) = ratio * grad(logp)
    #
    # So we maximize  A * ratio  in place of  A * logp.  On-policy, `old` is logp detached: the
    # ratio is 1, and its gradient is grad(logp), so nothing has changed.
    #
    # A ratio far from 1 would let a few tokens decide the update, so each loss below limits it.
    ratio = (logp - old).exp()
    if cfg.loss == "clip":  # PPO: a token that has moved far enough gets no more gradient
        #     objective = min(ratio * A, clip(ratio, 1 - low, 1 + high) * A)   caps gains only
        clipped = ratio.clamp(1 - cfg.clip_low, 1 + cfg.clip_high)
        objective = torch.minimum(ratio * advantages, clipped * advantages)
        limited = clipped * advantages < ratio * advantages  # for the log
    else:  # CISPO (arXiv:2506.13585): every token keeps its gradient, with a capped weight
        objective = ratio.detach().clamp(max=cfg.cispo_cap) * advantages * logp
        limited = ratio > cfg.cispo_cap

    # 2. vLLM's kernels round differently, so the episodes are slightly off-policy even before any
    # update. A second ratio, p_old / p_sampler, corrects that (*truncated importance sampling*).
    objective = objective * (old - sampled).exp().clamp(max=cfg.sampler_cap)

    # 3. A policy that chases only reward can drift into text that pleases the grader and nobody
    # else. So we penalize how far its probabilities have moved from the reference's. That is the
    # KL divergence, the mean of  logp - ref,  which we estimate at each token as
    #
    #     kl = exp(d) - d - 1,   d = ref - logp
    #
    # -d alone has the right mean, but is often negative, which a divergence never is. Adding
    # exp(d) - 1 cures that, and leaves the mean alone: over sampled tokens, it averages 0.
    d = (ref - logp).clamp(max=10)  # past that, no gradient: one exp(d) would swamp all others
    kl = d.exp() - d - 1

    # The optimizer minimizes, so the objective enters with a minus, and `weights` take the mean.
    loss = (weights * (cfg.kl_coef * kl - objective)).sum()

    # Each is logged as its mean over the tokens that count or, if its name ends in _max, its most.
    diagnostics = {"kl": kl, "clip_frac": limited}
    return loss, diagnostics


# ---- 7. Train: episodes to new weights -----------------------------------------------------------


def load_model(cfg: Config, device: torch.device) -> Any:
    """The start model. It stays in eval mode: dropout would make logp differ from the sampler's."""
    from transformers import AutoModelForCausalLM

    dtype = process.dtype_name(cfg.dtype, device.type == "cuda")
    folder = models.model_folder(cfg.model, dtype)
    attention = tree.attention(folder, cfg.prefix_tree)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation=attention)
    return fuse_norms(model.to(device)) if device.type == "cuda" else model.to(device)


def deepspeed_settings(cfg: Config, device: torch.device) -> dict[str, Any]:
    """ZeRO-2: each rank holds the whole model, and a share of the gradient and of Adam's state."""
    return {
        "zero_optimization": {
            "stage": 2,
            "reduce_bucket_size": process.BUCKET[device.type],
            "reduce_scatter": False,  # the same exchange, without two more copies of the gradient
        },
        # bfloat16 has 8 bits of precision, too few to add small things to large ones. So
        # micro-batches are summed in float32, and Adam updates a float32 copy of the weights.
        "bf16": {"enabled": process.dtype_name(cfg.dtype, device.type == "cuda") == "bfloat16"},
        "data_types": {"grad_accum_dtype": "fp32"},
        "gradient_clipping": cfg.max_grad_norm,
        "managed_gradient_accumulation": False,  # any number of backward passes, then an update
        **process.DEEPSPEED_REQUIRES,
    }


@dataclass
class MicroBatch:
    """The episodes of one backward pass. A step's first update fills in what the others reuse."""

    episodes: Sequence[Episode]
    old: Tensor | None = None
    ref: Tensor | None = None


class Trainer:
    """The policy (`model`), the reference, and DeepSpeed's `engine`, which holds the optimizer."""

    def __init__(self, cfg: Config, device: torch.device) -> None:
        import deepspeed
        from transformers import GradientCheckpointingLayer

        self.wrapped = self.model = load_model(cfg, device)
        self.reference = load_model(cfg, device) if cfg.kl_coef and not cfg.lora_rank else None
        for layer in self.model.modules():  # transformers' own checkpointing is off in eval mode
            if cfg.gradient_checkpointing and isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        if cfg.lora_rank:
            # LoRA freezes each linear layer's W and learns a thin *adapter*: W + scale * B @ A.
            # peft puts these into `model` itself, and `wrapped` is the handle that turns them off.
            from peft import LoraConfig, get_peft_model

            torch.manual_seed(cfg.seed)
            lora = LoraConfig(
                r=cfg.lora_rank, lora_alpha=cfg.lora_alpha, target_modules="all-linear"
            )
            self.wrapped = get_peft_model(self.model, lora)

        # ZeRO-2 hands the optimizer each parameter group as one flat vector, so one that works on
        # matrices would silently do nothing: see muon.diff. For a head of your own, see ppo.diff.
        trained = [weight for weight in self.wrapped.parameters() if weight.requires_grad]
        adam = torch.optim.AdamW(
            trained, cfg.lr, cfg.betas, cfg.adam_eps, cfg.weight_decay, fused=True
        )
        self.engine, *_ = deepspeed.initialize(
            model=self.wrapped, optimizer=adam, config=deepspeed_settings(cfg, device)
        )
        rates = [parameters["lr"] for parameters in self.engine.optimizer.param_groups]
        self.lr_scales = [rate / cfg.lr if cfg.lr else 1.0 for rate in rates]  # for the schedule
        self.updates = 0  # how `RunFolder` sees that the weights have changed since `end_step`

    @timed("train")
    @exits.uninterrupted()  # Ctrl-C waits for it
    def update(self, groups: Sequence[Group], cfg: Config, lr: float) -> dict[str, float]:
        """Learn from one step's groups. Every rank is given them all, and takes a share."""
        staleness = fmean(group[0].age for group in groups)
        log = UpdateMetrics(lr=lr, tied_frac=fmean(map(is_tied, groups)), staleness=staleness)
        with_tree = tree.is_used(self.model, cfg.prefix_tree)
        shares = tree.share_out(groups, cfg.micro_batch_tokens, with_tree)  # those with a weight
        batches = [MicroBatch(episodes) for episodes in shares]
        if not batches:  # make no update, since even with no gradient momentum moves the weights
            return log.results()

        for parameters, scale in zip(self.engine.optimizer.param_groups, self.lr_scales):
            parameters["lr"] = scale * lr
        for _ in range(cfg.updates_per_step):
            for batch in batches:
                self.backward(batch, cfg, log)
            log.check()  # stops the run if the sampler and the policy are not one model
            self.updates += 1
            self.engine.step()  # changes nothing if the gradient is not finite
            log.add_update(self.engine.get_global_grad_norm())
        return log.results()

    def backward(self, batch: MicroBatch, cfg: Config, log: UpdateMetrics) -> None:
        """Gather `grpo_loss`'s arguments for a micro-batch, and add its gradient to the others."""
        episodes, device = batch.episodes, self.model.device
        advantages = padded([[e.advantage] for e in episodes], device)  # (E, 1)
        weights = padded([e.weight * np.array(e.mask) for e in episodes], device)  # (E, T)
        sampled = padded([e.logprobs for e in episodes], device)  # (E, T)

        if cfg.kl_coef and batch.ref is None:
            batch.ref = self.reference_logprobs(episodes, cfg)
        logp, entropy = token_logprobs(self.model, episodes, cfg)
        ref = logp.detach() if batch.ref is None else batch.ref  # with no reference, the KL is 0

        # At the first update, the policy still has the weights that sampled this step's episodes,
        # so `old` is logp itself. An earlier step's weights are gone, so we use vLLM's record.
        fresh = padded([[e.age == 0 and not e.off_policy] for e in episodes], device, bool)
        if batch.old is None:
            batch.old = torch.where(fresh, logp.detach(), sampled)
        old = batch.old

        loss, diagnostics = grpo_loss(logp, entropy, old, sampled, ref, advantages, weights, cfg)
        # `weights` already take the mean, so we undo DeepSpeed's averaging over ranks and passes.
        self.engine.backward(loss * ranks.count(), scale_wrt_gas=False)

        log.add_tokens(diagnostics, weights > 0, has_reference=batch.ref is not None)
        log.add_gap(old - sampled, fresh & (weights > 0))

    @torch.no_grad()
    def reference_logprobs(self, episodes: Sequence[Episode], cfg: Config) -> Tensor:
        with self.wrapped.disable_adapter() if cfg.lora_rank else nullcontext():
            model = self.reference or self.model  # with LoRA off, the policy is the reference
            return token_logprobs(model, episodes, cfg, with_entropy=False)[0]


def learning_rate(step: int, cfg: Config) -> float:
    warmup = min(1, step / max(1, cfg.warmup_steps))
    decay_start = max(0, cfg.steps - cfg.decay_steps)
    decayed = max(0, step - decay_start) / max(1, cfg.decay_steps)
    return cfg.lr * warmup * (1 - 0.9 * decayed)


# ---- 8. Sync: new weights to the sampler ---------------------------------------------------------
# The sampler and the trainer take turns on one GPU. While we train, vLLM sleeps. If memory is short
# it also gives up its weights and its cache. It samples again only after we copy the policy's in.


def sync(model: Any, sampler: Sampler) -> None:
    """The sampler gets the model's weights. They are sent when it is next asked for a reply."""
    sampler.engine.on_wake = partial(send_weights, model, sampler.llm)


def send_weights(model: Any, llm: Any) -> None:
    """`plain_weights` merges any adapters into copies."""
    llm.wake_up(tags=["weights"])
    llm.collective_rpc("reload_weights", kwargs={"weights_iterator": plain_weights(model)})
    engine.finish_reload(llm, plain_weights(model))  # and check that they arrived
    llm.wake_up(tags=["kv_cache"])
    if not llm.reset_prefix_cache():  # what the old weights computed must not be reused
        raise RuntimeError("The sync failed: vLLM did not clear its prefix cache.")


# ---- 9. The queue: sampling ahead ----------------------------------------------------------------
# You may skip this section. With the defaults, `next_groups` samples P groups and returns them.
#
# But on a GPU, a pass through the model costs about the same for 8 replies as for 128. So sampling
# K steps' problems at once costs little more than sampling one's. The price is that later steps
# train off-policy, on *stale* episodes about K steps old at most, which is what the ratio is for.
# The queue also lets a step draw more groups in place of tied ones (DAPO's *dynamic sampling*).

MOST_DRAWS = 8  # a step takes no more than this many times P groups


@dataclass
class Queue:
    groups: list[Group] = field(default_factory=list)  # sampled, and waiting for a step
    sampled_at: int = 0  # the step that sampled them
    draws: int = 0  # how many times P problems have been drawn

    def fill(self, step: int, sampler: Sampler, data: Problems, cfg: Config) -> None:
        """Sample the next K times P problems."""
        label, problems = f"step {self.draws + 1}", []
        for _ in range(cfg.steps_per_sample):
            self.draws += 1
            problems += data.draw(self.draws, step)
        self.groups, self.sampled_at = sampler.sample(problems, cfg, label), step

    def take(self, step: int) -> Group:
        group = self.groups.pop(0)
        for episode in group:
            episode.age = step - self.sampled_at
        return group


def next_groups(
    step: int, state: "TrainState", sampler: Sampler, data: Problems, cfg: Config
) -> list[Group]:
    """A step's P groups. With `--tied resample`, as many more as there are ties among them."""
    P, groups, found = cfg.prompts_per_step, list[Group](), 0  # `found` omits the replaced ties
    while found < P and len(groups) < MOST_DRAWS * P:
        if not state.queue.groups:
            state.queue.fill(step, sampler, data, cfg)
        groups.append(state.queue.take(step))
        if cfg.tied == "resample":
            assign_advantages(groups[-1:], cfg)  # only to see whether it is tied
            if is_tied(groups[-1]):
                continue
        found += 1
    if found < P:
        say(f"Step {step} trains on {found} of {P} groups: the others were tied.")
    return groups


# ---- 10. The loop --------------------------------------------------------------------------------


@dataclass
class TrainState:
    """What one step hands to the next. Every checkpoint holds it, so put your own here too.

    A field takes plain values, tensors, episodes, or one object with `state_dict`. It is copied at
    `end_step`, but a module over 16 MiB is not: like the policy, it may change only in the update.
    """

    queue: Queue


def main(argv: Sequence[str] | None = None) -> None:
    with exits.clean_exit():
        run(settings.parse(Config, argv))


def run(cfg: Config) -> None:
    """Set everything up, and `train`. Whatever can be refused is refused before weights load."""
    start = Start(cfg, script=Path(__file__))  # is --out new, or a run that we may resume?
    task = Task(cfg.task, cfg.task_args, cfg.max_turns, cfg.reward_timeout)
    model_types.check_type(cfg.model)
    chat = Chat(models.tokenizer(cfg.model), cfg.thinking, start.began)
    data = start.read_data(task, chat)
    if cfg.dry_run:
        return dry_run.describe(cfg, chat, data)
    tracker = tracking.tracker(cfg)

    device = process.start()
    sampler = Sampler(task, chat, vllm_settings(cfg, device) | memory.vllm_limits(cfg, device))
    with engine.guard(sampler.engine):  # a first sleep and sync must not change vLLM's outputs
        sampler.engine.sleep()
        trainer = Trainer(cfg, device)
        check_tree(trainer.model, data.example, cfg)
        sync(trainer.model, sampler)

    # Problems, seeds and the learning rate all follow from counts, and the reference is the start
    # model. So a checkpoint needs only the weights, the optimizer's state and this.
    state = TrainState(Queue())
    sampler.engine.sleep()
    folder = start.restore(trainer, state)  # from the newest checkpoint, if there is one
    sampler.engine.follow(trainer.engine, partial(memory.can_stay_awake, cfg, trainer.engine))
    sync(trainer.model, sampler)  # `follow` makes it an error to sample without one after an update

    # If the run stops in here, `folder` saves the last finished step, unless its weights are gone.
    with start, Progress(folder.path, folder.step, cfg.steps, tracker) as progress, folder:
        if cfg.curriculum:  # how often does the start model solve each problem, in 8 tries?
            tries = partial(sampler.sample, cfg=replace(cfg, group_size=8))
            data.follow_curriculum(start.pass_rates(lambda: data.pass_rates(tries)))
        report = Report(folder.path, sampler, cfg.log_groups, progress.show)
        train(cfg, data, sampler, trainer, state, folder, report)

        folder.finish()  # saves the last step, also after a `break`
        if cfg.eval_every:
            sync(trainer.model, sampler)
            evaluate(folder, sampler, data, report, cfg)
        card.publish(cfg, task, chat, data.eval_sets, folder.step)  # and make that step model/


def evaluate(
    folder: RunFolder, sampler: Sampler, data: Problems, report: Report, cfg: Config
) -> dict[str, float]:
    """Score the last finished step on problems that training never sees, with fixed seeds."""
    scores = report.scores(folder.step)  # a resume may find them in the log
    if not scores:
        tries = sampler.task.eval_samples(cfg.eval_samples, cfg.group_size)
        exam = replace(cfg, group_size=tries, temperature=cfg.eval_temperature)
        sets = data.eval_sets.items()
        problems = [problem for _, some in sets for problem in some]
        labels = [f"{name} {p}" for name, some in sets for p in range(len(some))]
        with timed("eval"):  # all sets in one batch, which waits for a longest reply only once
            groups = sampler.sample(problems, exam, labels, evaluating=True)
        for name, some in sets:  # each takes its own groups from the front
            scores |= eval_metrics(name, [groups.pop(0) for _ in some], cfg.eval_by)
        report.log_scores(folder.step, scores)
    return scores


def train(
    cfg: Config,
    data: Problems,
    sampler: Sampler,
    trainer: Trainer,
    state: TrainState,
    folder: RunFolder,
    report: Report,
) -> None:
    """The pseudocode at the top of this file."""
    for step in range(folder.step + 1, cfg.steps + 1):
        if cfg.eval_every and (step - 1) % cfg.eval_every == 0:
            evaluate(folder, sampler, data, report, cfg)

        groups = next_groups(step, state, sampler, data, cfg)  # G attempts at each of P problems
        assign_advantages(groups, cfg)  # better or worse than the rest?
        assign_weights(groups, cfg)  # how the loss takes its mean

        sampler.engine.sleep()  # hand the GPU to the trainer
        metrics = trainer.update(groups, cfg, learning_rate(step, cfg))  # logp, loss and step
        sync(trainer.model, sampler)  # vLLM will load the new weights when it next samples

        report.log(step, metrics, groups)
        folder.end_step(step, state)  # a checkpoint holds the weights and `state` as they are here


if __name__ == "__main__":
    main()

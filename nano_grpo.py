"""GRPO for language models, from a prompt to updated weights.

Supervised learning shows a model the right answer. Here we only have a function that scores an
answer. So we let the model try each problem several times, and make its better attempts more
likely and its worse ones less. That is Group Relative Policy Optimization (arXiv:2402.03300):

    for step in range(steps):
        losses = []
        for problem in draw(P):
            group = [sample(model, problem) for _ in range(G)]    # G attempts, made by vLLM
            r = [reward(problem, attempt) for attempt in group]   # scored by the task
            advantages = (r - mean(r)) / std(r)                   # better or worse than the rest?
            for attempt, A in zip(group, advantages):
                logp = log_probabilities(model, attempt)          # one for each token it chose
                losses.extend(-(A * logp))
        mean(losses).backward()
        optimizer.step()                                          # DeepSpeed updates the weights
        sync(model)                                               # and vLLM gets a copy

The rest of this file is those lines in that order, each plainly first and then with what a real
run adds. The *policy* is the model in training, the *sampler* is vLLM's copy of it, and the
*reference* is the model we started from. Under torchrun, each GPU's process is a *rank*.

    python nano_grpo.py --task countdown          # one H100
    python nano_grpo.py --recipe countdown-cpu    # two CPU cores
"""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from plumbing import memory, models, moved_name, process, ranks, settings, tree
from plumbing.chat import Chat
from plumbing.data import Data
from plumbing.messages import UserError, say
from plumbing.protocols import Problem
from plumbing.report import Report, eval_metrics, update_metrics
from plumbing.run_folder import RunFolder
from plumbing.tasks import Task, Workers, ask, needs_group

# ---- 1. Config -----------------------------------------------------------------------------------
# Each field is a flag. They are here to look up: the sections below explain their terms.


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
    seed: int = 0  # decides the order of problems, the sampling and LoRA's first weights

    # -- Sample --
    steps: int = 300  # rounds of sampling and training
    prompts_per_step: int = 16  # P, the problems in a step, over all GPUs
    group_size: int = 8  # G, the episodes (attempts) at each problem
    max_turns: int = 1  # the most replies in an episode
    max_tokens: int = 1024  # the most tokens in a reply
    max_prompt_tokens: int = 1024  # problems with a longer first prompt are dropped
    max_model_len: int = 2048  # the most tokens in an episode, prompts included
    temperature: float = 1.0  # higher explores more
    thinking: bool = False  # let a model such as Qwen3 think before it replies
    stop: tuple[str, ...] = ()  # a reply also ends at any of these strings, and keeps it
    steps_per_sample: int = 1  # K: sample this many steps' problems at once, which is faster

    # -- Advantages, and what counts --
    scale_advantages: bool = True  # divide advantages by their group's standard deviation
    average: Literal["token", "episode", "prompt", "constant"] = "token"  # what counts equally
    tied: Literal["skip", "train", "drop", "resample"] = "skip"  # for a group of equal rewards
    mask_truncated: bool = False  # leave out episodes that ran out of tokens
    overlong_tokens: int = 0  # penalize replies that end this near max_tokens, by 0 to 1

    # -- Loss --
    loss: Literal["clip", "cispo"] = "clip"  # how to limit the ratio, once the policy has moved
    updates_per_step: int = 1  # optimizer updates on each step's episodes
    clip_low: float = 0.2  # clip: stop pushing a token down at a ratio of 1 - this
    clip_high: float = 0.2  # clip: stop pushing a token up at a ratio of 1 + this
    cispo_cap: float = 5.0  # cispo: the largest ratio that a token is weighted by
    sampler_cap: float = 3.0  # the largest correction for the sampler's rounding
    kl_coef: float = 0.001  # the pull towards the reference; 0 needs no reference

    # -- Train --
    lr: float = 1e-6  # AdamW's learning rate; LoRA and very small models want about 1e-5
    warmup_steps: int = 0  # the learning rate rises linearly over this many first steps
    decay_steps: int = 0  # the learning rate falls to a tenth over this many last steps
    betas: tuple[float, float] = (0.9, 0.999)  # AdamW's decay rates for its two moments
    adam_eps: float = 1e-8  # AdamW's epsilon
    weight_decay: float = 0.0  # AdamW's weight decay
    max_grad_norm: float = 1.0  # larger gradients are scaled down to this; 0 turns it off
    lora_rank: int = 0  # train LoRA adapters of this width; 0 trains every weight
    lora_alpha: float = 64.0  # adapters are scaled by this over their width

    # -- Precision and memory --
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"  # bfloat16 on a GPU, else float32
    fp32_head: bool = False  # compute logits in float32, so that sampler and policy agree better
    micro_batch_tokens: int = 8192  # tokens in one backward pass; changes memory, not the update
    gradient_checkpointing: bool = True  # recompute activations: much less memory, a third slower
    gpu_gib: float | None = None  # the GPU memory to plan for; by default the card's

    # -- Evaluation and the run's folder --
    out: str = ""  # the run's folder; by default runs/<recipe>
    holdout: int | None = None  # problems kept for evaluation; by default a tenth, at most 100
    eval_data: tuple[str, ...] = ()  # more sets to evaluate on
    eval_limit: int = 0  # the most problems used from each of those; 0 is all
    eval_by: tuple[str, ...] = ()  # also log evaluations by each value of these columns
    eval_every: int = 25  # steps between evaluations; 0 turns them off
    eval_temperature: float = 1.0  # 0 is greedy
    save_every: int = 50  # steps between checkpoints; the last step is always saved
    log_groups: int = 2  # the groups of each step that are written to episodes.jsonl
    reward_timeout: float = 120.0  # seconds until a task that does not return stops the run
    wandb: str = ""  # also log to this Weights & Biases project
    resume: bool = False  # continue from the newest checkpoint in --out, if there is one
    dry_run: bool = False  # show the settings, a prompt and the memory needed; load no weights


# ---- 2. Sample: problems to episodes -------------------------------------------------------------
# One attempt at a problem is an *episode* (elsewhere a rollout or completion): a prompt and the
# model's *reply*, or several of each in turn. The G episodes of one problem are a *group*.
#
# A task is two functions. build_prompt(problem, replies) gives the next chat messages, or [] to end
# the episode, and reward(problem, replies) scores it. `ask` calls either, adding the `episode` or
# its `group` if the function names them. `Chat` turns messages into tokens.


@dataclass
class Episode:
    """One attempt at a problem. It starts as a prompt, and each part of the step adds to it."""

    problem: Problem
    tokens: list[int] = field(default_factory=list)  # prompts and replies, in order
    mask: list[bool] = field(default_factory=list)  # per token: did the model choose it?
    logprobs: list[float] = field(default_factory=list)  # per token: the sampler's, or 0
    prefill: str = ""  # text, such as "<think>", with which the prompt starts the next reply
    replies: list[str] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)  # per reply: its tokens
    truncated: bool = False  # did it run out of tokens?
    parts: dict[str, float] = field(default_factory=dict)  # what the task's reward returned
    reward: float = 0.0
    advantage: float = 0.0  # how much better than its group it did (section 3)
    weight: float = 0.0  # how much each of its chosen tokens counts in the loss (section 4)
    age: int = 0  # the steps from its sampling to its use (section 9)
    evaluating: bool = False  # is it played for a score, and not to learn from?
    state: dict[str, Any] = field(default_factory=dict)  # the task's own, such as a game's board

    def extend(self, tokens: Sequence[int], logprobs: Sequence[float] | None = None) -> None:
        """Append a prompt or, with its log-probabilities, a reply."""
        self.tokens += tokens
        self.mask += [logprobs is not None] * len(tokens)
        self.logprobs += logprobs or [0.0] * len(tokens)


Group = list[Episode]


def vllm_settings(cfg: Config, device: torch.device, training: bool = True) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    dtype = memory.dtype_name(cfg, on_gpu)
    return process.vllm_device_settings(on_gpu) | {
        "model": models.model_folder(cfg.model, dtype),
        "dtype": dtype,
        "hf_overrides": {"head_dtype": "float32"} if cfg.fp32_head else {},
        "distributed_executor_backend": "external_launcher",  # in this process, one per rank
        "generation_config": "vllm",  # ignore the top-k and penalties that a model ships with
        "logprobs_mode": "processed_logprobs",  # after the temperature, as the policy's are
        "enable_prefix_caching": True,  # a group computes its prompt once
        "max_model_len": cfg.max_model_len,
        "max_num_seqs": memory.episodes_per_rank(cfg),
        "kv_cache_memory_bytes": memory.cache_bytes(cfg, on_gpu, training),
        **models.vllm_needs(cfg.model, dtype),
    }


class Sampler:
    """Plays episodes of a task with vLLM."""

    def __init__(self, task: Task, chat: Chat, engine_settings: dict[str, Any]) -> None:
        from vllm import LLM

        self.task, self.chat = task, chat
        self.passes = 0  # counts vLLM's passes through the model, for the log
        with process.starting_vllm():
            self.llm = LLM(**engine_settings)

    def sample(
        self, problems: Sequence[Problem], cfg: Config, label: str, top_p: float = 1.0
    ) -> list[Group]:
        """Ask for G replies to each problem, run vLLM until every episode ends, and grade them."""
        server = self.llm.llm_engine
        if server.is_sleeping():
            raise RuntimeError("The sampler is asleep and has no weights: sync before sampling.")
        playing: dict[str, Episode] = {}

        def request_reply(name: str) -> None:
            # Each reply has a seed of its own, made from a `label` such as "step 3".
            episode = playing[name]
            rng = random.Random(f"{cfg.seed} {label} {name} {len(episode.replies)}")
            params = self.params(cfg, rng.getrandbits(63), top_p)
            server.add_request(name, {"prompt_token_ids": list(episode.tokens)}, params)

        groups, passes = {}, 0
        with Workers(len(ranks.share(problems)) * cfg.group_size) as workers:
            for p in ranks.share(range(len(problems))):  # each rank plays its share
                groups[p] = self.start_group(problems[p], cfg.group_size)
                names = [f"{p}.{g}" for g in range(cfg.group_size)]
                for name, episode in zip(names, groups[p]):
                    playing[name] = episode
                    request_reply(name)
                if needs_group(self.task):  # then grade once the whole group has ended
                    workers.after(names, [partial(self.grade, e, groups[p]) for e in groups[p]])

            # Each server.step() adds a token to every unfinished reply. A finished one goes to a
            # thread at once, so neither grading nor the next turn waits for the slowest reply.
            while server.has_unfinished_requests() or workers.busy:
                if server.has_unfinished_requests():
                    passes += 1
                    for output in server.step():
                        name = output.request_id
                        workers.submit(name, self.end_turn, playing[name], output.outputs[0], cfg)
                for name in workers.continuing(wait=not server.has_unfinished_requests()):
                    request_reply(name)  # `end_turn` has given this episode another prompt

        for episode in playing.values():
            episode.state = {}  # it may hold what cannot be sent to another rank, or saved
        self.passes += max(ranks.gather(passes))
        groups = {p: group for share in ranks.gather(groups) for p, group in share.items()}
        return [groups[p] for p in range(len(problems))]

    def start_group(self, problem: Problem, size: int) -> Group:
        """Episodes that share a first prompt, each with its own copy of the task's state."""
        first = Episode(problem)
        prompt, prefill = self.chat.prompt(ask(self.task.build_prompt, first))
        group = [Episode(problem, prefill=prefill) for _ in range(size)]
        for episode in group:
            episode.state = deepcopy(first.state)
            episode.extend(prompt)
        return group

    def params(self, cfg: Config, seed: int, top_p: float) -> Any:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        return SamplingParams(
            temperature=cfg.temperature,
            top_p=top_p,  # 1 in training: the loss assumes that any token could have been chosen
            max_tokens=cfg.max_tokens,
            stop_token_ids=self.chat.stop_tokens,  # besides the model's own EOS tokens
            seed=seed,
            logprobs=0,  # only the chosen token's
            flat_logprobs=True,
            stop=list(cfg.stop),
            detokenize=bool(cfg.stop),  # vLLM needs the text only to find a stop string
            skip_special_tokens=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )

    def end_turn(self, episode: Episode, reply: Any, cfg: Config) -> bool:
        """Record a reply. Then add the next prompt and return True, or grade and return False."""
        # We keep the very tokens that were sampled: their text may encode to different ones.
        episode.extend(reply.token_ids, reply.logprobs.logprobs)
        episode.lengths.append(len(reply.token_ids))
        episode.truncated = reply.finish_reason == "length"
        episode.replies.append(episode.prefill + self.chat.text_of(reply))

        may_go_on = not episode.truncated and len(episode.replies) < cfg.max_turns
        if may_go_on and (messages := ask(self.task.build_prompt, episode)):
            prompt, episode.prefill = self.chat.prompt(messages, first=False)
            if prompt[0] == episode.tokens[-1] and prompt[0] in self.chat.stop_tokens:
                prompt = prompt[1:]  # the model has written the end-of-turn token itself
            if len(episode.tokens) + len(prompt) < cfg.max_model_len:
                episode.extend(prompt)
                return True
            episode.truncated = True

        if not needs_group(self.task):
            self.grade(episode)
        return False

    def grade(self, episode: Episode, group: Group | None = None) -> None:
        # The reward is the sum of its named parts. One named like "_turns" is only logged.
        episode.parts = ask(self.task.reward, episode, group)
        episode.reward = sum(value for part, value in episode.parts.items() if part[0] != "_")


# ---- 3. Advantages: which episodes were better ---------------------------------------------------
# A reward of 1 is news on a hard problem and routine on an easy one. PPO, GRPO's predecessor,
# trains a second network to tell which. GRPO asks the other attempts at the same problem:
#
#     A = (r - mean(r)) / std(r)        [1, 0, 0, 0] -> [1.73, -0.58, -0.58, -0.58]


def group_advantages(rewards: Tensor, kept: Tensor, scale: bool) -> Tensor:
    """(P, G) rewards -> (P, G) advantages. An episode that is not `kept` takes no part."""
    advantages = torch.zeros_like(rewards)
    for p in range(len(rewards)):
        r = rewards[p, kept[p]]
        # Equal rewards say nothing about which episode was better: the group is *tied*, and A is
        # 0. We test for that, since dividing by a std near 0 would magnify rounding errors.
        if len(r) and r.max() - r.min() >= 1e-12:
            # Scaling inflates a near tie's differences, so Dr. GRPO (arXiv:2503.20783) omits it.
            std = r.std(correction=0) + 1e-8 if scale else 1.0
            advantages[p, kept[p]] = (r - r.mean()) / std
    return advantages


def table(groups: Sequence[Group], value: Callable[[Episode], float]) -> Tensor:
    """One number from each episode. -> (P, G)."""
    rows = [[value(episode) for episode in group] for group in groups]
    return torch.tensor(rows or [[]], dtype=torch.float64)


def assign_advantages(groups: Sequence[Group], cfg: Config) -> None:
    rewards = table(groups, lambda e: e.reward)
    if cfg.overlong_tokens:  # a penalty that grows near the cap teaches the model to end in time
        excess = table(groups, lambda e: max(e.lengths)) - (cfg.max_tokens - cfg.overlong_tokens)
        rewards = rewards - (excess / cfg.overlong_tokens).clamp(0, 1)
    kept = table(groups, lambda e: is_kept(e, cfg)).bool()
    for group, advantages in zip(groups, group_advantages(rewards, kept, cfg.scale_advantages)):
        for episode, advantage in zip(group, advantages.tolist()):
            episode.advantage = advantage


def is_kept(episode: Episode, cfg: Config) -> bool:
    """An episode that was cut off may have been on its way to the answer, so we may ignore it."""
    return not (episode.truncated and cfg.mask_truncated)


def is_tied(group: Group) -> bool:
    return not any(np.any(episode.advantage) for episode in group)  # a fork may give A per token


# ---- 4. Loss weights: what counts, and how much --------------------------------------------------
# We take the loss's mean as a weighted sum:  loss = sum(weight * a token's loss).  So one number
# says whether a token counts, and how much. It is 0 for a token that the model did not choose, and
# for an episode that we leave out. The others share the step: plainly, weight = 1 / their number.
#
# With the weights fixed for the whole step, we can compute that sum in pieces (*micro-batches*),
# on many ranks, and get the same gradient.


def loss_weights(lengths: Tensor, cfg: Config) -> Tensor:
    """(P, G) numbers of tokens that count -> (P, G), the weight of each of those tokens."""
    counts = lengths > 0
    if cfg.average == "token":  # every token counts the same (DAPO, arXiv:2503.14476)
        divisor = lengths.sum()
    elif cfg.average == "episode":  # every episode does, so a long one's tokens count less (GRPO)
        divisor = lengths * counts.sum()
    elif cfg.average == "prompt":  # every group does (ScaleRL, arXiv:2510.13786)
        divisor = lengths.sum(dim=1, keepdim=True) * counts.any(dim=1).sum()
    else:  # a divisor that the model's replies cannot move (Dr. GRPO)
        divisor = torch.tensor(lengths.numel() * cfg.max_turns * cfg.max_tokens)
    return counts.double() / divisor.clamp(min=1)


def assign_weights(groups: Sequence[Group], cfg: Config) -> None:
    lengths = table(groups, lambda e: sum(e.lengths) if is_kept(e, cfg) else 0)
    if cfg.tied == "drop":  # tied groups have nothing to teach, and would only dilute the mean
        lengths[[is_tied(group) for group in groups]] = 0
    for group, weights in zip(groups, loss_weights(lengths, cfg)):
        for episode, weight in zip(group, weights.tolist()):
            episode.weight = weight


# ---- 5. Log-probabilities ------------------------------------------------------------------------
# To make a token more likely we need its log-probability again, this time with a gradient.
#
# Shapes: E episodes, T positions, N tokens that the model chose, V tokens in the vocabulary.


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


def padded_logprobs(model: Any, episodes: Sequence[Episode], mask: Tensor, cfg: Config) -> Tensor:
    """`read_logits` at the N tokens that the model chose, which are those in `mask`, (E, T)."""
    tokens = padded([e.tokens for e in episodes], model.device, int)  # (E, T)
    logits = model(tokens, use_cache=False).logits  # (E, T, V); no real token sees the padding
    predicts_chosen = mask.roll(-1, dims=1)  # the logits at t predict the token at t + 1
    return read_logits(logits[predicts_chosen], tokens[mask], cfg.temperature)


def token_logprobs(
    model: Any, episodes: Sequence[Episode], cfg: Config, with_entropy: bool = True
) -> tuple[Tensor, ...]:
    """Log-probabilities and entropies at the tokens that the model chose, else 0. Each (E, T)."""
    mask = padded([e.mask for e in episodes], model.device, bool)
    if models.tree_serves(model.config):  # the same numbers, faster: shared prompts are run once
        values = tree.logprobs(model, episodes, cfg, read_logits, with_entropy)
    else:
        values = padded_logprobs(model, episodes, mask, cfg)
    zeros = torch.zeros(*mask.shape, 2, device=model.device)
    return zeros.index_put((mask,), values).unbind(dim=-1)


# ---- 6. Loss -------------------------------------------------------------------------------------
# At heart, a token's loss is
#
#     -(A * logp)
#
# Descending its gradient raises the log-probability of each token of an episode with A > 0, and
# lowers it where A < 0. That is the *policy gradient*. `grpo_loss` refines it in three ways.
# With one update on new episodes, an exact sampler and no KL term, its gradient is the same.


def grpo_loss(
    logp: Tensor,  # (E, T) the policy's log-probability of each token; has a gradient
    entropy: Tensor,  # (E, T) the policy's entropy there; has a gradient, for you to use
    old: Tensor,  # (E, T) logp before this step's updates
    sampled: Tensor,  # (E, T) logp as vLLM recorded it while sampling
    ref: Tensor,  # (E, T) the reference's log-probability
    advantages: Tensor,  # (E, 1)
    weights: Tensor,  # (E, T) how much each token counts; 0 for prompts and padding
    cfg: Config,
) -> tuple[Tensor, dict[str, Tensor]]:
    """A micro-batch's part of the loss, and sums that the log divides by their `tokens`."""
    # Zero what does not count before any exp: an overflow times a weight of 0 would be NaN.
    mask = weights > 0
    logp, old, sampled, ref = (x.masked_fill(~mask, 0.0) for x in (logp, old, sampled, ref))

    # 1. The policy may have been updated since it sampled these episodes. So we weight a token by
    # how much more likely it has become, and maximize  A * ratio  in place of  A * logp:
    #
    #     ratio = p / p_old = exp(logp - old),   so that   grad(ratio) = ratio * grad(logp)
    #
    # Before any update `old` is logp detached: the ratio is 1, and its gradient is grad(logp).
    # The ratio can only be trusted near 1, and each loss limits it in its own way.
    ratio = (logp - old).exp()
    if cfg.loss == "clip":  # PPO: a token that has moved far enough gets no more gradient
        #     objective = min(ratio * A, clip(ratio, 1 - low, 1 + high) * A)   caps gains only
        clipped = ratio.clamp(1 - cfg.clip_low, 1 + cfg.clip_high)
        objective = torch.minimum(ratio * advantages, clipped * advantages)
        limited = clipped * advantages < ratio * advantages  # for the log
    else:  # CISPO (arXiv:2506.13585): every token keeps its gradient, with a capped weight
        objective = ratio.detach().clamp(max=cfg.cispo_cap) * advantages * logp
        limited = ratio > cfg.cispo_cap

    # 2. vLLM's kernels round differently, so the episodes come from a slightly different policy
    # even before any update. The same kind of ratio, p_old / p_sampler, corrects for it.
    objective = objective * (old - sampled).exp().clamp(max=cfg.sampler_cap)

    # 3. A policy that chases only reward can drift into text that pleases the grader and nobody
    # else. So we penalize how far its probabilities have moved from the reference's. That is the
    # KL divergence, which we estimate at each token as
    #
    #     kl = exp(d) - d - 1,   d = ref - logp        (never negative, and 0 where they agree)
    d = (ref - logp).clamp(max=10)  # past that, no gradient: one exp(d) would swamp all others
    kl = d.exp() - d - 1

    # The optimizer minimizes, so the objective enters with a minus, and `weights` take the mean.
    loss = (weights * (cfg.kl_coef * kl - objective)).sum()

    sums = {"tokens": mask, "kl": kl, "clip_frac": limited, "logprob_gap": (old - sampled).abs()}
    return loss, {name: value.detach().sum() for name, value in sums.items()}


# ---- 7. Train: episodes to new weights -----------------------------------------------------------


def load_model(cfg: Config, device: torch.device) -> Any:
    """The start model. It stays in eval mode: dropout would make logp differ from the sampler's."""
    from transformers import AutoModelForCausalLM

    dtype = memory.dtype_name(cfg, device.type == "cuda")
    folder = models.model_folder(cfg.model, dtype)
    model: Any = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation=tree.attention(folder)
    )
    model.name_or_path = cfg.model  # what an adapter records as its base
    return model.to(device)


def deepspeed_settings(cfg: Config, device: torch.device) -> dict[str, Any]:
    """ZeRO-2: each rank holds the whole model, and a share of the gradient and of Adam's state."""
    return {
        "zero_optimization": {
            "stage": 2,
            "reduce_bucket_size": memory.BUCKET[device.type],
            "reduce_scatter": False,  # the same exchange, without two more copies of the gradient
        },
        # bfloat16 has 8 bits of precision, too few to add small things to large ones. So
        # micro-batches are summed in float32, and Adam updates a float32 copy of the weights.
        "bf16": {"enabled": memory.dtype_name(cfg, device.type == "cuda") == "bfloat16"},
        "data_types": {"grad_accum_dtype": "fp32"},
        "gradient_clipping": cfg.max_grad_norm,
        "managed_gradient_accumulation": False,  # any number of backward passes, then an update
        **process.DEEPSPEED_REQUIRES,
    }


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

        trained = [weight for weight in self.wrapped.parameters() if weight.requires_grad]
        adam = torch.optim.AdamW(
            trained, cfg.lr, cfg.betas, cfg.adam_eps, cfg.weight_decay, fused=True
        )
        self.engine, *_ = deepspeed.initialize(
            model=self.wrapped, optimizer=adam, config=deepspeed_settings(cfg, device)
        )

    @torch.no_grad()
    def reference_logprobs(self, episodes: Sequence[Episode], cfg: Config) -> Tensor:
        with self.wrapped.disable_adapter() if cfg.lora_rank else nullcontext():
            model = self.reference or self.model  # with LoRA off, the policy is the reference
            return token_logprobs(model, episodes, cfg, with_entropy=False)[0]

    def backward(self, batch: Sequence[Episode], fixed: dict[str, Tensor], cfg: Config) -> Any:
        """Add a micro-batch's gradient to the engine's. Returns the loss's sums for the log."""
        # `fixed` carries this micro-batch's `old` and `ref` from a step's first update to the rest.
        if cfg.kl_coef and "ref" not in fixed:
            fixed["ref"] = self.reference_logprobs(batch, cfg)
        logp, entropy = token_logprobs(self.model, batch, cfg)
        sampled = padded([e.logprobs for e in batch], logp.device)  # (E, T)
        # A fresh episode's `old` is the first update's logp. An episode from an earlier step came
        # from weights that we no longer have, so we take the sampler's word for it.
        fresh = padded([[e.age == 0] for e in batch], logp.device, bool)  # (E, 1)
        old = fixed.setdefault("old", torch.where(fresh, logp.detach(), sampled))
        ref = fixed.get("ref", logp.detach())  # with no reference, the KL is 0
        advantages = padded([[e.advantage] for e in batch], logp.device)  # (E, 1)
        weights = padded([e.weight * np.array(e.mask) for e in batch], logp.device)  # (E, T)

        loss, sums = grpo_loss(logp, entropy, old, sampled, ref, advantages, weights, cfg)
        # `weights` already take the mean, so we undo DeepSpeed's averaging over ranks and passes.
        self.engine.backward(loss * ranks.count(), scale_wrt_gas=False)
        return sums | {"fresh_tokens": (fresh & (weights > 0)).sum()}  # the gap's divisor

    def update(self, groups: Sequence[Group], cfg: Config, lr: float) -> dict[str, float]:
        """Learn from one step's groups. Every rank is given them all, and takes a share."""
        # With no KL, a tied group has no gradient. "skip" saves its work, and the update is the
        # same. If you add a loss term that should reach it, such as entropy, use --tied train.
        if cfg.tied == "skip" and not cfg.kl_coef:
            groups = [group for group in groups if not is_tied(group)]
        episodes = [e for group in ranks.share(groups) for e in group if e.weight]
        shared = models.tree_serves(self.model.config)  # is a group's prompt run only once?
        batches = tree.micro_batches(episodes, cfg.micro_batch_tokens, shared)
        # Ranks exchange gradients in every backward pass, so one with less to do adds blank passes.
        blank = Episode({}, tokens=[0, 0], mask=[False, True], logprobs=[0.0, 0.0])
        batches += [tree.MicroBatch([blank])] * (max(ranks.gather(len(batches))) - len(batches))

        self.engine.optimizer.param_groups[0]["lr"] = lr
        fixed: list[dict[str, Tensor]] = [{} for _ in batches]
        totals, norms = Counter[str](), []
        # With nothing to learn on any rank we make no update: Adam's momentum would move weights.
        for _ in range(cfg.updates_per_step if batches else 0):
            sums = [self.backward(batch, fixed[i], cfg) for i, batch in enumerate(batches)]
            totals.update(ranks.total(sums))
            check_gap(totals["logprob_gap"] / max(1, totals["fresh_tokens"]))
            self.engine.step()  # changes nothing if the gradient is not finite
            norms.append(float(self.engine.get_global_grad_norm()))
        return {"lr": lr, **update_metrics(totals, norms)}


def check_gap(gap: float) -> None:
    """Rounding alone gives the sampler's logp a gap of up to 0.04. Five times that is a fault."""
    if gap > 0.2:
        raise UserError(
            f"The sampler's log-probabilities are {gap:.2f} from the policy's on average, so they "
            "are not the same model. Check any edit to the sync or the log-probabilities."
        )


def learning_rate(step: int, cfg: Config) -> float:
    warmup = min(1, step / max(1, cfg.warmup_steps))
    decayed = max(0, step - max(0, cfg.steps - cfg.decay_steps)) / max(1, cfg.decay_steps)
    return cfg.lr * warmup * (1 - 0.9 * decayed)


# ---- 8. Sync: new weights to the sampler ---------------------------------------------------------
# The sampler and the trainer take turns on one GPU. While we train, vLLM sleeps, giving up its
# weights and its cache. It wakes with empty tensors, and we fill them from the policy's.


@torch.no_grad()
def plain_weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    """The model's weights under their usual names, with any adapters merged into copies."""
    models.check_adapters(model)
    noise = torch.Generator(model.device).manual_seed(0)
    for name, weight in model.named_parameters():
        if name.endswith(".base_layer.weight"):
            layer = model.get_submodule(name.removesuffix(".base_layer.weight"))
            A, B = layer.lora_A.default.weight.float(), layer.lora_B.default.weight.float()
            change = layer.scaling["default"] * B @ A
            merged = weight.float() + (change.T if layer.fan_in_fan_out else change)
            # Rounding to the nearest bfloat16 would erase a young adapter. Rounding up or down at
            # random keeps it on average.
            weight = models.rounded(merged, weight.dtype, noise)
        if ".lora_" not in name:
            yield name.replace(".base_layer", ""), weight.detach()


def sync(model: Any, llm: Any) -> None:
    """Wake a sleeping vLLM with the model's weights, and check that they arrived."""

    def finish(served: Any) -> list[bool]:
        process.repack_head(served)
        # vLLM fuses and repacks some tensors. The others must equal ours, bit for bit.
        theirs = dict(served.named_parameters())
        pairs = ((ours, theirs[name]) for name, ours in plain_weights(model) if name in theirs)
        return [torch.equal(ours, copy) for ours, copy in pairs if ours.shape == copy.shape]

    llm.wake_up(tags=["weights"])
    llm.collective_rpc("reload_weights", kwargs={"weights_iterator": plain_weights(model)})
    (arrived,) = llm.apply_model(finish)
    if not arrived or not all(arrived):
        raise RuntimeError("The sync failed: the sampler's weights are not the policy's.")
    llm.wake_up(tags=["kv_cache"])
    if not llm.reset_prefix_cache():  # what the old weights computed must not be reused
        raise RuntimeError("The sync failed: vLLM did not clear its prefix cache.")


@contextmanager
def guard(llm: Any) -> Iterator[None]:
    """Around a sleep and a sync of the weights that vLLM has, its outputs must stay the same."""
    before = models.probe(llm)
    yield
    gap = np.abs(np.subtract(models.probe(llm), before)).mean()
    if not gap < (0.02 if process.has_gpu() else 1e-3):
        raise UserError(f"A sync corrupts this model in vLLM, by {gap:.3f}. See docs/models.md.")


# ---- 9. The queue: sampling ahead ----------------------------------------------------------------
# On a GPU, a pass through the model costs about the same for 8 replies as for 128, and sampling
# lasts until the longest reply ends. So sampling K steps' problems at once costs little more than
# sampling one's. The price is that later steps train on *stale* episodes, from a policy up to K - 1
# steps old, which is what the loss's ratio is for.
#
# The queue also lets a step pass over tied groups, and take others (DAPO's *dynamic sampling*).

MOST_DRAWS = 8  # a step looks at no more than this many times P groups


@dataclass
class Queue:
    groups: list[Group] = field(default_factory=list)  # sampled, and not yet looked at
    sampled_at: int = 0  # the step that sampled them
    draws: int = 0  # how many times P problems have been drawn

    def take(
        self, step: int, sample: Callable[[range], list[Group]], cfg: Config
    ) -> tuple[list[Group], list[Group]]:
        """The P groups that this step trains on, and all those that it looked at."""
        P, K = cfg.prompts_per_step, cfg.steps_per_sample
        taken, seen = list[Group](), list[Group]()
        while len(taken) < P:
            if len(seen) == MOST_DRAWS * P:
                say(f"Step {step} trains on {len(taken)} of {P} groups: too many others were tied.")
                break
            if not self.groups:
                self.groups = sample(range(self.draws + 1, self.draws + 1 + K))
                self.sampled_at, self.draws = step, self.draws + K
                assign_advantages(self.groups, cfg)
            group, *self.groups = self.groups
            for episode in group:
                episode.age = step - self.sampled_at
            seen.append(group)
            if cfg.tied != "resample" or not is_tied(group):
                taken.append(group)
        return taken, seen


# ---- 10. Checkpoints -----------------------------------------------------------------------------
# Problems, seeds and the learning rate all follow from counts, and the reference is the start
# model. So the weights, the optimizer's state and the queue are all that a resume needs.


def save(trainer: Trainer, chat: Chat, folder: Path, queue: Queue | None = None) -> None:
    def plain(episode: Episode) -> dict[str, Any]:  # asdict would flatten a problem's objects too
        return {f.name: getattr(episode, f.name) for f in fields(episode)}

    groups = [list(map(plain, group)) for group in queue.groups] if queue else []
    state = {"queue": vars(queue) | {"groups": groups}} if queue else {}
    trainer.engine.save_checkpoint(
        folder, "resume", state, save_latest=False, exclude_frozen_parameters=True
    )
    if ranks.is_first():
        weights = {name: w.to("cpu", copy=True) for name, w in plain_weights(trainer.model)}
        models.save_model(trainer.model, weights, chat.tokenizer, chat.stop_tokens, folder)
        if trainer.wrapped is not trainer.model:
            trainer.wrapped.save_pretrained(folder / "adapter", save_embedding_layers=False)


def restore(trainer: Trainer, folder: Path) -> Queue | None:
    _, state = trainer.engine.load_checkpoint(folder, "resume", load_module_strict=False)
    if saved := state.get("queue"):
        groups = [[Episode(**values) for values in group] for group in saved["groups"]]
        return Queue(groups, saved["sampled_at"], saved["draws"])
    return None


# ---- 11. The loop --------------------------------------------------------------------------------


def evaluate(sampler: Sampler, data: Data, cfg: Config) -> dict[str, float]:
    """One try at each problem that training never sees, with the same seeds every time."""
    once = replace(cfg, group_size=1, temperature=cfg.eval_temperature)
    metrics: dict[str, float] = {}
    for name, problems in data.eval_sets.items():
        metrics |= eval_metrics(name, sampler.sample(problems, once, label=name), cfg.eval_by)
    return metrics


def run(cfg: Config) -> None:
    # Whatever can be refused is refused before any weights load.
    task = Task(cfg)
    models.check_type(cfg.model)
    chat = Chat(models.tokenizer(cfg.model), cfg.thinking)
    data = Data(cfg, task, chat.encode)
    if cfg.dry_run:
        return memory.describe(cfg, chat.tokenizer.decode(data.example), data.train[0])
    folder = RunFolder(cfg, data.fingerprint, sources=[Path(__file__), task.path])

    device = process.start()
    sampler = Sampler(task, chat, vllm_settings(cfg, device))
    with guard(sampler.llm):
        sampler.llm.sleep(level=2)  # level 2: give up the weights as well as the cache
        trainer = Trainer(cfg, device)
        sync(trainer.model, sampler.llm)
    queue = Queue(draws=folder.step)
    if folder.checkpoint:
        sampler.llm.sleep(level=2)
        queue = restore(trainer, folder.checkpoint) or queue
        if folder.changed.keys() & {"group_size", "temperature", "max_tokens", "task_args"}:
            queue.groups = []  # they were sampled by other rules
        sync(trainer.model, sampler.llm)
    folder.open()
    if cfg.curriculum:  # how often does the start model solve each problem, in 8 tries?
        tries = partial(sampler.sample, cfg=replace(cfg, group_size=8))
        data.follow_curriculum(folder.pass_rates(lambda: data.pass_rates(tries)))

    def wake() -> None:
        if sampler.llm.llm_engine.is_sleeping():
            with report.timed("sync"):
                sync(trainer.model, sampler.llm)

    def sample(draws: range) -> list[Group]:  # the queue calls this, in the loop's `step`
        wake()
        problems = [problem for draw in draws for problem in data.draw(draw, step)]
        with report.timed("sample"):
            return sampler.sample(problems, cfg, label=f"step {draws[0]}")

    with Report(cfg, folder, chat.tokenizer.decode) as report:
        if folder.step == 0 and cfg.eval_every:
            report.log(0, evaluate(sampler, data, cfg))
        for step in range(folder.step + 1, cfg.steps + 1):
            sampler.passes = 0
            groups, seen = queue.take(step, sample, cfg)  # may sync and sample; gives advantages
            assign_weights(groups, cfg)
            if not sampler.llm.llm_engine.is_sleeping():
                with report.timed("sync"):
                    sampler.llm.sleep(level=2)  # hand the GPU to the trainer
            with report.timed("train"):
                metrics = trainer.update(groups, cfg, learning_rate(step, cfg))

            metrics["staleness"] = sum(group[0].age for group in groups) / max(1, len(groups))
            metrics |= {"decode_passes": sampler.passes, "sampled_groups": len(seen)}
            try:
                if cfg.eval_every and (step % cfg.eval_every == 0 or step == cfg.steps):
                    wake()
                    with report.timed("eval"):
                        metrics |= evaluate(sampler, data, cfg)
            finally:  # from here until the next update, a fault or a SIGTERM saves this step
                report.log(step, metrics, seen)
                folder.step_done(step, partial(save, trainer, chat, queue=replace(queue)))
            folder.save_if_due()
        folder.finish()


def main(argv: Sequence[str] | None = None) -> None:
    with process.clean_exit():
        run(settings.parse(Config, argv))


def __getattr__(name: str) -> Any:
    """For programs that import this file's earlier names, such as `compare`."""
    return moved_name(name, globals())


if __name__ == "__main__":
    main()

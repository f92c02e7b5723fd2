"""The forks of docs/examples/ that add a module, an optimizer or a memory, and what they need."""

import math
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from helpers import (
    assert_resumes_exactly,
    assign,
    config,
    episode,
    gradient_of_update,
    random_groups,
    relative_gap,
    saved_weights,
    sgd_trainer,
    stock_model,
    untimed_metrics,
    weights_of,
)
from launch import two_ranks
from textbook import textbook_gradient

import nano_grpo as grpo
from checks import rehearse
from plumbing.messages import UserError

REWARDS = [[1, 0, 0, 0.5], [0, 2, 0, 2]]
RUN = ["--kl-coef", 0.05, "--lr", 3e-3, "--eval-every", 0, "--steps", 4]


def fork_config(fork, model, **settings):
    values = vars(config(model)) | settings
    return fork.Config(**values)


def prepared(fork, tiny, device, **settings):
    cfg, groups = fork_config(fork, tiny, **settings), random_groups(tiny, REWARDS)
    fork.assign_advantages(groups, cfg)
    fork.assign_weights(groups, cfg)
    return fork.Trainer(cfg, device), groups, cfg


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("ppo", ["--group-size", 1, "--updates-per-step", 2]),
        ("muon", []),
        ("ema-reference", ["--lora-rank", 4, "--dtype", "bfloat16"]),
        ("replay", []),
        ("offload", []),
    ],
)
def test_a_deep_fork_resumes_exactly_and_exports_a_plain_model(
    forked, letters, tiny, tmp_path, name, flags
):
    forked(name)
    rows = assert_resumes_exactly([*letters, *RUN, *flags], tmp_path)
    assert all(row["grad_norm"] > 0 for row in rows)
    assert saved_weights(tmp_path / "whole/model").keys() == saved_weights(tmp_path / tiny).keys()


# ---- What the script gives them ----


@pytest.mark.parametrize("prefix_tree", [True, False])
def test_the_hidden_states_are_those_that_predict_the_chosen_tokens(tiny, device, prefix_tree):
    cfg = config(tiny, prefix_tree=prefix_tree)
    model, passes = grpo.load_model(cfg, device), []
    model.model.norm.register_forward_hook(lambda *_: passes.append(1))
    episodes = [episode([5, 6], [7, 8]), episode([5, 6], [7]), episode([9], [3, 4, 5])]
    *_, hidden = grpo.token_logprobs(model, episodes, cfg, with_hidden=True)
    expected = []
    for e in episodes:
        states = stock_model(tiny).model(torch.tensor([e.tokens])).last_hidden_state[0]
        expected.append(states[:-1][e.mask[1:]])
    torch.testing.assert_close(hidden, torch.cat(expected))
    assert hidden.requires_grad and len(passes) == 1


def test_the_mask_alone_says_which_tokens_are_trained():
    groups = [[episode(reply=[6] * 5, reward=1), episode(reply=[6] * 3)]]
    groups[0][0].mask[1:3] = [False, False]
    assign(groups, config())
    assert sum(e.weight * sum(e.mask) for e in groups[0]) == pytest.approx(1)


def test_episodes_that_are_off_policy_on_purpose_get_a_ratio_and_pass_the_gap_check(tiny):
    cfg, groups = config(tiny, kl_coef=0.0), random_groups(tiny, REWARDS)
    assign(groups, cfg)
    for e in groups[0] + groups[1]:
        e.logprobs = [logp - 0.3 for logp in e.logprobs]  # as if sampled with a hint
    with pytest.raises(UserError, match=r"episode\.off_policy"):
        sgd_trainer(cfg).update(groups, cfg, lr=0.0)
    for e in groups[0] + groups[1]:
        e.off_policy = True
    metrics = sgd_trainer(cfg).update(groups, cfg, lr=0.0)
    pushed_up = sum(sum(e.mask) for e in groups[0] + groups[1] if e.advantage > 0)
    assert metrics["clip_frac"] == pytest.approx(pushed_up / metrics["trained_tokens"])  # at 1.35


# ---- PPO ----


def test_gae_is_the_discounted_sum_of_deltas(forked):
    episodes = [episode(reply=[6] * 3), episode(reply=[6])]
    episodes[0].advantage, episodes[1].advantage = 1.0, 2.0
    found = forked("ppo").gae(torch.tensor([0.1, 0.4, 0.2, 0.5]), episodes, lam=0.5)
    assert found.tolist() == pytest.approx([0.3 - 0.1 + 0.2, -0.2 + 0.4, 0.8, 1.5])


def test_the_critic_learns_the_reward_at_its_own_scheduled_rate(forked, tiny, device):
    trainer, groups, cfg = prepared(forked("ppo"), tiny, device, lr=1e-9, value_lr=0.04)
    losses = [trainer.update(groups, cfg, lr=0.5e-9)["value_loss"] for _ in range(20)]
    rates = [group["lr"] for group in trainer.engine.optimizer.param_groups]
    assert rates == pytest.approx([0.5e-9, 0.02], rel=1e-6) and losses[-1] < 0.7 * losses[0]


# ---- Muon ----


def test_muons_update_is_orthogonalized_and_grad_norm_is_the_gradients(forked, tiny, device):
    trainer, groups, cfg = prepared(forked("muon"), tiny, device, lr=1e-3, micro_batch_tokens=30)
    before, metrics = weights_of(trainer.model), trainer.update(groups, cfg, cfg.lr)
    gradient = textbook_gradient(stock_model(tiny), stock_model(tiny), groups, cfg.kl_coef)
    norm = math.sqrt(sum(each.square().sum() for each in gradient.values()))
    assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-4)

    name = "model.layers.0.mlp.down_proj.weight"
    step = (before[name] - trainer.model.get_parameter(name)).detach() / (0.2 * 128**0.5 * cfg.lr)
    ours, raw = (torch.linalg.svdvals(matrix)[:16] for matrix in (step, gradient[name]))
    assert 0.6 < ours.min() < ours.max() < 1.3 and raw[0] > 5 * raw[-1]
    assert (step * gradient[name]).sum() > 0
    norms = before["model.norm.weight"] - trainer.model.model.norm.weight
    assert norms.abs().max().item() == pytest.approx(cfg.lr, rel=1e-2)  # AdamW's first step


def test_muons_grad_norm_on_two_ranks_is_that_of_one(forked, letters, tmp_path):
    forked("muon")
    flags = [*letters, *RUN, "--steps", 1]
    assert not any(job.status for job in two_ranks("fork", *flags, "--out", tmp_path / "muon"))
    assert not any(job.status for job in two_ranks("nano_grpo", *flags, "--out", tmp_path / "adam"))
    muon, adam = (untimed_metrics(tmp_path / run)[0]["grad_norm"] for run in ("muon", "adam"))
    assert muon == pytest.approx(adam, rel=1e-4)


# ---- A moving reference, replay and offload ----


def test_the_reference_moves_its_share_of_the_way_to_the_policy(forked, tiny, device):
    fork = forked("ema-reference")
    trainer, groups, cfg = prepared(fork, tiny, device, ref_pull=0.25)
    start = weights_of(trainer.model)
    trainer.update(groups, cfg, lr=1e-2)
    for name, weight in weights_of(trainer.model).items():
        expected = 0.75 * start[name] + 0.25 * weight
        torch.testing.assert_close(trainer.reference.get_parameter(name), expected)
    with pytest.raises(UserError, match="needs a KL term"):
        fork.Trainer(replace(cfg, kl_coef=0.0), device)


def test_replayed_groups_are_weighted_against_the_policy_that_sampled_them(forked, tiny):
    fork, start, policy = forked("replay"), stock_model(tiny), stock_model(tiny)
    cfg = fork_config(fork, tiny, prompts_per_step=2, replay=1.0, replay_steps=1, kl_coef=0.0)
    groups, state = random_groups(tiny, REWARDS), fork.TrainState(fork.Queue())
    assign(groups, cfg)
    trainer = sgd_trainer(cfg)
    trainer.update(fork.with_replay(groups, state, cfg), cfg, lr=0.2)
    policy.load_state_dict(trainer.model.state_dict())

    replayed = fork.with_replay([], state, cfg)
    assert [group[0].age for group in replayed] == [1, 1]
    expected = textbook_gradient(policy, start, replayed, 0.0, old_policy=start)
    assert relative_gap(gradient_of_update(trainer, replayed, cfg)[0], expected) < 1e-5
    assert fork.with_replay([], state, cfg) == []


def test_offload_takes_the_stock_step(forked, tiny, device):
    moved = []
    for script in (forked("offload"), grpo):
        trainer, groups, cfg = prepared(script, tiny, device, micro_batch_tokens=30, adam_eps=1e-3)
        before = weights_of(trainer.model)
        for _ in range(2):
            trainer.update(deepcopy(groups), cfg, lr=1e-4)
        moved.append({name: w - before[name] for name, w in weights_of(trainer.model).items()})
        assert trainer.engine.optimizer.cpu_offload == (script is not grpo)
    assert relative_gap(*moved) < 1e-3


@pytest.mark.parametrize("name", ["ppo", "ema-reference", "offload"])
def test_a_deep_fork_passes_the_rehearsal(forked, tiny, name):
    small = {"max_prompt_tokens": 32, "max_model_len": 64, "micro_batch_tokens": 128}
    fork = forked(name)
    assert rehearse.rehearse(fork, fork_config(fork, tiny, **small))

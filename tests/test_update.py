"""Whole updates through the real DeepSpeed engine."""

import copy

import pytest
import torch
from helpers import (
    assign,
    config,
    disturb,
    episode,
    gradient_of_update,
    random_groups,
    relative_gap,
    resync,
    same_weights,
    sampler_for,
    sgd_trainer,
    stock_model,
    topics,
    weights_of,
)
from textbook import textbook_gradient

import nano_grpo as grpo
from checks.tiny import tiny_model
from plumbing.messages import UserError

REWARDS = [[1, 0, 0, 0.5], [1, 1, 1, 1], [0, 2, 0, 2]]


@pytest.mark.parametrize("budget", [1, 64, 8192])
def test_an_update_on_sampled_episodes_equals_the_textbook_step_however_it_is_cut(tiny, budget):
    cfg = config(tiny, kl_coef=0.3, temperature=0.8, micro_batch_tokens=budget)
    trainer, sampler = sgd_trainer(cfg), sampler_for(cfg)
    disturb(trainer.reference)
    groups = sampler.sample(topics(3), cfg, "any")
    for group, rewards in zip(groups, REWARDS):
        for keep, (e, reward) in enumerate(zip(group, rewards)):
            end = e.mask.index(True) + min(e.lengths[0], 3 + 3 * keep)  # uneven lengths
            e.tokens, e.mask, e.logprobs = e.tokens[:end], e.mask[:end], e.logprobs[:end]
            e.reward, e.lengths = reward, [sum(e.mask)]
    assign(groups, cfg)
    ours, metrics = gradient_of_update(trainer, groups, cfg)

    reference = stock_model(tiny)
    disturb(reference)
    expected = textbook_gradient(stock_model(tiny), reference, groups, 0.3, temperature=0.8)
    print("relative gradient gap", relative_gap(ours, expected))
    assert relative_gap(ours, expected) < 1e-5
    norm = torch.cat([gradient.flatten() for gradient in expected.values()]).norm().item()
    assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-4)
    assert metrics["kl"] > 1e-4


def prepared(folder, rewards=REWARDS, **settings):
    cfg = config(folder, **settings)
    groups = random_groups(folder, rewards)
    assign(groups, cfg)
    return sgd_trainer(cfg), groups, cfg


def test_a_model_that_the_tree_does_not_serve_takes_the_textbook_step(tmp_path):
    folder = tiny_model(tmp_path, "mistral", sliding_window=4)
    trainer, groups, cfg = prepared(folder, micro_batch_tokens=50)
    expected = textbook_gradient(stock_model(folder), stock_model(folder), groups, cfg.kl_coef)
    assert relative_gap(gradient_of_update(trainer, groups, cfg)[0], expected) < 1e-5


def test_skipping_tied_groups_saves_work_and_leaves_the_gradient_as_it_was(tiny):
    skipped, few = gradient_of_update(*prepared(tiny, kl_coef=0.0))
    trained, many = gradient_of_update(*prepared(tiny, kl_coef=0.0, tied="train"))
    assert relative_gap(skipped, trained) < 1e-5
    assert few["trained_tokens"] < many["trained_tokens"]


def test_a_second_update_measures_its_ratio_against_the_policy_that_sampled(tiny):
    trainer, groups, cfg = prepared(tiny, updates_per_step=2, micro_batch_tokens=30, kl_coef=0.1)
    metrics = trainer.update(groups, cfg, lr=0.05)
    policy, start = stock_model(tiny), stock_model(tiny)
    for _ in range(2):
        textbook_gradient(policy, start, groups, 0.1, old_policy=start)
        torch.optim.SGD(policy.parameters(), 0.05).step()
    moves = [
        {name: weight - start.get_parameter(name) for name, weight in weights_of(model).items()}
        for model in (trainer.model, policy)
    ]
    assert metrics["clip_frac"] > 0
    assert relative_gap(*moves) < 1e-3


def test_under_lora_the_reference_is_the_base_and_only_adapters_move(tiny):
    trainer, groups, cfg = prepared(tiny, lora_rank=4, kl_coef=0.1)
    first = trainer.update(groups, cfg, lr=0.001)
    gradient, second = gradient_of_update(trainer, groups, cfg)
    assert first["kl"] == 0 < second["kl"]
    moved = {name for name, values in gradient.items() if values.any()}
    assert moved == {name for name in gradient if ".lora_" in name}
    assert len(moved) == 2 * 7 * 2  # layers x linear projections x (A, B)


@pytest.mark.parametrize("settings", [{"kl_coef": 0.0}, {"mask_truncated": True}])
def test_a_step_with_nothing_to_learn_moves_no_weight_despite_momentum(tiny, device, settings):
    cfg = config(tiny, **settings)
    trainer, groups = grpo.Trainer(cfg, device), random_groups(tiny, REWARDS)
    assign(groups, cfg)
    trainer.update(groups, cfg, lr=1e-3)
    before, groups = weights_of(trainer.model), [[episode(truncated=True) for _ in range(4)]]
    assign(groups, cfg)
    metrics = trainer.update(groups, cfg, lr=1e-3)
    assert same_weights(before, weights_of(trainer.model))
    assert metrics == {
        "lr": 1e-3,
        "staleness": 0,
        "tied_frac": 1,
        "trained_tokens": 0,
        "skipped_updates": 0,
    }


def test_without_a_reference_no_kl_is_logged(tiny):
    trainer, groups, cfg = prepared(tiny, kl_coef=0.0)
    assert {"kl", "clip_frac"} & trainer.update(groups, cfg, lr=0.0).keys() == {"clip_frac"}


def with_diagnostics(monkeypatch, more):
    loss = grpo.grpo_loss

    def forked(logp, entropy, old, sampled, ref, advantages, weights, cfg):
        value, diagnostics = loss(logp, entropy, old, sampled, ref, advantages, weights, cfg)
        return value, diagnostics | more((logp - old).exp(), logp, advantages)

    monkeypatch.setattr(grpo, "grpo_loss", forked)


def test_a_diagnostic_is_masked_and_is_a_mean_or_an_extreme_over_micro_batches(tiny, monkeypatch):
    def more(ratio, logp, advantages):
        return {"ratio": ratio, "logp_max": logp, "logp_min": logp, "size": advantages.abs()}

    with_diagnostics(monkeypatch, more)
    trainer, groups, cfg = prepared(tiny, micro_batch_tokens=30)
    metrics = trainer.update(groups, cfg, lr=0.0)
    episodes = [e for group in groups for e in group]
    chosen = [logp for e in episodes for logp, counts in zip(e.logprobs, e.mask) if counts]
    size = sum(abs(e.advantage) * sum(e.mask) for e in episodes) / len(chosen)
    found = [metrics[key] for key in ("ratio", "logp_max", "logp_min", "size", "trained_tokens")]
    assert found == pytest.approx([1, max(chosen), min(chosen), size, len(chosen)], abs=1e-4)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (lambda ratio, *_: {"most": ratio.max()}, r"most has the shape \(\).*_max"),
        (lambda ratio, *_: {"rows": ratio.mean(dim=1)}, "rows has the shape"),
        (lambda ratio, *_: {"number": 0.5}, "is no tensor"),
        (lambda ratio, *_: {"step": ratio}, "Rename it"),
    ],
)
def test_a_diagnostic_that_cannot_be_masked_is_refused(tiny, monkeypatch, more, message):
    with_diagnostics(monkeypatch, more)
    trainer, groups, cfg = prepared(tiny)
    with pytest.raises(UserError, match=message):
        trainer.update(groups, cfg, lr=0.0)


def test_without_the_prefix_tree_the_padded_pass_takes_the_textbook_step(tiny, monkeypatch):
    monkeypatch.setattr(grpo.tree, "logprobs", None)
    trainer, groups, cfg = prepared(tiny, prefix_tree=False, micro_batch_tokens=50)
    expected = textbook_gradient(stock_model(tiny), stock_model(tiny), groups, cfg.kl_coef)
    assert relative_gap(gradient_of_update(trainer, groups, cfg)[0], expected) < 1e-5


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
def test_a_gradient_that_is_not_finite_is_skipped_and_reported(tiny, dtype, poison):
    trainer, groups, cfg = prepared(tiny, dtype=dtype)
    spoiled = copy.deepcopy(groups)
    spoiled[0][0].advantage = poison
    before = weights_of(trainer.model)
    assert trainer.update(spoiled, cfg, lr=0.1)["skipped_updates"] == 1
    assert same_weights(before, weights_of(trainer.model))
    assert trainer.update(groups, cfg, lr=0.1)["skipped_updates"] == 0
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())


def test_a_sampler_far_from_the_policy_stops_the_run_before_the_update(tiny):
    trainer, groups, cfg = prepared(tiny)
    disturb(trainer.model, size=0.1)
    before = weights_of(trainer.model)
    with pytest.raises(UserError, match="not the same model"):
        trainer.update(groups, cfg, lr=1.0)
    assert same_weights(before, weights_of(trainer.model))


def test_the_bf16_trainer_follows_the_fp32_one(tiny):
    exact, _ = gradient_of_update(*prepared(tiny, micro_batch_tokens=30))
    rounded, metrics = gradient_of_update(*prepared(tiny, micro_batch_tokens=30, dtype="bfloat16"))
    assert next(iter(rounded.values())).dtype == torch.bfloat16
    assert relative_gap(rounded, exact) < 0.03
    assert metrics["logprob_gap"] < 0.01


def test_dropout_is_off(tmp_path, device):
    cfg = config(tiny_model(tmp_path, "mistral", attention_dropout=0.5))
    model, episodes = grpo.Trainer(cfg, device).model, [episode(range(9), range(9))]
    assert torch.equal(*(grpo.token_logprobs(model, episodes, cfg)[0] for _ in range(2)))


@pytest.mark.parametrize(("on", "passes"), [(True, 2), (False, 1)])
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_gradient_checkpointing_runs_attention_twice_per_layer(tiny, on, passes, lora_rank):
    trainer, groups, cfg = prepared(
        tiny, gradient_checkpointing=on, kl_coef=0.0, lora_rank=lora_rank
    )
    calls = []
    trainer.model.model.layers[0].self_attn.register_forward_hook(lambda *_: calls.append(1))
    trainer.update(groups, cfg, lr=0.0)
    assert len(calls) == passes


def test_a_model_learns_from_its_own_samples(tiny, device):
    cfg = config(tiny, group_size=8)
    trainer, sampler, rewards = grpo.Trainer(cfg, device), sampler_for(cfg), []
    for step in range(12):
        groups = sampler.sample(topics(4), cfg, f"step {step}")
        assign(groups, cfg)
        trainer.update(groups, cfg, lr=1e-2)
        resync(trainer.model, sampler)
        rewards.append(sum(e.reward for group in groups for e in group) / 32)
    assert rewards[-1] > rewards[0] + 0.3


# The engine's own arithmetic under our settings, on one weight vector whose gradient we choose.


def engine_with(device, values, lr=1.0, **settings):
    import deepspeed

    layer = torch.nn.Linear(len(values), 1, bias=False)
    layer.weight.data = torch.tensor([values])
    optimizer = torch.optim.SGD(layer.parameters(), lr)
    engine_settings = grpo.deepspeed_settings(config(**settings), device)
    return deepspeed.initialize(model=layer, optimizer=optimizer, config=engine_settings)[0]


def master_after(engine, gradients):
    for gradient in gradients:
        loss = (engine.module.weight.float() * torch.tensor(gradient)).sum()
        engine.backward(loss, scale_wrt_gas=False)
    engine.step()
    return engine.optimizer.single_partition_of_fp32_groups[0].tolist()


def test_the_gradients_of_micro_batches_add_up(device):
    assert master_after(engine_with(device, [0.0, 0.0]), [1.0, 2.0, 4.0]) == [-7, -7]


def test_bf16_gradients_are_summed_in_fp32(device):
    engine = engine_with(device, [0.0, 0.0], dtype="bfloat16")
    assert master_after(engine, [1.0] + [2**-9] * 256) == [-1.5, -1.5]


@pytest.mark.parametrize(("limit", "expected"), [(1.0, [-0.6, -0.8]), (0.0, [-3, -4])])
def test_gradient_clipping_is_as_asked_and_0_turns_it_off(device, limit, expected):
    engine = engine_with(device, [0.0, 0.0], max_grad_norm=limit)
    assert master_after(engine, [[3.0, 4.0]]) == pytest.approx(expected, rel=1e-5)


def test_small_updates_add_up_in_fp32_master_weights(device):
    engine = engine_with(device, [1.0, 1.0], lr=1e-6, dtype="bfloat16")
    masters = [master_after(engine, [1.0]) for _ in range(100)]
    assert masters[-1] == pytest.approx([0.9999, 0.9999], abs=3e-6)

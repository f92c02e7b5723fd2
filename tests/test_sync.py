"""New weights into the real vLLM. A CPU's sleep frees nothing, so the tests wipe weights for it."""

import peft
import pytest
import torch
from helpers import (
    assign,
    config,
    disturb,
    resync,
    same_weights,
    sampler_for,
    stock_model,
    topics,
    weights_of,
)

import nano_grpo as grpo
from checks.tiny import tiny_model
from plumbing.messages import UserError
from plumbing.training import engine


@torch.no_grad()
def lose_weights(served):
    """What a level-2 sleep does on a GPU. A CPU holds most matrices packed, in `cpu_linear`."""
    for weight in served.parameters():
        weight.fill_(torch.nan)
    for layer in served.modules():
        if packed := vars(layer).get("cpu_linear"):
            layer.cpu_linear = lambda *args, packed=packed: packed(*args) * torch.nan


def wipe(sampler):
    sampler.llm.sleep(level=2)
    sampler.llm.apply_model(lose_weights)


def mean_gap(model, sampler, cfg):
    episodes = [e for group in sampler.sample(topics(2), cfg, "gap") for e in group]
    logp, _ = grpo.token_logprobs(model, episodes, cfg)
    sampled = grpo.padded([e.logprobs for e in episodes], model.device)
    return ((logp - sampled).abs().sum() / sum(sum(e.mask) for e in episodes)).item()


@pytest.fixture(scope="module")
def untied(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("untied"), tie_word_embeddings=False)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """The tree does not serve it, and in vLLM its embedding is its head."""
    return tiny_model(tmp_path_factory.mktemp("gemma"), "gemma2", query_pre_attn_scalar=32)


@pytest.mark.parametrize(
    ("head", "lora_rank"), [("tiny", 0), ("tiny", 4), ("untied", 0), ("untied", 4), ("gemma", 0)]
)
def test_after_real_updates_a_wiped_sampler_agrees_with_the_policy(
    request, device, head, lora_rank
):
    cfg = config(request.getfixturevalue(head), lora_rank=lora_rank, temperature=0.7)
    trainer, sampler = grpo.Trainer(cfg, device), sampler_for(cfg)
    for step in range(3):
        groups = sampler.sample(topics(2), cfg, f"step {step}")
        groups[0][0].reward += 1
        assign(groups, cfg)
        trainer.update(groups, cfg, lr=3e-3)
        assert mean_gap(trainer.model, sampler, cfg) > 1e-2  # the update is large enough to see
        wipe(sampler)
        grpo.send_weights(trainer.model, sampler.llm)
        gap = mean_gap(trainer.model, sampler, cfg)
        print("mean gap", gap)
        assert gap < 1e-4


def test_the_guard_passes_a_whole_sync_of_a_wiped_sampler(tiny, device):
    sampler = sampler_for(config(tiny))
    with engine.guard(sampler.engine):
        wipe(sampler)
        grpo.send_weights(grpo.load_model(config(tiny), device), sampler.llm)


def left_out(weights):
    return ((name, w) for name, w in weights if "layers.1.mlp" not in name)


def reordered(weights):
    return ((name, w.flip(0) if "layers.1.mlp.up_proj" in name else w) for name, w in weights)


@pytest.mark.parametrize("fault", [left_out, reordered])
def test_the_guard_sees_faults_in_fused_tensors_which_the_sync_cannot_compare(
    tiny, device, monkeypatch, fault
):
    sampler, plain_weights = sampler_for(config(tiny)), grpo.plain_weights
    monkeypatch.setattr(grpo, "plain_weights", lambda model: fault(plain_weights(model)))
    with pytest.raises(UserError, match="A sync corrupts"), engine.guard(sampler.engine):
        wipe(sampler)
        grpo.send_weights(grpo.load_model(config(tiny), device), sampler.llm)


@pytest.mark.parametrize(
    ("kind", "lora"),
    [
        ("qwen3_moe", {"target_modules": "all-linear"}),  # its experts are not linear layers
        ("qwen2", {"target_modules": ["q_proj"], "use_dora": True}),
        ("qwen2", {"target_modules": ["embed_tokens"]}),
    ],
)
def test_an_adapter_that_the_sync_cannot_merge_is_refused(tmp_path, kind, lora):
    model = stock_model(tiny_model(tmp_path, kind, num_experts=8, moe_intermediate_size=32))
    peft.get_peft_model(model, peft.LoraConfig(**lora))
    with pytest.raises(UserError, match="only plain LoRA"):
        list(grpo.plain_weights(model))


def test_a_bf16_sampler_with_an_fp32_head_agrees_with_the_policy(tiny, device):
    cfg = config(tiny, dtype="bfloat16", fp32_head=True)
    sampler = sampler_for(cfg, dtype="bfloat16", fp32_head=True)
    model = grpo.load_model(cfg, device)
    disturb(model)
    resync(model, sampler)
    assert mean_gap(model, sampler, cfg) < 0.01


def test_the_prefix_cache_does_not_outlive_the_weights(tiny, device):
    cfg = config(tiny)
    sampler, model = sampler_for(cfg), grpo.load_model(cfg, device)
    mean_gap(model, sampler, cfg)  # the prompts are longer than a block, so this fills the cache
    disturb(model, size=0.05)
    grpo.send_weights(model, sampler.llm)  # with no sleep, which would clear it too
    assert mean_gap(model, sampler, cfg) < 1e-4


def test_weights_that_do_not_arrive_stop_the_run(tiny, device, monkeypatch):
    cfg = config(tiny)
    sampler, model = sampler_for(cfg), grpo.load_model(cfg, device)
    disturb(model, size=1e-6)
    monkeypatch.setattr(sampler.llm, "collective_rpc", lambda *_, **__: None)
    with pytest.raises(RuntimeError, match="The sync failed"):
        resync(model, sampler)


def test_a_sampler_that_was_never_woken_is_an_error_and_not_a_hang(tiny):
    cfg = config(tiny)
    sampler = sampler_for(cfg)
    sampler.llm.sleep(level=2)
    sampler.llm.wake_up(tags=["weights"])
    with pytest.raises(RuntimeError, match="asleep"):
        sampler.sample(topics(1), cfg, "any")


def test_merging_lora_never_moves_the_base_and_keeps_updates_below_bf16s_precision(tiny, device):
    model = grpo.Trainer(config(tiny, lora_rank=4, lora_alpha=8, dtype="bfloat16"), device).model
    disturb(model, size=3e-5)
    before = weights_of(model)
    merges = [dict(grpo.plain_weights(model)) for _ in range(100)]
    assert same_weights(before, weights_of(model))
    assert same_weights(merges[0], merges[-1])

    layer = model.model.layers[0].mlp.up_proj
    change = 2 * layer.lora_B.default.weight.float() @ layer.lora_A.default.weight.float()
    sent = merges[0]["model.layers.0.mlp.up_proj.weight"].float() - layer.base_layer.weight.float()
    assert change.abs().mean() < 1e-5
    assert ((sent * change).sum() / change.square().sum()).item() == pytest.approx(1, abs=0.1)

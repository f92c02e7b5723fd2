"""The benchmarks' own code, on a tiny model. Nothing here depends on how long anything takes."""

from dataclasses import replace

import pytest
import torch
from helpers import config, episode, sampler_for, topics

import nano_grpo as grpo
from benchmarks import breakdown, measure, overheads, sampling, training
from benchmarks.episodes import Shape

SHAPE = Shape(9, (3, 12), group_size=4, groups=2, kl_coef=0.1, half_tied=True)


@pytest.fixture
def job(tiny, device, monkeypatch):
    monkeypatch.setattr(measure, "matmul_rate", lambda _: 7.0)
    cfg = config(tiny, lr=0.0, kl_coef=SHAPE.kl_coef)
    trainer = grpo.Trainer(cfg, device)
    training.unsettle(trainer.reference)
    return trainer, training.prepare(trainer, SHAPE, SHAPE.groups, cfg), cfg


def test_the_padded_baseline_computes_our_gradient(job, capsys):
    assert training.compare_sides(*job, with_trl=False, repeats=1)[1] == 7.0
    assert float(capsys.readouterr().out.rpartition("gradient gap")[2]) < 1e-5


def test_a_side_with_another_gradient_is_not_timed(job, monkeypatch):
    update = training.padded_update
    monkeypatch.setattr(
        training, "padded_update", lambda t, groups, cfg: update(t, groups, replace(cfg, kl_coef=0))
    )
    with pytest.raises(SystemExit, match="not the same job"):
        training.compare_sides(*job, with_trl=False, repeats=1)


def test_useful_work_leaves_out_shared_prompts_and_tied_groups(tiny, device):
    cfg = config(tiny, kl_coef=0.0)
    groups = [[episode([5, 6], [7], 1.0), episode([5, 6], [8])], [episode([9], [9])] * 2]
    grpo.compare(groups, cfg)
    model = grpo.load_model(cfg, device)
    body = sum(weight.numel() for weight in model.model.layers.parameters())
    products = 4 * body + 2 * 320 * 128 + (0 + 1 + 2 + 2) * 2 * 2 * 128
    assert training.useful_flops(model, groups, cfg) == 6 * products


def test_the_breakdown_sorts_operators_into_kinds():
    x = torch.ones(1, 1, 8, 8)
    found = breakdown.shares(lambda: torch.nn.functional.scaled_dot_product_attention(x, x, x @ x))
    assert {"attention", "matrix products"} <= found.keys()
    assert "Adam" not in found


def test_the_python_work_benchmark_still_fits_the_trainer(capsys):
    overheads.python_work()
    assert "64 episodes of 1,200 tokens" in capsys.readouterr().out


def test_a_groups_later_episodes_find_their_prompts_whole_blocks_in_the_cache(tiny):
    cfg, problem = config(tiny), {"topic": topics(1)[0]["topic"] * 20}
    sampler = sampler_for(cfg)
    length = len(sampler.chat.encode(sampler.task.build_prompt(problem, [])))
    cached = (length - 1) // 32 * 32
    assert sampling.cache_hits(sampler, [problem], cfg) == 3 * cached / (4 * length) > 0.5

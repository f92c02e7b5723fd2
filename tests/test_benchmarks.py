"""The benchmarks' own code, on a tiny model. Nothing here depends on how long anything takes."""

import json
from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

import pytest
from helpers import config, sampler_for, topics
from textbook import textbook_varlen
from torch.nn.attention import varlen

import nano_grpo as grpo
from benchmarks import cost, curves, step, training
from benchmarks.episodes import Shape
from checks.tiny import SHAPE as TINY
from plumbing.preflight import memory
from plumbing.training import files, tree

SHAPE = Shape(9, (3, 12), group_size=4, groups=2, kl_coef=0.1, half_tied=True)


@pytest.fixture
def job(tiny, device):
    cfg = config(tiny, lr=0.0, kl_coef=SHAPE.kl_coef)
    trainer = grpo.Trainer(cfg, device)
    training.unsettle(trainer.reference)
    return trainer, training.prepare(trainer, SHAPE, SHAPE.groups, cfg), cfg


def test_the_padded_baseline_computes_our_gradient(job, capsys):
    training.compare_sides(*job, with_trl=False, repeats=1)
    assert float(capsys.readouterr().out.rpartition("gradient gap")[2]) < 1e-5


def test_a_side_with_another_gradient_is_not_timed(job, monkeypatch):
    update = training.padded_update
    monkeypatch.setattr(
        training, "padded_update", lambda t, groups, cfg: update(t, groups, replace(cfg, kl_coef=0))
    )
    with pytest.raises(SystemExit, match="not the same job"):
        training.compare_sides(*job, with_trl=False, repeats=1)


def test_the_cost_model_counts_the_passes_that_vllm_makes(tiny, monkeypatch):
    cfg, lengths = config(tiny), cost.reply_lengths(10, 24, 8)
    sampler, waiting = sampler_for(cfg), lengths.tolist()
    params, before = sampler.params, sampler.engine.passes

    def of_a_set_length(*args):
        made = params(*args)
        made.max_tokens, made.ignore_eos, made.stop_token_ids = waiting.pop(), True, []
        return made

    monkeypatch.setattr(sampler, "params", of_a_set_length)
    sampler.sample(topics(2), cfg, "step 1")
    batches = cost.decoding_batches(lengths)
    assert (len(batches), batches.sum()) == (sampler.engine.passes - before, lengths.sum())


def test_a_kernel_takes_as_long_as_its_arithmetic_or_its_bytes_need():
    card = cost.Card(flops=100.0, bandwidth=10.0)
    kernels = Counter({("product", 200.0, 10): 3, ("product", 100.0, 50): 1})
    assert cost.kernel_seconds(kernels, card) == 3 * 2 + 5


def test_sampling_ahead_divides_the_estimated_syncs_and_most_of_the_sampling(tiny):
    cfg, work = config(tiny, max_tokens=64), cost.Workload(prompt=8, reply=30, tied=0.5)
    one, four = (cost.run_seconds(replace(cfg, steps_per_sample=k), work) for k in (1, 4))
    assert four["sync"] == one["sync"] / 4 and four["train"] == one["train"] > 0
    assert one["sample"] / 4 < four["sample"] < one["sample"] / 3


def test_the_gpus_training_benchmark_as_far_as_a_cpu_goes(device, tmp_path, monkeypatch, capsys):
    """bfloat16, checkpointing, random weights, and a stand-in for the one attention call."""
    monkeypatch.setattr(training, "QWEN_3B", TINY | {"model_type": "qwen2"})
    monkeypatch.setattr(tree, "best_attention", lambda *_: tree.varlen_attention)
    monkeypatch.setattr(varlen, "varlen_attn", calls := Mock(wraps=textbook_varlen))
    cfg = config(training.random_3b(str(tmp_path), device), dtype="bfloat16", kl_coef=SHAPE.kl_coef)
    trainer = grpo.Trainer(cfg, device)
    groups = training.prepare(trainer, SHAPE, SHAPE.groups, cfg)
    calls.reset_mock()
    training.compare_sides(trainer, groups, cfg, with_trl=False, repeats=1)
    assert "attention loop" in capsys.readouterr().out
    # 2 updates, of 2 layers, for the reference, the policy and its recomputation.
    assert calls.call_count == 2 * 2 * 3
    allowed = (memory.estimate(cfg, on_gpu=True).update - memory.CONTEXT) / memory.GIB
    assert [training.within_estimate(share * allowed, cfg) for share in (1, 1.2)] == [True, False]


def test_the_whole_step_benchmark_leaves_the_sampler_ready_for_the_next(tiny, device):
    cfg = config(tiny)
    sampler, trainer = sampler_for(cfg), grpo.Trainer(cfg, device)
    for _ in range(2):
        step.our_step(sampler, trainer, topics(2), cfg)
    assert trainer.engine.global_steps == 2


def test_the_curves_add_up_what_each_evaluation_cost(tmp_path):
    runs = [tmp_path / "small-0", tmp_path / "large-seed-0"]
    for run, size in zip(runs, (4, 16)):
        saved = {"format_version": 2, "task": "math", "tied": "skip", "steps_per_sample": 1}
        files.write(
            run / "config.json", json.dumps(saved | {"seed": 0, "group_size": size}).encode()
        )
        rows = [
            {"step": 0, "eval/holdout/correct": 0.25},
            {"step": 1, "sampled_groups": 3, "decode_passes": 10},
            {"step": 2, "sampled_groups": 5, "decode_passes": 0, "eval/holdout/correct": 0.5},
        ]
        (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    table = curves.evaluations(runs, ["correct"]).drop(columns="seed")
    assert table.to_numpy().tolist() == [
        ["small", 0, 0, 0, 0.25],
        ["small", 2, 32, 10, 0.5],
        ["large", 0, 0, 0, 0.25],
        ["large", 2, 128, 10, 0.5],
    ]
    curves.main([*map(str, [tmp_path / "figure.png", *runs]), "--x", "steps", "passes"])
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "rest, cause",
    [
        (["absent"], "absent is not a run's folder"),
        (["run", "--y", "corect"], "Did you mean correct?"),
        (["run"], "logged no decode_passes"),
    ],
)
def test_the_curves_name_what_a_run_lacks(rest, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    files.write(tmp_path / "run/config.json", b'{"format_version": 2, "seed": 0}')
    files.write(tmp_path / "run/metrics.jsonl", b'{"step": 0, "eval/holdout/correct": 1}\n')
    with pytest.raises(SystemExit):
        curves.main(["figure.png", *rest])
    assert cause in capsys.readouterr().err


def test_the_estimate_counts_the_data_the_sleep_and_a_save_that_outlasts_its_steps(tiny):
    cfg, work = config(tiny, max_tokens=64), cost.Workload(prompt=8, reply=30, tied=0.5)
    awake = cost.run_seconds(cfg, work)
    asleep = cost.run_seconds(replace(cfg, sleep="always"), replace(work, problems=24_000))
    assert asleep["sync"] - awake["sync"] == pytest.approx(cfg.steps * cost.SLEEP)
    assert asleep["data"] == 2 * awake["data"] > 0

    needs = replace(memory.estimate(cfg, True), weights=10 * cost.DISK, resume_state=90 * cost.DISK)
    cfg, copy = replace(cfg, steps=20, save_every=10), 100 * cost.DISK / cost.TO_HOST
    assert cost.saving_seconds(cfg, needs, step=60) == pytest.approx(copy + 110)
    assert cost.saving_seconds(cfg, needs, step=1) == pytest.approx(90 + 110)

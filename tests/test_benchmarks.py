"""The benchmarks' own code, on a tiny model. Nothing here depends on how long anything takes."""

import json
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from helpers import config, episode, sampler_for, topics
from textbook import textbook_varlen

import nano_grpo as grpo
from benchmarks import breakdown, curves, measure, overheads, passes, sampling, step, training
from benchmarks.episodes import Shape
from checks.tiny import SHAPE as TINY
from plumbing import memory, run_folder, settings, tree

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


def test_the_python_work_benchmark_trains_on_every_token_that_it_names(monkeypatch):
    update, seen = grpo.Trainer.update, []
    monkeypatch.setattr(grpo.Trainer, "update", lambda *args: seen.append(update(*args)))
    overheads.python_work(repeats=1)
    assert [metrics["trained_tokens"] for metrics in seen] == [64 * 1060]


def test_passes_are_those_of_each_rounds_longest_reply(tiny, monkeypatch):
    lengths, length = [], passes.reply_length
    monkeypatch.setattr(
        passes, "reply_length", lambda *a: lengths.append(length(*a)) or lengths[-1]
    )
    cfg = config(tiny, prompts_per_step=2, group_size=2, max_tokens=24)
    for k, tied, rounds in [(1, "skip", 4), (4, "skip", 1), (2, "resample", 4)]:
        lengths.clear()
        found = passes.count(sampler_for(cfg), replace(cfg, steps_per_sample=k, tied=tied), steps=4)
        longest = torch.tensor(lengths).view(rounds, 4 * k).amax(dim=1)
        assert (found.passes, found.syncs, found.sampled_tokens) == (
            longest.sum(),
            rounds,
            sum(lengths),
        )
        assert found.trained_groups == (8 if tied == "resample" else 4)


def test_the_gpus_training_benchmark_as_far_as_a_cpu_goes(device, tmp_path, monkeypatch, capsys):
    """bfloat16, checkpointing, random weights, and a stand-in for the one attention call."""
    monkeypatch.setattr(training, "QWEN_3B", TINY)
    monkeypatch.setattr(measure, "matmul_rate", lambda _: 7.0)
    monkeypatch.setattr(tree, "best_attention", lambda *_: tree.varlen_attention)
    monkeypatch.setattr(tree.varlen, "varlen_attn", calls := Mock(wraps=textbook_varlen))
    cfg = config(training.random_3b(str(tmp_path), device), dtype="bfloat16", kl_coef=SHAPE.kl_coef)
    trainer = grpo.Trainer(cfg, device)
    groups = training.prepare(trainer, SHAPE, SHAPE.groups, cfg)
    calls.reset_mock()
    training.compare_sides(trainer, groups, cfg, with_trl=False, repeats=1)
    assert "attention loop" in capsys.readouterr().out
    # 2 updates, of 2 layers, for the reference, the policy and its recomputation.
    assert calls.call_count == 2 * 2 * 3
    allowed = (memory.estimate(cfg, on_gpu=True).training - memory.CONTEXT) / memory.GIB
    assert [training.within_estimate(share * allowed, cfg) for share in (1, 1.2)] == [True, False]


def test_the_whole_step_benchmark_trains_logs_and_draws(letters, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(step, "util", Mock(find_spec=lambda _: None))  # without TRL
    cfg = settings.parse(grpo.Config, [*letters, "--out", str(tmp_path / "run")])
    sampler = sampler_for(config(tiny))
    step.whole_step(sampler, grpo.Data(cfg, sampler.task, sampler.chat.encode), cfg, repeats=1)
    rows = run_folder.read_metrics(tmp_path / "run")
    assert [row["step"] for row in rows if row["grad_norm"] > 0] == [1, 2]
    assert (tmp_path / "run/curves.png").exists()


def test_a_groups_later_episodes_find_their_prompts_whole_blocks_in_the_cache(tiny):
    cfg, problem = config(tiny), {"topic": topics(1)[0]["topic"] * 20}
    sampler = sampler_for(cfg)
    length = len(sampler.chat.encode(sampler.task.build_prompt(problem, [])))
    cached = (length - 1) // 32 * 32
    assert sampling.cache_hits(sampler, [problem], cfg) == 3 * cached / (4 * length) > 0.5


def test_the_curves_add_up_what_each_evaluation_cost(tmp_path):
    runs = [tmp_path / "small", tmp_path / "large"]
    for run, size in zip(runs, (4, 16)):
        saved = {"format_version": 1, "task": "math", "tied": "skip", "steps_per_sample": 1}
        run_folder.write(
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
        ["--group-size 4", 0, 0, 0, 0.25],
        ["--group-size 4", 2, 32, 10, 0.5],
        ["--group-size 16", 0, 0, 0, 0.25],
        ["--group-size 16", 2, 128, 10, 0.5],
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
    run_folder.write(tmp_path / "run/config.json", b'{"format_version": 1, "seed": 0}')
    run_folder.write(tmp_path / "run/metrics.jsonl", b'{"step": 0, "eval/holdout/correct": 1}\n')
    with pytest.raises(SystemExit):
        curves.main(["figure.png", *rest])
    assert cause in capsys.readouterr().err

"""The rehearsal passes the real trainer, catches planted faults, and agrees with --dry-run."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import config

import nano_grpo as grpo
from checks import rehearse, shapes
from checks.meta_gpu import META, MetaGpu
from plumbing.preflight import memory

SMALL = {"max_prompt_tokens": 32, "max_model_len": 64, "micro_batch_tokens": 128}


def rehearsed_with(edit, cfg, monkeypatch, capsys):
    """`edit` gives a term to add to the loss."""
    grpo_loss = grpo.grpo_loss

    def edited(logp, entropy, old, sampled, ref, advantages, weights, cfg):
        loss, log = grpo_loss(logp, entropy, old, sampled, ref, advantages, weights, cfg)
        return loss + edit(logp, entropy, weights).sum(), log

    monkeypatch.setattr(grpo, "grpo_loss", edited)
    return rehearse.rehearse(grpo, cfg), capsys.readouterr().out


def on_the_cpu(logp, entropy, weights):
    return logp * torch.ones(logp.shape[1])


def indexes_the_cpu(logp, entropy, weights):
    return torch.ones(logp.shape)[weights > 0].to(logp.device)


def mixes_dtypes(logp, entropy, weights):
    return logp @ weights.T.bfloat16()


def takes_4_gib(logp, entropy, weights):
    return torch.ones(2**30, device=logp.device)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (on_the_cpu, "mul mixes devices"),
        (indexes_the_cpu, "index mixes devices"),
        (mixes_dtypes, "mm mixes dtypes"),
        (takes_4_gib, "above the estimate"),
    ],
)
def test_a_fault_that_a_cpu_would_not_show_fails(fault, cause, tiny, monkeypatch, capsys):
    passed, output = rehearsed_with(fault, config(tiny, **SMALL), monkeypatch, capsys)
    assert not passed and cause in output
    assert ("test_rehearse.py:" in output) == ("mixes" in cause)


def test_an_edit_that_masks_and_reads_values_passes(tiny, monkeypatch, capsys):
    def edit(logp, entropy, weights):
        chosen = entropy[weights > 0]
        assert len(chosen) == (weights > 0).sum().item() > 0
        return chosen[chosen >= chosen.quantile(0.8)] * torch.tensor(0.01) * logp.mean().item()

    assert rehearsed_with(edit, config(tiny, **SMALL), monkeypatch, capsys)[0]


def test_a_renamed_fork_is_rehearsed_with_its_own_flags(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", list(sys.path))
    text = (
        Path(grpo.__file__).read_text().replace("    seed: ", "    fault: int = 0\n    seed: ", 1)
    )
    text += (
        "\nstock = token_logprobs\n"
        "def token_logprobs(model, episodes, cfg, **more):\n"
        "    logp, entropy = stock(model, episodes, cfg, **more)\n"
        "    return (logp + torch.zeros(1) if cfg.fault else logp), entropy\n"
    )
    (tmp_path / "my_grpo.py").write_text(text)
    flags = [str(tmp_path / "my_grpo.py"), "--recipe", "countdown-24gb", "--model", tiny]
    flags += ["--micro-batch-tokens", "1280"]
    rehearse.main(flags)
    with pytest.raises(SystemExit, match="1"):
        rehearse.main([*flags, "--fault", "1"])
    assert "add mixes devices" in capsys.readouterr().out


def test_memory_is_counted_once_for_views_and_given_back():
    with MetaGpu() as gpu:
        x = torch.empty(1024, 1024, device=META)
        y = x.T @ x[:, :256]
        del x
        assert (gpu.peak, gpu.live) == (5 * 2**20, y.nbytes)
    assert gpu.kernels == {("float32 product", 2 * 1024 * 1024 * 256, 6 * 2**20): 1}


@pytest.mark.parametrize("recipe", ["countdown", "wordle", "math-cispo"])
def test_the_estimate_is_at_most_a_tenth_above_the_counted_peak(recipe, tmp_path, monkeypatch):
    """At full width, with 3 layers. `make rehearse` has them all."""
    shallow = {name: shape | {"num_hidden_layers": 3} for name, shape in shapes.SHAPES.items()}
    monkeypatch.setattr(shapes, "SHAPES", shallow)
    (cfg,) = rehearse.gpu_configs(grpo, ["--recipe", recipe], tmp_path)
    for each in [cfg, replace(cfg, prefix_tree=False)]:
        counted = rehearse.counted_peak(grpo, each) + memory.CONTEXT
        assert 1 <= memory.estimate(each, on_gpu=True).update / counted <= 1.1

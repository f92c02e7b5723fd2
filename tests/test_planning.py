"""What a run is told about memory and disk before it starts. Advice, once followed, must work."""

import shutil
from dataclasses import replace

import pytest

import nano_grpo as grpo
from checks import shapes
from plumbing.messages import UserError
from plumbing.preflight import disk, dry_run, memory, settings
from plumbing.preflight.memory import GIB


@pytest.fixture
def countdown(tmp_path):
    model = shapes.weightless("Qwen/Qwen2.5-3B", tmp_path)

    def parse(*flags):
        base = ["--recipe", "countdown", "--model", model, "--out", str(tmp_path / "run")]
        return settings.parse(grpo.Config, [*base, "--dry-run", "--dtype", "bfloat16", *flags])

    return parse


def verdict(cfg):
    return dry_run.verdict(cfg, memory.estimate(cfg, on_gpu=True))


def test_the_estimate_matches_the_arithmetic_of_a_3b_model(countdown):
    needs = memory.estimate(countdown("--eval-every", "0", "--max-model-len", "1136"), on_gpu=True)
    found = [needs.trainer, needs.weights, needs.cache, needs.sampling, needs.resume_state]
    assert [size / GIB for size in found] == pytest.approx([46, 5.7, 2.6, 56.8, 34.5], abs=0.1)


@pytest.mark.parametrize(
    ("flags", "advised"),
    [
        ("--no-gradient-checkpointing", "--gradient-checkpointing"),
        ("--gpu-gib 64", "--kl-coef 0"),
        ("--gpu-gib 40", "--lora-rank 32 --lr 1e-5"),
        ("--gpu-gib 24 --lora-rank 32 --no-prefix-tree", "--micro-batch-tokens 1280"),
    ],
)
def test_a_run_that_does_not_fit_is_told_the_flags_that_help(countdown, flags, advised):
    said = verdict(countdown(*flags.split()))
    assert "NOT fit" in said and advised.split()[0] in said
    assert verdict(countdown(*flags.split(), *advised.split())).startswith("That fits")


def test_a_dry_run_says_what_a_short_cache_costs(countdown):
    said = verdict(countdown("--gpu-gib", "16", "--lora-rank", "32"))
    assert "only 2 of 64 episodes" in said and "up to 32.0 times as long" in said


@pytest.fixture
def free(monkeypatch):
    usage = shutil.disk_usage(".")

    def leave(gib):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=gib * GIB))

    return leave


@pytest.mark.parametrize("step", [0, 100])
def test_a_refusal_for_disk_says_what_the_fewest_checkpoints_need(countdown, free, step):
    free(50)
    with pytest.raises(UserError, match=r"With --save-every 0 it needs 46\.0"):
        disk.check(countdown("--save-every", "20"), step, 0)
    disk.check(countdown("--save-every", "0"), step, 0)


def test_the_problems_count_and_so_does_a_download_until_it_is_cached(
    countdown, free, tmp_path, monkeypatch
):
    cfg = countdown("--save-every", "0")
    free(46.5)
    disk.check(cfg, 0, 0)
    with pytest.raises(UserError, match=r"has room for 45\.5"):
        disk.check(cfg, 0, GIB)

    shape, needs = memory.shape_of(cfg.model), memory.estimate(cfg, on_gpu=False)
    monkeypatch.setattr(memory, "shape_of", lambda _: shape)
    monkeypatch.setattr(memory, "estimate", lambda *_: needs)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", tmp_path / "hub")
    cfg = replace(cfg, model="some/model")
    with pytest.raises(UserError, match=r"has room for 40\.8"):
        disk.check(cfg, 0, 0)
    cached = tmp_path / "hub/models--some--model/snapshots/abc/model.safetensors"
    cached.parent.mkdir(parents=True)
    with cached.open("wb") as sparse:
        sparse.truncate(2 * shape.parameters)
    disk.check(cfg, 0, 0)
    cached.unlink()
    free(5)
    with pytest.raises(UserError, match="set HF_HOME"):
        disk.check(cfg, 0, 0)

"""What a run is told about memory and disk before it starts. Advice, once followed, must work."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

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
    cfg = countdown("--eval-every", "0", "--max-model-len", "1136", "--sleep", "always")
    needs = memory.estimate(cfg, on_gpu=True)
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
    assert "holds 2 episodes at their longest, and we sample 64" in said and "vLLM sleeps" in said


@pytest.mark.parametrize(
    ("flags", "awake"),
    [
        ("", True),
        ("--sleep always", False),
        ("--gpu-gib 76", False),  # the two would fit, with too little margin
        ("--gpu-gib 76 --sleep never", True),
        ("--recipe countdown-fast", True),
        ("--recipe countdown-fast --steps-per-sample 8", False),  # the cache would be too short
        ("--group-size 8 --max-tokens 3600 --max-model-len 4096", False),
        ("--recipe countdown-24gb", True),
    ],
)
def test_vllm_stays_awake_where_both_fit_with_a_margin(countdown, flags, awake):
    cfg = countdown(*flags.split())
    needs = memory.estimate(cfg, on_gpu=True)
    assert needs.awake == awake and ("stays awake" in verdict(cfg)) == awake
    assert needs.training == needs.update + awake * (needs.weights + needs.cache)
    if cfg.sleep == "auto":
        assert needs.training <= 0.95 * needs.card + 1


def test_vllm_sleeps_after_all_if_the_card_has_less_room_than_estimated(countdown, monkeypatch):
    monkeypatch.setattr(memory, "card_bytes", lambda _: memory.H100)
    monkeypatch.setattr(memory.process, "has_gpu", lambda: True)
    monkeypatch.setattr("torch.cuda.memory_reserved", lambda: 60 * GIB)
    monkeypatch.setattr("torch.cuda.memory_allocated", lambda: 54 * GIB)

    def stays(free, updates, *flags):
        monkeypatch.setattr("torch.cuda.mem_get_info", lambda: (free * GIB, memory.H100))
        return memory.can_stay_awake(countdown(*flags), SimpleNamespace(global_steps=updates))

    assert stays(17, updates=1)  # an update needs 19 GiB, and torch has 6 to spare
    assert not stays(11, updates=1)  # as beside a fork's teacher
    assert not stays(40, updates=0)
    assert stays(11, 0, "--sleep", "never") and not stays(40, 1, "--sleep", "always")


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

"""The variants of docs/algorithms.md against TRL or their papers, and docs/forking.md's diffs."""

import json
import math
import re
from itertools import combinations, product
from pathlib import Path
from statistics import fmean, pstdev

import pytest
import torch
import trl_gradients as trl
from helpers import episode, untimed_metrics
from launch import ROOT, launch

import nano_grpo as grpo
from checks.tiny import tiny_model
from plumbing.preflight import settings
from plumbing.training.format import checkpoints
from plumbing.training.metrics import UpdateMetrics

EXAMPLES = ROOT / "docs/examples"
DEEP = {"ppo", "muon", "ema-reference", "replay", "offload"}  # test_deep_forks.py has these
DIFFS = sorted({path.stem for path in EXAMPLES.glob("*.diff")} - DEEP)


def scored(length=1, truncated=False, **parts):
    reward = sum(value for name, value in parts.items() if not name.startswith("_"))
    made = episode(reply=[6] * length, reward=reward, truncated=truncated)
    made.parts = parts
    return made


def advantages_of(fork, group, **flags):
    fork.assign_advantages([group], fork.Config(**flags))
    return [e.advantage for e in group]


def batch_gradients(fork, on_policy=False, **flags):
    """From the rewards of TRL's batch to the gradients at its logp and entropy. -> (2, E, T)."""
    flags = {"kl_coef": 0.0, "scale_advantages": False, "max_tokens": trl.MAX_TOKENS} | flags
    cfg, size = fork.Config(**flags), trl.GROUP_SIZE
    rows = zip(trl.LENGTHS, trl.PARTS["correct"], trl.PARTS["style"])
    episodes = [scored(length, correct=correct, style=style) for length, correct, style in rows]
    groups = [episodes[start : start + size] for start in range(0, len(episodes), size)]
    fork.assign_advantages(groups, cfg)
    fork.assign_weights(groups, cfg)

    given = trl.batch()
    if on_policy:
        given["old"] = given["sampled"] = given["logp"].clone()
    inputs = [given["logp"].requires_grad_(), given["entropy"].requires_grad_()]
    advantages = torch.tensor([[e.advantage] for e in episodes])
    weights = fork.padded([[e.weight] * e.lengths[0] for e in episodes], "cpu")
    loss, diagnostics = fork.grpo_loss(**given, advantages=advantages, weights=weights, cfg=cfg)
    UpdateMetrics().add_tokens(diagnostics, weights > 0, True)  # or it refuses them
    return torch.stack(torch.autograd.grad(loss, inputs, materialize_grads=True))


def trls(name):
    return torch.tensor(json.loads(trl.RECORD.read_text())[name]).view(2, len(trl.LENGTHS), -1)


# ---- Against TRL ----


@pytest.mark.parametrize(
    ("name", "diffs", "flags"),
    [
        ("grpo", [], {"average": "episode", "kl_coef": 0.04}),
        ("dr-grpo", [], {"average": "constant"}),
        ("dapo", [], {"clip_high": 0.28}),
        ("cispo", [], {"loss": "cispo", "cispo_cap": 1.3}),
        ("gspo", ["gspo"], {"average": "episode"}),
        ("sapo", ["sapo"], {"loss": "sapo", "average": "episode"}),
        ("gdpo", ["gdpo"], {"gdpo": True}),
        ("entropy", ["entropy"], {"entropy_coef": 0.1, "tied": "train"}),
    ],
)
def test_a_variants_gradient_is_trls(forked, name, diffs, flags):
    tolerance = 2e-3 if name == "gdpo" else 1e-5  # TRL adds 1e-4 to each part's deviation
    ours = batch_gradients(forked(*diffs), **flags)
    torch.testing.assert_close(ours, trls(name), rtol=tolerance, atol=tolerance / 100)
    assert not torch.allclose(batch_gradients(grpo), trls(name), rtol=0.01, atol=1e-4)


def test_scaled_advantages_are_trls_but_for_the_kind_of_deviation():
    ours, size = batch_gradients(grpo, scale_advantages=True), trl.GROUP_SIZE
    expected = trls("default") * math.sqrt(size / (size - 1))
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-7)


def test_leave_one_out_is_trls_rloo_on_policy(forked):
    ours = batch_gradients(forked("leave-one-out"), on_policy=True, average="constant")
    torch.testing.assert_close(ours * trl.MAX_TOKENS, trls("rloo"))


# ---- Against the papers ----


def expected_gradient(fork, rate, size, **flags):
    """Of a coin that is right at this rate, by that rate, over every group that it could give."""
    total = 0.0
    for outcome in product([0, 1], repeat=size):
        chance = math.prod(rate if right else 1 - rate for right in outcome)
        slopes = [1 / rate if right else -1 / (1 - rate) for right in outcome]  # of log p
        group = [scored(correct=right, format=0.3 * n) for n, right in enumerate(outcome)]
        advantages = advantages_of(fork, group, **flags)
        total += chance * fmean(a * slope for a, slope in zip(advantages, slopes))
    return total


@pytest.mark.parametrize("rate", [0.05, 0.5, 0.9])
def test_maxrl_follows_the_series_of_log_pass_rate(forked, rate):
    # log p = -sum((1 - p) ** k / k). With the baseline, G episodes give its first G - 1 terms.
    expected = sum((1 - rate) ** (k - 1) for k in range(1, 5))
    assert expected_gradient(forked("maxrl"), rate, 5, maxrl=True) == pytest.approx(expected)


@pytest.mark.parametrize("k", [1, 2, 4])
def test_the_pass_at_k_advantage_is_the_mean_over_every_set_of_k_episodes(forked, k):
    fork, sets = forked("pass-at-k"), list(combinations(range(6), k))
    for right in range(7):
        group = [scored(correct=float(n < right), format=0.3 * n) for n in range(6)]
        rewards = {each: max(group[n].parts["correct"] for n in each) for each in sets}
        mean, std = fmean(rewards.values()), pstdev(rewards.values()) or 1
        expected = [fmean((rewards[s] - mean) / std for s in sets if n in s) for n in range(6)]
        assert advantages_of(fork, group, pass_k=k) == pytest.approx(expected)


def test_a_k_that_could_never_give_a_gradient_is_refused(forked):
    with pytest.raises(AssertionError, match="--pass-k"):
        advantages_of(forked("pass-at-k"), [scored(correct=1)], pass_k=8, group_size=8)


@pytest.mark.parametrize(
    ("name", "flags"),
    [("maxrl", {"maxrl": 1}), ("pass-at-k", {"pass_k": 2}), ("gdpo", {"gdpo": 1})],
)
def test_a_masked_episode_takes_no_part_and_a_tie_stays_a_tie(forked, name, flags):
    fork, flags = forked(name), flags | {"mask_truncated": True}
    group = [scored(correct=right) for right in (1, 0, 0, 0)]
    alone = advantages_of(fork, group, **flags)
    masked = scored(correct=1, truncated=True)
    assert advantages_of(fork, [*group, masked], **flags) == pytest.approx([*alone, 0])
    assert advantages_of(fork, [masked, masked], **flags) == [0, 0]
    assert advantages_of(fork, [scored(correct=0, _log=n) for n in range(3)], **flags) == [0] * 3


def test_gdpo_skips_a_missing_part_and_counts_the_overlong_penalty_as_one(forked):
    fork = forked("gdpo")
    group = [scored(a=9.0), scored(a=7.0), scored()]
    assert advantages_of(fork, group, gdpo=True) == pytest.approx([1, -1, 0], abs=1e-3)
    group = [scored(2, a=0.0), scored(9, a=0.0)]
    short, long = advantages_of(fork, group, gdpo=True, max_tokens=10, overlong_tokens=4)
    assert short == -long > 0


def test_dppo_masks_by_the_change_in_probability_from_the_samplers(forked):
    given, size = trl.batch(), trl.GROUP_SIZE
    rewards = [sum(parts) for parts in zip(*trl.PARTS.values())]
    expected, cases = torch.zeros_like(given["logp"]), set()
    for e, length in enumerate(trl.LENGTHS):
        advantage = rewards[e] - fmean(rewards[e - e % size :][:size])
        for t in range(length):
            p, q = math.exp(given["logp"][e, t]), math.exp(given["sampled"][e, t])
            moving_away = advantage * (p / q - 1) > 0
            cases.add((advantage > 0, moving_away, abs(p - q) > 0.2))
            if not (moving_away and abs(p - q) > 0.2):
                expected[e, t] = -min(p / q, 10) * advantage / sum(trl.LENGTHS)
    assert len(cases) == 8
    ours = batch_gradients(forked("dppo"), loss="dppo", sampler_cap=10.0)
    torch.testing.assert_close(ours[0], expected)


def test_a_per_turn_advantage_credits_each_turn_with_what_was_still_to_come(forked):
    def played(first, last):
        e = scored(2, turn_0=first, correct=last)
        e.extend([7])
        e.extend([8], [0.0])
        e.lengths = [2, 1]
        return e

    fork, groups = forked("per-turn"), [[played(1, 0), played(0, 1)], [played(1, 1), played(1, 1)]]
    fork.assign_advantages(groups, fork.Config(max_turns=2, scale_advantages=False))
    assert groups[0][0].advantage[groups[0][0].mask].tolist() == [0, 0, -0.5]
    assert list(map(fork.is_tied, groups)) == [False, True]


# ---- Whole runs ----


def run_fork(flags, out):
    job = launch("fork", *flags, "--out", out)
    assert job.status == 0, job.output
    return untimed_metrics(out)


def test_distillation_brings_the_policy_nearer_its_teacher(forked, letters, tmp_path):
    forked("distill")
    flags = ["--teacher", tiny_model(tmp_path / "teacher", seed=1, initializer_range=0.06)]
    flags += ["--kl-coef", 0, "--steps", 8, "--lr", 1e-3, "--eval-every", 0]
    first, *_, last = run_fork([*letters, *flags], tmp_path / "run")
    assert 0 < last["kl"] < 0.8 * first["kl"]


def test_per_token_advantages_and_a_new_loss_train_together(forked, letters, tmp_path):
    forked("per-turn", "gspo", "sapo", "entropy")
    flags = ["--max-turns", 2, "--loss", "sapo", "--updates-per-step", 2, "--entropy-coef", 0.01]
    (step,) = run_fork([*letters, *flags, "--steps", 1, "--eval-every", 0], tmp_path / "run")
    assert step["grad_norm"] > 0
    assert (tmp_path / "run/source/fork.py").exists()


def score_by_script():
    import fork

    rewards = iter([0.3, 0.2, 0.5, 0.7, 0.6, 0.7, 0.1, 0.9])
    fork.eval_metrics = lambda *_: {"eval/holdout/reward": next(rewards)}


def test_a_run_stops_three_evaluations_after_its_best_and_keeps_that(forked, letters, tmp_path):
    forked("early-stop", "keep-best")
    flags, run = ["--steps", 7, "--eval-every", 1, "--save-every", 0], tmp_path / "run"
    job = launch("fork", *letters, *flags, "--out", run, before=score_by_script)
    assert job.status == 0, job.output
    assert list(checkpoints(run)) == [2, 3, 6]
    best = Path((run / "best.txt").read_text())
    assert best == checkpoints(run)[3] and (best / "model.safetensors").exists()


# ---- The docs ----


@pytest.mark.parametrize("name", DIFFS)
def test_each_diff_is_short_and_applies(forked, name):
    lines = (EXAMPLES / f"{name}.diff").read_text().splitlines()[2:]
    assert sum(line.startswith("+") for line in lines) <= 22
    assert max(map(len, lines)) <= 101
    forked(name)


def test_the_printed_diff_is_the_file():
    (printed,) = re.findall(r"(?s)```diff\n(.*?)```", (ROOT / "docs/forking.md").read_text())
    whole = (EXAMPLES / "early-stop.diff").read_text()
    assert re.sub(r"(?m)^(@@|---|\+\+\+).*\n", "", whole) == printed


def test_the_flags_of_each_variant_in_the_table_parse(forked):
    page = (ROOT / "docs/algorithms.md").read_text()
    rows = re.findall(r"(?m)^\|[^|]*\| (?:\[\S*\(examples/(\S*)\.diff\) )?`(--.*?)` \|", page)
    assert {name for name, _ in rows} == {"", *DIFFS} - {"early-stop", "keep-best"}
    for name, flags in rows:
        fork = forked(name) if name else grpo
        plain = settings.parse(fork.Config, ["--task", "math", "--dry-run"])
        assert settings.parse(fork.Config, f"--task math --dry-run {flags}".split()) != plain

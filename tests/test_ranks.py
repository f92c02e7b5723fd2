"""Two ranks on a CPU, with gloo."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import (
    assign,
    config,
    gradient_of_update,
    random_groups,
    read_lines,
    relative_gap,
    same_weights,
    saved_weights,
    sgd_trainer,
    untimed_metrics,
)
from launch import ROOT, free_port, launch, train, two_ranks

import nano_grpo as grpo
from plumbing.training import ranks

CASES = {  # each group's rewards; the ranks take groups in turn
    "uneven loads": ([[1, 0, 0, 1], [0, 1, 0, 0], [2, 0, 1, 0]], {"micro_batch_tokens": 20}),
    "one rank with only tied groups": ([[1, 0, 0, 1], [1, 1, 1, 1]], {"kl_coef": 0.0}),
    "one rank with every episode dropped": ([[1, 1, 1, 1], [1, 0, 0, 1]], {"tied": "drop"}),
    "bfloat16": ([[1, 0, 0, 1], [0, 1, 0, 0], [2, 0, 1, 0]], {"dtype": "bfloat16"}),
    "stale": ([[1, 0, 0, 1], [0, 1, 0, 0], [2, 0, 1, 0]], {"steps_per_sample": 2}),
    "two updates": ([[1, 0, 0, 1], [0, 1, 0, 0], [2, 0, 1, 0]], {"updates_per_step": 2}),
}
RUN = ["--prompts-per-step", 3, "--holdout", 5, "--eval-every", 2, "--save-every", 2, "--lr", 1e-3]


def update_of(tiny, case, monkeypatch):
    rewards, settings = CASES[case]
    cfg, groups = config(tiny, **settings), random_groups(tiny, rewards)
    assign(groups, cfg)
    if "steps_per_sample" in settings:  # all but the last group came from another policy
        for e in groups[0] + groups[1]:
            e.age, e.logprobs = 1, [logp - 0.1 * (t % 4) for t, logp in enumerate(e.logprobs)]
    if "updates_per_step" in settings:
        monkeypatch.setattr("helpers.SGD_RATE", 0.05)  # the second update must start nearby
    return gradient_of_update(sgd_trainer(cfg), groups, cfg)


def main(flags):
    """What each rank runs for `updates`."""
    tiny, folder = flags
    results = {case: update_of(tiny, case, pytest.MonkeyPatch()) for case in CASES}
    Path(folder, f"{ranks.index()}.pickle").write_bytes(pickle.dumps(results))


def succeed(jobs):
    assert [job.status for job in jobs] == [0, 0], jobs[0].output + jobs[1].output
    return jobs


@pytest.fixture(scope="module")
def updates(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("updates")
    succeed(two_ranks("test_ranks", tiny, folder))
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(2)]


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_make_the_update_of_one(updates, tiny, case, monkeypatch):
    expected, metrics = update_of(tiny, case, monkeypatch)
    (first, first_metrics), (second, _) = (results[case] for results in updates)
    assert same_weights(first, second)
    assert relative_gap(first, expected) < {"two updates": 1e-3, "bfloat16": 2e-2}.get(case, 1e-5)
    if case != "bfloat16":  # whose rounding, and so its logprob_gap, depends on a batch's shape
        assert first_metrics == pytest.approx(metrics, rel=1e-3, abs=1e-6)


@pytest.fixture(scope="module")
def on_two(letters, tmp_path_factory):
    out = tmp_path_factory.mktemp("two")
    return out, succeed(two_ranks("nano_grpo", *letters, *RUN, "--steps", 4, "--out", out))


def test_metrics_and_evaluation_cover_both_ranks_and_count_each_problem_once(
    on_two, letters, tmp_path
):
    train(*letters, *RUN, "--steps", 1, "--out", tmp_path)
    (start, step, *_), (one_start, one_step) = untimed_metrics(on_two[0]), untimed_metrics(tmp_path)
    assert start == one_start
    assert step == pytest.approx({name: one_step[name] for name in step}, rel=1e-4, abs=1e-6)
    assert on_two[1][1].output == ""  # only the first rank speaks


def test_ranks_sample_differently_from_one_prompt(letters, tmp_path):
    (tmp_path / "one.csv").write_text("topic\nthe same\n")
    flags = ["--data", tmp_path / "one.csv", "--holdout", 0, "--prompts-per-step", 2, "--lr", 0]
    flags += ["--group-size", 4, "--max-tokens", 32, "--steps", 2, "--out", tmp_path / "run"]
    succeed(two_ranks("nano_grpo", *letters, *flags))
    texts = [episode["text"] for episode in read_lines(tmp_path / "run/episodes.jsonl")]
    assert len(set(texts)) == len(texts) == 16


def test_two_ranks_resume_exactly(on_two, letters, tmp_path):
    for steps in (2, 4):
        succeed(
            two_ranks("nano_grpo", *letters, *RUN, "--steps", steps, "--out", tmp_path, "--resume")
        )
    assert untimed_metrics(tmp_path) == untimed_metrics(on_two[0])
    assert same_weights(saved_weights(tmp_path / "model"), saved_weights(on_two[0] / "model"))


def test_two_ranks_resume_in_mid_queue_and_sample_as_one_does(letters, tmp_path):
    flags = [*letters, *RUN, "--steps-per-sample", 3, "--tied", "resample", "--resume"]
    train(*flags, "--steps", 4, "--out", tmp_path / "one")
    for steps in (2, 4):
        succeed(two_ranks("nano_grpo", *flags, "--steps", steps, "--out", tmp_path / "two"))
    one, two = untimed_metrics(tmp_path / "one"), untimed_metrics(tmp_path / "two")
    assert [row["staleness"] for row in two[1:]] == [0, 1, 2, 0]
    for ours, expected in zip(two, one, strict=True):
        assert ours == pytest.approx(expected, rel=1e-3, abs=1e-5)


def test_resuming_on_another_number_of_ranks_names_both(on_two):
    job = launch("nano_grpo", "--out", on_two[0], "--resume")
    assert job.status == 2 and "saved by 2 rank(s), and this job has 1" in job.output


def fail_on_the_second_rank():
    if os.environ["RANK"] == "1":
        grpo.grpo_loss = lambda *_: 1 / 0


def test_when_one_rank_fails_the_other_ends_too(letters, tmp_path):
    jobs = two_ranks("nano_grpo", *letters, *RUN, "--out", tmp_path, before=fail_on_the_second_rank)
    assert all(job.status for job in jobs)
    assert "ZeroDivisionError" in jobs[1].output


def test_two_torchrun_nodes_on_loopback_train_as_two_ranks_do(on_two, letters, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", 2, "--nproc-per-node", 1]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    trainer = [ROOT / "nano_grpo.py", *letters, *RUN, "--steps", 4, "--out", tmp_path]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("MASTER_", "LOCAL_"))}
    nodes = [
        subprocess.Popen(map(str, [*torchrun, "--node-rank", node, *trainer]), env=clean | loopback)
        for node in range(2)
    ]
    assert [node.wait(300) for node in nodes] == [0, 0]
    assert untimed_metrics(tmp_path) == untimed_metrics(on_two[0])

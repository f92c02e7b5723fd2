"""A large save goes on beside the next steps. It counts only when whole, and no stop loses it."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch
from helpers import same_weights, saved_weights, untimed_metrics
from launch import Job, launch, train

from plumbing.training import checkpoint, logs, writer
from plumbing.training.format import METRICS, checkpoints


@pytest.fixture(scope="module")
def flags(letters):
    return [*letters, "--steps", 5, "--save-every", 3, "--prompts-per-step", 2, "--resume"]


@pytest.fixture(scope="module")
def plain(flags, tmp_path_factory):
    out = tmp_path_factory.mktemp("plain")
    train(*flags, "--out", out)
    return out


def in_the_writer(action):
    """Every save counts as large, and its process does this before it writes."""
    writer.LEAST_BYTES = 0
    finish, trainer = checkpoint.finish, os.getpid()

    def act_and_finish(unwritten, folder):
        if os.getpid() != trainer:
            action(folder.parents[1])
        finish(unwritten, folder)

    checkpoint.finish = act_and_finish


def wait_for_leave(run):
    while not (run / "go on").exists():
        time.sleep(0.01)


def held_writer():
    in_the_writer(wait_for_leave)


def failing_writer():
    in_the_writer(lambda run: 1 / 0)


def killed_writer():
    in_the_writer(lambda run: os.kill(os.getpid(), signal.SIGKILL))


def two_steps_past_a_held_save(flags, out):
    job = Job("nano_grpo", *flags, "--out", out, before=held_writer)
    job.wait_until(lambda: any(row["step"] == 5 for row in logs.read(out / METRICS)))
    assert not checkpoints(out)
    return job


def assert_ends_like(plain, out):
    assert untimed_metrics(out) == untimed_metrics(plain)
    assert same_weights(saved_weights(out / "model"), saved_weights(plain / "model"))


@pytest.mark.parametrize("signals", [[signal.SIGKILL], [signal.SIGINT, signal.SIGINT]])
def test_it_outlives_a_killed_run_and_holds_its_own_step_and_not_a_later_one(
    flags, plain, tmp_path, signals
):
    job = two_steps_past_a_held_save(flags, tmp_path)
    for number in signals:
        os.kill(job.process.pid, number)
        time.sleep(0.5)  # or two would count as one
    resumed = Job("nano_grpo", *flags, "--out", tmp_path)
    resumed.wait_until(lambda: "still be saving" in resumed.output)
    (tmp_path / "go on").touch()
    assert resumed.wait().status == 0 and "after step 3" in resumed.output
    assert_ends_like(plain, tmp_path)
    assert "Traceback" not in job.output


def test_ctrl_c_waits_for_it_and_saves_the_last_step_too(flags, plain, tmp_path):
    job = two_steps_past_a_held_save(flags, tmp_path)
    os.killpg(job.process.pid, signal.SIGINT)
    (tmp_path / "go on").touch()
    assert job.wait().status == 130 and "Saved step 5" in job.output
    assert list(checkpoints(tmp_path)) == [3, 5] and "failed" not in job.output
    assert not (checkpoints(tmp_path)[3] / "resume").exists()
    train(*flags, "--out", tmp_path)
    assert_ends_like(plain, tmp_path)


@pytest.mark.parametrize("fault", [failing_writer, killed_writer])
def test_if_it_fails_the_run_saves_by_itself(flags, plain, tmp_path, fault):
    job = launch("nano_grpo", *flags, "--out", tmp_path, before=fault)
    assert job.status == 0 and "the save of step 3 failed" in job.output
    assert ("ZeroDivisionError" in job.output) == (fault is failing_writer)
    assert 3 not in checkpoints(tmp_path) and not list(tmp_path.glob("checkpoints/.*"))
    assert_ends_like(plain, tmp_path)


def test_a_copy_that_would_crowd_the_containers_memory_is_not_made(monkeypatch):
    def worthwhile(gib, limit):
        limits = "vllm.utils.cpu_resource_utils.get_cgroup_memory_limit"
        monkeypatch.setattr(limits, lambda: limit * 2**30)
        return writer.is_worthwhile([torch.empty(gib * 2**28, device="meta")], Path("no model"))

    host = writer.psutil.virtual_memory()._replace(available=200 * 2**30)
    monkeypatch.setattr(writer.psutil, "virtual_memory", lambda: host)
    assert worthwhile(35, limit=128)
    assert not worthwhile(35, limit=48) and not worthwhile(140, limit=512)
    assert not worthwhile(1, limit=128)

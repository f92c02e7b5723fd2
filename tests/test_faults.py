"""Kills, signals, full disks and rewards that misbehave, in whole runs."""

import itertools
import json
import os
import pty
import random
import re
import shutil
import signal
import subprocess
import time
from functools import partial

import psutil
import pytest
import torch
from helpers import same_weights, saved_weights, untimed_metrics
from launch import Job, launch, train, two_ranks

import nano_grpo as grpo
from plumbing.storage.stored import read_log
from plumbing.training import checkpoint, tasks
from plumbing.training.format import checkpoints

SMALL = ["--prompts-per-step", 2, "--group-size", 4, "--max-tokens", 4, "--eval-every", 0]
SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")


def newest(out):
    return max(checkpoints(out), default=0)


def test_a_run_killed_at_20_random_moments_ends_as_if_it_never_was(letters, tmp_path):
    flags = [*letters, *SMALL, "--lr", 1e-3, "--save-every", 1, "--resume"]
    out, rng, during_a_save = tmp_path / "killed", random.Random(0), 0

    def saving():
        return any(out.glob("checkpoints/.*.partial"))

    for kill in range(20):
        job, first = Job("nano_grpo", *flags, "--steps", 200, "--out", out), newest(out)
        if kill % 5 == 0:  # while it starts, trims its logs or takes its first step
            config = out / "config.json"
            was = config.exists() and config.stat().st_mtime_ns
            job.wait_until(lambda: config.exists() and config.stat().st_mtime_ns != was)  # noqa: B023
        else:
            job.wait_until(lambda: newest(out) > first and (kill % 2 or saving()))  # noqa: B023
        time.sleep(rng.uniform(0, 0.15 if kill % 2 else 0.02))
        job.process.kill()
        assert job.wait().status == -signal.SIGKILL, job.output
        assert newest(out) >= first
        during_a_save += saving()

    steps = newest(out) + 1
    for folder in (out, tmp_path / "whole"):
        train(*flags, "--steps", steps, "--out", folder)
    assert during_a_save >= 3
    assert untimed_metrics(out) == untimed_metrics(tmp_path / "whole")
    assert same_weights(saved_weights(out / "model"), saved_weights(tmp_path / "whole/model"))
    assert [path.parent.name for path in out.glob("checkpoints/*/resume")] == [f"step-{steps:06d}"]
    assert not list(out.rglob("*.partial"))


def task_file(folder, reward_body):
    path = folder / "my_task.py"
    path.write_text(
        "import re, subprocess, time\n"
        "def build_prompt(problem, replies=()):\n"
        "    return [{'role': 'user', 'content': problem['topic']}]\n"
        "def reward(problem, replies):\n"
        "    if replies == ['I do not know.']: return {'r': 0}\n"  # the check before weights load
        f"    {reward_body}\n"
    )
    return path


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_run_and_its_children_even_in_a_stuck_reward(letters, tmp_path, number):
    task = task_file(tmp_path, "subprocess.run(['sh', '-c', 'echo stuck; sleep 1000'])")
    job = Job("nano_grpo", *letters, *SMALL, "--task", task, "--out", tmp_path / "run")
    job.wait_until(lambda: job.output.count("stuck") == 8)
    started = psutil.Process(job.process.pid).children(recursive=True)
    assert len(started) >= 8
    os.kill(job.process.pid, number)
    assert job.wait(30).status == 128 + number
    assert "Traceback" not in job.output
    _, alive = psutil.wait_procs(started, timeout=2)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)


SCORE = "return {'r': sum(map(ord, replies[0])) % 7}"
FOUR_STEPS = [*SMALL, "--steps", 4, "--lr", 1e-3, "--eval-every", 3, "--steps-per-sample", 2]


def start(ranks, *flags, **options):
    if ranks == 2:
        return two_ranks("nano_grpo", *flags, **options)
    return [launch("nano_grpo", *flags, **options)]


@pytest.fixture(scope="module")
def unbroken(letters, tmp_path_factory):
    """The flags of a run of four steps, and by the number of ranks, its folder."""
    folder = tmp_path_factory.mktemp("unbroken")
    flags = [*letters, *FOUR_STEPS, "--task", task_file(folder, SCORE), "--reward-timeout", 3]
    for ranks in (1, 2):
        assert not any(job.status for job in start(ranks, *flags, "--out", folder / str(ranks)))
    return flags, folder


def close_the_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 1)


def close_the_terminal():
    terminal, ours = pty.openpty()
    os.close(terminal)
    os.dup2(ours, 1)


def under_tee():
    """The signal reaches tee too, which ends first."""
    close_the_pipe()
    os.dup2(1, 2)
    os.kill(os.getpid(), signal.SIGTERM)


def run_out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 11.50 GiB.")


def signal_and_stick():
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(1000)


FAULTS = {
    **{name: partial(signal.raise_signal, getattr(signal, name)) for name in SIGNALS},
    "a closed pipe": close_the_pipe,
    "a closed terminal": close_the_terminal,
    "SIGTERM under tee": under_tee,
    "out of memory": run_out_of_memory,
    "SIGINT and a stuck task": signal_and_stick,
    "a stuck task": partial(time.sleep, 1000),
    "an exception": lambda: 1 / 0,
}


def plant(fault, where, ranks="01"):
    """Have it happen once, in step 3, or in that step's evaluation."""
    armed, steps = [os.environ.get("RANK", "0") in ranks], []
    next_groups, loss, load = grpo.next_groups, grpo.grpo_loss, tasks._load

    def strike(here):
        if here == where and steps[-1:] == [3] and armed and armed.pop():
            FAULTS[fault]()

    def loss_with_fault(logp, *rest):
        logp.register_hook(lambda _: strike("backward"))
        return loss(logp, *rest)

    def load_with_fault(path):
        task = load(path)
        prompt, reward = task.build_prompt, task.reward
        task.build_prompt = lambda *args: strike("prompt") or prompt(*args)
        task.reward = lambda problem, replies, episode: (
            strike("evaluation" if episode.evaluating else "reward") or reward(problem, replies)
        )
        return task

    grpo.next_groups = lambda step, *rest: steps.append(step) or next_groups(step, *rest)
    grpo.grpo_loss, tasks._load = loss_with_fault, load_with_fault


@pytest.mark.parametrize(
    ("fault", "where", "ranks", "status", "saved"),
    [
        ("SIGINT", "backward", "0", 130, 3),  # the update is finished first
        ("SIGINT and a stuck task", "reward", "0", 130, 2),
        ("SIGHUP", "evaluation", "0", 129, 3),
        ("SIGTERM under tee", "backward", "0", 143, 3),
        ("a closed pipe", "reward", "0", 141, 3),
        ("a closed terminal", "reward", "0", 141, 3),
        ("out of memory", "backward", "0", 1, 2),
        ("a stuck task", "prompt", "0", 2, 2),
        ("an exception", "evaluation", "0", 1, 3),
        ("SIGINT", "backward", "01", 130, 3),
        ("SIGHUP", "reward", "01", 129, 2),
        ("SIGTERM", "reward", "1", 143, 2),
        ("an exception", "reward", "1", 1, 2),
    ],
)
def test_an_interruption_keeps_the_last_finished_step_and_a_resume_equals_an_unbroken_run(
    unbroken, tmp_path, fault, where, ranks, status, saved
):
    (flags, folder), count = unbroken, 2 if "1" in ranks else 1
    jobs = start(count, *flags, "--out", tmp_path, before=partial(plant, fault, where, ranks))
    assert ({job.status for job in jobs}, newest(tmp_path)) == ({status}, saved), jobs[0].output
    if "tee" not in fault:
        assert re.search(f"Saved step {saved}, .* --resume", jobs[0].output)
    if "memory" in fault:
        assert "--micro-batch-tokens" in jobs[0].output

    assert not any(job.status for job in start(count, *flags, "--out", tmp_path, "--resume"))
    whole = folder / str(count)
    assert same_weights(saved_weights(tmp_path / "model"), saved_weights(whole / "model"))
    assert untimed_metrics(tmp_path) == untimed_metrics(whole)


def ignore_sighup_and_get_one():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    plant("SIGHUP", "reward")


def test_under_nohup_a_run_outlives_its_session(unbroken, tmp_path):
    train(*unbroken[0], "--out", tmp_path, before=ignore_sighup_and_get_one)
    assert newest(tmp_path) == 4


def stick_in_the_second_update():
    update, calls = grpo.Trainer.update, itertools.count()

    def sticking(*args):
        if next(calls):
            print("stuck", flush=True)
            time.sleep(1000)
        return update(*args)

    grpo.Trainer.update = sticking


def test_a_second_ctrl_c_ends_the_run_at_once_with_the_older_checkpoint_whole(letters, tmp_path):
    flags = [*letters, *SMALL, "--steps", 2, "--save-every", 1, "--out", tmp_path, "--resume"]
    job = Job("nano_grpo", *flags, before=stick_in_the_second_update)
    job.wait_until(lambda: "stuck\n" in job.output)
    os.kill(job.process.pid, signal.SIGINT)
    job.wait_until(lambda: "SIGINT: saving" in job.output)
    time.sleep(0.3)  # or the two would count as one
    os.kill(job.process.pid, signal.SIGINT)
    assert (job.wait(30).status, newest(tmp_path)) == (130, 1)
    assert "after step 1" in train(*flags).output


@pytest.mark.parametrize("more", [["--steps", 2], ["--steps", 5, "--save-every", 0]])
def test_a_dead_policy_stops_the_run_and_keeps_the_last_good_state(letters, tmp_path, more):
    flags = [*letters, *SMALL, "--out", tmp_path, "--resume"]
    train(*flags, "--steps", 1)
    job = launch("nano_grpo", *flags, *more, "--lr", 1e30)
    assert job.status == 2 and "not finite" in job.output and "Done" not in job.output
    assert newest(tmp_path) == 1 and (tmp_path / "checkpoints/step-000001/resume").exists()


def run_once_already():
    grpo.main([*json.loads(os.environ["FLAGS"]), "--out", os.environ["FIRST"]])


def test_a_second_run_in_one_process_is_refused_in_a_sentence(letters, tmp_path):
    flags = [str(flag) for flag in (*letters, *SMALL, "--steps", 1)]
    env = {"FLAGS": json.dumps(flags), "FIRST": str(tmp_path / "first")}
    job = launch(
        "nano_grpo", *flags, "--out", tmp_path / "second", env=env, before=run_once_already
    )
    assert job.status == 2 and "needs a process of its own" in job.output
    assert "Traceback" not in job.output and (tmp_path / "first/model").exists()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return {'r': float('nan')}", ["returned {'r': nan}", "'topic': 'no. "]),
        ("return None", ["returned None", "'topic': 'no. "]),
        ("return {'r': 1 / 0}", ["Traceback", "my_task.py", "ZeroDivisionError", "'topic': 'no. "]),
        ("time.sleep(1000)", ["no result after 1 s", "--reward-timeout", "'topic': 'no. "]),
        ("re.match('(a+)+$', 'a' * 99 + 'b')", ["Timeout", "my_task.py"]),
    ],
)
def test_a_broken_reward_stops_the_run_and_says_where(letters, tmp_path, body, expected):
    flags = ["--task", task_file(tmp_path, body), "--reward-timeout", 1, "--out", tmp_path / "run"]
    job = launch("nano_grpo", *letters, *SMALL, *flags)
    assert job.status in (1, 2, -signal.SIGKILL)
    assert [text for text in expected if text not in job.output] == []
    assert not checkpoints(tmp_path / "run")


def test_steps_of_only_tied_groups_are_reported_and_move_nothing(letters, tiny, tmp_path):
    flags = ["--task", task_file(tmp_path, "return {'r': 0.35}"), "--kl-coef", 0, "--steps", 5]
    job = train(*letters, *SMALL, *flags, "--out", tmp_path / "run")
    assert "every group has tied for 5 steps" in job.output
    assert same_weights(saved_weights(tmp_path / "run/model"), saved_weights(tmp_path / tiny))


def spoil_the_loss():
    loss = grpo.grpo_loss
    grpo.grpo_loss = lambda *args: (loss(*args)[0] * torch.inf, loss(*args)[1])


def test_a_gradient_that_is_not_finite_is_reported_and_moves_nothing(letters, tiny, tmp_path):
    job = train(*letters, *SMALL, "--steps", 1, "--out", tmp_path, before=spoil_the_loss)
    assert "the gradient was not finite" in job.output
    assert same_weights(saved_weights(tmp_path / "model"), saved_weights(tmp_path / tiny))


@pytest.fixture
def small_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=30m", "tmpfs", tmp_path]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    yield tmp_path
    subprocess.run(["umount", tmp_path], check=True)


def fill_the_disk_before_the_second_save():
    save = checkpoint.begin

    def fill_and_save(*args):
        folder = args[-1]
        if "000002" in folder.name and not (folder.parents[2] / "filler").exists():
            filler = bytes(shutil.disk_usage(folder).free - 2**20)
            (folder.parents[2] / "filler").write_bytes(filler)
        return save(*args)

    checkpoint.begin = fill_and_save


def test_a_full_disk_leaves_the_last_checkpoint_whole_and_is_seen_at_the_start(letters, small_disk):
    out = small_disk / "run"
    flags = [*letters, *SMALL, "--steps", 3, "--save-every", 1, "--out", out, "--resume"]
    job = launch("nano_grpo", *flags, before=fill_the_disk_before_the_second_save)
    assert job.status == 2 and "The disk is full" in job.output
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["step-000001"]

    job = launch("nano_grpo", *flags)
    assert job.status == 2 and "Free some space" in job.output and "vLLM" not in job.output
    (small_disk / "filler").unlink()
    assert "after step 1" in train(*flags).output
    assert [row["step"] for row in read_log(out)] == [1, 2, 3]


def test_a_second_run_cannot_write_into_a_folder_that_is_in_use(letters, tmp_path):
    flags = [*letters, *SMALL, "--steps", 10_000, "--save-every", 0, "--out", tmp_path, "--resume"]
    first = Job("nano_grpo", *flags)
    first.wait_until((tmp_path / "metrics.jsonl").exists)
    second = launch("nano_grpo", *flags)
    first.process.kill()
    assert second.status == 2 and "Another run is using" in second.output

"""A vLLM that keeps its memory through an update samples the same, and never from old weights."""

import pytest
from helpers import same_weights, saved_weights, untimed_metrics
from launch import launch, train

import nano_grpo as grpo
from plumbing.training import engine

SMALL = ["--steps", 3, "--prompts-per-step", 2, "--group-size", 4, "--eval-every", 2]


def print_sleeps():
    from vllm import LLM

    sleep = LLM.sleep
    LLM.sleep = lambda llm, level: print(f"<level {level}>") or sleep(llm, level=level)


def test_awake_and_asleep_give_the_same_run(letters, tmp_path):
    awake, asleep = tmp_path / "awake", tmp_path / "asleep"
    paused = train(*letters, *SMALL, "--out", awake, before=print_sleeps).output
    slept = train(
        *letters, *SMALL, "--out", asleep, "--sleep", "always", before=print_sleeps
    ).output
    assert (paused.count("<level 0>"), slept.count("<level 0>")) == (3, 0)
    assert slept.count("<level 2>") == paused.count("<level 2>") + 3
    assert untimed_metrics(awake) == untimed_metrics(asleep)
    assert same_weights(saved_weights(awake / "model"), saved_weights(asleep / "model"))


def miss_the_sync():
    update = grpo.Trainer.update

    def update_and_never_sync(*args):
        grpo.sync = lambda *_: None
        return update(*args)

    grpo.Trainer.update = update_and_never_sync


def miss_the_sleep_too():
    miss_the_sync()
    engine.Engine.sleep = lambda _: None


@pytest.mark.parametrize("fault", [miss_the_sync, miss_the_sleep_too])
def test_a_fork_that_misses_a_sync_is_stopped_before_it_samples(letters, tmp_path, fault):
    job = launch("nano_grpo", *letters, *SMALL, "--out", tmp_path, before=fault)
    assert job.status == 1 and "sync before sampling" in job.output
    assert "Saved step 1" in job.output and untimed_metrics(tmp_path)[-1]["step"] == 1

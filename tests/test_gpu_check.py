"""`make gpu-check`, as far as a CPU goes."""

import re
from dataclasses import replace

import pytest
from launch import CONTEXT

from checks import gpu_check
from plumbing.preflight import memory
from plumbing.preflight.memory import GIB
from plumbing.training import process


@pytest.fixture(autouse=True)
def quick_processes(monkeypatch):
    monkeypatch.setattr(gpu_check, "CONTEXT", CONTEXT)


def test_on_a_cpu_it_says_what_it_could_not_check(tiny, capsys):
    # This model earns nothing at Countdown, so every group ties, and that must not fail the check.
    gpu_check.main(["--model", tiny, "--max-tokens", "4", "--prompts-per-step", "2"])
    report = capsys.readouterr().out.partition("GPU check")[2]
    assert re.findall(r"(?m)^  (\w+(?: checked)?)", report) == ["ok"] * 5 + ["not checked"] * 3
    assert re.search(r"time of a sync: [\d.]+ s asleep, [\d.]+ s awake", report)


@pytest.mark.parametrize(
    ("gib", "recipe"),
    [(79.2, "countdown"), (22.0, "countdown-24gb"), (15.6, "countdown-16gb"), (7.6, None)],
)
def test_it_ends_with_the_largest_recipe_that_fits(gib, recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "card_bytes", lambda _: gib * GIB)
    assert gpu_check.largest_recipe(tmp_path) == recipe


def test_the_recipes_first_steps_give_the_time_of_the_whole_run(letters, tmp_path):
    findings = gpu_check.real_run([*letters, "--steps", "30000"], tmp_path / "run")
    assert [passed for passed, _ in findings] == [True, True, True, None, True]
    *_, last = gpu_check.trained_steps(tmp_path / "run")
    assert f"so 30000 take {30000 * last['seconds/step'] / 60:.0f} minutes" in findings[-1][1]


def test_a_sleep_that_frees_nothing_and_a_peak_above_its_estimate_fail(monkeypatch):
    needs = memory.Estimate(80 * GIB, 40 * GIB, 6 * GIB, 4 * GIB, 1, 60 * GIB, 0, awake=False)
    monkeypatch.setattr(process, "has_gpu", lambda: True)
    monkeypatch.setattr(memory, "estimate", lambda *_, **__: needs)

    def verdicts(awake, asleep, trained):
        seen = {"awake": [awake], "asleep": [asleep], "trained": [trained]}
        return [passed for passed, _ in gpu_check.memory_findings(None, seen)]

    assert verdicts(52, 42, 60) == [True, True, True]
    assert verdicts(60, 59, 67) == [False, False, False]

    needs = replace(needs, awake=True)
    assert verdicts(52, 52, 70) == [True, True, True]
    assert verdicts(52, 42, 78) == [False, True, False]


def test_on_a_gpu_the_recipe_is_timed_asleep_and_awake(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "has_gpu", lambda: True)
    monkeypatch.setattr(memory, "card_bytes", lambda _: 79.2 * GIB)
    monkeypatch.setattr(gpu_check, "small_run", lambda *_: [(True, "")])
    monkeypatch.setattr(gpu_check, "attention_finding", lambda: (True, ""))
    monkeypatch.setattr(gpu_check, "real_run", lambda flags, _: [(True, flags[-1])])
    _, *real = gpu_check.all_findings([], tmp_path).values()
    assert real == [[(True, "always")], [(True, "auto")]]

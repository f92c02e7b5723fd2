"""TrainState: what a fork puts there is saved as it was at the end of the last finished step."""

import random
import threading
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_resumes_exactly, untimed_metrics
from launch import launch, two_ranks

import nano_grpo as grpo
from plumbing.messages import UserError
from plumbing.training import state as states
from plumbing.training.folder import RunFolder
from plumbing.training.format import checkpoints
from plumbing.training.unpickle import Trust

FIELD, UPDATE = "    queue: Queue\n", "        metrics = trainer.update(groups, cfg, "
LOG, SAMPLE = "        report.log(step, metrics, groups)\n", "        groups = next_groups("
ADAPTIVE_KL = {
    FIELD: FIELD + "    kl_scale: float = 1.0\n",
    UPDATE: "        scaled = replace(cfg, kl_coef=cfg.kl_coef * state.kl_scale)\n"
    + UPDATE.replace("cfg", "scaled"),
    LOG: '        state.kl_scale *= 2.0 if metrics["kl"] > 1e-3 else 0.5\n'
    '        metrics["kl_scale"] = state.kl_scale\n' + LOG,
}
REPLAY = {  # its buffer changes before the step samples too, and so before a reward can fail
    FIELD: FIELD + "    buffer: list[Group] = field(default_factory=list)\n",
    SAMPLE: "        for old in state.buffer:\n            old[0].reward += 0.1\n" + SAMPLE,
    "        assign_advantages(groups, cfg)  # better": (
        "        old = random.sample(state.buffer, min(2, len(state.buffer)))\n"
        "        state.buffer += groups\n"
        "        groups = groups + [[replace(e, age=1) for e in group] for group in old]\n"
        "        assign_advantages(groups, cfg)  # better"
    ),
}
SCORES = {  # what an evaluation found decides later steps
    FIELD: FIELD + "    scale: float = 1.0\n",
    "            evaluate(folder, sampler, data, report, cfg)\n\n": (
        "            scores = evaluate(folder, sampler, data, report, cfg)\n"
        '            state.scale *= 0.5 + scores["eval/holdout/reward"]\n\n'
    ),
    "learning_rate(step, cfg))  #": "state.scale * learning_rate(step, cfg))  #",
}


def fork_with(edits, folder, monkeypatch):
    script = Path(grpo.__file__).read_text()
    for old, new in edits.items():
        assert script.count(old) == 1, old
        script = script.replace(old, new)
    (folder / "fork.py").write_text(script)
    monkeypatch.syspath_prepend(folder)


def flags_for(letters):
    more = ["--kl-coef", 0.05, "--lr", 3e-3, "--eval-every", 2]
    return [*letters, *more, "--steps", 4, "--resume"]


@pytest.mark.parametrize("edits", [ADAPTIVE_KL, REPLAY, SCORES], ids=["kl", "replay", "scores"])
def test_a_fork_resumes_exactly_after_a_stop_and_after_a_failed_reward(
    edits, letters, tmp_path, monkeypatch
):
    fork_with(edits, tmp_path, monkeypatch)
    flags = flags_for(letters)
    assert_resumes_exactly(flags, tmp_path)


def test_each_rank_gets_its_own_state_back(letters, tmp_path, monkeypatch):
    count = "        state.mine += 1 + ranks.index()\n"
    count += '        metrics["last"] = ranks.gather(state.mine)[-1]\n'
    fork_with({FIELD: FIELD + "    mine: int = 0\n", LOG: count + LOG}, tmp_path, monkeypatch)
    for steps in (1, 2):
        two_ranks("fork", *flags_for(letters), "--out", tmp_path / "run", "--steps", steps)
    assert untimed_metrics(tmp_path / "run")[-1]["last"] == 4


def test_a_field_that_cannot_be_saved_stops_the_run_at_its_start(letters, tmp_path, monkeypatch):
    edit = {FIELD: FIELD + "    schedule: Any = field(default_factory=lambda: lambda step: 1)\n"}
    fork_with(edit, tmp_path, monkeypatch)
    job = launch("fork", *letters, "--out", tmp_path / "run")
    assert job.status == 2 and "field `schedule` cannot be saved" in job.output
    assert not (tmp_path / "run").exists()


class Average:
    def __init__(self):
        self.values = [1.0]


@dataclass
class State:
    value: object = None
    others: list = field(default_factory=list)


def reloaded(state, fresh, tmp_path, change=lambda: None):
    snapshot = states.Snapshot(state, Trust(state))
    change()
    torch.save(snapshot.fields, tmp_path / "state.pt", pickle_protocol=states.PROTOCOL)
    states.restore(fresh, Trust(fresh).load(tmp_path / "state.pt", None))
    return fresh


def test_plain_values_generators_and_the_scripts_own_classes_come_back(tmp_path):
    def made():
        generators = [random.Random(1), np.random.default_rng(1), torch.Generator().manual_seed(1)]
        return State({"a": deque([{1}], 2), "b": np.ones(2), "c": Average()}, generators)

    def draws(python, numpy, pytorch):
        return python.random(), numpy.random(), torch.rand(1, generator=pytorch).item()

    state = made()
    found = reloaded(state, State(), tmp_path, lambda: state.value["c"].values.append(2.0))
    assert repr(found.value["a"]) == "deque([{1}], maxlen=2)" and found.value["b"].sum() == 2
    assert found.value["c"].values == [1.0] and draws(*found.others) == draws(*made().others)


def test_a_tensor_a_small_module_and_their_optimizer_are_filled_in_place(tmp_path):
    def made():
        head, alpha = torch.nn.Linear(2, 1), torch.zeros(1, requires_grad=True)
        state = State(head)
        state.alpha, state.adam = alpha, torch.optim.Adam([*head.parameters(), alpha], lr=0.1)
        return state

    def step(state):
        state.adam.zero_grad()
        (state.value(torch.ones(2)) + state.alpha - 3).square().backward()
        state.adam.step()

    state = made()
    step(state)
    fresh = reloaded(state, made(), tmp_path, lambda: step(state))
    step(fresh)
    assert torch.equal(fresh.alpha, state.alpha)
    assert torch.equal(fresh.value.weight, state.value.weight)


def folder_with(state, path):
    trainer = SimpleNamespace(updates=0, engine=SimpleNamespace(global_steps=0))
    return RunFolder(path, 0, trainer, state, Trust(state), None, save_every=0, seed=0), trainer


class OnlySaves:
    def state_dict(self):
        return {}


@pytest.mark.parametrize(
    "value", [threading.Lock(), [torch.nn.Linear(1, 1)], Path.cwd, iter({1: 2}), OnlySaves()]
)
def test_what_could_not_be_loaded_again_is_refused_by_name(value, tmp_path):
    with pytest.raises(UserError, match="field `value` cannot be"):
        folder_with(State(value), tmp_path)


def test_a_module_that_a_resume_would_not_find_is_refused(tmp_path):
    folder, _ = folder_with(State(), tmp_path)
    with pytest.raises(UserError, match=r"`value` must have a `state_dict` from the start"):
        folder.end_step(1, State(torch.nn.Linear(1, 1)))


@pytest.mark.parametrize("what", ["the policy", "TrainState's field `value`"])
def test_a_step_is_not_saved_once_the_next_has_moved_what_was_not_copied(what, tmp_path):
    state = State(torch.nn.Linear(2048, 2049))
    folder, trainer = folder_with(state, tmp_path)
    with pytest.raises(ZeroDivisionError) as caught, folder:
        folder.end_step(1, state)
        if what == "the policy":
            trainer.updates += 1
        else:
            state.value.weight.data[0, 0] += 1e-6
        raise ZeroDivisionError
    assert f"{what} has changed" in caught.value.__notes__[0] and not checkpoints(tmp_path)


def test_a_pickle_cannot_make_a_sampler_or_a_trainer():
    with pytest.raises(UserError, match="Trainer"):
        Trust(grpo.TrainState(grpo.Queue())).loads(b"cnano_grpo\nTrainer\n.")

"""Sampling ahead and resampling ties."""

import shutil
from types import SimpleNamespace

import pytest
from helpers import (
    assign,
    config,
    episode,
    gradient_of_update,
    relative_gap,
    same_weights,
    sampler_for,
    saved_weights,
    sgd_trainer,
    stock_model,
    topics,
    untimed_metrics,
)
from launch import train
from textbook import textbook_gradient

import nano_grpo as grpo
from plumbing.messages import UserError
from plumbing.storage.stored import read_log


def steps_of(count, ties=lambda number: False, **settings):
    """Each step's trained groups and all its groups, by number and age, and the draws asked for."""
    cfg, asked = config(prompts_per_step=2, **settings), []
    state = grpo.TrainState(grpo.Queue())
    data = SimpleNamespace(draw=lambda batch, step: [2 * (batch - 1), 2 * (batch - 1) + 1])

    def sample(numbers, cfg, label):
        asked.append([number // 2 + 1 for number in numbers[::2]])
        assert label == f"step {asked[-1][0]}"
        return [[episode([n], reward=0), episode([n], reward=not ties(n))] for n in numbers]

    def shown(groups):
        return [(group[0].tokens[0], group[0].age) for group in groups]

    steps = []
    for step in range(1, count + 1):
        groups = grpo.next_groups(step, state, SimpleNamespace(sample=sample), data, cfg)
        assign(groups, cfg)
        steps.append((shown(group for group in groups if group[0].weight), shown(groups)))
    return steps, asked


def test_one_sampling_serves_k_steps_whose_groups_grow_older():
    steps, asked = steps_of(4, steps_per_sample=3)
    assert asked == [[1, 2, 3], [4, 5, 6]]
    assert [taken for taken, _ in steps] == [
        [(0, 0), (1, 0)],
        [(2, 1), (3, 1)],
        [(4, 2), (5, 2)],
        [(6, 0), (7, 0)],
    ]


def test_resampling_passes_over_ties_and_keeps_what_is_left_for_the_next_step():
    steps, asked = steps_of(2, lambda number: number in (0, 4), tied="resample")
    assert asked == [[1], [2], [3]]
    assert steps == [
        ([(1, 0), (2, 0)], [(0, 0), (1, 0), (2, 0)]),
        ([(3, 1), (5, 0)], [(3, 1), (4, 0), (5, 0)]),
    ]


def test_resampling_gives_up_at_its_bound_and_says_so(capsys):
    ((taken, seen),), _ = steps_of(1, lambda number: number != 5, tied="resample")
    assert (taken, len(seen)) == ([(5, 0)], 16)
    assert "trains on 1 of 2 groups" in capsys.readouterr().out


def stale_step(tiny, ages):
    cfg = config(tiny, kl_coef=0.1, micro_batch_tokens=60)
    groups = sampler_for(cfg).sample(topics(3), cfg, "any")
    for group, age in zip(groups, ages):
        for g, e in enumerate(group):
            e.reward, e.age = g % 3, age
    assign(groups, cfg)
    return sgd_trainer(cfg), groups, cfg


def test_a_stale_steps_gradient_is_textbook_ppo_against_the_policy_that_sampled(tiny):
    trainer, groups, cfg = stale_step(tiny, [1, 1, 1])
    policy, start = stock_model(tiny), stock_model(tiny)
    trainer.update(groups, cfg, lr=0.2)  # an earlier step moves the policy
    policy.load_state_dict(trainer.model.state_dict())
    ours, metrics = gradient_of_update(trainer, groups, cfg)
    gap = relative_gap(ours, textbook_gradient(policy, start, groups, 0.1, old_policy=start))
    print("relative gradient gap", gap)
    assert gap < 1e-5 and metrics["clip_frac"] > 0.05


def test_the_gap_is_checked_on_fresh_groups_and_stale_ones_do_not_dilute_it(tiny):
    trainer, groups, cfg = stale_step(tiny, [2, 2, 0])
    for e in groups[0] + groups[1] + groups[2]:
        e.logprobs = [logp - (3.0 if e.age else 0.1) for logp in e.logprobs]
    assert trainer.update(groups, cfg, lr=0.0)["logprob_gap"] == pytest.approx(0.1, abs=1e-4)
    for e in groups[2]:
        e.logprobs = [logp - 0.2 for logp in e.logprobs]
    with pytest.raises(UserError, match="not the same model"):
        trainer.update(groups, cfg, lr=0.0)


HALF_TIED = """
def build_prompt(problem, replies=()):
    return [{"role": "user", "content": problem["topic"]}]


def reward(problem, replies):
    return {"r": sum(map(ord, replies[-1])) % 7 if int(problem["topic"][4:]) % 2 else 0}
"""


def count_syncs():
    send = grpo.send_weights
    grpo.send_weights = lambda *args: print("synced") or send(*args)


def test_a_run_resumes_exactly_in_mid_queue_and_wakes_vllm_only_to_sample(letters, tmp_path):
    (tmp_path / "task.py").write_text(HALF_TIED)
    flags = [*letters, "--task", tmp_path / "task.py", "--prompts-per-step", 2, "--eval-every", 0]
    flags += ["--steps-per-sample", 5, "--tied", "resample", "--resume"]
    job = train(*flags, "--steps", 5, "--out", tmp_path / "whole", before=count_syncs)
    for steps in (1, 5):
        train(*flags, "--steps", steps, "--out", tmp_path / "parts")
    rows = untimed_metrics(tmp_path / "whole")
    assert rows == untimed_metrics(tmp_path / "parts")
    assert same_weights(*(saved_weights(tmp_path / run / "model") for run in ("whole", "parts")))

    assert [row["decode_passes"] for row in rows[:2]] == [16, 0]
    assert job.output.count("synced") - 1 == sum(row["decode_passes"] > 0 for row in rows) < 4
    assert [row["staleness"] for row in rows[:2]] == [0, 1]
    assert [row["tied_frac"] for row in rows] == pytest.approx(
        [1 - 2 / row["sampled_groups"] for row in rows]
    )
    assert max(row["sampled_groups"] for row in rows) > 2


OWN_CLASS = """
from dataclasses import dataclass

@dataclass
class Topic:
    number: int

def problems():
    return [{"topic": Topic(number)} for number in range(14)]
"""


def test_a_problems_own_objects_come_back_whole_from_a_saved_queue(letters, tmp_path):
    (tmp_path / "rows.py").write_text(OWN_CLASS)
    flags = [*letters, "--data", tmp_path / "rows.py", "--steps-per-sample", 2, "--eval-every", 0]
    for steps in (1, 2):
        train(*flags, "--steps", steps, "--resume", "--out", tmp_path / "run")
    last = read_log(tmp_path / "run", "episodes.jsonl")[-1]
    assert untimed_metrics(tmp_path / "run")[-1]["staleness"] == 1
    assert last["step"] == 2 and str(last["problem"]["topic"]).startswith("Topic(number=")


def test_a_step_whose_groups_all_tie_goes_on_without_an_update(letters, tmp_path):
    (tmp_path / "task.py").write_text(HALF_TIED.replace("% 7", "* 0"))
    flags = ["--task", tmp_path / "task.py", "--prompts-per-step", 1, "--max-tokens", 2]
    train(*letters, *flags, "--tied", "resample", "--steps", 1, "--out", tmp_path / "run")
    row = untimed_metrics(tmp_path / "run")[-1]
    assert (row["sampled_groups"], row["tied_frac"], row["trained_tokens"]) == (8, 1, 0)


def test_a_resume_drops_a_queue_that_other_rules_judged(letters, tmp_path):
    task = tmp_path / "task.py"
    task.write_text(HALF_TIED)
    flags = [*letters, "--task", task, "--steps-per-sample", 2, "--eval-every", 0, "--resume"]
    train(*flags, "--steps", 1, "--out", tmp_path / "first")

    def staleness_after(name, *more):
        out = shutil.copytree(tmp_path / "first", tmp_path / name)
        train(*flags, "--steps", 2, "--out", out, *more)
        return untimed_metrics(out)[-1]["staleness"]

    assert staleness_after("logging", "--log-groups", 1) == 1
    assert staleness_after("setting", "--mask-truncated") == 0
    task.write_text(HALF_TIED.replace("% 7", "% 5"))
    assert staleness_after("reward") == 0

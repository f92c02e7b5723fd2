"""What a task may ask for besides its problem and replies: `episode` and `group`."""

import threading
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from helpers import ASK, config, sampler_for, task_of, topics, watch

import nano_grpo as grpo
from plumbing.messages import UserError

END_OF_TURN = 2


def test_each_episode_starts_from_its_own_copy_of_the_state(tiny, monkeypatch):
    def build_prompt(problem, replies, episode):
        episode.state.setdefault("turns", []).append(len(replies))
        return ASK

    def reward(problem, replies, *, episode):
        assert (episode.replies, episode.lengths, episode.truncated) == (replies, [1] * 3, False)
        episode.state["cannot be saved"] = threading.Lock()
        return {"r": float(episode.state["turns"] == [0, 1, 2]), "other": None}

    cfg = config(tiny, max_turns=3)
    sampler = sampler_for(cfg, task_of(build_prompt, reward))
    watch(monkeypatch, sampler, allowed_token_ids=[END_OF_TURN])
    (group,) = sampler.sample([{}], cfg, "any")
    assert [(e.parts, e.state) for e in group] == [({"r": 1}, {})] * 4


def test_a_groups_reward_waits_for_the_group_and_holds_up_no_other(tiny, monkeypatch):
    long_one_is_graded = threading.Event()

    def build_prompt(problem, replies):
        return ASK if len(replies) < problem["turns"] else []

    def reward(problem, replies, episode, group):
        if problem["turns"] == 3:
            long_one_is_graded.set()
        assert long_one_is_graded.wait(60) and any(e is episode for e in group)
        return {"replies": sum(len(e.replies) for e in group)}

    cfg = config(tiny, max_turns=5)
    sampler = sampler_for(cfg, task_of(build_prompt, reward))
    watch(monkeypatch, sampler, allowed_token_ids=[END_OF_TURN])
    groups = sampler.sample([{"turns": 1}, {"turns": 3}], cfg, "any")
    assert [[e.reward for e in group] for group in groups] == [[4] * 4, [12] * 4]


@pytest.mark.parametrize("by_group", [False, True])
def test_128_slow_rewards_wait_at_the_same_time(tiny, by_group):
    together = threading.Barrier(128, timeout=60)

    def alone(problem, replies):
        return {"place": together.wait()}

    reward = (lambda problem, replies, group: alone(problem, replies)) if by_group else alone
    cfg = config(tiny, max_tokens=1, group_size=8)
    groups = sampler_for(cfg, task_of(reward=reward)).sample(topics(16), cfg, "any")
    assert sorted(e.reward for group in groups for e in group) == list(range(128))


def test_the_first_two_parameters_may_have_any_name():
    task = task_of(reward=lambda group, episode: {"r": group["n"] + len(episode)})
    assert task.reward({"n": 2}, ["a"]) == {"r": 3}


def test_a_caller_that_has_no_episode_is_refused_by_a_task_that_needs_one():
    task = task_of(reward=lambda problem, replies, episode: {"r": 0})
    with pytest.raises(UserError, match="asks for `episode`"):
        task.reward({}, ["a"])
    task.rehearse({}, "a")


@pytest.mark.parametrize(("asked", "size"), [(None, 4), (2, 2)])
def test_an_evaluation_gives_whole_groups_to_a_reward_that_asks_for_them(tiny, asked, size):
    def reward(problem, replies, episode, group):
        return {"correct": episode is group[0], "_size": len(group), "_exam": episode.evaluating}

    cfg = config(tiny, max_tokens=1, eval_samples=asked)
    data = SimpleNamespace(eval_sets={"set": topics(2)})
    sampler, report = sampler_for(cfg, task_of(reward=reward)), Mock(scores=lambda step: {})
    scores = grpo.evaluate(Mock(), sampler, data, report, cfg)
    found = [scores[f"eval/set/{key}"] for key in ("_size", "_exam", "correct", f"pass@{size}")]
    assert found == [size, 1, 1 / size, 1]

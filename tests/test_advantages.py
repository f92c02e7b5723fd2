import asyncio

import pytest
from helpers import assign, config, episode, task_of

import nano_grpo as grpo


def compared(rewards, lengths=None, truncated=(), **settings):
    lengths = lengths or [[1] * len(row) for row in rewards]
    groups = [
        [
            episode(reply=[6] * n, reward=r, truncated=(p, g) in truncated)
            for g, (r, n) in enumerate(zip(*rows))
        ]
        for p, rows in enumerate(zip(rewards, lengths))
    ]
    assign(groups, config(**settings))
    flat = [e for group in groups for e in group]
    return [e.advantage for e in flat], [e.weight for e in flat]


def test_an_advantage_is_the_reward_less_the_mean_over_the_population_deviation():
    assert compared([[1, 0, 0, 0]])[0] == pytest.approx([3**0.5] + [-(3**-0.5)] * 3)


def test_without_scaling_it_is_the_reward_less_the_mean():
    assert compared([[1, 0, 0, 0]], scale_advantages=False)[0] == [0.75, -0.25, -0.25, -0.25]


@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.1] * 7, [0.1 + 0.2, 0.3], [1e9 + 0.1] * 3])
def test_equal_rewards_give_exactly_zero_despite_rounding(rewards):
    assert compared([rewards])[0] == [0.0] * len(rewards)


def test_groups_with_the_same_prompt_stay_apart():
    assert compared([[0, 0], [1, 1]])[0] == [0, 0, 0, 0]


def test_a_masked_episode_is_out_of_the_loss_and_of_its_groups_statistics():
    advantages, weights = compared([[1, 0, 9]], truncated=[(0, 2)], mask_truncated=True)
    assert advantages == pytest.approx([1, -1, 0])
    assert weights == [0.5, 0.5, 0]


def test_a_truncated_episode_counts_unless_masked():
    assert compared([[1, 0]], truncated=[(0, 1)])[0] == pytest.approx([1, -1])


def test_ties_are_found_after_masks_and_penalties():
    assert compared([[0.35, 0.35, 0.35, 0]], truncated=[(0, 3)], mask_truncated=True)[0] == [0] * 4
    penalised = compared([[1, 0.5]], [[10, 2]], max_tokens=12, overlong_tokens=4)
    assert penalised[0] == [0, 0]


def test_the_overlong_penalty_rises_from_0_at_1536_tokens_to_1_at_2048():
    settings = {"max_tokens": 2048, "overlong_tokens": 512, "scale_advantages": False}
    advantages, _ = compared([[1, 1, 1, 1]], [[100, 1536, 1792, 2048]], **settings)
    assert [a - advantages[0] for a in advantages] == [0, 0, -0.5, -1]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"average": "token"}, [1 / 12] * 4),
        ({"average": "episode"}, [1 / 4, 1 / 12, 1 / 8, 1 / 24]),
        ({"average": "prompt"}, [1 / 8, 1 / 8, 1 / 16, 1 / 16]),
        ({"average": "constant", "max_tokens": 10}, [1 / 40] * 4),
        ({"average": "prompt", "tied": "drop"}, [1 / 4, 1 / 4, 0, 0]),
        ({"average": "token", "tied": "drop"}, [1 / 4, 1 / 4, 0, 0]),
        ({"average": "constant", "tied": "drop", "max_tokens": 10}, [1 / 20, 1 / 20, 0, 0]),
        ({"tied": "skip", "kl_coef": 0.0}, [1 / 12, 1 / 12, 0, 0]),
        ({"tied": "train", "kl_coef": 0.0}, [1 / 12] * 4),
    ],
)
def test_each_average_gives_its_weights(settings, expected):
    assert compared([[1, 0], [1, 1]], [[1, 3], [2, 6]], **settings)[1] == pytest.approx(expected)


@pytest.mark.parametrize("average", ["token", "episode", "prompt", "constant"])
def test_a_step_with_everything_masked_has_only_zeros(average):
    everything = {"truncated": [(0, 0), (0, 1)], "mask_truncated": True}
    assert compared([[1, 0]], average=average, **everything) == ([0, 0], [0, 0])


def test_the_schedule_warms_up_stays_flat_and_decays_to_a_tenth():
    cfg = config(lr=1.0, steps=200, warmup_steps=10, decay_steps=40)
    rates = [grpo.learning_rate(step, cfg) for step in (1, 5, 10, 160, 180, 200)]
    assert rates == pytest.approx([0.1, 0.5, 1, 1, 0.55, 0.1])
    assert grpo.learning_rate(300, config(lr=1.0, steps=300)) == 1


@pytest.mark.parametrize("reward", [0, 1])
def test_resampling_judges_a_tie_before_the_length_penalty(reward):
    settings = {"max_tokens": 12, "overlong_tokens": 4, "tied": "resample"}
    advantages, weights = compared([[reward] * 2, [1, 0.5]], [[2, 10], [12, 2]], **settings)
    assert advantages == pytest.approx([0, 0, -1, 1]) and weights == [0, 0, 1 / 14, 1 / 14]


def test_an_episode_with_no_verdict_has_no_advantage_and_is_out_of_the_baseline():
    sampler = grpo.Sampler.__new__(grpo.Sampler)  # grading needs no engine
    sampler.task = task_of(reward=lambda problem, _: {"judge": problem["score"], "_turns": 1})
    group = [grpo.Episode({"score": n}, replies=["x"], lengths=[1]) for n in (0.9, 0.8, 0.7, None)]
    for each in group:
        asyncio.run(sampler.grade(each))
    grpo.assign_advantages([group], config(scale_advantages=False))
    assert [each.advantage for each in group] == pytest.approx([0.1, 0, -0.1, 0])

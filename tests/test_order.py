import json
from collections import Counter
from types import SimpleNamespace

import pytest
from helpers import config, task_for, topics

import nano_grpo as grpo
from plumbing.data import Data, curriculum, order, problem_key
from plumbing.messages import UserError
from plumbing.training import models


def test_each_epoch_draws_every_problem_once_in_a_new_order():
    drawn = [number for step in range(1, 6) for number in order.shuffled(10, 4, 0, step)]
    assert sorted(drawn[:10]) == sorted(drawn[10:]) == list(range(10))
    assert drawn[:10] != drawn[10:]


def test_the_order_is_the_one_that_saved_runs_were_drawn_in():
    assert order.shuffled(10, 4, 0, 3) == [3, 2, 1, 6]


def test_the_levels_part_at_a_half_and_an_eighth():
    assert curriculum.by_level([0.625, 0.5, 0.125, 0.1, 0, 1, None]) == [[0], [1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("progress", "mix"), [(0, [0.5, 0.4, 0.1]), (0.5, [0.35, 0.45, 0.2]), (1, [0.2, 0.5, 0.3])]
)
def test_the_curriculum_moves_from_easy_to_hard(progress, mix):
    counts = Counter(curriculum.by_difficulty([[0], [1], [2]], 10_000, 0, 1, progress))
    assert [counts[level] / 10_000 for level in range(3)] == pytest.approx(mix, abs=0.015)


def test_measured_pass_rates_need_an_accuracy(tmp_path):
    def sampler(name, *values):
        return lambda problems, label: [[SimpleNamespace(parts={name: v}) for v in values]]

    assert curriculum.measure([{}], sampler("exact", 1, 0, 0, 0)) == [0.25]
    with pytest.raises(UserError, match="a part named `correct`"):
        curriculum.measure([{}], sampler("score", 3.5, 0))
    (tmp_path / "rates.jsonl").write_text('{"key": "a", "pass_rate": null}')
    with pytest.raises(UserError, match="a part named `correct`"):
        curriculum.read_pass_rates(tmp_path / "rates.jsonl")


def data_of(tiny, folder, **settings):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in topics(40)))
    cfg = config(tiny, data=str(folder / "rows.jsonl"), **settings)
    return Data.read(cfg, task_for(cfg), grpo.Chat(models.tokenizer(tiny)))


def test_a_curriculum_never_draws_a_problem_that_is_always_solved(tiny, tmp_path):
    rates = [
        {"key": problem_key(p), "pass_rate": (n % 4 + 1) / 4} for n, p in enumerate(topics(40))
    ]
    (tmp_path / "rates.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rates))
    data = data_of(tiny, tmp_path, curriculum=str(tmp_path / "rates.jsonl"), holdout=0)
    data.follow_curriculum(data.pass_rates(sample=None))
    drawn = {problem["topic"] for step in range(1, 50) for problem in data.draw(step)}
    assert drawn == {f"no. {n}" for n in range(40) if n % 4 != 3}


def test_the_held_out_problems_are_a_tenth_and_do_not_depend_on_the_seed(tiny, tmp_path):
    first, second = (data_of(tiny, tmp_path, seed=seed) for seed in (0, 1))
    assert first.eval_sets == second.eval_sets
    assert (len(first.train), len(first.eval_sets["holdout"])) == (36, 4)
    assert first.draw(1) != second.draw(1)

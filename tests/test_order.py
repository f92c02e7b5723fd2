import json
from collections import Counter
from types import SimpleNamespace

import pytest
from helpers import config, read_lines, task_for, topics
from hypothesis import given
from hypothesis import strategies as st
from launch import train
from test_queue import HALF_TIED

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
    ("step", "mix"), [(1, [0.5, 0.4, 0.1]), (2, [0.35, 0.45, 0.2]), (3, [0.2, 0.5, 0.3])]
)
def test_the_curriculum_moves_from_easy_to_hard(step, mix, tmp_path):
    counts = Counter(curriculum.Curriculum([[0], [1], [2]], 10_000, 0, 3, tmp_path).draw(1, step))
    assert [counts[level] / 10_000 for level in range(3)] == pytest.approx(mix, abs=0.015)


LEVELS = [list(range(30)), list(range(30, 90)), list(range(90, 97))]


def assert_each_level_is_used_up_before_it_repeats(drawn, levels):
    for level in levels:
        own = [problem for problem in drawn if problem in level]
        for start in range(0, len(own), len(level)):
            one_pass = own[start : start + len(level)]
            assert len(set(one_pass)) == len(one_pass)


def test_a_level_that_is_used_up_is_shuffled_again(tmp_path):
    plan = curriculum.Curriculum(LEVELS, 8, 0, 50, tmp_path)
    batches = [plan.draw(step, step) for step in range(1, 51)]
    drawn = [number for batch in batches for number in batch]
    assert len(drawn) == 400 and set(drawn) == set(range(97))
    assert_each_level_is_used_up_before_it_repeats(drawn, LEVELS)
    easy = [number for number in drawn if number < 30]
    assert easy[:30] != easy[30:60]
    assert plan.draw(7, 7) == batches[6]
    assert curriculum.Curriculum(LEVELS, 8, 0, 50, tmp_path).draw(40, 40) == batches[39]
    assert not list(tmp_path.iterdir())  # which is no run


@given(st.lists(st.tuples(st.integers(1, 8), st.integers(0, 3), st.integers(0, 9)), max_size=4))
def test_no_problem_comes_twice_however_a_run_samples_stops_and_grows(tmp_path_factory, sittings):
    """Each sitting draws at an uneven pace, loses its last batches, and has more --steps."""
    run, drawn, batch, step, steps = tmp_path_factory.mktemp("run"), [], 0, 1, 5
    (run / "config.json").touch()
    for kept, lost, more_steps in sittings:
        steps += more_steps
        plan = curriculum.Curriculum(LEVELS, 8, 0, steps, run)
        for _ in range(kept):
            batch += 1
            drawn += plan.draw(batch, step)
            step += batch % 3 == 0
        (run / f"checkpoints/step-{step:06d}").mkdir(parents=True, exist_ok=True)
        for later in range(batch + 1, batch + 1 + lost):
            plan.draw(later, steps)
    assert_each_level_is_used_up_before_it_repeats(drawn, LEVELS)


def test_a_real_run_draws_no_problem_twice_across_a_resume_with_more_steps(letters, tmp_path):
    problems, run = topics(120), tmp_path / "run"
    rates = [{"key": problem_key(p), "pass_rate": n % 3 / 3} for n, p in enumerate(problems)]
    for name, rows in (("rows", problems), ("rates", rates)):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "task.py").write_text(HALF_TIED)
    flags = [*letters, "--task", tmp_path / "task.py", "--data", tmp_path / "rows.jsonl"]
    flags += ["--curriculum", tmp_path / "rates.jsonl", "--eval-every", 0, "--log-groups", 99]
    flags += ["--tied", "resample", "--steps-per-sample", 2, "--group-size", 2, "--max-tokens", 4]
    for steps in (2, 6):
        train(*flags, "--steps", steps, "--out", run, "--resume")
    groups = {(e["step"], e["group"]): e["problem"] for e in read_lines(run / "episodes.jsonl")}
    assert len({problem["topic"] for problem in groups.values()}) == len(groups) > 6 * 4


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

"""Which rows are the same problem to a user's task, and what a run's split then is."""

import gzip
import json
import os
import shutil
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import pytest
from helpers import task_for

from nano_grpo import Config
from plumbing.data import Data, load_problems, problem_key
from plumbing.data.identity import digest
from plumbing.data.layouts.countdown import table
from plumbing.data.packing import pack
from plumbing.graders.puzzles import identity, random_puzzles
from plumbing.messages import UserError

ROOT = Path(__file__).parents[1]
# The training problems, in order, behind the published curves.
COUNTDOWN_SPLITS = {"countdown-easy": "cec772e5d267d7ee", "countdown-builtin": "f9eb8b00f9c52fde"}
TASK = """
import random

def build_prompt(problem, replies):
    return [{{"role": "user", "content": {content}}}]

def reward(problem, replies):
    return {{"correct": 0.0}}
"""


class Chat:
    longest_token = 1

    def encode(self, messages, first=True):
        assert len(str(messages)) < 100_000, "a real tokenizer would take gigabytes"
        return list(json.dumps(messages).encode())


@pytest.fixture
def data_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def data_of(rows=(), content="problem['question']", evaluated=(), run=None, **settings):
        Path("task.py").write_text(TASK.format(content=content))
        shutil.rmtree("__pycache__", ignore_errors=True)
        for name, some in (("rows", rows), ("more", evaluated)):
            Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in some))
        usual = {"task": "task.py", "data": "rows.jsonl", "holdout": 0}
        cfg = Config(**usual | {"eval_data": ("more.jsonl",) if evaluated else ()} | settings)
        if run:
            stored = run.train, run.eval_sets, run.dropped
            return Data.stored(cfg, task_for(cfg), Chat(), *stored, bool(evaluated), recheck=True)
        return Data.read(cfg, task_for(cfg), Chat())

    return data_of


def sums(count, **more):
    return [{"question": f"{n} + 1?", "answer": str(n + 1), **more} for n in range(count)]


def numbered(rows, column="idx"):
    return [row | {column: n} for n, row in enumerate(rows)]


def asked(problems):
    return [problem["question"] for problem in problems]


@pytest.mark.parametrize("turns", [1, 3])
@pytest.mark.parametrize("limit", [0, 2])
def test_evaluation_questions_leave_training_under_any_id_and_past_the_limit(data_of, turns, limit):
    evaluated = [{"question": f" {n}  + 1?", "answer": n + 1, "ref": "b"} for n in range(10)]
    data = data_of(numbered(sums(30)), evaluated=evaluated, eval_limit=limit, max_turns=turns)
    assert asked(data.train) == asked(sums(30)[10:])
    assert data.unseen(evaluated + sums(30)[10:]) == evaluated


@pytest.mark.parametrize("turns", [1, 3])
@pytest.mark.parametrize("column", ["idx", "line"])
def test_a_question_that_stands_twice_is_not_both_held_out_and_trained_on(data_of, column, turns):
    data = data_of(numbered(sums(100) * 2, column), holdout=40, max_turns=turns)
    assert sorted(asked(data.train + data.eval_sets["holdout"])) == sorted(asked(sums(100)))
    assert data.dropped["rows"]["duplicate"] == 100


def test_rows_that_share_an_instruction_are_many_problems(data_of):
    rows = sums(40, problem="Add the numbers.")
    data = data_of(rows, "problem['problem'] + problem['question']", holdout=None)
    assert (len(data.train), len(data.eval_sets["holdout"])) == (36, 4)
    assert len({problem_key(row) for row in rows}) == 40


@pytest.mark.parametrize("turns", [1, 6])
@pytest.mark.parametrize("secret", ["secret", "answer", "id"])
def test_games_with_one_prompt_stay_distinct(data_of, secret, turns):
    rows = numbered([{"rules": "Guess."}] * 30, secret)
    data = data_of(
        rows, "problem['rules']", evaluated=[rows[0] | {"tag": 1}], holdout=5, max_turns=turns
    )
    assert (len(data.train), len(data.eval_sets["holdout"])) == (24, 5)


def test_games_with_a_few_prompts_stay_distinct_and_lose_their_copies(data_of):
    rows = [{"question": f"Guess below {top}.", "secret": n} for top in (10, 20) for n in range(9)]
    assert len(data_of(numbered(rows * 2), max_turns=4).train) == 18


def test_one_turn_rows_keep_their_secrets_and_one_prompt_stays_on_one_side(data_of):
    rows = [{"question": f"Guess below {top}.", "secret": n} for top in (5, 6, 7) for n in range(4)]
    data = data_of(numbered(rows * 2))
    assert (len(data.train), data.dropped["rows"]["duplicate"]) == (12, 12)
    data = data_of(numbered(rows * 2), holdout=1)
    assert len(data.train) == 8
    assert not set(asked(data.train)) & set(asked(data.eval_sets["holdout"]))


def test_prompts_that_differ_only_in_spaces_are_one_problem(data_of):
    rows = [
        {"question": q, "answer": a} for q, a in [("#  #", 2), ("# #", 1), ("a b", 0), ("a  b", 0)]
    ]
    data = data_of(rows)
    assert asked(data.train) == ["a b"]
    assert data.dropped["rows"] == {"conflicting answers": 2, "duplicate": 1}


def test_one_question_with_two_answers_is_dropped(data_of):
    data = data_of(numbered([*sums(3), {"question": "0 + 1?", "answer": "5"}]))
    assert (asked(data.train), data.dropped["rows"]["conflicting answers"]) == (
        asked(sums(3)[1:]),
        2,
    )


@pytest.mark.parametrize("content", ["'Say: ' + ", "random.choice(['A', 'B']) + "])
def test_the_split_does_not_depend_on_the_prompts_wording(data_of, content):
    rows = numbered(sums(30) * 2)
    reworded = data_of(rows, content + "problem['question']", holdout=5)
    plain = data_of(rows, holdout=5)
    assert (reworded.train, reworded.eval_sets) == (plain.train, plain.eval_sets)


def test_a_copy_of_an_evaluation_question_is_no_game(data_of):
    data = data_of(numbered(sums(5)), evaluated=numbered(sums(1) * 2, "copy"))
    assert asked(data.train) == asked(sums(5)[1:])


def test_stored_problems_are_taken_as_they_are(data_of):
    run = data_of(sums(30) * 2, evaluated=sums(3), holdout=5)
    resumed = data_of(run=run, data="gone.jsonl", holdout=1)
    assert (resumed.train, resumed.eval_sets) == (run.train, run.eval_sets)
    assert resumed.dropped == run.dropped
    assert resumed.dropped["rows"] == {"duplicate": 30, "in an evaluation set": 3}
    assert (resumed.draw(7), resumed.example) == (run.draw(7), run.example)


def test_a_resume_is_refused_if_a_stored_prompt_no_longer_fits(data_of):
    run = data_of([*sums(3), {"question": "x" * 200}])
    with pytest.raises(UserError, match="1 of the run's prompts now have more than 100 tokens"):
        data_of(run=run, max_prompt_tokens=100)


def test_a_resume_may_change_its_evaluation_set_to_one_that_it_never_trained_on(data_of):
    run = data_of(sums(30), evaluated=sums(3), holdout=5)
    resumed = data_of(run=run, evaluated=sums(40)[30:])
    assert sorted(asked(resumed.eval_sets["more"])) == asked(sums(40)[30:])
    assert (resumed.train, resumed.eval_sets["holdout"]) == (run.train, run.eval_sets["holdout"])
    with pytest.raises(UserError, match="trains on 1 of the problems of more"):
        data_of(run=run, evaluated=numbered([*sums(3), run.train[0]]))


@pytest.fixture
def without_layout(data_of):
    """Copy one of our task files, less its LAYOUT line."""

    def copy(name):
        lines = (ROOT / f"{name}_task.py").read_text().splitlines(keepends=True)
        Path("bare.py").write_text("".join(x for x in lines if not x.startswith("LAYOUT")))
        return "bare.py"

    return copy


@pytest.mark.parametrize("source", COUNTDOWN_SPLITS)
def test_countdowns_own_sources_keep_their_split_and_order(data_of, source):
    train = data_of(task="countdown", data=source, holdout=72).train
    keys = "".join(f"{problem_key(problem, 'countdown')} None" for problem in train)
    assert digest(keys) == COUNTDOWN_SPLITS[source]


def test_a_short_name_brings_its_layout_to_a_task_that_names_none(data_of, without_layout):
    ours = data_of(task="countdown", data="countdown-easy", holdout=72)
    bare = data_of(task=without_layout("countdown"), data="countdown-easy", holdout=72)
    assert (bare.train, bare.eval_sets) == (ours.train, ours.eval_sets)
    rows = [{"question": "Eggs?", "answer": "9 * 2\n#### 18"}]
    data = data_of(rows, task=without_layout("math"), data="gsm8k=rows.jsonl")
    assert data.train == [{"problem": "Eggs?", "answer": "18"}]


def test_a_copy_of_the_countdown_task_has_its_split_and_spares_the_table(data_of):
    shutil.copy(ROOT / "countdown_task.py", "mine.py")
    puzzles = random_puzzles(2_100)
    rows = puzzles + [puzzle | {"nums": puzzle["nums"][::-1]} for puzzle in puzzles]
    ours, copy = (data_of(rows, task=task, holdout=9) for task in ("countdown", "mine.py"))
    assert (copy.train, copy.eval_sets) == (ours.train, ours.eval_sets)
    assert not set(map(identity, table(puzzles))) & set(map(identity, copy.train))


def test_a_copy_of_the_math_task_reads_rows_as_it_does_and_names_the_columns(data_of, capsys):
    shutil.copy(ROOT / "math_task.py", "mine.py")
    rows = [{"body": "Take 1.", "question": "Add 1.", "answer": "1 + 1 = 2\n#### 2"}]
    assert data_of(rows, task="mine.py").train == [{"problem": "Take 1.\n\nAdd 1.", "answer": "2"}]
    said = "Columns of rows: passage from body; question from question; answer from answer."
    assert said in capsys.readouterr().out


def test_nums_and_target_do_not_make_a_users_task_countdown(data_of):
    puzzles = random_puzzles(2_100)
    rows = [*puzzles, puzzles[0] | {"nums": puzzles[0]["nums"][::-1]}]
    assert data_of(rows, "str(problem)").train == rows


def test_a_huge_prompt_is_dropped_without_being_tokenized(data_of):
    data = data_of([*sums(2), {"question": "a b " * 10**6}], max_prompt_tokens=300)
    assert (len(data.train), data.dropped["rows"]) == (2, {"prompt over 300 tokens": 1})


def test_a_large_untidy_file_has_a_fixed_split_order_and_stored_form(data_of):
    puzzles = random_puzzles(3_000)
    swapped = [puzzle | {"nums": puzzle["nums"][::-1]} for puzzle in puzzles[::7]]
    unusable = [{"nums": [1], "target": 1}, {"nums": [1, 2], "target": None}] * 2
    long = [{"nums": [10**11 + n] * 16, "target": n} for n in range(3)]
    rows = puzzles[:2_500] + swapped + unusable + long + puzzles[2_000:]
    data = data_of(rows, task="countdown", holdout=72, max_prompt_tokens=450)
    assert data.dropped["rows"] == {
        "duplicate": 931,
        "nums is not a list of two or more numbers": 1,
        "nums or target is not a whole number": 1,
        "kept for the Countdown table": 300,
        "prompt over 450 tokens": 3,
    }
    assert digest(str(data.draw(1) + data.draw(200))) == "3c03897fc7e2d8f9"
    # --compare tells by these very lines whether two runs had the same problems.
    lines = gzip.decompress(pack(data.train, data.eval_sets, data.dropped))
    assert digest(lines.decode()) == "3444426e28fe4656"


def test_each_prompt_is_measured_even_if_the_task_reuses_its_messages(data_of):
    Path("reusing.py").write_text(
        "def reward(problem, replies): return {'correct': 0}\n"
        "MESSAGES = [{'role': 'user'}]\n"
        "def build_prompt(problem, replies, episode):\n"
        "    assert episode.state.setdefault('asked', problem['question']) == problem['question']\n"
        "    MESSAGES[0]['content'] = episode.problem['question']\n"
        "    return MESSAGES\n"
    )
    rows = [*sums(700), {"question": "x" * 300, "answer": "1"}, *sums(900)[700:]]
    data = data_of(rows, task="reusing.py", max_prompt_tokens=300)
    assert (data.train, data.dropped["rows"]) == (sums(900), {"prompt over 300 tokens": 1})


def test_a_prompt_that_fails_names_its_own_row(data_of):
    with pytest.raises(ZeroDivisionError) as failure:
        data_of(sums(900), "str(1 / (int(problem['answer']) - 800))")
    assert "'799 + 1?'" in failure.value.__notes__[0]


def test_batches_go_on_past_the_last_step_and_a_curriculum_follows_the_step(data_of):
    data = data_of(sums(2), steps=10, prompts_per_step=2_000)
    data.follow_curriculum({problem_key(row): rate for row, rate in zip(sums(2), (0.9, 0))})
    hard = [data.draw(*at).count(sums(2)[1]) / 2_000 for at in [(500, 1), (2, 10), (500,)]]
    assert hard == pytest.approx([0.1 / 0.6, 0.3 / 0.5, 0.3 / 0.5], abs=0.03)
    assert data.draw(500, 1) != data.draw(501, 1)


PYTHON = """
from fractions import Fraction
import numpy

class Board:
    pass

def problems():
    for n in [*range(20), *[0] * 9] * 2:
        yield {"question": f"{n}\\r", "answer": Fraction(n, 3), "board": Board(),
               "Big Name": {(1, 2): {"a", "b", "c"}}, "grid": numpy.eye(2)}
"""


@pytest.mark.parametrize("holdout", [0, 1, 19])
def test_python_rows_keep_their_values_and_repeats_and_do_not_leak(data_of, holdout):
    Path("rows.py").write_text(PYTHON)
    data = data_of(data="rows.py", holdout=holdout)
    held = asked(data.eval_sets.get("holdout", []))
    everything = [f"{n}\r" for n in [*range(20), *[0] * 9] * 2]
    assert len(set(held)) == len(held) == holdout
    assert asked(data.train) == [question for question in everything if question not in held]
    assert type(data.train[0]["answer"]) is Fraction
    assert data.train[0]["Big Name"] == {(1, 2): {"a", "b", "c"}}
    assert len(load_problems("rows.py", "task.py", for_eval=True).problems) == 20


def test_python_rows_have_the_same_keys_in_every_process(tmp_path):
    (tmp_path / "rows.py").write_text(PYTHON)
    code = (
        "from plumbing.data import *; import sys;"
        "row = load_problems(sys.argv[1], 'a.py').problems[1];"
        "print(problem_key(row), problem_key(row | {'Big Name': {'a', 'b', 'c'}}))"
    )
    command = [sys.executable, "-c", code, tmp_path / "rows.py"]
    envs = [os.environ | {"PYTHONHASHSEED": seed} for seed in "12"]
    assert len({subprocess.check_output(command, cwd=ROOT, env=env) for env in envs}) == 1


def test_python_rows_for_one_of_our_tasks_are_weights_too(data_of):
    Path("rows.py").write_text("def problems(): return [{'nums': (1, 2), 'target': 3}] * 3")
    puzzle = {"nums": [1, 2], "target": 3, "kind": "add/sub", "count": 2}
    assert data_of(task="countdown", data="rows.py").train == [puzzle] * 3


@pytest.mark.parametrize("code", ["", "problems = [{}]", "def problems(): return ['a']"])
def test_python_file_without_rows_is_refused(data_of, code):
    Path("rows.py").write_text(code)
    with pytest.raises(UserError, match=r"rows\.py must be a file whose problems\(\) returns"):
        data_of(data="rows.py")


@pytest.mark.parametrize(
    ("column", "holdout", "message"),
    [("levle", 5, "Did you mean level"), ("idx", 60, "has 60 values"), ("level", 0, "--holdout")],
)
def test_eval_by_is_checked_at_the_start(data_of, column, holdout, message):
    rows = numbered(sums(70, level=1))
    assert data_of(rows, holdout=5, eval_by=("level",)).eval_sets["holdout"][0]["level"] == 1
    with pytest.raises(UserError, match=f"--eval-by.*{message}"):
        data_of(rows, holdout=holdout, eval_by=(column,))


def test_tools_and_tool_calls_count_towards_a_prompts_length(data_of):
    more = "'Go.', 'tools': [problem['question']]}, {'role': 'assistant', 'tool_calls': [{}]}, "
    more += "{'role': 'tool', 'content': '1'"
    data = data_of([*sums(2), {"question": "x" * 500}], more, max_prompt_tokens=300)
    assert asked(data.train) == asked(sums(2))

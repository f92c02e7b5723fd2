import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from plumbing.data import Identity, load_problems, problem_key
from plumbing.data.layouts.countdown import table
from plumbing.graders.puzzles import random_puzzles
from plumbing.messages import UserError

hold_out = Identity(layout="math").hold_out


@pytest.fixture
def save(tmp_path):
    def save(rows):
        path = tmp_path / "mine.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(path)

    return save


def sums(count):
    return [{"problem": f"{n} + 1?", "answer": str(n + 1)} for n in range(count)]


@pytest.mark.parametrize("task", ["math", "my_task.py"])
def test_repeated_problems_do_not_leak_into_the_held_out_set(save, task):
    rows = [row | {"id": n} for n, row in enumerate(sums(10) * 100)]
    loaded = load_problems(save(rows), task)
    train, held_out = hold_out(loaded.problems, 2)
    assert (len(train), len(held_out), loaded.dropped) == (8, 2, {"duplicate": 990})
    assert not {p["problem"] for p in train} & {p["problem"] for p in held_out}


def test_holding_out_ignores_row_order_and_keeps_copies_together():
    assert hold_out(sums(50), 5)[1] == hold_out(sums(50)[::-1], 5)[1]
    train, held_out = hold_out(sums(4) * 2, 1)
    assert (len(train), len(held_out), held_out[0] in train) == (6, 1, False)
    assert hold_out(sums(3), 0) == (sums(3), [])


@pytest.mark.parametrize("count", [3, 4, -1])
def test_impossible_hold_out_is_refused(count):
    with pytest.raises(UserError, match="--holdout"):
        hold_out(sums(3), count)


@pytest.mark.parametrize(
    ("layout", "row", "same", "other"),
    [
        ("countdown", {"nums": [1, 2], "target": 3}, {"nums": [2, 1], "id": 7}, {"target": 2}),
        ("math", {"problem": "a  b\n"}, {"problem": "a b", "id": 7}, {"problem": "ab"}),
        ("wordle", {"word": "heart"}, {"id": 7}, {"word": "earth"}),
        (None, {"nums": [1, 2], "target": 3}, {}, {"nums": [2, 1]}),
    ],
)
def test_key_ignores_only_what_does_not_change_the_problem(layout, row, same, other):
    assert problem_key(row, layout) == problem_key(row | same, layout)
    assert problem_key(row, layout) != problem_key(row | other, layout)


def test_a_countdown_source_imports_no_other_layout_and_no_reader():
    code = (
        "import sys; from plumbing.data import load_problems;"
        "load_problems('countdown-easy', 'countdown'); print(*sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[1])
    unwanted = {"layouts.math", "layouts.code", "graders.words", "data.files", "data.hub"}
    assert not {f"plumbing.{name}" for name in unwanted} & set(output.decode().split())


def test_a_misspelt_layout_is_refused(save):
    with pytest.raises(UserError, match=r"no LAYOUT named 'maths'\. Did you mean math"):
        load_problems(save(sums(1)), "maths")
    with pytest.raises(UserError, match="holds math problems, and the task reads maths"):
        load_problems("gsm8k", "maths")


def test_key_is_the_same_in_another_process_which_imports_nothing_heavy():
    code = (
        "import sys; from plumbing.data.identity import problem_key;"
        "print(problem_key({'x': 'y'}), {'torch', 'datasets', 'pyarrow'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[1])
    assert output.decode().split() == [problem_key({"x": "y"}), "set()"]


def test_problem_with_conflicting_answers_is_dropped(save):
    loaded = load_problems(save([*sums(2), {"problem": "0  + 1?", "answer": "5"}]), "math")
    assert (loaded.problems, loaded.dropped) == (sums(2)[1:], {"conflicting answers": 2})


def test_many_answers_to_one_question_name_the_unused_columns(save):
    rows = [{"id": n, "setup": f"Ana has {n}.", "problem": "Well?", "answer": n} for n in range(3)]
    with pytest.raises(UserError, match=r"3 of 3 rows .* not used: setup\. "):
        load_problems(save(rows), "math")
    assert load_problems(save(rows + sums(40)), "math").dropped == {"conflicting answers": 3}
    worked = [row | {"answer": f"As {row['id']} shows.\n#### 5"} for row in rows]
    assert load_problems(save(worked), "math").dropped == {"duplicate": 2}


def test_rows_of_a_joined_file_with_other_column_names_are_counted(save):
    loaded = load_problems(save([*sums(1), {"problem": "Two and 1?", "solution": "3"}]), "math")
    assert (loaded.problems, loaded.dropped) == (sums(1), {"no answer": 1})


def test_own_rows_that_differ_in_another_column_are_all_kept(save):
    rows = [
        {"word": "cat", "to": "fr", "answer": "chat"},
        {"word": "cat", "to": "es", "answer": "x"},
    ]
    assert load_problems(save(rows), "translate.py").problems == rows


@pytest.mark.parametrize("gold", ["", " ", None, float("nan"), [], [""], r"\boxed{}", "so\n#### "])
def test_row_with_an_empty_gold_is_dropped(save, gold):
    loaded = load_problems(save([{"problem": "?", "answer": gold}, *sums(1)]), "math")
    assert (loaded.problems, loaded.dropped) == (sums(1), {"no answer": 1})


def test_own_row_needs_no_answer(save):
    loaded = load_problems(save([{"q": "a", "answer": None}, {"q": "b", "answer": 0}]), "mine.py")
    assert loaded.problems == [{"q": "a", "answer": ""}, {"q": "b", "answer": "0"}]


def test_source_without_a_usable_row_is_refused_with_the_reasons(save):
    with pytest.raises(UserError, match=r"no usable rows \(no answer: 1\)"):
        load_problems(save([{"problem": "?", "answer": ""}]), "math")
    with pytest.raises(UserError, match="it is empty"):
        load_problems(save([]), "math")


@pytest.mark.parametrize(
    ("task", "wanted"),
    [("countdown", "nums and target"), ("math", "answer"), ("wordle", "word"), ("code", "tests")],
)
def test_missing_column_lists_those_found_and_wanted(save, task, wanted):
    with pytest.raises(UserError, match=f"columns foo, bar, and the task needs .*{wanted}"):
        load_problems(save([{"foo": 1, "bar": 2}]), task)


def test_one_row_without_a_column_is_only_dropped(save):
    loaded = load_problems(save([{"problem": "?"}, *sums(1)]), "math")
    assert (loaded.problems, loaded.dropped) == (sums(1), {"no answer": 1})


def test_benchmark_is_evaluated_whole_and_in_order(save):
    rows = sums(3)[::-1] * 2
    loaded = load_problems(f"math500={save(rows)}", "math", for_eval=True)
    assert (loaded.name, loaded.problems) == ("math500", rows)
    assert load_problems(f"dapo17k={save(rows)}", "math", for_eval=True).problems == rows[:3]


def test_training_never_sees_the_countdown_table(save):
    source = save(random_puzzles(2_100))
    reserved = table(load_problems(source, "countdown", for_eval=True).problems)
    loaded = load_problems(source, "countdown")
    assert (loaded.name, len(loaded.problems), len(reserved)) == ("mine", 1_800, 300)
    assert loaded.dropped == {"kept for the Countdown table": 300}
    assert Identity(layout="countdown").outside(loaded.problems, reserved) == loaded.problems


def test_forked_task_gets_the_layout_of_a_short_name_and_otherwise_its_own_columns(save):
    rows = [{"question": "Eggs?", "answer": "9 * 2\n#### 18"}]
    assert load_problems(save(rows), "fork.py").problems == rows
    reshaped = load_problems(f"gsm8k={save(rows)}", "fork.py").problems
    assert reshaped == [{"problem": "Eggs?", "answer": "18"}]


@pytest.mark.parametrize(
    ("system", "ending", "named"),
    [
        ("Give the result as `#### <answer>`.", "", "####"),
        ("", " End with #### and the number.", "####"),
        ("Reply in <answer> tags.", "", "<answer>"),
        ("", ' Write it after "Answer:".', "Answer:"),
        ("#### Rules", " Let's think step by step and output the final answer after `####`.", None),
    ],
)
def test_a_request_for_a_second_answer_format_is_named(save, capsys, system, ending, named):
    chat = [{"role": "system", "content": system}, {"role": "user", "content": f"9 * 6?{ending}"}]
    load_problems(save([{"prompt": chat, "reward_model": {"ground_truth": "54"}}]), "math")
    said = re.findall(r"another answer format, such as (\S+),", capsys.readouterr().out)
    assert said == ([named] if named else [])


@pytest.mark.parametrize(
    ("layout", "row", "values"),
    [
        ("math", {}, ["Why?", "1"]),
        ("math", {"problem": "Why?", "answer": "proof"}, ["Why?", "1"]),
        ("math", {"problem": "Why?", "answer": "1", "distractor1": "2"}, ["Why?", "1"]),
        ("countdown", {}, [[1, 2], 3]),
        ("wordle", {}, ["heart"]),
        ("code", {}, ["Add one.", ["assert f(1) == 2"]]),
    ],
)
def test_a_refusal_shows_the_lines_that_would_read_the_file(save, tmp_path, layout, row, values):
    mine = dict(zip(["first", "second"], values))
    with pytest.raises(UserError) as refusal:
        load_problems(save([row | mine]), layout)
    code = str(refusal.value).partition(".py file:")[2]
    for column in mine:
        code = code.replace("'...'", repr(column), 1)
    (tmp_path / "reader.py").write_text(code)
    [problem] = load_problems(str(tmp_path / "reader.py"), layout).problems
    assert values[0] in problem.values()

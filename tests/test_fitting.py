"""A large set is spared a prompt for each row only where no prompt can be too long."""

import pytest

import countdown_task
from plumbing.data import fitting
from plumbing.data.layouts.countdown import labelled
from plumbing.training import models
from plumbing.training.chat import Chat
from plumbing.training.tasks import Task

PUZZLES = [labelled({"nums": [n, 2, 3], "target": 7}) for n in range(10_000)]
OWN_TASK = """from countdown_task import *
def build_prompt(problem, replies=()):
    return [{"role": "user", "content": "word " * (999 if problem["nums"][0] == 77 else 1)}]"""


@pytest.fixture(scope="module")
def chat(tiny):
    return Chat(models.tokenizer(tiny))


def test_our_task_builds_one_prompt_for_all(chat, monkeypatch):
    task, asked = Task("countdown"), []
    monkeypatch.setattr(
        task._module, "build_prompt", lambda p, _: asked.append(p) or countdown_task.build_prompt(p)
    )
    assert fitting(PUZZLES, task, chat, 1024) == PUZZLES
    assert [(p["nums"], p["target"]) for p in asked] == [([-9999] * 3, -9999)]


@pytest.mark.parametrize("odd", [{"nums": [10**11] * 16}, {"examples": True}])
def test_one_long_prompt_among_many_is_still_dropped(chat, odd):
    task, long = Task("countdown"), PUZZLES[0] | odd
    limit = len(chat.encode(task.build_prompt(long, []))) - 1
    assert fitting([*PUZZLES[:5000], long, *PUZZLES[5000:]], task, chat, limit) == PUZZLES


def test_each_prompt_of_a_users_task_is_measured(chat, tmp_path):
    (tmp_path / "mine.py").write_text(OWN_TASK)
    kept = fitting(PUZZLES, Task(str(tmp_path / "mine.py")), chat, 512)
    assert kept == PUZZLES[:77] + PUZZLES[78:]


def test_a_column_that_an_edited_prompt_may_use_has_every_row_measured(chat, monkeypatch):
    task, rows = Task("countdown"), [puzzle | {"hint": "add"} for puzzle in PUZZLES]
    rows[77]["hint"] = "divide " * 14
    monkeypatch.setattr(
        task._module, "build_prompt", lambda p, _: [{"role": "user", "content": p["hint"] * 9}]
    )
    assert fitting(rows, task, chat, 100) == rows[:77] + rows[78:]

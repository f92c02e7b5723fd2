"""From episodes to metrics, logs, the model card and W&B, on episodes made by hand."""

import math
import os
import socket
import sys
import textwrap
import time
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import config, episode, read_lines, weightless_run
from launch import train

import nano_grpo as grpo
from checks.tiny import LETTER_TASK
from plumbing.messages import UserError
from plumbing.preflight import settings
from plumbing.reports import tracking
from plumbing.reports.public import public_settings
from plumbing.training import exits, metrics

NO_UPDATE = metrics.UpdateMetrics(lr=0.1, tied_frac=0.75).results()


def graded(parts, advantage=0.0, **problem):
    made = episode(reward=sum(parts.values()))
    made.parts, made.advantage, made.problem = parts, advantage, problem
    return made


def test_a_part_is_averaged_over_the_episodes_that_report_it():
    group = [graded({"a": 1, "b": 1}), graded({"a": 0}), graded({"a": 0})]
    found = metrics.episode_metrics([group])
    assert (found["reward"], found["reward/a"], found["reward/b"]) == (2 / 3, 1 / 3, 1)
    assert metrics.eval_metrics("set", [group])["eval/set/b"] == 1


def test_an_evaluation_is_also_logged_by_each_value_of_a_column():
    rows = [(1, "+"), (0, "+"), (1, "/"), (0, None)]
    groups = [[graded({"correct": n, "format": 1}, op=op)] for n, op in rows]
    found = metrics.eval_metrics("set", groups, by=["op", "absent"])
    assert {key: value for key, value in found.items() if key.endswith("correct")} == {
        "eval/set/correct": 0.5,
        "eval/set/op=+/correct": 0.5,
        "eval/set/op=%2F/correct": 1,
    }
    assert found["eval/set/op=+/reward"] == 1.5


def test_a_group_is_tied_only_if_no_token_has_an_advantage():
    rows = [[0.0, 0.0], [np.zeros(2), np.zeros(2)], [np.zeros(2), np.array([-1.0, 1])], [0, 1.0]]
    groups = [[graded({}, advantage) for advantage in row] for row in rows]
    assert list(map(grpo.is_tied, groups)) == [True, True, False, False]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([{"correct": 1, "format": 1}, {"correct": 0, "format": 1}], (0.5, 1)),
        ([{"won": 0, "_turns": 3}, {"won": 1, "_turns": 2}], (0.5, 1)),
        ([{"won": 0}, {"won": 0}], (0, 0)),
        ([{"format": 1, "accuracy": 0}] * 2, (None, None)),
        ([{"points": 1}, {"points": 3}], (None, None)),
    ],
)
def test_accuracy_is_the_part_correct_or_an_only_part_of_0_or_1(rows, expected):
    found = metrics.eval_metrics("set", [list(map(graded, rows))])
    assert (found.get("eval/set/correct"), found.get("eval/set/pass@2")) == expected


@pytest.mark.parametrize("loss", [{}, {"correct": 0.5}])
def test_a_missing_or_a_partial_correct_is_no_win_in_any_log(loss):
    groups = [[graded({"correct": 1, "style": 1}), graded(loss | {"style": 1})]] * 2
    scores = metrics.eval_metrics("set", groups)
    assert metrics.episode_metrics(groups)["reward/correct"] == scores["eval/set/correct"] == 0.5
    assert scores["eval/set/pass@2"] == 1


def test_numbers_of_a_dead_policy_are_never_logged():
    log = metrics.UpdateMetrics(lr=0.1)
    log.add_gap(torch.tensor([[math.nan]]), torch.tensor([[True]]))
    with pytest.raises(exits.DeadPolicy):
        log.check()


@pytest.fixture
def opened(tiny, tmp_path):
    (tmp_path / "rows.csv").write_text("topic,kind\na SECRET row,SECRET\nb SECRET row,SECRET\n")
    letters = SimpleNamespace(tokenizer=SimpleNamespace(decode=lambda ids: bytes(ids).decode()))

    @contextmanager
    def open_(**values):
        where = {"out": str(tmp_path / "run"), "data": str(tmp_path / "rows.csv"), "holdout": 1}
        cfg = config(tiny, resume=True, **where | values)
        sampler = SimpleNamespace(chat=letters, engine=SimpleNamespace(passes=0))
        with weightless_run(cfg) as run:
            run.path, step = run.folder.path, run.folder.step
            with grpo.Progress(run.path, step, cfg.steps, tracking.tracker(cfg)) as progress:
                yield run, grpo.Report(run.path, sampler, cfg.log_groups, progress.show)

    return open_


def test_a_step_logs_the_groups_asked_for_with_their_turns(opened, capsys):
    played = graded(
        {"correct": 1}, np.array([9.0, 1, 9, 9, 2]), odd={(1, 2): 3}, half=Fraction(1, 2)
    )
    played.tokens, played.mask = list(b"abccd"), [False, True, False, False, True]
    with opened(log_groups=3) as (folder, report):
        report.log(1, NO_UPDATE, [[played], *[[graded({"correct": 0})]] * 3])
    first, *rest = read_lines(folder.path / "episodes.jsonl")
    assert (first["turns"], first["advantage"], len(rest)) == (["a", "b", "cc", "d"], 1.5, 2)
    assert first["problem"]["half"] == "Fraction(1, 2)"
    (row,) = read_lines(folder.path / "metrics.jsonl")
    assert not row.keys() & {"kl", "clip_frac", "logprob_gap", "grad_norm"}
    assert "reward 0.250, correct 25%, tied 75%" in capsys.readouterr().out


def test_the_episode_on_the_terminal_keeps_a_long_prompts_question(opened, capsys):
    question = "Make 98 from 44, 19 and 35. " + "Show your work. " * 40
    prompt = f"<system>{'Be good. ' * 500}<user>{question}<assistant>"
    played = graded({})
    played.tokens, played.mask = list(f"{prompt}!".encode()), [False] * len(prompt) + [True]
    with opened() as (_, report):
        report.log(1, NO_UPDATE, [[played]])
    shown = capsys.readouterr().out
    assert "| <system>Be good." in shown and f"<user>{question}<assistant>!" in shown
    assert " [...] " in shown and len(shown) < 1500


def test_text_that_the_output_cannot_encode_stops_nothing(tmp_path, monkeypatch):
    with (tmp_path / "log").open("w", encoding="ascii") as log:
        monkeypatch.setattr(sys, "stdout", log)
        with exits.clean_exit():
            print("3 × 4")
    assert (tmp_path / "log").read_text() == "3 \\xd7 4\n"


# ---- What strangers see ----


def test_the_model_card_has_results_and_a_made_up_prompt_as_text_and_code_that_runs(
    opened, tmp_path, capsys, monkeypatch
):
    from huggingface_hub import ModelCard

    task = tmp_path / "task.py"
    task.write_text(LETTER_TASK.read_text() + "EXAMPLE = {'topic': '```\\n<b>{1}'}")
    with opened(lr=0.25, task=str(task)) as (folder, report):
        report.log_scores(0, {"eval/holdout/reward": 0.25})
        report.log(1, NO_UPDATE, [[graded({"correct": 1})]])
        report.log_scores(1, {"eval/holdout/reward": 0.75})
        folder.save(1)
        folder.publish()
    card = ModelCard.load(folder.path / "model/README.md")
    assert (card.data.library_name, card.data.base_model) == ("transformers", None)  # a folder
    wanted = ["1 problems, at step 0: reward 0.25", "step 1: reward 0.75", "lr = 0.25"]
    assert [text for text in [*wanted, "```\n    <b>{1}"] if text not in card.text] == []

    code = card.text.partition("## How to load it and run that prompt")[2].partition("\n## ")[0]
    capsys.readouterr()
    monkeypatch.chdir(folder.path / "model")
    exec(textwrap.dedent(code), {})
    assert "Write about ```\n<b>{1}." in capsys.readouterr().out


def files_with(words, folder):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    return {path.name for path in paths if any(w.encode() in path.read_bytes() for w in words)}


def test_nothing_private_is_in_the_model_or_the_adapter_or_is_sent(
    letters, tiny, tmp_path, offline_wandb
):
    for name in ("SECRET-rows", "SECRET-more"):
        (tmp_path / f"{name}.csv").write_text(f"topic,kind\n{name} 1,SECRET\n{name} 2,SECRET\n")
    task = tmp_path / "SECRET_task.py"
    task.write_text(LETTER_TASK.read_text().replace("problem['topic']", "problem") + "EXAMPLE = {}")
    flags = ["--task", task, "--data", tmp_path / "SECRET-rows.csv", "--holdout", 1]
    flags += ["--task-args", "api_key=SECRET", "--stop", "SECRET", "--max-model-len", 256]
    flags += ["--lora-rank", 2, "--steps", 1, "--out", tmp_path / "run"]
    env = {name: os.environ[name] for name in os.environ if name.startswith(("WANDB_", "HOME"))}
    train(*letters, *flags, "--wandb", "team/project", env=env)
    (sent,) = (tmp_path / "run/wandb").glob("offline-run-*")
    assert files_with(["lora_rank"], sent) - files_with(["SECRET", tiny], sent) >= {
        path.name for path in [*sent.glob("*.wandb"), *sent.glob("files/*")]
    }

    flags += ["--eval-data", tmp_path / "SECRET-more.csv", "--eval-by", "kind"]
    train(*letters, *flags, "--steps", 2, "--resume")
    private = ["SECRET", str(tmp_path), tiny]
    assert files_with(private, tmp_path / "run/model") == set()
    assert files_with(private, tmp_path / "run/adapter") == {"adapter_config.json"}  # its base
    assert "set 2, 2 problems, at step 2" in (tmp_path / "run/model/README.md").read_text()


@dataclass(frozen=True)
class Fork(grpo.Config):
    server: str = "https://me:SECRET@example.com"
    bonus: float = 0.5


def test_text_settings_are_shown_only_if_they_are_ours(tiny):
    cfg = settings.parse(grpo.Config, ["--recipe", "countdown-cpu", "--model", tiny])
    shown = public_settings(Fork(**asdict(cfg)))
    wanted = {"task": "countdown", "task_args": ("examples=true",), "tied": "skip", "bonus": 0.5}
    assert wanted.items() <= shown.items() and not shown.keys() & {"server", "model", "out"}


def test_weights_and_biases_gets_each_row_at_once_and_one_run_over_a_resume(opened, offline_wandb):
    runs = []
    for steps in ([1, 2], [2]):  # the first job is lost after step 2, and had saved step 1
        with opened(wandb="team/project") as (folder, report):
            for step in steps:
                report.log(step, NO_UPDATE, [[graded({"correct": step})]])
                wait_for_summary(offline_wandb, step)
                if step == 1:
                    folder.save(1)
            run = offline_wandb.run
            runs.append((run.id, run.entity, run.project))
    assert runs[0] == runs[1] == ((folder.path / "wandb/id").read_text(), "team", "project")


def wait_for_summary(wandb, reward):
    deadline = time.monotonic() + 60
    while not wandb.run or wandb.run.summary.get("reward") != reward:
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def offline_wandb(tmp_path_factory, monkeypatch):
    """The real package, with no credentials, and with a server that is a port of this test's."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        monkeypatch.delenv("NETRC", raising=False)
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        monkeypatch.setenv("WANDB_MODE", "offline")
        import wandb

        yield wandb
        wandb.teardown()


def test_a_missing_login_is_refused_before_any_weights_load(offline_wandb, letters, monkeypatch):
    cfg = settings.parse(grpo.Config, [*letters, "--wandb", "project"])
    assert tracking.tracker(cfg)
    offline_wandb.teardown()
    monkeypatch.delenv("WANDB_MODE")
    with pytest.raises(UserError, match="wandb login"):
        tracking.tracker(cfg)


@pytest.mark.parametrize("name", ["a/b/c", "team/", "what?"])
def test_a_bad_project_name_is_refused_before_any_weights_load(offline_wandb, letters, name):
    with pytest.raises(UserError, match="not a project's name"):
        tracking.tracker(settings.parse(grpo.Config, [*letters, "--wandb", name]))

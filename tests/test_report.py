"""From episodes to metrics and logs, on episodes made by hand."""

import math
import os
import shutil
import signal
import socket
import textwrap
from dataclasses import asdict, make_dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from helpers import config, episode, read_lines

import nano_grpo as grpo
from plumbing import process, report, settings
from plumbing.messages import UserError
from plumbing.run_folder import RunFolder, checkpoints

NO_UPDATE = report.update_metrics({}, [])


def graded(parts, advantage=0.0, **problem):
    made = episode(reward=sum(parts.values()))
    made.parts, made.advantage, made.problem = parts, advantage, problem
    return made


def test_a_part_is_averaged_over_the_episodes_that_report_it():
    group = [graded({"a": 1, "b": 1}), graded({"a": 0}), graded({"a": 0})]
    metrics = report.episode_metrics([group])
    assert (metrics["reward"], metrics["reward/a"], metrics["reward/b"]) == (2 / 3, 1 / 3, 1)
    assert report.eval_metrics("set", [group])["eval/set/b"] == 1


def test_an_evaluation_is_also_logged_by_each_value_of_a_column():
    rows = [(1, "+"), (0, "+"), (1, "/"), (0, None)]
    groups = [[graded({"correct": n, "format": 1}, op=op)] for n, op in rows]
    found = report.eval_metrics("set", groups, by=["op", "absent"])
    assert {key: value for key, value in found.items() if key.endswith("correct")} == {
        "eval/set/correct": 0.5,
        "eval/set/op=+/correct": 0.5,
        "eval/set/op=∕/correct": 1,
    }
    assert found["eval/set/op=+/reward"] == 1.5


def test_a_group_is_tied_only_if_no_token_has_an_advantage():
    rows = [[0.0, 0.0], [np.zeros(2), np.zeros(2)], [np.zeros(2), np.array([-1.0, 1])], [0, 1.0]]
    groups = [[graded({}, advantage) for advantage in row] for row in rows]
    assert report.episode_metrics(groups)["tied_frac"] == 0.5


@pytest.mark.parametrize(("fresh", "gap"), [({}, 0.1), ({"fresh_tokens": 4}, 0.25)])
def test_the_gap_is_a_mean_over_fresh_tokens(fresh, gap):
    metrics = report.update_metrics({"tokens": 10, "kl": 2, "logprob_gap": 1} | fresh, [1.0])
    assert (metrics["kl"], metrics["logprob_gap"]) == (0.2, gap)
    assert "fresh_tokens" not in metrics


def test_numbers_of_a_dead_policy_are_never_logged():
    with pytest.raises(process.DeadPolicy):
        report.update_metrics({"tokens": 10, "logprob_gap": math.nan}, [math.nan])
    dead = graded({})
    dead.logprobs[-1] = math.nan
    with pytest.raises(process.DeadPolicy):
        report.eval_metrics("set", [[dead]])


@pytest.fixture
def opened(tiny, tmp_path):
    def open_(**values):
        values = asdict(config(tiny, out=str(tmp_path), resume=True)) | values
        cfg = make_dataclass("Config", list(values))(**values)
        folder = RunFolder(cfg, "hash", [Path(grpo.__file__)])
        folder.open()
        return folder, report.Report(cfg, folder, lambda tokens: "".join(map(chr, tokens)))

    return open_


def test_a_step_logs_the_groups_asked_for_with_their_turns(opened, tmp_path, capsys):
    played = graded(
        {"correct": 1}, np.array([9.0, 1, 9, 9, 2]), odd={(1, 2): 3}, half=Fraction(1, 2)
    )
    played.tokens, played.mask = list(b"abccd"), [False, True, False, False, True]
    stale = report.update_metrics({"tokens": 2, "fresh_tokens": 0}, [1.0])
    opened(log_groups=3)[1].log(1, stale, [[played], *[[graded({"correct": 0})]] * 3])
    first, *rest = read_lines(tmp_path / "episodes.jsonl")
    assert (first["turns"], first["advantage"], len(rest)) == (["a", "b", "cc", "d"], 1.5, 2)
    assert first["problem"]["half"] == "Fraction(1, 2)"
    assert "logprob_gap" not in read_lines(tmp_path / "metrics.jsonl")[0]
    assert "reward 0.250, correct 25%, tied 75%" in capsys.readouterr().out


def test_the_episode_on_the_terminal_keeps_a_long_prompts_question(opened, capsys):
    question = "Make 98 from 44, 19 and 35. " + "Show your work. " * 40
    prompt = f"<system>{'Be good. ' * 500}<user>{question}<assistant>"
    played = graded({})
    played.tokens, played.mask = list(f"{prompt}!".encode()), [False] * len(prompt) + [True]
    opened()[1].log(1, NO_UPDATE, [[played]])
    shown = capsys.readouterr().out
    assert "| <system>Be good." in shown and f"<user>{question}<assistant>!" in shown
    assert " [...] " in shown and len(shown) < 1500


def save(draft):
    (draft / "resume").mkdir()


def fail():
    raise ZeroDivisionError


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize(
    ("phases", "fault", "status", "saved"),
    [
        (["sample"], fail, 1, [1]),
        (["sample"], terminate, 143, [1]),
        (["sample", "train"], terminate, 143, [2]),  # the update is finished first
        (["sample", "train"], fail, 1, []),  # the weights may be half updated
        (["sample", "train", "eval"], fail, 1, []),  # they are step 2's, and it is not yet done
        (["sample"], lambda: process.check_alive(math.nan), 2, []),
    ],
)
def test_a_fault_saves_only_a_step_that_the_trainer_still_holds(
    opened, tmp_path, phases, fault, status, saved
):
    folder, log = opened()
    with pytest.raises(SystemExit) as ended, process.clean_exit(), log:
        log.log(1, NO_UPDATE, [[graded({})]])
        folder.step_done(1, save)
        for phase in phases:
            with log.timed(phase):
                if phase == phases[-1]:
                    fault()
        folder.step_done(2, save)
        folder.save_if_due()
    assert (ended.value.code, list(checkpoints(tmp_path))) == (status, saved)


def test_the_model_card_has_the_results_and_the_prompt_as_text(opened, tmp_path):
    from huggingface_hub import ModelCard

    folder, log = opened(lr=0.25)
    played = graded({"correct": 1})
    played.tokens, played.mask = list(b"```\n<b>!"), [False] * 7 + [True]
    with log:
        log.log(0, {"eval/holdout/correct": 0.25})
        log.log(1, NO_UPDATE | {"eval/holdout/correct": 0.75}, [[played]])
        folder.save_checkpoint(1, save)
        folder.finish()
    card = ModelCard.load(tmp_path / "model/README.md")
    assert (card.data.library_name, card.data.base_model) == ("transformers", None)  # a folder
    wanted = ["step 0: correct 0.25", "step 1: correct 0.75", "    ```\n    <b>\n", "lr = 0.25"]
    assert [text for text in wanted if text not in card.text] == []


@pytest.mark.parametrize("log_groups", [2, 0])
def test_the_model_cards_code_runs(opened, tiny, tmp_path, capsys, log_groups):
    prompt = '<|im_start|>user\nIt\'s {1} \\ "2"<|im_end|>\n<|im_start|>assistant\n<think>'
    folder, log = opened(log_groups=log_groups)
    played = graded({})
    played.tokens, played.mask = list(f"{prompt}!".encode()), [False] * len(prompt) + [True]
    with log:
        log.log(1, NO_UPDATE, [[played]])
        folder.save_checkpoint(1, lambda draft: shutil.copytree(tiny, draft, dirs_exist_ok=True))
        folder.finish()
    card = (tmp_path / "model/README.md").read_text()
    code = card.partition("## How to load it and run that prompt")[2].partition("\n## ")[0]
    capsys.readouterr()
    exec(textwrap.dedent(code), {})
    printed, start = capsys.readouterr().out.strip(), prompt if log_groups else "YOUR PROMPT"
    assert printed.startswith(start) and printed != start


def test_weights_and_biases_gets_each_row_at_once_and_one_run_over_a_resume(
    opened, tmp_path, offline_wandb
):
    runs = []
    for steps in ([1, 2], [2]):  # the first job is lost after step 2, and had saved step 1
        folder, log = opened(wandb="project")
        with log:
            for step in steps:
                log.log(step, NO_UPDATE, [[graded({"correct": step})]])
                assert offline_wandb.run.summary["reward"] == step
                if step == 1:
                    folder.save_checkpoint(1, save)
            runs.append((offline_wandb.run.id, offline_wandb.run.project))
        del folder, log
    assert runs[0] == runs[1] == ((tmp_path / "wandb/id").read_text(), "project")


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
    assert settings.parse(grpo.Config, [*letters, "--wandb", "project"]).wandb == "project"
    offline_wandb.teardown()
    monkeypatch.delenv("WANDB_MODE")
    with pytest.raises(UserError, match="wandb login"):
        settings.parse(grpo.Config, [*letters, "--wandb", "project"])

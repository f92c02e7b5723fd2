"""Mistakes are refused before any weights load, in a sentence that says what to do."""

import json
import re
import shutil

import pytest
from helpers import TOOL_TEMPLATE, config, task_for
from launch import ROOT

import nano_grpo as grpo
from plumbing.data import Data
from plumbing.messages import UserError, printable
from plumbing.preflight import settings
from plumbing.storage.stored import read_config
from plumbing.training import exits, models


@pytest.fixture(autouse=True)
def no_weights(monkeypatch, tmp_path):
    monkeypatch.setattr(grpo, "Sampler", lambda *_: pytest.fail("it got as far as the weights"))
    monkeypatch.chdir(tmp_path)


def refusal(*flags):
    with pytest.raises(UserError) as error:
        grpo.run(settings.parse(grpo.Config, [str(flag) for flag in flags]))
    return str(error.value)


def test_flags_override_the_recipe_and_the_recipe_the_defaults():
    cfg = settings.parse(grpo.Config, ["--recipe", "math-cispo", "--lr=1e-5", "--dry-run"])
    assert (cfg.lr, cfg.betas, cfg.seed, cfg.out) == (1e-5, (0.9, 0.95), 0, "runs/math-cispo")
    for task in ("wordle", str(ROOT / "wordle_task.py")):
        assert settings.parse(grpo.Config, ["--task", task, "--dry-run"]).max_turns == 6


def test_with_no_gpu_a_gpu_recipe_names_the_cpu_one_unless_a_model_was_chosen(tiny):
    assert "--recipe countdown-cpu" in refusal("--task", "countdown")
    assert settings.parse(grpo.Config, ["--task", "countdown", "--model", tiny]).model == tiny


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--group-size 1", "--group-size is 1. Input should be greater than or equal to 2"),
        ("--eval-samples 0", "--eval-samples is 0. Input should be greater than 0"),
        ("--steps 0", "--steps is 0. Input should be greater than 0"),
        ("--temperature 0", "--temperature is 0.0. Input should be greater"),
        ("--lr nan", "--lr is nan. Input should be a finite number"),
        ("--kl-coef -1", "--kl-coef is -1.0. Input should be greater than or equal to 0"),
        ("--betas 0.9 1", "--betas"),
        ("--max-tokens 500", "Raise --max-model-len"),
        ("--max-model-len 100000", "Pass --max-model-len 8192 or less"),
        ("--overlong-tokens 17", "--overlong-tokens 0"),
        ("--max-prompt-tokens 5", "Raise --max-prompt-tokens"),
        ("--holdout 14", "Cannot hold out 14 of 14"),
        ("--task-args oops", "key=value"),
        ("--task-args max_turns=3", "--max-turns"),
        ("--task countdwn", "Did you mean countdown?"),
        ("--recipe math-cispa", "Did you mean math-cispo?"),
        ("--task nowhere.py", "nowhere.py does not exist"),
        ("--data nowhere.csv", "nowhere.csv"),
        ("--task countdown", "the task needs"),
        ("--model ./nowhere", "./nowhere does not exist"),
        ("--model .", "Cannot read the config"),
        ("--curriculum nowhere.jsonl", "Cannot read pass rates"),
        ("--decontaminate builtin", "builtin"),
        ("--out /dev/null/run", "Choose another --out"),
    ],
)
def test_an_impossible_setting_or_unknown_name_is_refused(letters, flags, message):
    assert message in refusal(*letters, *flags.split())


def test_no_task_and_no_data_are_refused(letters):
    assert "Give a --task or a --recipe" in refusal()
    assert "--data" in refusal(*letters[:2])


def test_a_model_that_cannot_be_reached_is_refused(letters, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "Cannot read the config of the model nobody/none" in refusal(
        *letters, "--model", "nobody/none"
    )


@pytest.mark.parametrize(
    ("missing", "what"), [("model.safetensors", "weights"), ("tokenizer*", "tokenizer")]
)
def test_a_model_folder_with_a_part_missing_is_refused(letters, tiny, tmp_path, missing, what):
    folder = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns(missing))
    assert f"Cannot read the {what}" in refusal(*letters, "--model", folder)


def test_someone_elses_folder_is_never_resumed_into(letters, tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    assert "not a run's folder" in refusal(*letters, "--out", tmp_path, "--resume")


def test_a_folder_from_a_later_release_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"format_version": 4}))
    with pytest.raises(UserError, match="Upgrade"):
        read_config(tmp_path)


PROMPT = "def build_prompt(problem, replies): return [{'role': 'user', 'content': 'hi'}]\n"
REWARD = "def reward(problem, replies): return {'r': 0}\n"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def build_prompt(:\n", "line 1"),
        (PROMPT, "must define reward"),
        ("def build_prompt(problem, replies): return 'hi'\n" + REWARD, "returned 'hi'"),
        ("def build_prompt(problem, replies): return []\n" + REWARD, "returned []"),
        (PROMPT + "def reward(problem, replies): return 1.0\n", "returned 1.0"),
        (PROMPT + "def reward(problem, replies): return {}\n", "returned {}"),
        (PROMPT + "def reward(problem, replies): return {'r': '1'}\n", "{'r': '1'}"),
        (PROMPT + "def reward(problem, replies): return {'r': 1e999}\n", "{'r': inf}"),
    ],
)
def test_a_broken_task_file_is_refused(letters, tmp_path, source, message):
    (tmp_path / "task.py").write_text(source)
    assert message in refusal(*letters, "--task", "task.py")


def test_a_tasks_own_exception_keeps_its_traceback_and_names_the_problem(letters, tmp_path):
    (tmp_path / "task.py").write_text(PROMPT + "def reward(p, replies): return {'r': p['gold']}\n")
    with pytest.raises(KeyError) as error:
        grpo.run(settings.parse(grpo.Config, [*letters, "--task", "task.py"]))
    text = exits.explain(error.value)
    assert re.search(
        r'task.py", line 2.*KeyError.*\'topic\': \'no\. .*columns are: topic', text, re.S
    )


def test_a_task_gets_its_options_in_the_problem_and_may_return_numpy_numbers(tmp_path):
    body = "return {'n': np.float32(p['n']), 'turns': p['max_turns'], p['w']: np.bool_(1)}"
    (tmp_path / "task.py").write_text(
        f"import numpy as np\n{PROMPT}def reward(p, replies): {body}\n"
    )
    task = task_for(config(task="task.py", task_args=("n=0.5", "w=a"), max_turns=3))
    assert task.reward({}, ["x"]) == {"n": 0.5, "turns": 3, "a": 1}


def test_an_over_long_prompt_is_dropped_and_counted_at_the_start(tiny, tmp_path, capsys):
    (tmp_path / "rows.csv").write_text(f"topic\nshort\n{'long' * 10}\n{'ab' * 20}\n")
    cfg = config(tiny, data="rows.csv", max_model_len=60)
    data = Data.read(cfg, task_for(cfg), grpo.Chat(models.tokenizer(tiny)))
    assert [problem["topic"] for problem in data.train] == ["short", "ab" * 20]
    assert "Dropped from rows: 1 (prompt over 59 tokens)." in capsys.readouterr().out


def test_text_cannot_act_on_the_terminal():
    assert printable("a\x1b[2J\x9b\r\x07\u202e\n\té") == "a\\x1b[2J\\x9b\\r\\x07\\u202e\n\té"


def test_a_template_that_would_drop_a_tools_output_is_refused_at_the_start(letters, tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    template = TOOL_TEMPLATE.replace("in messages", "in messages if m.role != 'tool'")
    (model / "chat_template.jinja").write_text(template)
    with_tool = PROMPT.replace("'user'", "'tool' if replies else 'user'")
    (tmp_path / "task.py").write_text(with_tool + REWARD)
    flags = ["--task", "task.py", "--model", model, "--max-turns", 2]
    assert "the content of a tool message" in refusal(*letters, *flags)

"""Whole runs off the built-in path, where work could be lost or a result be wrong in silence."""

import json
import math
import os
import shutil
import signal
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from helpers import config, read_lines, started, task_for, task_of, weightless_run
from launch import ROOT, Job, launch, train, two_ranks

import nano_grpo as grpo
from checks.tiny import LETTER_TASK, TEMPLATE
from plumbing.messages import UserError
from plumbing.storage.stored import read_config, read_log
from plumbing.training import engine, report
from plumbing.training.format import checkpoints

SMALL = ["--prompts-per-step", 2, "--group-size", 4, "--max-tokens", 4, "--eval-every", 0]
OWN_ROWS = """
from dataclasses import dataclass
from functools import cached_property

class Box:
    def __init__(self, inside):
        self.inside = inside

@dataclass
class Topic:
    box: Box

    @cached_property
    def number(self):
        return self.box.inside.inside.inside.inside

def problems():
    return [{"topic": Topic(Box(Box(Box(Box(n))))), "id": 0} for n in range(14)]

def build_prompt(problem, replies=()):
    return [{"role": "user", "content": f"No. {problem['topic'].number}."}]

def reward(problem, replies):
    return {"r": sum(map(ord, replies[-1])) % 7}
"""


def prompts(run):
    return [(row["step"], row["turns"][0]) for row in read_lines(run / "episodes.jsonl")]


def test_a_task_with_its_own_rows_resumes_after_its_reward_is_mended(letters, tmp_path):
    task, run = tmp_path / "task.py", tmp_path / "run"
    task.write_text(OWN_ROWS)
    flags = [*letters, *SMALL, "--task", task, "--data", task, "--eval-every", 2, "--resume"]
    flags += ["--steps-per-sample", 2]
    train(*flags, "--steps", 4, "--out", tmp_path / "whole")
    train(*flags, "--steps", 2, "--out", run)

    task.write_text(OWN_ROWS.replace("range(14)", "range(15)"))
    job = launch("nano_grpo", *flags, "--steps", 4, "--out", run)
    assert job.status == 2 and "gives other problems" in job.output

    task.write_text(OWN_ROWS.replace("% 7", "% 5"))
    train(*flags, "--steps", 4, "--out", run)
    assert prompts(run) == prompts(tmp_path / "whole") and len(set(prompts(run))) == 8
    assert {"step": 2, "name": "code"}.items() <= read_config(run)["changes"][-1].items()
    card = (run / "model/README.md").read_text()
    assert "After step 2, the code was edited" in card
    assert "at step 4: " in card and "at step 0: " not in card


def test_objects_that_a_resume_could_not_get_back_are_refused_at_the_start(tiny, tmp_path):
    (tmp_path / "rows.py").write_text(
        "import os\nclass Seed:\n    def __init__(self): self.bytes = os.urandom(8)\n"
        "def problems(): return [{'topic': n, 'seed': Seed()} for n in 'abc']"
    )
    with pytest.raises(UserError, match="other objects each time"):
        started(config(tiny, data=str(tmp_path / "rows.py"), out=str(tmp_path / "run")))


@pytest.mark.parametrize("resume", [False, True])
def test_a_command_that_is_slow_to_start_cannot_write_over_a_finished_run(tiny, tmp_path, resume):
    (tmp_path / "rows.csv").write_text("topic\none\ntwo\n")
    cfg = config(tiny, data=str(tmp_path / "rows.csv"), out=str(tmp_path / "run"), resume=resume)
    slow = started(cfg).start
    with weightless_run(cfg) as first:
        first.save(1)
    with pytest.raises(UserError, match="Another run has since used"), slow:
        pass
    assert list(checkpoints(tmp_path / "run")) == [1]


@pytest.fixture(scope="module")
def two_steps(letters, tmp_path_factory):
    run = tmp_path_factory.mktemp("two") / "run"
    train(*letters, *SMALL, "--steps", 2, "--save-every", 1, "--out", run)
    return run


@pytest.mark.parametrize("harm", ["zeros", "cut"])
@pytest.mark.parametrize(
    ("name", "sound_step"),
    [("resume/*optim_states.pt", 2), ("resume/train_state*", 2), ("model.safetensors", 1)],
)
def test_a_damaged_checkpoint_is_named_with_a_way_on(two_steps, tmp_path, name, sound_step, harm):
    run = shutil.copytree(two_steps, tmp_path / "run")
    (path,) = checkpoints(run)[2].glob(name)
    content = path.read_bytes()
    middle = len(content) // 2
    rest = bytes(4096) + content[middle + 4096 :] if harm == "zeros" else b""
    path.write_bytes(content[:middle] + rest)
    job = launch("nano_grpo", "--out", run, "--resume", "--steps", 3)
    assert job.status == 2 and f"{path} is damaged" in job.output
    assert f"--model {checkpoints(run)[sound_step]}" in job.output


@pytest.mark.parametrize("name", ["tokenizer.json", "resume/*optim_states.pt"])
def test_a_checkpoint_that_has_lost_a_file_is_refused(two_steps, tmp_path, name):
    run = shutil.copytree(two_steps, tmp_path / "run")
    next(checkpoints(run)[2].glob(name)).unlink()
    job = launch("nano_grpo", "--out", run, "--resume", "--steps", 3)
    assert job.status == 2 and f"{name} is damaged" in job.output


@pytest.mark.parametrize("command", ["nano_grpo", "eval"])
def test_a_damaged_checkpoint_is_refused_as_a_model(two_steps, tmp_path, command):
    model = shutil.copytree(checkpoints(two_steps)[1], tmp_path / "model")
    (model / "chat_template.jinja").write_text("{{ messages }}")
    job = launch(command, "--task", "countdown", "--model", model, "--out", tmp_path / "out")
    assert job.status == 2 and "chat_template.jinja is damaged" in job.output


def test_rows_with_nan_or_sets_are_the_same_after_an_edit(letters, tmp_path):
    task, rows = tmp_path / "task.py", "[{'topic': n, 'gap': float('nan')} for n in 'abcdef']"
    text = LETTER_TASK.read_text() + f"def problems(): return {rows}"
    text += " + [{'topic': 'g', 'words': {'x', 'yy', 'zzz', 'w'}}]\n"
    for steps in (1, 2):
        task.write_text(text + "#" * steps)
        flags = ["--task", task, "--data", task, "--steps", steps, "--out", tmp_path / "run"]
        train(*letters, *SMALL, *flags, "--resume")
    assert list(checkpoints(tmp_path / "run")) == [1, 2]


def test_a_reward_whose_correct_is_none_without_a_win_has_an_accuracy_of_0():
    task = task_of(reward=lambda *_: {"correct": None, "format": 1})
    assert task.reward({}, ["x"]) == {"format": 1, "correct": 0}


def test_the_model_shares_no_file_with_a_checkpoint(two_steps):
    assert {path.stat().st_nlink for path in (two_steps / "model").iterdir()} == {1}


SLOW_REWARD = """
import os, time
letters = reward
def reward(problem, replies):
    if replies != ["I do not know."] and not os.path.exists(os.environ["WOKEN"]):
        print("grading", flush=True)
        while not os.path.exists(os.environ["WOKEN"]):
            time.sleep(0.05)
    return letters(problem, replies)
"""


def test_time_in_which_a_run_is_suspended_is_not_its_rewards(letters, tmp_path):
    (tmp_path / "task.py").write_text(LETTER_TASK.read_text() + SLOW_REWARD)
    flags = ["--task", tmp_path / "task.py", "--reward-timeout", 2, "--steps", 1]
    env = {"WOKEN": str(tmp_path / "woken")}
    job = Job("nano_grpo", *letters, *SMALL, *flags, "--out", tmp_path / "run", env=env)
    job.wait_until(lambda: "grading" in job.output)
    os.kill(job.process.pid, signal.SIGSTOP)
    time.sleep(9)  # past the backstop's limit too
    os.kill(job.process.pid, signal.SIGCONT)
    time.sleep(0.5)
    (tmp_path / "woken").touch()
    assert job.wait().status == 0, job.output


def test_an_odd_generation_config_is_saved_and_cuts_no_reply_short(letters, tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "start")
    odd = {"eos_token_id": 0, "do_sample": False, "temperature": 0.0, "max_new_tokens": 2}
    (model / "generation_config.json").write_text(json.dumps(odd))
    train(*letters, *SMALL, "--model", model, "--steps", 1, "--out", tmp_path / "run")
    saved = json.loads((tmp_path / "run/model/generation_config.json").read_text())
    assert (saved["temperature"], saved["eos_token_id"], saved["max_length"]) == (0, [0, 2], 8192)
    assert "max_new_tokens" not in saved


def in_time_zone(zone):
    os.environ["TZ"] = zone
    time.tzset()


def test_a_templates_date_is_fixed_for_the_run_and_is_exported_as_it_was(letters, tiny, tmp_path):
    model, run = shutil.copytree(tiny, tmp_path / "start"), tmp_path / "run"
    template = "[{{ strftime_now('%d %b %H:%M:%S') }}]" + TEMPLATE
    (model / "chat_template.jinja").write_text(template)
    for steps, zone in ((1, "AAA12"), (2, "BBB-14")):  # 26 hours apart
        flags = ["--model", model, "--steps", steps, "--out", run, "--resume"]
        train(*letters, *SMALL, *flags, before=partial(in_time_zone, zone))
    assert len({prompt.partition("]")[0] for _, prompt in prompts(run)}) == 1
    assert (run / "model/chat_template.jinja").read_text() == template


def spoil_the_sampler_in_step_2():
    decode, update = engine.Engine._decode, grpo.Trainer.update

    def spoiled(self):
        awaited = list(self._replies.values())
        decode(self)
        for reply in filter(lambda reply: reply.done(), awaited):
            reply.result().logprobs.logprobs[0] = math.nan

    grpo.Trainer.update = lambda *args: setattr(engine.Engine, "_decode", spoiled) or update(*args)


def test_nan_from_the_sampler_is_called_that_and_a_sound_policy_is_saved(letters, tmp_path):
    flags = [*letters, *SMALL, "--steps", 2, "--out", tmp_path]
    job = launch("nano_grpo", *flags, before=spoil_the_sampler_in_step_2)
    assert job.status == 2 and "The sampler's" in job.output and "--lr" not in job.output
    assert "The policy's own are finite" in job.output and list(checkpoints(tmp_path)) == [1]


def test_a_task_imports_its_own_neighbour_and_a_star_import_keeps_the_layout(tiny, tmp_path):
    (tmp_path / "wordle_task.py").write_text("POINTS = 7.5")
    (tmp_path / "mine.py").write_text(
        "from math_task import *\nimport wordle_task\nprint('POINTS', wordle_task.POINTS)"
    )
    (tmp_path / "rows.jsonl").write_text(json.dumps({"question": "2+2?", "answer": "So\n#### 4"}))
    flags = ["--task", tmp_path / "mine.py", "--data", tmp_path / "rows.jsonl", "--model", tiny]
    output = train(*flags, "--holdout", 0, "--dry-run").output
    assert "POINTS 7.5" in output and "'answer': '4'" in output
    assert task_for(config(task=str(ROOT / "math_task.py"))).layout == "math"


class DownAfterLogin(BaseHTTPRequestHandler):
    """Weights & Biases, which knows the user, and then answers nothing."""

    def do_POST(self):
        query = self.rfile.read(int(self.headers["Content-Length"]))
        if b"viewer" not in query.lower() or b"mutation" in query:
            return self.server.closing.wait()
        viewer = {
            "id": "1",
            "entity": "me",
            "username": "me",
            "flags": "{}",
            "teams": {"edges": []},
        }
        body = json.dumps({"data": {"viewer": viewer}}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def test_with_weights_and_biases_down_a_run_trains_and_sigterm_saves(letters, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), DownAfterLogin)
    server.closing = threading.Event()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    env = {"WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}", "WANDB_API_KEY": "0" * 40}
    env |= {"WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path), "WANDB_MODE": "online"}
    run = tmp_path / "run"
    flags = ["--steps", 10_000, "--save-every", 0, "--wandb", "project", "--out", run]
    job = Job("nano_grpo", *letters, *SMALL, *flags, env=env)
    try:
        job.wait_until(lambda: "Step 3/" in job.output)
        os.kill(job.process.pid, signal.SIGTERM)
        assert job.wait(60).status == 143, job.output
    finally:
        server.closing.set()
        server.shutdown()
    assert list(checkpoints(run)) == [read_log(run)[-1]["step"]]


def break_the_figure():
    from plumbing.reports import figures, progress

    figures.curves, progress.REDRAW_SECONDS = None, 0


def test_a_figure_that_fails_costs_no_step(letters, tmp_path):
    job = train(*letters, *SMALL, "--steps", 2, "--out", tmp_path, before=break_the_figure)
    assert job.output.count("curves.png failed") == 1 and Path(tmp_path, "model").exists()


def break_the_second_row():
    answers = [report.episode_metrics]  # the second call finds none
    report.episode_metrics = lambda groups: answers.pop()(groups)


def test_a_log_that_fails_stops_the_run_after_that_step_is_saved(letters, tmp_path):
    flags = [*letters, *SMALL, "--steps", 5, "--out", tmp_path]
    job = launch("nano_grpo", *flags, before=break_the_second_row)
    assert job.status == 1 and "Traceback" in job.output and list(checkpoints(tmp_path)) == [2]


def test_ranks_that_read_different_problems_are_refused(letters, tmp_path):
    rows = "import os\ndef problems(): return [{'topic': os.urandom(4).hex()} for _ in range(14)]"
    (tmp_path / "rows.py").write_text(rows)
    flags = ["--data", tmp_path / "rows.py", "--out", tmp_path / "run"]
    jobs = two_ranks("nano_grpo", *letters, *SMALL, *flags)
    assert [job.status for job in jobs] == [2, 2] and "different problems" in jobs[0].output

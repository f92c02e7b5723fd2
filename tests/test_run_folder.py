"""What a run records of itself, and what may resume it. No weights load."""

import datetime
import gzip
import json
import pickle
import re
import shutil
import subprocess
import sys
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import config, started, weightless_run
from launch import ROOT

import nano_grpo as grpo
from checks.tiny import LETTER_TASK
from plumbing.data import packing
from plumbing.messages import UserError
from plumbing.preflight import settings
from plumbing.storage.stored import read_config, read_log
from plumbing.training import files, logs, unpickle


@pytest.fixture
def cfg(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.csv").write_text("topic\none\ntwo\nthree\n")
    return config(tiny, out="run", data="rows.csv", holdout=1, resume=True)


def run_to(step, cfg, script=grpo.__file__, finish=False):
    with weightless_run(cfg, script) as run:
        if step:
            run.save(step)
        if finish:
            run.publish()
    return read_config(run.folder.path)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def test_the_config_names_the_trainer_the_commit_and_the_defaults(cfg):
    saved = run_to(1, replace(cfg, lr=0.5))
    assert (saved["trainer"], saved["lr"], saved["defaults"]["lr"]) == ("nano_grpo.py", 0.5, 1e-6)
    head = subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True, text=True)
    assert (saved["commit"] or "").removesuffix("-dirty") == head.stdout.strip()


def test_a_setting_changed_on_a_resume_keeps_both_values_unless_it_trained_nothing(cfg, capsys):
    run_to(2, cfg)
    run_to(4, replace(cfg, lr=0.1))
    assert "--lr was 1e-06 and is now 0.1. config.json keeps both." in capsys.readouterr().out
    run_to(None, replace(cfg, lr=0.2, max_tokens=5))  # killed before its first checkpoint
    assert run_to(6, replace(cfg, lr=0.3))["changes"] == [
        {"step": 2, "name": "lr", "old": 1e-6, "new": 0.1},
        {"step": 4, "name": "lr", "old": 0.1, "new": 0.3},
    ]


@dataclass(frozen=True)
class Fork(grpo.Config):
    entropy_coef: float = 0.01


def test_a_field_added_since_counts_as_having_had_its_default(cfg):
    run_to(2, cfg)
    assert run_to(None, Fork(**asdict(cfg)))["changes"] == []
    shutil.rmtree("run")
    run_to(2, cfg)
    (change,) = run_to(4, Fork(**asdict(cfg), entropy_coef=0.5))["changes"]
    assert (change["old"], change["new"]) == (0.01, 0.5)


def test_another_trainer_may_not_resume_a_run(cfg):
    write({"my_grpo.py": ""})
    run_to(2, cfg, "my_grpo.py")
    with pytest.raises(UserError, match=r"trained by my_grpo\.py, and this is nano_grpo\.py"):
        run_to(4, cfg)
    assert run_to(4, cfg, "run/source/my_grpo.py")["trainer"] == "my_grpo.py"


def test_a_trainer_of_the_same_name_may_not_drop_a_forks_field(cfg):
    run_to(2, Fork(**asdict(cfg)))
    with pytest.raises(UserError, match=r"it had --entropy-coef 0\.01"):
        run_to(4, cfg)


def test_a_folder_is_locked_until_released(tmp_path):
    held = files.lock(tmp_path, "run")
    with pytest.raises(UserError, match="Another run"):
        files.lock(tmp_path, "run")
    held.release()
    assert files.lock(tmp_path, "run").is_locked


# ---- Code ----

FILES = {
    "mine/own_helper.py": "import math_task\nfrom own_pack.sub import thing\n",
    "mine/own_pack/__init__.py": "",
    "mine/own_pack/sub/__init__.py": "from ..above import thing\n",
    "mine/own_pack/above.py": "thing = 1\n",
    "mine/own_late.py": "",
    "own_sizes.py": "N = 3",
}


def test_what_a_task_or_a_data_file_imports_is_saved_and_an_edit_is_noticed(cfg, capsys):
    rows = "from own_sizes import N\ndef problems(): return [{'topic': str(n)} for n in range(N)]"
    task = LETTER_TASK.read_text() + "import own_helper\ndef later(): import own_late"
    write(FILES | {"rows.py": rows, "mine/task.py": task, "mine/unused.py": "", "mine.toml": ""})
    cfg = replace(cfg, task="mine/task.py", data="rows.py", recipe="mine.toml")
    with weightless_run(cfg) as run:
        run.save(2)
        sys.modules["nano_grpo_task_task"].later()
    source = Path("run/source")
    for name, text in FILES.items():
        assert (source / name.removeprefix("mine/")).read_text() == text
    assert (source / "mine.toml").exists() and (source / "math_task.py").exists()
    assert not (source / "unused.py").exists()

    del sys.modules["own_late"]  # as in a new process
    write({"mine/own_late.py": "edited = True"})
    run_to(4, cfg)
    assert re.findall(r"checkpoint: (\S+)\. The new", capsys.readouterr().out) == ["own_late.py"]
    assert (source / "until-step-000002/own_late.py").read_text() == ""
    assert (source / "own_late.py").read_text() == "edited = True"


def test_files_of_one_name_are_all_saved(cfg):
    texts = {
        "task/eval.py": LETTER_TASK.read_text(),
        "train/eval.py": "def problems(): return [{'topic': 'a'}, {'topic': 'b'}]",
        "test/eval.py": "def problems(): return [{'topic': 'c'}]",
    }
    write(texts)
    cfg = replace(cfg, task="task/eval.py", data="train/eval.py", eval_data=("x=test/eval.py",))
    code = run_to(0, cfg)["code"]
    assert {name: Path("run/source", code[name]["copy"]).read_text() for name in texts} == texts
    assert Path("run/source/eval.py").read_text() == (ROOT / "eval.py").read_text()


@pytest.mark.parametrize("setting", ["task", "data", "eval_data"])
def test_code_in_a_folder_that_someone_sent_does_not_run_unless_it_is_named(cfg, setting):
    saved = run_to(0, cfg)
    write({"run/source/sent.py": "open('ran', 'w')"})
    saved[setting] = ["run/source/sent.py"] if setting == "eval_data" else "run/source/sent.py"
    Path("run/config.json").write_text(json.dumps(saved))
    with pytest.raises(UserError, match="only when you name it"):
        grpo.run(settings.parse(grpo.Config, ["--out", "run", "--resume"]))
    assert not Path("ran").exists()


class Caller:
    def __reduce__(self):
        return open, ("ran", "w")


def test_a_pickle_in_a_runs_folder_can_call_nothing(cfg):
    torch.save({"queue": Caller()}, "new.pt")
    torch.save({"queue": Caller()}, "old.pt", _use_new_zipfile_serialization=False)
    for name in ("new.pt", "old.pt"):
        with pytest.raises(UserError, match="open"):
            unpickle.Trust().load(name, "cpu")
    with pytest.raises(UserError, match="open"):
        unpickle.Trust().loads(pickle.dumps(Caller()))
    assert not Path("ran").exists()


# ---- Problems ----


def test_a_resume_needs_no_data_file_and_refuses_an_edited_one(cfg):
    run_to(2, cfg)
    first = started(cfg).data
    Path("rows.csv").write_text("topic\none\ntwo\nthree\nfour\n")
    with pytest.raises(UserError, match=r"rows\.csv has been edited"):
        run_to(4, cfg)
    Path("rows.csv").unlink()
    again = started(cfg).data
    assert (again.train, again.eval_sets) == (first.train, first.eval_sets)
    assert sorted(p["topic"] for p in again.train + again.eval_sets["holdout"]) == [
        "one",
        "three",
        "two",
    ]


def test_a_project_that_was_copied_whole_has_its_own_data_file_checked(cfg, tmp_path, monkeypatch):
    run_to(2, cfg)
    shutil.copytree("run", "copy/run")
    write({"copy/rows.csv": "topic\nedited\n"})
    monkeypatch.chdir("copy")
    with pytest.raises(UserError, match=r"rows\.csv has been edited"):
        run_to(4, cfg)
    assert run_to(4, replace(cfg, data=str(tmp_path / "rows.csv")))["data"] == "rows.csv"


def test_an_evaluation_set_added_on_a_resume_is_stored_too(cfg):
    run_to(2, cfg)
    write({"more.csv": "topic\nnew\n"})
    cfg = replace(cfg, eval_data=("more.csv",))
    run_to(4, cfg)
    Path("more.csv").unlink()
    assert started(cfg).data.eval_sets["more"] == [{"topic": "new"}]


class Board:
    def __init__(self, size):
        self.size = size


def test_problems_come_back_with_their_types(tmp_path):
    def with_objects():
        rows = [{"board": Board(n), "check": lambda guess, n=n: guess == n} for n in range(3)]
        packing.object_names(rows)
        return rows

    plain = {"text": "é\ud800\n", "big": 10**30, "nested": [{"a": None}, 0.1, True]}
    typed = {"pair": (1, 2), "by": {1: {2}}, "day": datetime.date(2020, 1, 2), "raw": b"\0"}
    typed |= {"half": Fraction(1, 2), "number": np.int32(3)}
    path = tmp_path / "problems.jsonl.gz"
    path.write_bytes(packing.pack([plain, typed], {"train": with_objects()[::-1]}, {"a": {"b": 1}}))
    train, sets, dropped = packing.unpack(path, lambda name: with_objects(), repr)
    assert repr(train) == repr([plain, typed]) and dropped == {"a": {"b": 1}}
    assert [(p["board"].size, p["check"](2)) for p in sets["train"]] == [(2, 1), (1, 0), (0, 0)]
    with pytest.raises(UserError, match="no longer makes"):
        packing.unpack(path, lambda name: with_objects()[:2], repr)


def test_each_stored_problem_has_a_line_whatever_it_holds(tmp_path):
    rows = [{"n": n, "text": ', {"set": \n' * 400} for n in range(250)]
    rows[120]["games"] = [{"set": 1}, {"set": 2}]
    path = tmp_path / "problems.jsonl.gz"
    path.write_bytes(packing.pack(rows, {}, {}))
    lines = gzip.decompress(path.read_bytes()).decode().splitlines()
    assert lines[1:] == [json.dumps({"set": None, "problem": row}) for row in rows]
    assert packing.unpack(path, list, repr) == (rows, {}, {})


def test_rows_that_no_saved_queue_could_hold_are_refused_at_the_start(cfg):
    write({"rows.py": "def problems(): return [{'topic': n, 'f': lambda: 1} for n in 'abc']"})
    assert len(started(replace(cfg, data="rows.py")).data.train) == 2
    with pytest.raises(UserError, match="cannot be pickled"):
        started(replace(cfg, data="rows.py", steps_per_sample=2))


def test_measured_pass_rates_outlast_a_restart_only_if_they_would_be_the_same(cfg):
    def rates(measured, **changes):
        with weightless_run(replace(cfg, curriculum="measure", **changes)) as run:
            return run.start.pass_rates(lambda: {"key": measured})["key"]

    assert [rates(0.1), rates(0.2, micro_batch_tokens=99), rates(0.3, seed=1)] == [0.1, 0.1, 0.3]


# ---- What the user and earlier attempts left ----


@pytest.mark.parametrize(
    "log, kept",
    [
        ('{"step": 1}\n\n{"step": 2}\n{"step": 3}\n{"step": 4}\n{"st', [1, 2, 3]),
        ('\ufeff{"step": 1}\r\n \r\n{"step": 3}\r\n{"step": 4}\r\n', [1, 3]),
        ('{"step": 2}\n{"step": 3}', [2, 3]),
        ('{"step": 3}\n\0\0\0\n{"step": 5}\n', [3]),
    ],
)
def test_a_resume_keeps_every_row_up_to_its_checkpoint(cfg, log, kept):
    run_to(3, cfg)
    Path("run/metrics.jsonl").write_bytes(log.encode())
    run_to(None, cfg)
    logs.append(Path("run/metrics.jsonl"), [{"step": 4}])
    assert [row["step"] for row in read_log(Path("run"))] == [*kept, 4]


def test_the_logs_of_a_run_with_no_checkpoint_are_never_erased(cfg):
    run_to(None, cfg)
    log = '{"step": 0}\n{"step": 1}\n'
    Path("run/metrics.jsonl").write_text(log)
    with pytest.raises(UserError, match=r"another experiment.*--lr was 1e-06"):
        run_to(None, replace(cfg, lr=0.1))
    run_to(None, replace(cfg, micro_batch_tokens=99))  # as after running out of memory
    assert Path("run/replaced/1/metrics.jsonl").read_text() == log
    assert read_config(Path("run/replaced/1"))["micro_batch_tokens"] == 8192
    assert read_log(Path("run")) == []


def test_what_a_user_put_in_the_model_stays_when_a_run_is_resumed_or_extended(cfg):
    run_to(2, cfg, finish=True)
    run_to(3, cfg, finish=True)
    assert "after step 3" in Path("run/model/README.md").read_text()  # not edited, so replaced

    theirs = {f"run/model/{name}": "mine" for name in ("README.md", "config.json", "my/notes.txt")}
    write(theirs)
    for step in (None, 4):
        run_to(step, cfg, finish=True)
        assert {name: Path(name).read_text() for name in theirs} == theirs
    assert Path("run/model/step.safetensors").read_text() == "4"
    assert "after step 4" in Path("run/checkpoints/step-000004/README.md").read_text()

    Path("run/model/step.safetensors").unlink()
    write({"run/model/step.safetensors": "quantized"})
    run_to(5, cfg, finish=True)
    assert Path("run/replaced/1/model/step.safetensors").read_text() == "quantized"

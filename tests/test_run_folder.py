"""What a run records of itself, and what may resume it. No weights load."""

import datetime
import json
import pickle
import re
import shutil
import subprocess
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import config, folder_for, save_step
from launch import ROOT

import nano_grpo as grpo
from checks.tiny import LETTER_TASK
from plumbing.messages import UserError
from plumbing.storage import problems
from plumbing.storage.format import read_config, read_log
from plumbing.storage.source import local_imports
from plumbing.training import files, logs, settings, unpickle


@pytest.fixture
def cfg(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.csv").write_text("topic\none\ntwo\nthree\n")
    return config(tiny, out="run", data="rows.csv", holdout=1, resume=True)


def run_to(step, cfg, script=grpo.__file__, finish=False):
    with folder_for(cfg, script) as folder:
        if step:
            save_step(folder, step)
        if finish:
            folder.finish()
    return read_config(folder.path)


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


def test_any_changed_setting_but_a_harmless_one_changes_the_rules_a_forks_too(cfg):
    run_to(2, Fork(**asdict(cfg)))
    fork = Fork(**asdict(cfg) | {"steps": 9, "eval_every": 2, "stop": ("x",)}, entropy_coef=1.0)
    changed = folder_for(fork)._resume.rules_changed
    assert [words.split()[0] for words in changed] == ["--stop", "--entropy-coef"]


def test_a_folder_is_locked_until_released(tmp_path):
    held = files.lock(tmp_path, "run")
    with pytest.raises(UserError, match="Another run"):
        files.lock(tmp_path, "run")
    held.release()
    assert files.lock(tmp_path, "run").is_locked


# ---- Code ----

FILES = {
    "mine/task.py": "import json, plumbing.messages, helper\nfrom pack.sub import thing\n",
    "mine/helper.py": "import task, math_task\ndef late():\n    from loose import part, broken\n",
    "mine/pack/__init__.py": "from . import beside\n",
    "mine/pack/beside.py": "",
    "mine/pack/sub/__init__.py": "from ..above import name\nthing = 1\n",
    "mine/pack/above.py": "import tree\n",
    "mine/loose/part.py": "",
    "mine/loose/broken.py": "def (",
    "mine/tree.py": "mine = True\n",
}


def test_local_imports_are_followed_through_packages_and_cycles(cfg):
    write(FILES | {"mine/unused.py": ""})
    expected = {name.removeprefix("mine/"): Path(name) for name in list(FILES)[1:]}
    assert local_imports(Path("mine/task.py")) == expected | {"math_task.py": ROOT / "math_task.py"}


def test_what_a_task_or_a_data_file_imports_is_saved_and_an_edit_is_noticed(cfg, capsys):
    rows = "import sizes\ndef problems(): return [{'topic': str(n)} for n in range(sizes.N)]"
    task = LETTER_TASK.read_text() + "def later(): import pack.above"
    write(FILES | {"rows.py": rows, "sizes.py": "N = 3", "mine/task.py": task, "mine.toml": ""})
    cfg = replace(cfg, task="mine/task.py", data="rows.py", recipe="mine.toml")
    run_to(2, cfg)
    write({"mine/pack/above.py": "import tree, os\n"})
    run_to(4, cfg)
    assert re.findall(r"checkpoint: (\S+)\. The new", capsys.readouterr().out) == ["pack/above.py"]
    source = Path("run/source")
    assert (source / "until-step-000002/pack/above.py").read_text() == "import tree\n"
    assert (source / "pack/above.py").read_text() == "import tree, os\n"
    assert (source / "sizes.py").read_text() == "N = 3" and (source / "mine.toml").exists()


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
            unpickle.load_tensors(name, also=())
    with pytest.raises(UserError, match="open"):
        unpickle.loads(pickle.dumps(Caller()))
    assert not Path("ran").exists()


# ---- Problems ----


def test_a_resume_needs_no_data_file_and_refuses_an_edited_one(cfg):
    run_to(2, cfg)
    first = folder_for(cfg)._data
    Path("rows.csv").write_text("topic\none\ntwo\nthree\nfour\n")
    with pytest.raises(UserError, match=r"rows\.csv has been edited"):
        run_to(4, cfg)
    Path("rows.csv").unlink()
    again = folder_for(cfg)._data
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
    assert folder_for(cfg)._data.eval_sets["more"] == [{"topic": "new"}]


class Board:
    def __init__(self, size):
        self.size = size


def test_problems_come_back_with_their_types(tmp_path):
    def with_objects():
        return [{"board": Board(n), "check": lambda guess, n=n: guess == n} for n in range(3)]

    plain = {"text": "é\ud800\n", "big": 10**30, "nested": [{"a": None}, 0.1, True]}
    typed = {"pair": (1, 2), "by": {1: {2}}, "day": datetime.date(2020, 1, 2), "raw": b"\0"}
    typed |= {"half": Fraction(1, 2), "number": np.int32(3)}
    path = tmp_path / "problems.jsonl.gz"
    path.write_bytes(
        problems.pack([plain, typed], {"train": with_objects()[::-1]}, {"a": {"b": 1}})
    )
    train, sets, dropped = problems.unpack(path, lambda name: with_objects())
    assert repr(train) == repr([plain, typed]) and dropped == {"a": {"b": 1}}
    assert [(p["board"].size, p["check"](2)) for p in sets["train"]] == [(2, 1), (1, 0), (0, 0)]
    with pytest.raises(UserError, match="no longer makes"):
        problems.unpack(path, lambda name: with_objects()[:2])


def test_rows_that_no_saved_queue_could_hold_are_refused_at_the_start(cfg):
    write({"rows.py": "def problems(): return [{'topic': n, 'f': lambda: 1} for n in 'abc']"})
    assert folder_for(replace(cfg, data="rows.py")).step == 0
    with pytest.raises(UserError, match="cannot be pickled"):
        folder_for(replace(cfg, data="rows.py", steps_per_sample=2))


def test_measured_pass_rates_outlast_a_restart_only_if_they_would_be_the_same(cfg):
    def rates(measured, **changes):
        with folder_for(replace(cfg, curriculum="measure", **changes)) as folder:
            return folder.pass_rates(lambda: {"key": measured})["key"]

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


def test_a_step_is_not_saved_once_the_next_has_moved_a_weight(cfg):
    weight = torch.ones(1, requires_grad=True)
    with pytest.raises(ZeroDivisionError), folder_for(cfg) as folder:
        with folder.updating(1, None, grpo.Queue()):
            pass
        with folder.updating(2, None, grpo.Queue()):
            torch.optim.SGD([weight]).step()
            raise ZeroDivisionError
    assert not Path("run/checkpoints").exists()

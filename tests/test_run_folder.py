"""What a run records of itself, and what may resume it. No weights load."""

import json
import re
import shutil
import subprocess
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import pytest
from helpers import config
from launch import ROOT

import nano_grpo as grpo
from plumbing import memory, run_folder
from plumbing.messages import UserError
from plumbing.run_folder import RunFolder, local_imports, read_config

STOCK = Path(grpo.__file__)


@pytest.fixture
def cfg(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return config(tiny, out="run", resume=True)


def run_to(step, cfg, *sources):
    folder = RunFolder(cfg, "hash", sources or [STOCK])
    folder.open()
    if step:
        folder.save_checkpoint(step, lambda draft: (draft / "resume").mkdir())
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


@pytest.mark.parametrize("recorded", [True, False], ids=["named in config.json", "a release's"])
def test_another_trainer_may_not_resume_a_run(cfg, recorded):
    write({"my_grpo.py": ""})
    saved = run_to(2, cfg, Path("my_grpo.py"), Path(cfg.task))
    if not recorded:
        del saved["trainer"]
        Path("run/config.json").write_text(json.dumps(saved))
        Path("run/source/tree.py").unlink()
    with pytest.raises(UserError, match=r"trained by my_grpo\.py, and this is nano_grpo\.py"):
        run_to(4, cfg)
    assert run_to(4, cfg, Path("run/source/my_grpo.py"))["trainer"] == "my_grpo.py"


def test_a_trainer_of_the_same_name_may_not_drop_a_forks_field(cfg):
    run_to(2, Fork(**asdict(cfg)))
    with pytest.raises(UserError, match=r"it had --entropy-coef 0\.01"):
        run_to(4, cfg)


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
    write(FILES | {"rows.py": "import sizes", "sizes.py": "N = 1"})
    cfg = replace(cfg, data="rows.py")
    run_to(2, cfg, STOCK, Path("mine/task.py"))
    write({"mine/pack/above.py": "import tree, os\n"})
    run_to(4, cfg, STOCK, Path("mine/task.py"))
    assert re.findall(r"(\S+) has changed", capsys.readouterr().out) == ["pack/above.py"]
    source = Path("run/source")
    assert (source / "until-step-000002/pack/above.py").read_text() == "import tree\n"
    assert (source / "pack/above.py").read_text() == "import tree, os\n"
    assert (source / "sizes.py").read_text() == "N = 1"


def test_a_users_tree_py_does_not_hide_ours(cfg):
    write(FILES)
    run_to(2, cfg, STOCK, Path("mine/task.py"))
    assert Path("run/source/tree.py").read_text() == FILES["mine/tree.py"]
    assert "def tree_attention" in Path("run/source/plumbing_tree.py").read_text()


def test_a_folder_is_locked_until_released(tmp_path):
    held = run_folder.lock(tmp_path, "run")
    with pytest.raises(UserError, match="Another run"):
        run_folder.lock(tmp_path, "run")
    held.release()
    assert run_folder.lock(tmp_path, "run").is_locked


def test_the_disk_check_counts_a_download_unless_the_model_is_cached(cfg, monkeypatch):
    needs, (parameters, _) = memory.estimate(cfg, False), memory._parameters(cfg.model)
    monkeypatch.setattr(memory, "estimate", lambda *_: needs)
    monkeypatch.setattr(memory, "_parameters", lambda _: (parameters, 0))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "hub")
    usage = shutil.disk_usage(".")._replace(free=needs.disk(1) + parameters)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    cfg = replace(cfg, model="some/model", save_every=0)
    with pytest.raises(UserError, match="to download the model"):
        RunFolder(cfg, "hash", [STOCK])
    write({"hub/models--some--model/snapshots/abc/model.safetensors": "ab" * parameters})
    assert RunFolder(cfg, "hash", [STOCK]).step == 0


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
    run_to(3, replace(cfg, steps=9))
    Path("run/metrics.jsonl").write_bytes(log.encode())
    folder = RunFolder(replace(cfg, steps=9), "hash", [STOCK])
    folder.open()
    folder.append("metrics.jsonl", [{"step": 4}])
    assert [row["step"] for row in run_folder.read_metrics(folder.path)] == [*kept, 4]


def test_files_of_one_name_are_all_saved(cfg):
    write({"task/rows.py": "task = 1", "train/rows.py": "train = 1", "test/rows.py": "test = 1"})
    cfg = replace(cfg, data="train/rows.py", eval_data=("test/rows.py", "same=task/rows.py"))
    run_to(0, cfg, STOCK, Path("task/rows.py").resolve())
    saved = {path.name: path.read_text() for path in Path("run/source").glob("*rows.py")}
    assert saved == {"rows.py": "task = 1", "1-rows.py": "train = 1", "2-rows.py": "test = 1"}

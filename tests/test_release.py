"""What the releases 69026fc and dca1c2f gave their users still works: their runs and their tasks.

The scripts in release/ wrote the runs. A test that needs a release's code takes it from git.
"""

import errno
import json
import os
import shutil
import signal
import subprocess
import tarfile
from dataclasses import asdict
from functools import partial
from pathlib import Path

import pytest
from helpers import config, relative_gap, saved_weights, untimed_metrics
from launch import ROOT, launch
from release.write_dca1c2f import forked

import nano_grpo as grpo
from plumbing import models
from plumbing.messages import UserError
from plumbing.run import files, problems
from plumbing.run.format import EPISODES, NOT_SETTINGS, PROBLEMS, read_config, read_log
from plumbing.run.migration import migrate, rebuild
from plumbing.run.stored import StoredRun

RUNS = [f"69026fc/{name}" for name in "full lora curriculum own".split()]
RUNS += [f"dca1c2f/{name}" for name in "full lora curriculum own python fork".split()]


def has_history():
    command = ["git", "--git-dir=.git", "cat-file", "-e", rebuild.RELEASE]
    if not shutil.which("git"):
        return False
    return subprocess.run(command, cwd=ROOT, capture_output=True).returncode == 0


needs_history = pytest.mark.skipif(
    not has_history(), reason="needs the commit dca1c2f, which a download or a shallow clone lacks"
)


def unpack(release, folder):
    """A user's folder: a model, tasks, data, and runs that stand at step 2."""
    with tarfile.open(ROOT / f"tests/release/{release}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def succeed(module, flags, home):
    job = launch(module, *flags.split(), cwd=home)
    assert job.status == 0, job.output
    return job


def assert_continued_as_the_release_did(run, expected):
    # Another processor rounds differently. On the one that wrote the runs, they are equal.
    for ours, theirs in zip(untimed_metrics(run), untimed_metrics_of(expected), strict=True):
        assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-2, abs=1e-5)
    start = saved_weights(run / "checkpoints/step-000002")
    moves = []
    for folder in (run / "model", expected):
        moves.append({key: weight - start[key] for key, weight in saved_weights(folder).items()})
    print("GAP", relative_gap(*moves))
    assert relative_gap(*moves) < 1e-2


def untimed_metrics_of(expected):
    rows = map(json.loads, (expected / "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in row.items() if not k.startswith("seconds/")} for row in rows]


@needs_history
@pytest.mark.parametrize("case", RUNS)
def test_a_released_run_resumes_to_the_same_weights(case, tmp_path, monkeypatch):
    release, name = case.split("/")
    home, trainer = unpack(release, tmp_path), "nano_grpo"
    if name == "fork":  # its owner carries the edits over to today's script
        (home / "my_grpo.py").write_text(forked((ROOT / "nano_grpo.py").read_text()))
        monkeypatch.syspath_prepend(home)
        trainer = "my_grpo"
    succeed(trainer, f"--out runs/{name} --resume --steps 4", home)
    assert_continued_as_the_release_did(home / "runs" / name, home / "expected" / name)

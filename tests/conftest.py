import importlib.util
import os
import shutil
import subprocess
import sys

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the tests' tolerances are those of float32 on a CPU
os.environ["OMP_NUM_THREADS"] = "1"  # tiny models gain nothing from more

import pytest
from hypothesis import settings
from launch import ROOT

from checks.tiny import letter_flags, tiny_model
from plumbing.training import exits, process

process.prepare_libraries()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a random two-layer Qwen2 with a tied head."""
    return tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def letters(tmp_path_factory, tiny):
    """The trainer's flags for a quick run of the tiny model. Later flags override them."""
    return letter_flags(tmp_path_factory.mktemp("letters"), tiny)


@pytest.fixture(scope="session")
def device():
    return process.start()


@pytest.fixture(autouse=True)
def no_request_to_stop():
    """A command forgets these as it ends, and a test of its parts has no such end."""
    yield
    exits.state.has_work, exits.state.in_collective, exits.state.request = False, False, None


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    """Loading a task puts its folder first, where a later test could find a stray eval.py."""
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def forked(tmp_path, monkeypatch):
    """Apply diffs to a copy of the trainer, which becomes the module `fork`."""

    def apply(*names):
        shutil.copy(ROOT / "nano_grpo.py", tmp_path)
        for name in names:
            diff = ROOT / f"docs/examples/{name}.diff"
            subprocess.run(["git", "apply", diff], cwd=tmp_path, check=True)
        path = (tmp_path / "nano_grpo.py").rename(tmp_path / "fork.py")
        monkeypatch.syspath_prepend(tmp_path)
        spec = importlib.util.spec_from_file_location("fork", path)
        monkeypatch.setitem(sys.modules, "fork", importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules["fork"])
        return sys.modules["fork"]

    return apply

"""A machine that cannot run is told so before the install, and before the download."""

import ctypes
import os
import shutil
import subprocess
import sys
import zipfile
from unittest.mock import Mock

import pytest
from launch import ROOT
from packaging.requirements import Requirement

from checks import install, machine
from plumbing import install_cpu
from plumbing.messages import UserError
from plumbing.preflight import settings
from plumbing.training import process


@pytest.fixture
def driver(tmp_path, monkeypatch):
    def fake(cuda):
        """A GPU, and a libcuda that gives this version, such as 12040."""
        program, library = tmp_path / "nvidia-smi", tmp_path / "libcuda.so.1"
        program.write_text('#!/bin/sh\n[ "$1" = -L ] && echo "GPU 0: H100" || echo 550.54.15\n')
        program.chmod(0o755)
        source = f"int cuDriverGetVersion(int *version) {{ *version = {cuda}; return 0; }}"
        subprocess.run(["gcc", "-shared", "-o", library, "-xc", "-"], input=source, text=True)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
        loaded = ctypes.CDLL(str(library))
        monkeypatch.setattr(install_cpu, "ctypes", Mock(wraps=ctypes, CDLL=lambda _: loaded))

    if not shutil.which("gcc"):
        pytest.skip("it takes gcc to build a libcuda")
    return fake


def test_make_names_an_old_driver_and_a_missing_compiler_and_installs_nothing(driver, tmp_path):
    driver(12040)
    for folder in ("plumbing", "checks"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for path in [ROOT / "Makefile", *ROOT.glob("requirements*")]:
        shutil.copy(path, tmp_path)
    command = ["make", "train", f"PYTHON={sys.executable} -S", "CC=no-such-compiler"]
    made = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert made.returncode and not (tmp_path / ".venv").exists()
    assert "runs CUDA 12.4" in made.stderr and "needs a C compiler" in made.stderr


def test_too_little_disk_for_the_install_is_refused_and_for_the_recipe_is_said(
    driver, monkeypatch, capsys
):
    driver(13000)  # as with cuda-compat, on a kernel driver of 550
    monkeypatch.setattr(machine, "no_compiler", lambda: "")
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=90 * 2**30))
    machine.check(gpu=True)
    assert "needs 111" in capsys.readouterr().out
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=2**30))
    with pytest.raises(SystemExit, match="needs 9 GiB"):
        machine.check(gpu=False)


def test_a_run_names_an_old_driver_and_does_not_say_that_there_is_no_gpu(driver, monkeypatch):
    driver(12020)
    monkeypatch.setattr(process, "version", {"vllm": "0.32.0"}.get)
    with pytest.raises(UserError, match=r"runs CUDA 12\.2, .* cuda-compat"):
        settings.check_installation()


def test_a_run_on_a_gpu_names_missing_headers(monkeypatch, tmp_path):
    monkeypatch.setattr(process, "has_gpu", lambda: True)
    monkeypatch.setenv("CC", "sh")
    monkeypatch.setattr("sysconfig.get_path", lambda *_: str(tmp_path))
    with pytest.raises(UserError, match=r"Python\.h"):
        settings.check_installation()


def pins(path):
    lines = [line.partition("#")[0].strip() for line in path.read_text().splitlines()]
    lines = [line.lower().replace("_", "-").replace("===", "==") for line in lines]
    return {line for line in lines if line and line[0] != "-"}


@pytest.mark.parametrize("name", ["", "-cpu", "-common", "-dev"])
def test_the_lock_has_every_pin(name):
    missing = pins(ROOT / f"requirements{name}.txt") - pins(ROOT / "requirements.lock")
    assert not missing, "Run `make lock`."


def test_uv_is_told_where_pip_looks(tmp_path, monkeypatch):
    (tmp_path / "pip.conf").write_text(
        "[global]\nindex-url = file:///global\nfind-links =\n  /one\n  /two\n"
        "[install]\nindex-url = file:///install\nextra-index-url = file:///file\n"
    )
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", "file:///a file:///b")
    found = install.uv_environment(install.pip_settings())
    assert found["UV_INDEX_URL"] == "file:///install"
    assert found["UV_EXTRA_INDEX_URL"] == "file:///a file:///b"
    assert found["UV_FIND_LINKS"] == "/one,/two"


@pytest.mark.parametrize(("forbidden", "compiles"), [("1", "1"), ("", None)])
def test_uv_compiles_only_where_python_would_not_keep_bytecode(monkeypatch, forbidden, compiles):
    monkeypatch.delenv("UV_COMPILE_BYTECODE", raising=False)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", forbidden)
    assert install.uv_environment({}).get("UV_COMPILE_BYTECODE") == compiles


def test_pip_installs_from_an_index_that_has_no_uv(tmp_path, monkeypatch):
    (tmp_path / "index/mine").mkdir(parents=True)
    (tmp_path / "index/mine/index.html").write_text('<a href="mine-1-py3-none-any.whl">mine</a>')
    with zipfile.ZipFile(tmp_path / "index/mine/mine-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("mine.py", "")
        wheel.writestr("mine-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: mine\nVersion: 1")
        wheel.writestr("mine-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("mine-1.dist-info/RECORD", "")
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", (tmp_path / "index").as_uri())
    monkeypatch.setenv("PIP_TARGET", str(tmp_path / "site"))
    monkeypatch.delenv("PIP_EXTRA_INDEX_URL", raising=False)
    monkeypatch.setattr(install, "get_uv", install.get_uv.__wrapped__)
    install.install("mine==1")
    assert (tmp_path / "site/mine.py").exists()


def test_the_gpus_requirements_exclude_torchs_cpu_build():
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    (torch,) = [Requirement(line) for line in lines if line.startswith("torch")]
    assert list(torch.specifier.filter(["2.13.0+cpu", "2.13.0"])) == ["2.13.0"]


def test_make_trains_a_fork_and_refuses_one_where_it_would_run_the_stock_script():
    def make(target):
        command = ["make", "-n", target, "TRAINER=my_grpo.py"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert "python my_grpo.py --recipe" in make("train").stdout
    assert "TRAINER is for train" in make("gpu-check").stderr

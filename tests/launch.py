"""Run a command's `main` in a process of its own, forked from one that has done the imports."""

import importlib
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["preload"])


def _enter(module, flags, log, env, before, cwd):
    os.setsid()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may be under nohup
    signal.signal(signal.SIGINT, signal.default_int_handler)  # or in the background
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.environ.update(env)
    os.chdir(cwd)
    if "OMP_NUM_THREADS" in env:
        sys.modules["torch"].set_num_threads(int(env["OMP_NUM_THREADS"]))
    if before:
        before()
    importlib.import_module(module).main(flags)


class Job:
    """`before` is a module-level function, which the new process calls first to patch things."""

    def __init__(self, module, *flags, env=None, before=None, cwd=ROOT):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        args = module, [str(flag) for flag in flags], self._log.name, env or {}, before, cwd
        self.process = CONTEXT.Process(target=_enter, args=args)
        self.process.start()

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    @property
    def status(self):
        return self.process.exitcode

    def wait(self, seconds=300):
        self.process.join(seconds)
        if self.process.is_alive():
            self.process.kill()
            raise AssertionError(f"The job hangs:\n{self.output}")
        return self

    def wait_until(self, condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not condition():
            assert self.process.is_alive() and time.monotonic() < deadline, self.output
            time.sleep(0.002)


def launch(module, *flags, **options):
    return Job(module, *flags, **options).wait()


def train(*flags, **options):
    """Run the trainer, which must succeed."""
    job = launch("nano_grpo", *flags, **options)
    assert job.status == 0, job.output
    return job


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def two_ranks(module, *flags, **options):
    """Both ranks of a job, finished, with the environment that torchrun would give them."""
    env = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    jobs = [
        Job(module, *flags, env=env | {"RANK": rank, "LOCAL_RANK": rank}, **options)
        for rank in "01"
    ]
    return [job.wait() for job in jobs]

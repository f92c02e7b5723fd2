"""The sandbox's promises, under each kind, tried on files, listeners and processes made here."""

import ctypes
import errno
import os
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import landlock
import psutil
import pytest

from plumbing import sandbox
from plumbing.messages import UserError
from plumbing.sandbox import Job, Limits, Pool, Result, SandboxError, isolation

ROOT = Path(__file__).parents[1]
LOOP = "open('running', 'w').close()\nwhile True: pass"


def has_landlock():
    ctypes.set_errno(0)
    try:
        return landlock.landlock_abi_version() >= 1
    except OSError:
        return False


def has_bubblewrap():
    command = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "true"]
    return bool(shutil.which("bwrap")) and not subprocess.run(command).returncode


needs_landlock = pytest.mark.skipif(not has_landlock(), reason="this kernel has no Landlock")
needs_bubblewrap = pytest.mark.skipif(
    not has_bubblewrap(), reason="bwrap is not installed, or cannot create namespaces here"
)
EACH_KIND = [
    pytest.param("landlock", marks=needs_landlock),
    pytest.param("bubblewrap", marks=needs_bubblewrap),
]


@pytest.fixture(scope="module", params=EACH_KIND)
def pool(request):
    pool = Pool(request.param, 2)
    yield pool
    pool.close()


@pytest.fixture
def own_pool(pool, tmp_path, monkeypatch):
    """A pool of one, whose scratch folder is in tmp_path."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    own = Pool(pool.kind, 1)
    yield own
    own.close()


def run(pool, program, **limits):
    return pool.run(Job(textwrap.dedent(program), limits=Limits(**limits)))


def succeeding(pool, *attempts):
    """The statements that raise no OSError in the sandbox."""
    program = f"""
        import fcntl, os, resource, socket
        for attempt in {attempts!r}:
            try:
                exec(attempt)
                print(attempt)
            except (OSError, ValueError):
                pass
    """
    result = run(pool, program)
    assert result.failure is None
    return result.output.decode().splitlines()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def warden_of(pool):
    """The warden of a pool of one, which it starts if need be."""
    run(pool, "pass")
    return psutil.Process(pool._idle.queue[0].pid)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE  # an orphan, waiting for init
    except psutil.NoSuchProcess:
        return True


def test_a_program_reads_stdin_and_prints(pool):
    assert pool.run(Job("print(input()[::-1])", "héllo\n")) == Result("olléh\n".encode(), None)


def test_the_environment_is_empty(pool):
    assert run(pool, "import os; print(dict(os.environ))").output == b"{}\n"


def test_scratch_is_writable_and_new_each_time(pool):
    program = """
        import os, tempfile
        print(os.path.exists("a"))
        os.makedirs("a/b")
        with tempfile.TemporaryFile() as file, open("a/b/c", "w") as other:
            print(file.write(b"123"), other.write("45"))
    """
    assert [run(pool, program).output for _ in range(2)] == [b"False\n3 2\n"] * 2


def test_files_outside_cannot_be_read(pool, tmp_path):
    (tmp_path / "private").write_text("private")
    assert succeeding(
        pool,
        f"open('{tmp_path}/private').read()",
        f"os.listdir('{tmp_path}')",
        f"open('{ROOT}/code_task.py').read()",
        f"open('/proc/{os.getpid()}/environ').read()",
        f"open('/proc/{os.getpid()}/root{tmp_path}/private').read()",
        f"os.link('{tmp_path}/private', 'link')",
        "open('solution.py').read()",
    ) == ["open('solution.py').read()"]


def test_files_outside_cannot_be_changed(pool, tmp_path):
    file = tmp_path / "private"
    file.write_text("private")
    before = file.stat()
    assert not succeeding(
        pool,
        f"open('{file}', 'a')",
        f"open('{tmp_path}/new', 'w')",
        f"os.open('{file}', os.O_RDONLY | os.O_TRUNC)",
        f"os.truncate('{file}', 0)",
        f"os.chmod('{file}', 0o777)",
        f"os.utime('{file}', (0, 0))",
        f"os.rename('{file}', 'taken')",
        f"os.unlink('{file}')",
        f"os.mkdir('{tmp_path}/folder')",
    )
    assert list(tmp_path.iterdir()) == [file]
    assert file.stat() == before


def test_listeners_cannot_be_reached(pool):
    name = f"\0sandbox-test-{os.getpid()}"
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as unix,
    ):
        udp.bind(("127.0.0.1", 0))
        unix.bind(name)
        assert not succeeding(
            pool,
            f"socket.socket().connect({tcp.getsockname()})",
            f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {udp.getsockname()})",
            f"socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', {name!r})",
        )


def test_other_processes_cannot_be_signalled_or_limited(pool):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        assert not succeeding(
            pool,
            f"os.kill({other.pid}, 9)",
            f"os.pidfd_open({other.pid})",
            f"fcntl.fcntl(1, fcntl.F_SETOWN, {other.pid})",
            f"resource.prlimit({other.pid}, resource.RLIMIT_AS, (1, 1))",
        )
        assert other.poll() is None


def test_a_program_cannot_raise_its_limits(pool):
    names = ("RLIMIT_AS", "RLIMIT_FSIZE", "RLIMIT_NOFILE")
    assert not succeeding(pool, *(f"resource.setrlimit(resource.{n}, (-1, -1))" for n in names))


RUNAWAYS = {
    "endless loop": ("while True: pass", {"seconds": 0.3}, "time"),
    "silent sleep": ("import os, time; os.close(1); time.sleep(600)", {"seconds": 0.3}, "time"),
    "endless printing": ("while True: print('x' * 1000)", {}, "output"),
    "growing list": ("x = []\nwhile True: x.append(b'x' * 10**6)", {"memory_mb": 64}, "memory"),
    "a thread that outlives the first": (
        "import ctypes, threading, time\n"
        "def hold(): time.sleep(0.1); x = b'x' * 200 * 2**20; time.sleep(600)\n"
        "threading.Thread(target=hold).start(); ctypes.CDLL(None).pthread_exit(0)",
        {"memory_mb": 64, "seconds": 3},
        "memory",
    ),
    "brief peak": ("b'x' * 70 * 2**20", {"memory_mb": 64}, "memory"),
    "one huge allocation": ("bytearray(10**10)", {}, "error"),
    "endless recursion": ("def f(): f()\nf()", {}, "error"),
    "many files": (
        "for n in range(100): open(str(n), 'wb').write(bytes(2**20))",
        {"disk_mb": 4},
        "disk",
    ),
    "deleted files": (
        "import tempfile, time\nfiles = [tempfile.TemporaryFile() for _ in range(20)]\n"
        "for file in files: file.write(bytes(2**20))\ntime.sleep(600)",
        {"disk_mb": 4},
        "disk",
    ),
    "deep folders": ("import os\nfor _ in range(1500): os.mkdir('d'); os.chdir('d')", {}, "disk"),
    "many threads": (
        "import threading, time\n"
        "for _ in range(80): threading.Thread(target=time.sleep, args=[600]).start()",
        {},
        "threads",
    ),
    "sleeping children": (
        "import os, time\nfor _ in range(20): os.fork() or time.sleep(600)",
        {},
        "error",
    ),
    "spawned children": (
        "import subprocess, sys\n"
        "for _ in range(20): subprocess.Popen([sys.executable, '-c', 'input()'])",
        {},
        "error",
    ),
}


def test_runaway_programs_fail_and_leave_nothing(own_pool, tmp_path):
    warden = warden_of(own_pool)
    for name, (program, limits, failure) in RUNAWAYS.items():
        result = run(own_pool, program, **limits)
        assert result.failure == failure, name
        assert len(result.output) <= Limits().output_bytes, name
        assert warden.children(recursive=True) == [], name  # zombies count
        assert list(tmp_path.iterdir()) == [], name
    assert run(own_pool, "print(1)") == Result(b"1\n", None)


@pytest.mark.parametrize(
    "program, tests, failure",
    [
        ("def f(): pass", "f()", None),
        ("def f(): pass", "assert f()", "error"),
        ("import time\ndef f(): time.sleep(600)", "f()", "time"),
        ("def f(): pass", "while True: pass", "time"),
        ("def f(): return len(b'x' * 80 * 2**20)", "f()", "memory"),
    ],
)
def test_a_program_and_its_tests_are_both_limited(own_pool, tmp_path, program, tests, failure):
    warden = warden_of(own_pool)
    limits = Limits(seconds=0.3, memory_mb=64)
    source = f"import stubs\nf = stubs.Stub('f')\n{tests}\nstubs.finish()"
    assert own_pool.run(Job(program, limits=limits), Job(source, limits=limits)).failure == failure
    assert warden.children(recursive=True) == []
    assert list(tmp_path.iterdir()) == []


WAIT_FOR_GO = """
    import os, time
    open("running", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.01)
    print("right")
"""


def test_a_pool_runs_as_many_as_its_size_at_once_and_no_more(pool, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    released = set()

    def waiting():
        return set(tmp_path.glob("*/running")) - released

    with ThreadPoolExecutor(6) as threads:
        results = [threads.submit(run, pool, WAIT_FOR_GO, seconds=60) for _ in range(6)]
        for left in range(6, 0, -1):  # none ends until we let it, so a serial pool never shows two
            wait_until(lambda: len(waiting()) == min(left, 2))  # noqa: B023
            assert len(list(tmp_path.iterdir())) <= 2
            marker = waiting().pop()
            released.add(marker)
            marker.with_name("go").touch()
    assert [result.result() for result in results] == [Result(b"right\n", None)] * 6


def test_the_time_limit_counts_cpu_time_and_not_the_wait_for_a_core(pool):
    program = """
        import threading, time
        def work():
            while time.process_time() < 0.25: pass
        threading.Thread(target=work).start()
    """
    crowd, cores = Pool(pool.kind, 8), os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})  # so each needs 2 s by the clock, five times its limit
    try:
        with ThreadPoolExecutor(8) as threads:
            results = list(threads.map(lambda _: run(crowd, program, seconds=0.4), range(8)))
    finally:
        os.sched_setaffinity(0, cores)
        crowd.close()
    assert [result.failure for result in results] == [None] * 8
    assert run(pool, program, seconds=0.2).failure == "time"


def test_a_warden_outlives_the_thread_that_started_it(own_pool):
    with ThreadPoolExecutor(1) as thread:
        warden = thread.submit(warden_of, own_pool).result()
    assert run(own_pool, "print(1)").output == b"1\n"
    assert warden_of(own_pool) == warden


@pytest.mark.parametrize("victim", ["warden", "program"])
def test_a_kill_from_outside_is_not_a_wrong_answer(own_pool, tmp_path, victim):
    warden = warden_of(own_pool)
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(run, own_pool, WAIT_FOR_GO, seconds=60)
        [marker] = wait_until(lambda: list(tmp_path.glob("*/running")))
        marker.unlink()
        python = warden.children(recursive=True)[-1]
        {"warden": warden, "program": python}[victim].kill()

        [marker] = wait_until(lambda: list(tmp_path.glob("*/running")))
        marker.with_name("go").touch()
        assert result.result() == Result(b"right\n", None)
    assert is_gone(python)
    assert list(tmp_path.iterdir()) == []


def test_nothing_outlives_a_killed_trainer(pool, tmp_path):
    script = f"""
        from plumbing.sandbox import Job, Limits, Pool
        idle = Pool({pool.kind!r}, 1)
        idle.run(Job("pass"))
        Pool({pool.kind!r}, 1).run(Job({LOOP!r}, limits=Limits(seconds=600)))
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True) as trainer:
        try:
            wait_until(lambda: list(tmp_path.glob("*/running")))
            family = psutil.Process(trainer.pid).children(recursive=True)
        finally:
            os.killpg(trainer.pid, signal.SIGKILL)
    assert len(family) >= 3
    wait_until(lambda: all(map(is_gone, family)))
    assert list(tmp_path.iterdir()) == []


def fake_bwrap(folder, body):
    """A PATH that leads to a `bwrap` with this body."""
    (folder / "bwrap").write_text(f"#!/bin/bash\n{body}\n")
    (folder / "bwrap").chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


def first_reward(without, path=os.environ["PATH"]):
    """What a new process says to the trainer's first call, on a machine that lacks `without`."""
    script = f"""
        import errno, pyseccomp as seccomp
        rules = seccomp.SyscallFilter(seccomp.ALLOW)
        if "landlock" in {without!r}:
            rules.add_rule(seccomp.ERRNO(errno.ENOSYS), "landlock_create_ruleset")
        if "namespaces" in {without!r}:  # as Docker's default profile does
            new_user = seccomp.Arg(0, seccomp.MASKED_EQ, 0x10000000, 0x10000000)
            rules.add_rule(seccomp.ERRNO(errno.EPERM), "clone", new_user)
            rules.add_rule(seccomp.ERRNO(errno.EPERM), "unshare")
            rules.add_rule(seccomp.ERRNO(errno.EPERM), "mount")
        rules.load()

        import code_task
        from plumbing import messages, sandbox
        problem = dict(problem="", tests=dict(inputs=[""], outputs=["1"]))
        try:
            code_task.reward(problem, ["I do not know."])
        except messages.UserError as error:
            print(error)
        else:
            parts = code_task.reward(problem, ["```\\nprint(1)\\n```"])
            print(sandbox.tested_pool(10).kind, parts["correct"])
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    return subprocess.check_output(command, cwd=ROOT, env={"PATH": path}, text=True)


@needs_landlock
def test_landlock_serves_where_namespaces_are_blocked():
    assert first_reward(without=["namespaces"]) == "landlock 1.0\n"


@needs_bubblewrap
def test_bubblewrap_serves_where_landlock_is_missing():
    assert first_reward(without=["landlock"]) == "bubblewrap 1.0\n"


def test_the_first_reward_refuses_with_the_remedy_when_bwrap_fails(tmp_path):
    path = fake_bwrap(tmp_path, "echo 'bwrap: No permissions to create namespace' >&2; exit 1")
    message = first_reward(without=["landlock"], path=path)
    assert "landlock: this kernel does not offer it" in message
    assert "No permissions to create namespace" in message
    assert "apt-get install bubblewrap" in message


def test_missing_landlock_is_named_whatever_the_kernel_is_called(tmp_path, monkeypatch):
    def missing():
        ctypes.set_errno(errno.ENOSYS)
        landlock.plumbing.syscall_errcheck(-1, missing, ())

    monkeypatch.setattr("platform.release", lambda: "6.6.56+")
    monkeypatch.setattr(landlock, "landlock_abi_version", missing)
    with pytest.raises(SandboxError, match=r"does not offer it \(Function not implemented\)"):
        isolation.under_landlock(tmp_path, Limits(), (0, 1))


def test_a_bwrap_that_does_not_isolate_is_refused(tmp_path):
    path = fake_bwrap(tmp_path, 'while [ "$1" != -- ]; do shift; done; shift; exec "$@"')
    message = first_reward(without=["landlock"], path=path)
    assert "it could read a file outside, it could write a file outside" in message
    assert "it could open a connection" in message


def test_a_sandbox_that_cannot_start_raises_instead_of_failing_the_program(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", fake_bwrap(tmp_path, "exit 1"))
    broken = Pool("bubblewrap", 1)
    with pytest.raises(SandboxError, match="did not start"):
        broken.run(Job("print(1)"))
    broken.close()


def test_an_unknown_kind_is_refused(monkeypatch):
    monkeypatch.setenv("NANO_GRPO_SANDBOX", "none")
    with pytest.raises(UserError, match="use landlock or bubblewrap"):
        sandbox.tested_pool(1)

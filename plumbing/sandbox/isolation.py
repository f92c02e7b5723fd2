"""Start the runner under Landlock or under bubblewrap. Both show it the same few files.

This runs in the warden, which has one thread, so code between fork and exec is safe here.
"""

import contextlib
import ctypes
import functools
import json
import os
import resource
import shutil
import signal
import site
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from plumbing.sandbox import runner
from plumbing.sandbox.jobs import MB, Limits, SandboxError
from plumbing.sandbox.syscalls import syscall_filter

PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
PYTHON_LIBRARIES = os.path.realpath(Path(sys.base_prefix, "lib"))
SYSTEM_LIBRARIES = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache")
DEVICES = ("/dev/null", "/dev/zero", "/dev/urandom")

# Read while Python starts. The runner clears them before the program runs.
START_ENVIRONMENT = {
    "LD_LIBRARY_PATH": PYTHON_LIBRARIES,
    "MALLOC_ARENA_MAX": "1",  # or each thread reserves 64 MB of address space
    "PYTHONHASHSEED": "0",  # sets iterate in the same order each time, so a verdict repeats
}

# Solutions reserve thread stacks of up to 1 GB and touch little of them. So the warden limits the
# memory in use, and address space is capped higher, only as a backstop.
SPARE_ADDRESS_SPACE = 1536 * MB
MAX_OPEN_FILES = 64
PR_SET_PDEATHSIG = 1
CAPABILITY_VERSION_3 = 0x20080522


class Program:
    """A started sandbox. `pid` is the Python inside it, and `process` that or its bwrap."""

    def __init__(self, process: subprocess.Popen, pid: int) -> None:
        assert process.stdout and process.stderr
        self.process, self.pid = process, pid
        self.stdout, self.stderr = process.stdout.fileno(), process.stderr.fileno()
        self.status: int | None = None
        self.peak_memory = 0

    def has_ended(self) -> bool:
        if self.status is None:
            pid, status, used = os.wait4(self.process.pid, os.WNOHANG)
            if pid:
                self.status = self.process.returncode = os.waitstatus_to_exitcode(status)
                self.peak_memory = used.ru_maxrss * 1024
        return self.status is not None


@contextlib.contextmanager
def started(kind: str, scratch: Path, limits: Limits) -> Iterator[Program]:
    """The runner in a new sandbox. Its processes are gone when the block ends."""
    start = {"landlock": _under_landlock, "bubblewrap": _under_bubblewrap}[kind]
    program = start(scratch, limits)
    with program.process:
        try:
            yield program
        finally:
            if not program.has_ended():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(program.pid, signal.SIGKILL)  # bwrap then reaps it and exits


def _under_landlock(scratch: Path, limits: Limits) -> Program:
    from landlock import FSAccess, Ruleset, SyscallError, landlock_abi_version

    ctypes.set_errno(0)  # the library takes any errno, however old, for a failure
    try:
        landlock_abi_version()
    except SyscallError as error:
        raise SandboxError(f"this kernel does not offer it ({os.strerror(error.errno)})") from error
    syscalls = syscall_filter()
    libc = ctypes.CDLL(None)
    read = FSAccess.READ_FILE | FSAccess.EXECUTE
    write = FSAccess.READ_FILE | FSAccess.WRITE_FILE
    warden = os.getpid()

    def confine() -> None:
        files = Ruleset()
        for path in _readable_paths():
            files.allow(path, rules=read | FSAccess.READ_DIR if os.path.isdir(path) else read)
        files.allow(*DEVICES, rules=write)
        files.allow(scratch, rules=FSAccess.all() & ~FSAccess.EXECUTE)
        files.apply()

        # Root, as in most containers, could otherwise raise its limits again.
        header, nothing = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
        if libc.capset(header, nothing) != 0:
            raise SandboxError("could not drop capabilities")
        if libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0) != 0 or os.getppid() != warden:
            raise SandboxError("could not tie the program's life to the warden's")
        syscalls.load()

    process = _spawn(_runner_command(), scratch, limits, confine)
    return Program(process, process.pid)


def _under_bubblewrap(scratch: Path, limits: Limits) -> Program:
    bwrap = shutil.which("bwrap")
    if bwrap is None:
        raise SandboxError("bwrap is not installed")

    command = [bwrap, "--unshare-all", "--as-pid-1", "--die-with-parent", "--cap-drop", "ALL"]
    for path in _readable_paths():
        command += ["--ro-bind", path, path]
    for path in DEVICES:
        command += ["--dev-bind", path, path]
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        command += ["--symlink", f"/proc/self/fd/{number}", f"/dev/{name}"]
    command += ["--proc", "/proc", "--remount-ro", "/proc"]
    command += ["--bind", str(scratch), str(scratch), "--chdir", str(scratch), "--remount-ro", "/"]

    syscalls = _exported_filter()
    os.lseek(syscalls, 0, os.SEEK_SET)
    info_out, info_in = os.pipe()
    command += ["--seccomp", str(syscalls), "--info-fd", str(info_in), "--", *_runner_command()]
    with open(info_out, "rb") as info:
        try:
            process = _spawn(command, scratch, limits, pass_fds=(syscalls, info_in))
        finally:
            os.close(info_in)
        report = info.read()
    # With no report, bwrap has failed, and the warden will read why from its stderr.
    return Program(process, json.loads(report)["child-pid"] if report else process.pid)


def _spawn(
    command: list[str],
    scratch: Path,
    limits: Limits,
    confine: Callable[[], None] | None = None,
    pass_fds: tuple[int, ...] = (),
) -> subprocess.Popen:
    def before_exec() -> None:
        try:
            _set_rlimits(limits)
            if confine:
                confine()
        except Exception as error:
            os.write(2, str(error).encode())  # subprocess would not pass the reason on
            os._exit(1)

    # A real file rather than a pipe: fast readers ask for its size, or map it.
    with open(scratch / runner.STDIN_FILE, "rb") as stdin:
        return subprocess.Popen(
            command,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=scratch,
            env=START_ENVIRONMENT,
            preexec_fn=before_exec,
            pass_fds=pass_fds,
            umask=0o077,
        )


def _set_rlimits(limits: Limits) -> None:
    def within_hard_limit(which: int, value: float) -> int:
        hard = resource.getrlimit(which)[1]
        return int(value if hard == resource.RLIM_INFINITY else min(value, hard))

    caps = {
        resource.RLIMIT_AS: limits.memory_mb * MB + SPARE_ADDRESS_SPACE,
        resource.RLIMIT_FSIZE: limits.disk_mb * MB,
        resource.RLIMIT_NOFILE: MAX_OPEN_FILES,
        resource.RLIMIT_CORE: 0,
    }
    for which, value in caps.items():
        resource.setrlimit(which, (within_hard_limit(which, value),) * 2)

    # Deep recursion may use all of the memory. The hard limit stays, for solutions that ask for it.
    stack = within_hard_limit(resource.RLIMIT_STACK, limits.memory_mb * MB)
    resource.setrlimit(resource.RLIMIT_STACK, (stack, resource.getrlimit(resource.RLIMIT_STACK)[1]))


@functools.cache
def _runner_command() -> list[str]:
    # -S: no .pth file runs, and none can lead to a checkout. The runner adds the packages itself.
    source = Path(runner.__file__).read_text(encoding="utf-8")
    return [PYTHON, "-S", "-P", "-B", "-X", "utf8", "-c", source, *_package_folders()]


@functools.cache
def _package_folders() -> list[str]:
    known = {*site.getsitepackages(), site.getusersitepackages()}
    return [os.path.realpath(path) for path in sys.path if path in known]


@functools.cache
def _readable_paths() -> list[str]:
    """Python and libraries only. Not all of /usr or of the venv: projects are kept in both."""
    standard_library = os.path.realpath(sysconfig.get_path("stdlib"))
    paths = [*SYSTEM_LIBRARIES, PYTHON, PYTHON_LIBRARIES, standard_library, *_package_folders()]
    return [path for path in dict.fromkeys(paths) if os.path.exists(path)]


@functools.cache
def _exported_filter() -> int:
    """A descriptor of the compiled seccomp filter, which is how bwrap takes it."""
    with tempfile.TemporaryFile() as file:
        syscall_filter().export_bpf(file)
        return os.dup(file.fileno())

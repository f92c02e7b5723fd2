"""Start the runner under Landlock or bubblewrap. Both allow it the same files and system calls.

This runs in the warden, which has one thread, so code between fork and exec is safe here.
"""

import ctypes
import errno
import fcntl
import functools
import json
import os
import re
import resource
import shutil
import signal
import site
import socket
import subprocess
import sys
import sysconfig
import tempfile
import termios
from collections.abc import Callable
from pathlib import Path
from typing import Any

from plumbing.sandbox import MB, Limits, SandboxError, runner

PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
PYTHON_LIBRARIES = os.path.realpath(Path(sys.base_prefix, "lib"))
SITES = {*site.getsitepackages(), site.getusersitepackages()}
PACKAGES = [os.path.realpath(path) for path in sys.path if path in SITES]
# Python and libraries only. Not all of /usr or of the venv: projects are kept in both.
LIBRARIES = ["/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache", PYTHON_LIBRARIES]
LIBRARIES += [PYTHON, os.path.realpath(sysconfig.get_path("stdlib")), *PACKAGES]
READABLE = [path for path in dict.fromkeys(LIBRARIES) if os.path.exists(path)]
DEVICES = ("/dev/null", "/dev/zero", "/dev/urandom")

# -S: no .pth file runs, and none can lead to a checkout. The runner adds the packages itself.
RUNNER_SOURCE = Path(runner.__file__).read_text(encoding="utf-8")
RUNNER = [PYTHON, "-S", "-P", "-B", "-X", "utf8", "-c", RUNNER_SOURCE, *PACKAGES]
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
CLONE_THREAD = 0x10000
PR_SET_PDEATHSIG = 1
CAPABILITY_VERSION_3 = 0x20080522

Streams = tuple[Any, Any]  # stdin and stdout, as subprocess takes them
Started = tuple[subprocess.Popen, int]  # and the id of the Python that runs the program


def under_landlock(scratch: Path, limits: Limits, streams: Streams) -> Started:
    from landlock import FSAccess, Ruleset, SyscallError, landlock_abi_version

    ctypes.set_errno(0)  # the library takes any errno, however old, for a failure
    try:
        landlock_abi_version()
    except (SyscallError, ValueError) as error:
        # ValueError: while wording its error, the library fails to parse a version like 6.6.56+.
        reason = os.strerror(ctypes.get_errno())
        raise SandboxError(f"this kernel does not offer it ({reason})") from error
    syscalls = syscall_filter()
    libc = ctypes.CDLL(None)
    read = FSAccess.READ_FILE | FSAccess.EXECUTE
    write = FSAccess.READ_FILE | FSAccess.WRITE_FILE
    warden = os.getpid()

    def confine() -> None:
        files = Ruleset()
        for path in READABLE:
            files.allow(path, rules=read | FSAccess.READ_DIR if os.path.isdir(path) else read)
        files.allow(*DEVICES, rules=write)
        files.allow(scratch, rules=FSAccess.all() & ~FSAccess.EXECUTE)
        files.apply()

        # Root, as in most containers, could otherwise raise its limits again.
        header = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION_3, 0)
        nothing = (ctypes.c_uint32 * 6)()
        if libc.capset(header, nothing) != 0:
            raise SandboxError("could not drop capabilities")
        if libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0) != 0 or os.getppid() != warden:
            raise SandboxError("could not tie the program's life to the warden's")
        syscalls.load()

    process = _spawn(RUNNER, scratch, limits, streams, confine=confine)
    return process, process.pid


def under_bubblewrap(scratch: Path, limits: Limits, streams: Streams) -> Started:
    bwrap = shutil.which("bwrap")
    if bwrap is None:
        raise SandboxError("bwrap is not installed")

    command = [bwrap, "--unshare-all", "--as-pid-1", "--die-with-parent", "--cap-drop", "ALL"]
    for path in READABLE:
        command += ["--ro-bind", path, path]
    for path in DEVICES:
        command += ["--dev-bind", path, path]
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        command += ["--symlink", f"/proc/self/fd/{number}", f"/dev/{name}"]
    command += ["--proc", "/proc", "--remount-ro", "/proc"]
    command += ["--bind", str(scratch), str(scratch), "--chdir", str(scratch), "--remount-ro", "/"]

    info_out, info_in = os.pipe()
    with open(info_out, "rb") as info:
        with open(info_in, "wb"), tempfile.TemporaryFile() as syscalls:
            syscall_filter().export_bpf(syscalls)
            syscalls.seek(0)
            command += ["--seccomp", str(syscalls.fileno()), "--info-fd", str(info_in), "--"]
            passed = (syscalls.fileno(), info_in)
            process = _spawn(command + RUNNER, scratch, limits, streams, pass_fds=passed)
        report = info.read()
    if not report:  # bwrap has failed, and the warden will read why from its stderr
        return process, process.pid
    return process, json.loads(report)["child-pid"]


def _spawn(
    command: list[str],
    scratch: Path,
    limits: Limits,
    streams: Streams,
    confine: Callable | None = None,
    pass_fds: tuple[int, ...] = (),
) -> subprocess.Popen:
    caps = {
        resource.RLIMIT_AS: limits.memory_mb * MB + SPARE_ADDRESS_SPACE,
        resource.RLIMIT_STACK: limits.memory_mb * MB,  # deep recursion may use all of the memory
        resource.RLIMIT_FSIZE: limits.disk_mb * MB,
        resource.RLIMIT_NOFILE: MAX_OPEN_FILES,
        resource.RLIMIT_CORE: 0,
    }

    def before_exec() -> None:
        try:
            for which, value in caps.items():
                hard = resource.getrlimit(which)[1]
                cap = int(value if hard == resource.RLIM_INFINITY else min(value, hard))
                # The stack's hard limit stays, for solutions that ask for it.
                resource.setrlimit(which, (cap, hard if which == resource.RLIMIT_STACK else cap))
            if confine:
                confine()
        except Exception as error:
            os.write(2, str(error).encode())  # subprocess would not pass the reason on
            os._exit(1)

    stdin, stdout = streams
    return subprocess.Popen(
        command,
        stdin=stdin,
        stdout=stdout,
        stderr=subprocess.PIPE,
        cwd=scratch,
        env=START_ENVIRONMENT,
        preexec_fn=before_exec,
        pass_fds=pass_fds,
        umask=0o077,
    )


@functools.cache
def syscall_filter() -> Any:
    """The seccomp filter: the calls of syscalls.txt, and a few on conditions. Any other fails."""
    try:
        # Here, since the import fails without the C library.
        from pyseccomp import ALLOW, EQ, ERRNO, MASKED_EQ, Arch, Arg, SyscallFilter, resolve_syscall
    except (ImportError, OSError, RuntimeError) as error:
        remedy = "`pip install pyseccomp` and `apt-get install libseccomp2`"
        raise SandboxError(f"seccomp is not usable ({error}): run {remedy}") from error

    rules = SyscallFilter(ERRNO(errno.EPERM))

    def allow(name: str, *conditions: Any) -> None:
        if resolve_syscall(Arch.NATIVE, name) >= 0:  # arm64 lacks the older calls
            rules.add_rule(ALLOW, name, *conditions)

    listed = Path(__file__).with_name("syscalls.txt").read_text()
    for name in re.sub("#.*", "", listed).split():
        allow(name)

    # Threads, but no processes: one process is all there is to measure and to kill. seccomp cannot
    # see clone3's flags, and ENOSYS makes the C library use clone.
    allow("clone", Arg(0, MASKED_EQ, CLONE_THREAD, CLONE_THREAD))
    rules.add_rule(ERRNO(errno.ENOSYS), "clone3")

    # Before Linux 6.2, Landlock lets O_RDONLY | O_TRUNC empty any file that can be read.
    for name, flags in (("open", 1), ("openat", 2)):
        allow(name, Arg(flags, MASKED_EQ, os.O_TRUNC, 0))
        allow(name, Arg(flags, MASKED_EQ, os.O_ACCMODE, os.O_WRONLY))
        allow(name, Arg(flags, MASKED_EQ, os.O_ACCMODE, os.O_RDWR))

    # Only folders that the warden can look into and remove.
    allow("mkdir", Arg(1, MASKED_EQ, 0o700, 0o700))
    allow("mkdirat", Arg(2, MASKED_EQ, 0o700, 0o700))

    # Not F_SETOWN or its ioctl twins, which have the kernel signal another process.
    for command in ("F_DUPFD", "F_DUPFD_CLOEXEC", "F_GETFD", "F_SETFD", "F_GETFL", "F_SETFL"):
        allow("fcntl", Arg(1, EQ, getattr(fcntl, command)))
    for request in ("TCGETS", "FIOCLEX", "FIONCLEX", "FIONBIO", "FIONREAD"):
        allow("ioctl", Arg(1, EQ, getattr(termios, request)))

    # Its own limits only: read any of them, and set those that recursive solutions like to set.
    allow("prlimit64", Arg(0, EQ, 0), Arg(2, EQ, 0))
    for limit in (resource.RLIMIT_STACK, resource.RLIMIT_AS):
        allow("prlimit64", Arg(0, EQ, 0), Arg(1, EQ, limit))
        allow("setrlimit", Arg(0, EQ, limit))

    # asyncio wakes itself through a pair of stream sockets, which can reach nothing else.
    allow("socketpair", Arg(0, EQ, socket.AF_UNIX), Arg(1, MASKED_EQ, 0xF, socket.SOCK_STREAM))
    return rules

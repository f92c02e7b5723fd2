"""The system calls that a program may make: those of syscalls.txt, and a few on conditions."""

import errno
import fcntl
import functools
import os
import re
import resource
import socket
import termios
from pathlib import Path
from typing import Any

from plumbing.sandbox import SandboxError

CLONE_THREAD = 0x10000


@functools.cache
def syscall_filter() -> Any:
    """The seccomp filter, ready to be loaded or exported. A call that it does not allow fails."""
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

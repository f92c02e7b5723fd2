"""The system calls a program may make, under either kind of sandbox. All others fail.

Absent on purpose: new processes, network sockets, signals, ptrace, shared-memory objects, io_uring,
links, and chmod, chown, utime and truncate, which Landlock does not guard on every kernel.
"""

import errno
import fcntl
import functools
import os
import resource
import socket
import termios
from typing import Any

from plumbing.sandbox.jobs import SandboxError

CLONE_THREAD = 0x10000

# Calls that reach only the process itself, or files that Landlock or bubblewrap lets it open.
ALLOWED = {
    "descriptors": "read readv pread64 write writev pwrite64 lseek close close_range dup dup2 dup3 "
    "pipe pipe2 ftruncate fsync fdatasync sendto recvfrom getsockname",
    "files": "stat lstat fstat newfstatat statx access faccessat faccessat2 readlink readlinkat "
    "getdents64 getcwd chdir fchdir unlink unlinkat rmdir rename renameat",
    "memory": "brk mmap munmap mremap mprotect madvise msync",
    "threads": "futex set_tid_address set_robust_list rseq arch_prctl sched_yield execve "
    "exit exit_group",
    "own signals": "rt_sigaction rt_sigprocmask rt_sigreturn rt_sigsuspend sigaltstack "
    "restart_syscall alarm setitimer getitimer pause",
    "waiting": "nanosleep clock_nanosleep select pselect6 poll ppoll epoll_create1 epoll_ctl "
    "epoll_wait epoll_pwait",
    "questions": "getpid getppid gettid getuid geteuid getgid getegid getrlimit getrusage times "
    "uname sysinfo getcpu sched_getaffinity getrandom time gettimeofday clock_gettime clock_getres",
}


@functools.cache
def syscall_filter() -> Any:
    """The seccomp filter, ready to be loaded or exported."""
    try:
        import pyseccomp as seccomp  # here, since the import fails without the C library
    except (ImportError, OSError, RuntimeError) as error:
        remedy = "`pip install pyseccomp` and `apt-get install libseccomp2`"
        raise SandboxError(f"seccomp is not usable ({error}): run {remedy}") from error

    rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.EPERM))

    def allow(name: str, *conditions: Any) -> None:
        if seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) >= 0:  # arm64 lacks the older calls
            rules.add_rule(seccomp.ALLOW, name, *conditions)

    def equal(index: int, value: int) -> Any:
        return seccomp.Arg(index, seccomp.EQ, value)

    def bits(index: int, mask: int, value: int) -> Any:
        return seccomp.Arg(index, seccomp.MASKED_EQ, mask, value)

    for name in " ".join(ALLOWED.values()).split():
        allow(name)

    # Threads, but no processes: one process is all there is to measure and to kill. seccomp cannot
    # see clone3's flags, and ENOSYS makes the C library use clone.
    allow("clone", bits(0, CLONE_THREAD, CLONE_THREAD))
    rules.add_rule(seccomp.ERRNO(errno.ENOSYS), "clone3")

    # Before Linux 6.2, Landlock lets O_RDONLY | O_TRUNC empty any file that can be read.
    for name, flags in (("open", 1), ("openat", 2)):
        allow(name, bits(flags, os.O_TRUNC, 0))
        allow(name, bits(flags, os.O_ACCMODE, os.O_WRONLY))
        allow(name, bits(flags, os.O_ACCMODE, os.O_RDWR))

    # Only folders that the warden can look into and remove.
    allow("mkdir", bits(1, 0o700, 0o700))
    allow("mkdirat", bits(2, 0o700, 0o700))

    # Not F_SETOWN or its ioctl twins, which have the kernel signal another process.
    for command in ("F_DUPFD", "F_DUPFD_CLOEXEC", "F_GETFD", "F_SETFD", "F_GETFL", "F_SETFL"):
        allow("fcntl", equal(1, getattr(fcntl, command)))
    for request in ("TCGETS", "FIOCLEX", "FIONCLEX", "FIONBIO", "FIONREAD"):
        allow("ioctl", equal(1, getattr(termios, request)))

    # Its own limits only: read any of them, and set those that recursive solutions like to set.
    allow("prlimit64", equal(0, 0), equal(2, 0))
    for limit in (resource.RLIMIT_STACK, resource.RLIMIT_AS):
        allow("prlimit64", equal(0, 0), equal(1, limit))
        allow("setrlimit", equal(0, limit))

    # asyncio wakes itself through a pair of stream sockets, which can reach nothing else.
    allow("socketpair", equal(0, socket.AF_UNIX), bits(1, 0xF, socket.SOCK_STREAM))
    return rules

"""Run untrusted Python programs on this machine, isolated and within limits (docs/sandbox.md).

trainer ──pipe──> warden ──starts──> runner, which becomes the program
pool.py           warden.py          runner.py
self_test.py      isolation.py       confined by Landlock or bubblewrap,
                  syscalls.py        and by seccomp under both
                  usage.py
"""

from plumbing.sandbox.jobs import Job, Limits, Result, SandboxError
from plumbing.sandbox.pool import Pool
from plumbing.sandbox.self_test import KINDS, tested_pool

__all__ = ["KINDS", "Job", "Limits", "Pool", "Result", "SandboxError", "tested_pool"]

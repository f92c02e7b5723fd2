"""What the trainer asks of a sandbox, and what it gets back."""

from dataclasses import dataclass

MB = 2**20


class SandboxError(RuntimeError):
    """The sandbox itself failed, so nothing is known about the program."""


@dataclass(frozen=True)
class Limits:
    seconds: float = 10
    memory_mb: float = 512
    disk_mb: float = 1024
    output_bytes: int = MB


@dataclass(frozen=True)
class Job:
    """One run of a program. There is no field for the expected output: it stays in the trainer."""

    program: str
    stdin: str = ""
    call: tuple[str, list] | None = None  # a function to call, and its arguments
    limits: Limits = Limits()


@dataclass(frozen=True)
class Result:
    """How a run ended.

    `failure` is None after exit status 0. Otherwise it is "error", "killed" (by SIGKILL from
    outside), or the limit that was passed: "time", "memory", "disk", "output" or "threads".
    """

    output: bytes  # stdout, or for a call its value in the JSON of `runner.encode`
    failure: str | None

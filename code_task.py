"""Code: write a Python program that passes hidden tests.

A problem is a statement and its `tests`, which come in three kinds:

    {"inputs": ["1 2\\n"], "outputs": ["3\\n"]}                  stdin and stdout
    {"fn_name": "add", "inputs": [[1, 2]], "outputs": [3]}     arguments and the value returned
    ["assert add(1, b=2) == 3"]                                Python, run as it is

The reward is all or nothing. Paying for each test passed would teach the model to print the
examples in the statement, or the commonest answer.

A model in training tries everything, and is pushed towards whatever gets paid. So its programs
run in a sandbox (docs/grading.md) that sees a test's input and never the expected output. They
can only hand back an answer as plain data, which is checked where they cannot reach.
"""

import re
import textwrap
from collections.abc import Sequence
from typing import Any

from plumbing.graders import after_thinking
from plumbing.graders.code import first_failure
from plumbing.graders.code_layouts import checked_tests
from plumbing.messages import UserError
from plumbing.sandbox import Limits, tested_pool

__all__ = ["LAYOUT", "build_prompt", "reward"]

LAYOUT = "code"  # how a dataset's rows become problems: plumbing/data/layouts/code.py
EXAMPLE = {  # a made-up problem, for the model card
    "problem": "Print the sum of two numbers.",
    "tests": {"inputs": ["1 2\n"], "outputs": ["3\n"]},
}

# A recipe's `task_args` reach us as keys of the problem, and replace these.
DEFAULTS = {
    "sandboxes": 10,  # programs running at once
    "memory_mb": 512,
    "disk_mb": 1024,
    "timeout": 10,  # seconds of CPU time for each test
    "max_tests": None,  # all of them. A number makes training faster, and lets more bugs pass
}
FENCE = "```"
READS_INPUT = r"\binput\(|sys\.stdin|stdin\.|/dev/stdin|\b(?:open|read)\(0"


def build_prompt(problem: dict, replies: Sequence[str] = ()) -> list[dict[str, str]]:
    """Ask once, and say how the program will be run."""
    if replies:
        return []
    name = function_name(problem)
    if name:
        how = f"Define `{name}` in Python. The tests call it and check what it returns."
    else:
        how = "Write a Python program that reads standard input and prints the answer."
    where = f"End your reply with the complete code in one {FENCE}python block."
    return [{"role": "user", "content": f"{problem['problem']}\n\n{how} {where}"}]


def reward(problem: dict, replies: Sequence[str], episode: Any = None) -> dict[str, float]:
    """1 if the reply's program passes every test, else 0."""
    options = read_options(problem)

    # The first call tests the sandbox, even for a reply with no code. One that cannot isolate
    # must stop the run at the start: scoring 0 instead would look like a model that never learns.
    pool = tested_pool(int(options["sandboxes"]))

    program = extract_program(replies[-1], function_name(problem))
    if not program:
        return {"correct": 0.0, "_timeout": 0.0}
    limits = Limits(options["timeout"], options["memory_mb"], options["disk_mb"])
    max_tests = None  # a score is always over every test
    if options["max_tests"] and not (episode and episode.evaluating):
        max_tests = int(options["max_tests"])
    statement = problem.get("problem", "")  # it may allow a rounding error, or give a helper
    failure = first_failure(program, problem["tests"], pool, limits, max_tests, statement)
    # A part whose name starts with _ is logged, and is no part of the reward.
    return {"correct": float(failure is None), "_timeout": float(failure == "time")}


def function_name(problem: dict) -> str | None:
    tests = problem["tests"]
    if not isinstance(tests, dict):
        tests = checked_tests(tests, statement=problem.get("problem", ""))
    return tests.get("fn_name")


def extract_program(reply: str, function: str | None = None) -> str:
    """The last block of Python that looks like a solution. Examples of its use may follow it."""
    blocks = python_blocks(after_thinking(reply))
    signs = [READS_INPUT, "print"]
    if function:
        signs = [rf"\bdef\s+{function}\b|(?m:^{function}\s*=)"]
    for sign in signs:
        for block in reversed(blocks):
            if re.search(sign, block):
                return block
    return blocks[-1] if blocks else ""


def python_blocks(text: str) -> list[str]:
    """The fenced blocks that are closed, and are not marked as another language."""
    blocks = []
    block: list[str] | None = None  # the lines of the block we are in, if we are in one
    for line in text.replace("\r\n", "\n").split("\n"):
        if block is None:
            _, fence, language = line.rpartition(FENCE)
            if fence and line.count(FENCE) == 1 and len(language.split()) <= 1:
                block = []
        elif line.lstrip().startswith(FENCE) or line.rstrip().endswith(FENCE):
            if re.fullmatch(r"(py(thon|py)?[\d.]*)?", language.strip().lower()):
                code = "\n".join([*block, line.partition(FENCE)[0]])
                blocks.append(textwrap.dedent(code).strip("\n"))  # a block in a list is indented
            block = None
        else:
            block.append(line)
    return blocks


def read_options(problem: dict) -> dict[str, Any]:
    """The --task-args over the defaults, checked: with no tests, any program would pass."""
    options = {name: problem.get(name, default) for name, default in DEFAULTS.items()}
    for name, value in options.items():
        if name == "max_tests" and value is None:
            continue
        if not (isinstance(value, int | float) and value > 0):
            raise UserError(f"The code task's `{name}` must be a positive number, not {value!r}.")
        if name in ("sandboxes", "max_tests") and value < 1:
            raise UserError(f"The code task's `{name}` must be a positive number, at least 1.")
    return options

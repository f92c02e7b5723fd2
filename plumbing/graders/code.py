"""Run a program against a problem's tests. The expected answers never enter its sandbox."""

import ast
from collections.abc import Iterator
from dataclasses import replace

from plumbing.graders.code_asserts import read_script
from plumbing.graders.code_helpers import helpers
from plumbing.graders.code_judge import Judge
from plumbing.graders.code_layouts import checked_tests
from plumbing.messages import UnusableRow, UserError
from plumbing.sandbox import Job, Limits, Pool
from plumbing.training import watchdog


def first_failure(
    program: str,
    tests: dict | list | str,
    pool: Pool,
    limits: Limits,
    max_tests: int | None = None,
    statement: str = "",
) -> str | None:
    """None if every test passes. Else "wrong", or how the first run that failed ended."""
    try:
        tests = checked_tests(tests, statement=statement)
    except UnusableRow as reason:
        raise UserError(f"A code problem cannot be graded: {reason}.") from None
    job = Job(program, limits=limits, helpers=helpers(statement, tests.get("fn_name")))

    # A program keeps its turn through all its tests, so that verdicts come one after another.
    with pool.slot:
        if "asserts" in tests:
            return pool.run(job, _tester(job, tests, max_tests, statement)).failure
        judge = Judge(statement)
        for case, right_answers in _cases(job, tests, max_tests):
            result = pool.run(case)
            watchdog.progress()  # hundreds of slow tests are no hang
            if result.failure:
                return result.failure
            if not judge.accepts(case, result.output, right_answers):
                return "wrong"
    return None


def _chosen(count: int, max_tests: int | None) -> list[int]:
    """Which of `count` tests run. Evenly spaced, since the first tend to be the public examples."""
    kept = min(count, max_tests or count)
    return [(step + 1) * count // kept - 1 for step in range(kept)]


def _cases(job: Job, tests: dict, max_tests: int | None) -> Iterator[tuple[Job, list]]:
    """For each test, the job for a fresh sandbox, and the answers that are right."""
    for index in _chosen(len(tests["inputs"]), max_tests):
        given = tests["inputs"][index]
        expected = tests["outputs"][index]
        # Room for any right answer, and little more for a program that prints without end.
        room = job.limits.output_bytes + 8 * len(str(expected))
        case = replace(job, limits=replace(job.limits, output_bytes=room))
        if "fn_name" not in tests:
            yield replace(case, stdin=given), [expected]
            continue
        if "literals" in tests:
            given = ast.literal_eval(given)
            expected = ast.literal_eval(expected)
        right_answers = [expected, expected[0]] if "maybe_wrapped" in tests else [expected]
        yield replace(case, call=(tests["fn_name"], given, {})), right_answers


def _tester(job: Job, tests: dict, max_tests: int | None, statement: str) -> Job:
    """The asserts as a program of their own, which calls the job's."""
    pieces = tests["asserts"]
    script = read_script("\n".join(pieces), tests["fn_name"], statement)
    # Only a piece that is an assert can be left out: the others set the scene.
    asserts = [index for index, piece in enumerate(pieces) if piece.startswith("assert")]
    skipped = set(asserts) - {asserts[place] for place in _chosen(len(asserts), max_tests)}
    kept = [piece for index, piece in enumerate(pieces) if index not in skipped]
    source = "\n".join([*kept, script.footer])
    return Job(source, limits=job.limits, helpers=(*job.helpers, script.header))

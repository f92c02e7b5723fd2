"""Run a program against a problem's tests. No program passes by reading the expected answers."""

import re
from dataclasses import replace

from plumbing.graders.code_asserts import read_script
from plumbing.graders.code_helpers import helpers
from plumbing.graders.code_judge import Judge
from plumbing.graders.code_layouts import checked_tests, decoded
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
    provided = helpers(statement, tests.get("fn_name"), tests.get("setup", ""))
    job = Job(program, limits=limits, helpers=provided)

    # A program keeps its turn through all its tests, so that verdicts come one after another.
    with pool.slot:
        if "asserts" in tests:
            return _failed_assert(job, tests, pool, max_tests, statement)

        judge = Judge(statement)
        for index in _chosen(len(tests["inputs"]), max_tests):
            given, expected = tests["inputs"][index], tests["outputs"][index]
            # Room for any right answer, and little more for a program that prints without end.
            room = limits.output_bytes + 8 * len(str(expected))
            case = replace(job, limits=replace(limits, output_bytes=room))
            if "literals" in tests:
                given, expected = decoded(given), decoded(expected)
            if "fn_name" in tests:
                case = replace(case, call=(tests["fn_name"], given))
            else:
                case = replace(case, stdin=given)

            result = pool.run(case)
            watchdog.progress()  # hundreds of slow tests are no hang
            right_answers = [expected, expected[0]] if "maybe_wrapped" in tests else [expected]
            if result.failure or not judge.accepts(case, result.output, right_answers):
                return result.failure or "wrong"
    return None


def _chosen(count: int, max_tests: int | None) -> list[int]:
    """Which of `count` tests run. Evenly spaced, since the first tend to be the public examples."""
    kept = min(count, max_tests or count)
    return [(step + 1) * count // kept - 1 for step in range(kept)]


def _failed_assert(
    job: Job, tests: dict, pool: Pool, max_tests: int | None, statement: str
) -> str | None:
    """The asserts must hold twice: where the program cannot cheat, and in plain Python."""
    pieces = tests["asserts"]
    script = read_script("\n".join(pieces), tests["fn_name"], statement, tests.get("setup", ""))
    # Only a piece that is an assert can be left out: the others set the scene.
    asserts = [index for index, piece in enumerate(pieces) if piece.startswith("assert")]
    skipped = set(asserts) - {asserts[place] for place in _chosen(len(asserts), max_tests)}
    kept = [piece for index, piece in enumerate(pieces) if index not in skipped]
    source = "\n".join([*kept, script.footer])

    header = (*job.helpers, script.header)
    with_stubs = ("import stubs as _stubs; _find = _stubs.Stub", *header)
    tester = Job(f"{source}\n_stubs.finish()", limits=job.limits, helpers=with_stubs)
    failure = pool.run(job, tester).failure
    if not failure:
        # Those tests saw copies of its values. A copy of [[0] * n] * n has rows that share nothing.
        classes = re.findall(r"(?m)^class (\w+)", "\n".join(job.helpers))
        shared = [f"{name} = _find({name!r})" for name in classes]
        failure = pool.run(replace(job, open_tests=(source, (*header, *shared)))).failure
    return "wrong" if failure == "error" else failure

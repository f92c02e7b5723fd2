"""Code: a statement and its tests. docs/grading.md lists the datasets whose columns are read."""

import json
import re

from plumbing.data.layouts import Columns, Row, labels, one_spaced, present
from plumbing.graders.code_asserts import compared_values
from plumbing.graders.code_layouts import checked_tests, json_or_same
from plumbing.graders.code_statement import has_many_answers
from plumbing.messages import UnusableRow
from plumbing.training.protocols import Problem

NEEDS = "problem and tests, or another layout of docs/grading.md"

# Columns, in the order that they are tried.
QUESTIONS = ["problem", "question", "text", "prompt"]
TESTS = ["tests", "test_list", "input_output", "test_cases", "test", "info"]
IDS = ["task_id", "problem_id"]
NOT_LABELS = [*QUESTIONS, *TESTS, "starter_code", "test_setup_code", "code", "answer"]
# The task finds its --task-args among a problem's keys, so no column may keep one of these names.
OPTIONS = ["sandboxes", "memory_mb", "disk_mb", "timeout", "max_tests"]

LONGEST_QUESTION = 2_000_000  # a longer one would take seconds and gigabytes to search
ONE_ITEM = re.compile(r"(?i)\W*([-+.\de]+|yes|no|true|false|none)\W*")


def find_columns(rows: list[Row]) -> Columns:
    questions = present(rows, QUESTIONS)
    # A column of single words only numbers the problems.
    worded = [name for name in questions if any(" " in str(row.get(name)) for row in rows)]
    tests = present(rows, TESTS)
    if "info" in tests and all(row.get("answer") for row in rows):
        tests.remove("info")  # INTELLECT-3-RL's maths has `question` and `info` too
    filled = [name for name in tests if any(row.get(name) for row in rows)]
    return {"question": (worded or questions)[:1], "tests": (filled or tests)[:1]}


def to_problem(row: Row, columns: Columns) -> Problem:
    [question_column] = columns["question"]
    [tests_column] = columns["tests"]
    question = row.get(question_column)
    if not (isinstance(question, str) and question.strip()):
        raise UnusableRow("empty problem")
    if len(question) > LONGEST_QUESTION:
        raise UnusableRow(f"a problem too long for a prompt: over {LONGEST_QUESTION:,} characters")
    statement = question.strip() + _starter_code(row)
    given = json_or_same(row.get(tests_column))
    found = _labels(row)

    if tests_column == "test_list":
        tests, example = _mbpp_tests(row, given, statement)
        statement += f"\n\nFor example:\n```python\n{example}\n```"
    elif tests_column == "info":
        tests = _intellect_tests(given, statement)
        found = _labels(given) | found
    else:
        function = str(row.get("entry_point") or "").removeprefix("Solution().")
        tests = checked_tests(given, function or None, statement)

    if tests_column in ("info", "input_output") and _may_be_wrapped(tests):
        tests["maybe_wrapped"] = True
    _check_one_answer(question, tests)
    statement = statement.replace("\r\n", "\n").replace("\r", "\n")
    return found | {"problem": statement, "tests": _storable(tests)}


def identity(problem: Problem) -> str:
    return one_spaced(problem["problem"])


def _starter_code(row: Row) -> str:
    starter = row.get("starter_code")
    match json_or_same(row.get("test_info")):
        case [{"function_declaration": str(signature)}]:  # KodCode
            starter = signature
    if not (isinstance(starter, str) and starter.strip()):
        return ""
    return f"\n\nStart from this code:\n```python\n{starter.strip()}\n```"


def _mbpp_tests(row: Row, asserts: object, statement: str) -> tuple[dict, str]:
    """The tests, and the first to show: MBPP's text names neither function nor arguments."""
    if not (asserts and isinstance(asserts, list)):
        raise UnusableRow("unreadable tests" if asserts else "no tests")
    setup = json_or_same(row.get("test_imports")) or []
    if row.get("test_setup_code"):
        setup = [*setup, row["test_setup_code"]]
    tests = checked_tests([*setup, *asserts], statement=statement)
    example = "\n".join(tests["asserts"][: len(setup) + 1])
    if row.get("test"):  # MBPP+ has many more
        tests = checked_tests(row["test"], tests["fn_name"], statement)
    return tests, example


def _intellect_tests(info: object, statement: str) -> dict:
    """INTELLECT-3-RL has JSON inside JSON, and each value to return is JSON once more."""
    if not (info and isinstance(info, dict)):
        raise UnusableRow("unreadable info" if info else "no tests")
    tests = checked_tests(info.get("tests"), statement=statement)
    if "fn_name" in tests and "outputs" in tests:
        tests["outputs"] = [json_or_same(output) for output in tests["outputs"]]
    return tests


def _may_be_wrapped(tests: dict) -> bool:
    if "outputs" not in tests:
        return False
    return all(isinstance(output, list) and len(output) == 1 for output in tests["outputs"])


def _check_one_answer(question: str, tests: dict) -> None:
    """Tests that store one of several right answers would punish the others."""
    expected = tests.get("outputs") or compared_values("\n".join(tests["asserts"]))
    if expected is None:
        return
    are_single = all(ONE_ITEM.fullmatch(str(output)) for output in expected)
    if has_many_answers(question, are_single):
        raise UnusableRow("any valid answer will do, and only one is stored")


def _storable(tests: dict) -> dict:
    """The same tests, as literals if JSON would change them."""
    try:
        if json.loads(json.dumps(tests)) == tests:
            return tests
    except TypeError:
        pass
    inputs = [repr(given) for given in tests["inputs"]]
    outputs = [repr(expected) for expected in tests["outputs"]]
    return checked_tests(tests | {"inputs": inputs, "outputs": outputs, "literals": True})


def _labels(row: Row) -> Row:
    found = {}
    for name, value in labels(row, NOT_LABELS).items():
        if name in OPTIONS:
            found[f"dataset_{name}"] = value
        elif name in IDS and "id" not in row:
            found["id"] = value
        elif "solution" not in name:
            found[name] = value
    return found

"""Code: a statement and its tests. docs/grading.md lists the datasets whose columns are read."""

import json
import re
from itertools import product

from plumbing.data.layouts import Columns, Row, labels, one_spaced, present
from plumbing.graders.code_asserts import check_passable
from plumbing.graders.code_judge import SAYS, TABLES
from plumbing.graders.code_layouts import cases, checked_tests, decoded
from plumbing.messages import UnusableRow
from plumbing.training.protocols import Problem

NEEDS = "problem and tests, or another layout of docs/grading.md"

KNOWN = TABLES["columns"]  # in graders/code.toml
MORE_TESTS = [prefix + name for prefix, name in product(KNOWN["prefixes"], KNOWN["more_tests"])]
NOT_LABELS = [*KNOWN["questions"], *KNOWN["tests"], *MORE_TESTS, *KNOWN["not_labels"]]

LONGEST_QUESTION = 2_000_000  # a longer one would take seconds and gigabytes to search


def find_columns(rows: list[Row]) -> Columns:
    questions = present(rows, KNOWN["questions"])
    # A column of single words only numbers the problems.
    worded = [name for name in questions if any(" " in str(row.get(name)) for row in rows)]
    worded = [name for name in worded if not re.match(SAYS["only_setup"], _text(rows[0].get(name)))]
    tests = present(rows, dict.fromkeys(KNOWN["tests"] + MORE_TESTS))
    if "info" in tests and all(row.get("answer") for row in rows):
        tests.remove("info")  # INTELLECT-3-RL's maths has `question` and `info` too
    filled = [name for name in tests if any(row.get(name) for row in rows)]
    question = (worded or questions)[:1]
    return {
        "question": question + present(rows, KNOWN["sections"]) if question else [],
        "tests": (filled or tests)[:1] + [name for name in filled[1:] if name in MORE_TESTS],
    }


def to_problem(row: Row, columns: Columns) -> Problem:
    question, *sections = [_text(row.get(name)) for name in columns["question"]]
    if not question or re.match(SAYS["only_setup"], question):
        raise UnusableRow("empty problem, or only imports")
    if len(question) > LONGEST_QUESTION:
        raise UnusableRow(f"a problem too long for a prompt: over {LONGEST_QUESTION:,} characters")
    question += "".join(f"\n\n{text}" for text in sections if text not in question)
    statement = question + _starter_code(row)

    tests = _tests(row, columns, statement)
    if "asserts" in tests:
        # MBPP's text names neither the function nor its arguments, so its first test is shown.
        if columns["tests"][0] == "test_list" and cases(row.get("test_list")):
            example = "\n".join(tests["asserts"][: len(_mbpp_setup(row)) + 1])
            statement += f"\n\nFor example:\n```python\n{example}\n```"
        check_passable(tests, statement)
    elif "fn_name" in tests and all(str(output) == "None" for output in tests["outputs"]):
        raise UnusableRow("the tests expect only None, so an empty function would pass")
    elif "fn_name" not in tests and re.search(SAYS["not_stdin"], statement):
        raise UnusableRow("an interactive problem, or a class to write with tests for stdin")
    # Tests that store one of several right answers would punish the others.
    in_any_order = re.search(SAYS["any_order"], one_spaced(question))
    if in_any_order or re.search(SAYS["any_answer"], question):
        raise UnusableRow("any valid answer will do, and only one is stored")
    if json.loads(json.dumps(tests, skipkeys=True, default=repr)) != tests:
        raise UnusableRow("a call's values are more than JSON can hold: write the tests as asserts")
    statement = statement.replace("\r\n", "\n").replace("\r", "\n")
    found = _labels(_inside(row, "info") if "info" in columns["tests"] else {}) | _labels(row)
    return found | {"problem": statement, "tests": tests}


def identity(problem: Problem) -> str:
    return one_spaced(problem["problem"])


def _text(value: object) -> str:
    """Itself, or all that a chat asks, as in verl's `prompt`."""
    if isinstance(value, list):
        return "\n\n".join(map(_text, value)).strip()
    if isinstance(value, dict) and value.get("role") != "assistant":
        value = value.get("content")
    return value.strip() if isinstance(value, str) else ""


def _inside(row: Row, column: str) -> Row:
    value = decoded(row.get(column))
    return value if isinstance(value, dict) else {}


def _starter_code(row: Row) -> str:
    starter = _text(row.get("starter_code"))
    match decoded(row.get("test_info")):
        case [{"function_declaration": str(signature)}]:  # KodCode
            starter = signature.strip()
    return f"\n\nStart from this code:\n```python\n{starter}\n```" if starter else ""


def _mbpp_setup(row: Row) -> list[str]:
    pieces = [*(decoded(row.get("test_imports")) or []), row.get("test_setup_code")]
    return [piece for piece in pieces if piece]


def _tests(row: Row, columns: Columns, statement: str) -> dict:
    """Those of every column, as one."""
    column = columns["tests"][0]
    inside = _inside(row, column)
    about = row | _inside(row, "metadata") | inside
    function = about.get("fn_name") or about.get("func_name") or about.get("entry_point") or ""
    found: list = _mbpp_setup(row)
    for name in columns["tests"]:
        more = [] if isinstance(row.get(name), int) else cases(row.get(name))  # it may count them
        is_prose = name.startswith(tuple(KNOWN["examples"])) and more == [None]
        if not is_prose and more != found:
            found += more
    setup = inside.get("setup")
    prompt = _text(row.get("prompt"))
    if "prompt" not in columns["question"] and re.search(r"(?m)^(import|from|def|class) ", prompt):
        setup = re.sub(KNOWN["star_import"], "", prompt)
    function = str(function).removeprefix("Solution().")
    tests = checked_tests({"tests": found, "setup": setup}, function, statement)
    if "fn_name" not in tests or "asserts" in tests or "literals" in tests:
        return tests

    # INTELLECT-3-RL and LiveCodeBench write each value as text. Elsewhere "1" may be a string.
    is_text = all(isinstance(case["input"], str) for case in found)
    values = [decoded(output) for output in tests["outputs"]]
    if column == "info" or (is_text and ("testtype" in found[0] or about.get("func_name"))):
        tests["outputs"] = values
    elif is_text and all(value != output for value, output in zip(values, tests["outputs"])):
        raise UnusableRow("outputs may be strings or the text of values: give arguments as lists")
    # APPS may wrap each value in a list, and so may the sets that were made from it.
    like_apps = column in KNOWN["like_apps"] or "solutions" in row or "type" in found[0]
    are_wrapped = all(isinstance(output, list) and len(output) == 1 for output in tests["outputs"])
    if are_wrapped and (column == "info" or (like_apps and not is_text)):
        tests["maybe_wrapped"] = True
    return tests


def _labels(row: Row) -> Row:
    found = {}
    for name, value in labels(row, NOT_LABELS).items():
        if name in KNOWN["options"]:
            found[f"dataset_{name}"] = value
        elif name in KNOWN["ids"] and "id" not in row:
            found["id"] = value
        elif "solution" not in name:
            found[name] = value
    return found

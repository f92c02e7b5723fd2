"""The forms that a code problem's `tests` can take.

    {"inputs": [...], "outputs": [...]}                  stdin and stdout, as strings
    {"fn_name": ..., "inputs": [...], "outputs": [...]}  lists of arguments, and values to return
    {"fn_name": ..., "asserts": [...]}                   pieces of Python, run in order

The second form may have two flags:

- `literals`: inputs and outputs are the text of Python literals, since JSON has no tuples or sets.
- `maybe_wrapped`: every output is a list of one item, and the item alone is right too. APPS wraps
  the outputs of some problems this way and does not say which.

The third may have a `setup`: Python that the program and the tests may both use.
"""

import ast
import json
import textwrap
from contextlib import suppress
from typing import Any

from plumbing.graders.code_asserts import read_script
from plumbing.messages import UnusableRow

WRAPPERS = ("asserts", "functional", "ground_truth", "test_cases", "tests")  # keys that hold tests


def checked_tests(value: Any, name: str | None = None, statement: str = "") -> dict:
    """Tests in one of those forms, from anything that `cases` reads.

    `name` is the function under test if it is known, and `statement` may give helpers.
    """
    value = decoded(value)
    found = cases(value)
    about = value if isinstance(value, dict) else {}
    if not found:
        raise UnusableRow("no tests")
    if all(isinstance(case, str) for case in found):
        pieces = [textwrap.dedent(piece).strip() for piece in found]
        setup = {"setup": str(about["setup"])} if about.get("setup") else {}
        script = read_script("\n".join(pieces), _callee(about, name), statement, **setup)
        return {"fn_name": script.function, "asserts": pieces, **setup}
    if not all(isinstance(case, dict) and {"input", "output"} <= case.keys() for case in found):
        raise UnusableRow("unreadable tests")

    name, *others = {_callee(case, name) for case in found}
    if others:
        raise UnusableRow("the tests call several functions")
    inputs = [case["input"] for case in found]
    outputs = [case["output"] for case in found]
    if not name:
        return {"inputs": list(map(_stream, inputs)), "outputs": list(map(_stream, outputs))}
    flags = {flag: True for flag in ("literals", "maybe_wrapped") if found[0].get(flag)}
    if "literals" in flags:
        for text in inputs + outputs:
            _literal(text)
    else:
        inputs = [_arguments(given) for given in inputs]
    return {"fn_name": name, "inputs": inputs, "outputs": outputs, **flags}


def cases(value: Any) -> list:
    """An item for each test: a piece of Python, or a record of its `input` and `output`."""
    value = decoded(value)
    if not value or isinstance(value, list):
        return value or []
    if not isinstance(value, dict):
        return [value if "assert" in str(value) else None]
    for key in WRAPPERS:
        if value.get(key):
            return cases(value[key])
    inputs = value.get("inputs", value.get("input"))
    outputs = value.get("outputs", value.get("output"))
    if not (isinstance(inputs, list) and isinstance(outputs, list)):
        return [value] if any(value.values()) else []
    if len(inputs) != len(outputs):
        raise UnusableRow("unequal numbers of inputs and outputs")
    return [value | {"input": given, "output": wanted} for given, wanted in zip(inputs, outputs)]


def decoded(value: Any) -> Any:
    """What a text spells in JSON or as a Python literal. Anything else stays as it is."""
    if isinstance(value, str):
        for read in (json.loads, ast.literal_eval):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return read(value)
    return value


def _callee(case: dict, name: str | None) -> str | None:
    kind = str(case.get("type") or case.get("testtype"))
    name = case.get("fn_name") or name
    if kind.startswith("std") or not (name or kind.startswith("func")):
        return None
    if not (isinstance(name, str) and name.isidentifier()):
        raise UnusableRow("fn_name is missing, or not a Python name")
    return name


def _arguments(given: Any) -> list:
    """A ready list of arguments, or a string with one a line, each JSON or a Python literal."""
    if isinstance(given, list | tuple):
        return list(given)
    if not isinstance(given, str):
        raise UnusableRow("a call's input is not a list of arguments")
    return [_literal(line.strip()) for line in given.split("\n") if line.strip()]


def _literal(text: Any) -> Any:
    value = decoded(text)
    if value is text:
        raise UnusableRow("a test's value is neither JSON nor a Python literal")
    return value


def _stream(value: Any) -> str:
    """The text of stdin or stdout, which some rows give as a list of lines."""
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise UnusableRow("a test's stdin or stdout is not text")
    return "\n".join(map(str, lines))

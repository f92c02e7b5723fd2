"""The forms that a code problem's `tests` can take.

    {"inputs": [...], "outputs": [...]}                  stdin and stdout, as strings
    {"fn_name": ..., "inputs": [...], "outputs": [...]}  lists of arguments, and values to return
    {"fn_name": ..., "asserts": [...]}                   pieces of Python, run in order

The second form may have two flags:

- `literals`: inputs and outputs are the text of Python literals, since JSON has no tuples or sets.
- `maybe_wrapped`: every output is a list of one item, and the item alone is right too. APPS wraps
  the outputs of some problems this way and does not say which.
"""

import ast
import json
import textwrap
from typing import Any

from plumbing.graders.code_asserts import read_script
from plumbing.messages import UnusableRow

UNREADABLE = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)


def checked_tests(value: Any, name: str | None = None, statement: str = "") -> dict:
    """Tests in one of those forms, from a dict, from asserts, or from the JSON text of either.

    For asserts, `name` is the function under test if it is known, and `statement` may give helpers.
    """
    value = json_or_same(value)
    if not value:
        raise UnusableRow("no tests")
    if isinstance(value, str) and "assert" in value:
        return _asserts([value], name, statement)
    if isinstance(value, list):
        return _asserts(value, name, statement)
    if not isinstance(value, dict):
        raise UnusableRow("unreadable tests")

    name = value.get("fn_name")
    if "asserts" in value:
        return _asserts(value["asserts"], name, statement)
    inputs = value.get("inputs")
    outputs = value.get("outputs")
    if not (isinstance(inputs, list) and isinstance(outputs, list) and inputs):
        raise UnusableRow("no tests")
    if len(inputs) != len(outputs):
        raise UnusableRow("unequal numbers of inputs and outputs")
    if not name:
        return {"inputs": list(map(_stream, inputs)), "outputs": list(map(_stream, outputs))}

    _check_name(name)
    flags = {flag: True for flag in ("literals", "maybe_wrapped") if value.get(flag)}
    if "literals" in flags:
        for text in inputs + outputs:
            _literal(text)
    else:
        inputs = [_arguments(given) for given in inputs]
    return {"fn_name": name, "inputs": inputs, "outputs": outputs, **flags}


def json_or_same(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _asserts(pieces: Any, name: str | None, statement: str) -> dict:
    if not (isinstance(pieces, list) and all(isinstance(piece, str) for piece in pieces)):
        raise UnusableRow("unreadable tests")
    if name:
        _check_name(name)
    pieces = [textwrap.dedent(piece).strip() for piece in pieces]
    script = read_script("\n".join(pieces), name, statement)
    return {"fn_name": script.function, "asserts": pieces}


def _check_name(name: Any) -> None:
    if not (isinstance(name, str) and name.isidentifier()):
        raise UnusableRow("fn_name is not a Python name")


def _arguments(given: Any) -> list:
    """A ready list of arguments, or a string with one a line, each JSON or a Python literal."""
    if isinstance(given, list | tuple):
        return list(given)
    if not isinstance(given, str):
        raise UnusableRow("a call's input is not a list of arguments")
    return [_argument(line.strip()) for line in given.split("\n") if line.strip()]


def _argument(text: str) -> Any:
    try:
        return json.loads(text)
    except UNREADABLE:
        return _literal(text)


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except UNREADABLE:
        raise UnusableRow("a test's value is neither JSON nor a Python literal") from None


def _stream(value: Any) -> str:
    """The text of stdin or stdout, which some rows give as a list of lines."""
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise UnusableRow("a test's stdin or stdout is not text")
    return "\n".join(map(str, lines))

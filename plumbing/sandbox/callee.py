"""The program's side of a call. It runs in the program's process, so nothing it says is trusted.

This file is copied into sandboxes, beside plain_data.py.
"""

import builtins
import io
import os
import pickle
from collections.abc import Callable
from typing import Any, BinaryIO

import plain_data


def answer_once(names: dict, call: tuple[str, list, dict], answers: BinaryIO) -> None:
    name, arguments, keywords = call
    value = _function(names, name)(*arguments, **keywords)
    answers.write(plain_data.dumps(value))
    answers.flush()
    os._exit(0)  # without waiting for the program's threads


def serve(names: dict, calls: io.BufferedReader, answers: BinaryIO) -> None:
    """Answer each call from stubs.py with a line of plain data, until the tests have ended."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: str) -> Any:
            """The program's class or function of this name, or a class that only holds data."""
            return names.get(name) or type(name, (), {})

    while calls.peek(1):
        name, arguments, keywords = Unpickler(calls).load()
        answer = _outcome(_function(names, name), arguments, keywords)
        answers.write(plain_data.dumps(answer) + b"\n")
        answers.flush()
    os._exit(0)


def _function(names: dict, name: str) -> Callable:
    if hasattr(names.get("Solution"), name):
        return getattr(names["Solution"](), name)
    return names[name]


def _outcome(function: Callable, arguments: tuple, keywords: dict) -> dict:
    """What the function returned or raised, and those of its arguments that it changed."""
    given = [*arguments, *keywords.values()]
    before = [_snapshot(argument) for argument in given]
    outcome: dict[str, Any] = {}
    try:
        outcome["returned"] = function(*arguments, **keywords)
    except Exception as error:
        built_in = next(kind for kind in type(error).__mro__ if kind.__name__ in vars(builtins))
        outcome["raised"] = [built_in.__name__, str(error)]
    outcome["changed"] = {}
    for place, argument in enumerate(given):
        if _snapshot(argument) != before[place]:
            outcome["changed"][place] = argument
    return outcome


def _snapshot(argument: object) -> bytes | None:
    """The state of an argument, if it is of a kind that the stub can change to match."""
    is_own_object = type(argument).__module__ in ("solution", __name__)
    if not (is_own_object or isinstance(argument, list | dict | set)):
        return None
    state = io.BytesIO()
    _Pickler(state).dump(argument)
    return state.getvalue()


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
        """Classes and functions by name, since pickle cannot look all of them up."""
        return getattr(value, "__name__", "") if callable(value) else None

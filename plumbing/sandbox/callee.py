"""The program's side of a call. It runs in the program's process, so nothing it says is trusted.

This file is copied into sandboxes, beside plain_data.py. Importing it takes over stdin and stdout.
"""

import builtins
import os
import pickle
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence, Set
from decimal import Decimal
from numbers import Number
from types import SimpleNamespace
from typing import Any

import plain_data

# The tests get a copy of these in its own type, made from what `__reduce__` gives.
LIBRARY_TYPES = (Counter, OrderedDict, defaultdict, deque, Decimal, range, bytearray)
PLAIN = None | Number | Sequence | Mapping | Set
_kept: dict[int, Any] = {}  # by id, the values that stay here, for which the tests hold a stub

# Calls and answers take the place of stdin and stdout, on both sides. What is printed is dropped.
incoming = os.fdopen(os.dup(0), "rb")
outgoing = os.fdopen(os.dup(1), "wb")
for _stream in (0, 1):
    os.dup2(os.open(os.devnull, os.O_RDWR), _stream)


def find(names: dict, name: str) -> Any:
    """What the program has of this name. A method of `Solution` and a function serve alike."""
    if hasattr(names.get("Solution"), name):
        return lambda *given, **keywords: getattr(names["Solution"](), name)(*given, **keywords)
    if name == "Solution" and name not in names:
        return lambda: SimpleNamespace(**names)
    return names[name]


def serve(names: dict) -> None:
    """Answer each call from stubs.py with a line of plain data, until the tests have ended."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: str | int | list[str]) -> Any:
            if isinstance(key, list):  # a class: the program's, or one that only holds data
                return names.get(key[0]) or type(key[0], (), {"__module__": "solution"})
            return _kept[key] if isinstance(key, int) else find(names, key)

    while incoming.peek(1):
        outcome = _outcome(*Unpickler(incoming).load())
        outgoing.write(plain_data.dumps(outcome, _tagged) + b"\n")
        outgoing.flush()


def _outcome(function: Any, arguments: tuple, keywords: dict) -> dict:
    """What the function returned or raised, and those of its arguments that it changed."""
    given = [*arguments, *keywords.values()]
    copies = {place: value for place, value in enumerate(given) if id(value) not in _kept}
    before = repr(copies)
    outcome: dict[str, Any] = {"changed": {}}
    try:
        result = outcome["returned"] = function(*arguments, **keywords)
        if type(result) is function and function.__module__ == "solution":
            _kept[id(result)] = result  # or a Stack(list) would lose its methods
    except Exception as error:
        built_in = next(kind for kind in type(error).__mro__ if kind.__name__ in vars(builtins))
        details = error.args if type(error) is built_in else [str(error)]
        outcome["raised"] = [built_in.__name__, *details]
    if repr(copies) != before:
        outcome["changed"] = copies
    for place, value in list(copies.items()):
        if type(value).__module__ == "solution":  # an object, whose repr shows no change
            outcome["changed"][place] = getattr(value, "__dict__", {})
    return outcome


def _tagged(value: Any) -> tuple[str, Any] | None:
    """How the tests get a value that is more than plain data."""
    if id(value) not in _kept:
        if type(value) in LIBRARY_TYPES:
            kind = type(value)
            _, arguments, _, items, pairs = [*value.__reduce__(), None, None, None][:5]
            return "library", [kind.__name__, arguments, list(items or ()), list(pairs or ())]
        if hasattr(value, "__array_interface__"):
            return "array", [value.tolist(), value.dtype.str, value.shape]
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return "namedtuple", [type(value).__name__, value._asdict()]
        if isinstance(value, PLAIN):
            return None
    _kept[id(value)] = value
    return "stub", [id(value), type(value).__name__]

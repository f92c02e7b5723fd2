"""The tests' side of a call: stand-ins for the functions of a program in another sandbox.

A stub writes its arguments to stdout and reads plain data from stdin. The program sees nothing else
of the tests, and their verdict is this process's exit status, which the program cannot set.

This file is copied into sandboxes, beside plain_data.py.
"""

import atexit
import builtins
import functools
import os
import pickle
import sys
from typing import Any

import plain_data

PASSED, FAILED = 0, 1

_calls = os.fdopen(os.dup(1), "wb")
_answers = os.fdopen(os.dup(0), "rb")
_nowhere = os.open(os.devnull, os.O_RDWR)
os.dup2(_nowhere, 0)
os.dup2(_nowhere, 1)  # or what a test prints would reach the program
atexit.register(os._exit, FAILED)  # tests that exit before `finish` have not passed
_answered = 0


class Stub:
    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        global _answered
        try:
            _Pickler(_calls).dump((self.__name__, arguments, keywords))
            _calls.flush()
            outcome = plain_data.loads(_answers.readline(), _find_class)
            given = [*arguments, *keywords.values()]
            for place, changed in outcome["changed"].items():
                _overwrite(given[place], changed)
            _answered += 1
            if "raised" not in outcome:
                return outcome["returned"]
            error = _exception(*outcome["raised"])
        except Exception:
            os._exit(FAILED)  # a test that expects an exception must not take this one for it
        raise error


class Program:
    """Stands for `Solution()`, or for the program as a module: each attribute is a stub."""

    __all__ = ()

    def __getattr__(self, name: str) -> Stub:
        if name.startswith("__"):
            raise AttributeError(name)
        return Stub(name)


def finish() -> None:
    """The tests' last line. Those that never called the program have shown nothing."""
    os._exit(PASSED if _answered else FAILED)


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
        """Stubs and the tests' own classes go by name, for the program to supply."""
        if isinstance(value, Stub) or _is_own_class(value):
            return value.__name__
        return None


def _is_own_class(value: object) -> bool:
    return isinstance(value, type) and value.__module__ == "__main__"


def _find_class(name: str) -> type:
    """The class that the problem or its tests define, or else one that only holds data."""
    found: Any = vars(sys.modules["__main__"]).get(name)
    return found if _is_own_class(found) else _blank_class(name)


@functools.cache
def _blank_class(name: str) -> type:
    return type(name, (), {"__module__": "__main__"})


def _overwrite(argument: Any, changed: Any) -> None:
    if isinstance(argument, list):
        argument[:] = changed
    elif isinstance(argument, dict | set):
        argument.clear()
        argument.update(changed)
    elif _is_own_class(type(argument)):
        vars(argument).update(vars(changed))


def _exception(name: str, message: str) -> Exception:
    kind = getattr(builtins, name)
    # SystemExit would end the tests early, and StopIteration a loop such as `all(map(f, cases))`.
    if not issubclass(kind, Exception) or kind is StopIteration:
        raise ValueError(name)
    return kind(str(message))

"""The tests' side of a call: stand-ins for the functions and objects of a program elsewhere.

A stub writes its arguments to stdout and reads plain data from stdin. The program sees nothing else
of the tests, and their verdict is this process's exit status, which the program cannot set.

This file is copied into sandboxes, beside callee.py and plain_data.py.
"""

import atexit
import builtins
import functools
import os
import pickle
import sys
from collections import namedtuple
from collections.abc import MutableSequence
from operator import getitem, setitem
from types import FunctionType
from typing import Any

import callee
import plain_data

PASSED, FAILED = 0, 1
# The program does these for a stub. It never compares or does sums, or it could always agree.
FORWARDED = (bool, iter, len, next, repr, str, setattr, getitem, setitem, type.__instancecheck__)
COMPARISONS = ("startswith", "endswith", "issubset", "issuperset", "isdisjoint", "equals")

atexit.register(os._exit, FAILED)  # tests that exit before `finish` have not passed
_answered = 0


class Stub:
    """Stands for what the program has under a name, or keeps under a number."""

    def __init__(self, key: str | int) -> None:
        vars(self)["_key"] = key

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return _ask(self, *arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        # Libraries obey special names: numpy reads memory where __array_interface__ points.
        if name in COMPARISONS or (name.startswith("__") and name != "__name__"):
            raise AttributeError(name)
        return _ask(getattr, self, name)


for _function in FORWARDED:
    _name = f"__{_function.__name__.strip('_')}__"
    setattr(Stub, _name, lambda *given, function=_function: _ask(function, *given))


def finish() -> None:
    """The tests' last line. Those that never called the program have shown nothing."""
    os._exit(PASSED if _answered else FAILED)


def _ask(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Have the program make this call, and do here what it did there."""
    global _answered
    try:
        _Pickler(callee.outgoing).dump((function, arguments, keywords))
        callee.outgoing.flush()
        outcome = plain_data.loads(callee.incoming.readline(), MAKERS)
        given = [*arguments, *keywords.values()]
        for place, changed in outcome["changed"].items():
            _overwrite(given[place], changed)
        _answered += 1
        if "raised" not in outcome:
            return outcome["returned"]
        kind = getattr(builtins, outcome["raised"][0])
        # SystemExit would end the tests early, and StopIteration a loop such as `all(map(f, x))`.
        assert issubclass(kind, Exception) and (kind is not StopIteration or function is next)
        error = kind(*outcome["raised"][1:])
    except Exception:
        os._exit(FAILED)  # a test that expects an exception must not take this one for it
    raise error


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> str | int | list[str] | None:
        """Stubs and the tests' own classes go by name, for the program to supply."""
        if issubclass(type(value), Stub):
            return value._key
        return [value.__name__] if _is_own_class(value) else None


def _is_own_class(value: object) -> bool:
    return isinstance(value, type) and value.__module__ == "__main__"


def _overwrite(argument: Any, changed: Any) -> None:
    if _is_own_class(type(argument)):
        for name, value in changed.items():
            if not (name.startswith("__") or callable(getattr(type(argument), name, None))):
                vars(argument)[name] = value
    elif isinstance(argument, dict | set):
        argument.clear()
        argument.update(changed)
    elif isinstance(argument, MutableSequence):
        argument.clear()
        argument.extend(changed)
    elif hasattr(argument, "__array_interface__"):
        argument[...] = changed


def _library_value(name: str, arguments: tuple, items: list, pairs: list) -> Any:
    [kind] = [kind for kind in callee.LIBRARY_TYPES if kind.__name__ == name]
    value = kind(*arguments)
    for item in items:
        value.append(item)
    for key, item in pairs:
        value[key] = item
    return value


def _array(items: Any, dtype: str, shape: tuple) -> Any:
    import numpy

    return numpy.array(items, dtype).reshape(shape)[()]


@functools.cache  # so that one object of the program's is one here
def _stub(key: int, class_name: str) -> Stub:
    """An object of a class that the tests have too gets their methods, which may check it."""
    kind = vars(sys.modules["__main__"]).get(class_name)
    if not _is_own_class(kind):
        return Stub(key)
    members = {name: getattr(kind, name) for name in {*dir(kind)} - {"__init__", "__setattr__"}}
    methods = {name: member for name, member in members.items() if isinstance(member, FunctionType)}
    return type(class_name, (Stub,), methods | {"__class__": kind})(key)


MAKERS = plain_data.MAKERS | {
    "stub": lambda parts: _stub(*parts),
    "library": lambda parts: _library_value(*parts),
    "array": lambda parts: _array(*parts),
    "namedtuple": lambda parts: namedtuple(parts[0], parts[1])(**parts[1]),
}

"""A program's values as JSON. No code leaves a sandbox, so no value can bring its own `__eq__`.

This file is copied into sandboxes, and so imports nothing of ours.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Any

CONTAINERS: dict[str, Callable] = {
    "dict": dict,
    "tuple": tuple,
    "frozenset": frozenset,
    "set": set,
    "iterator": iter,
}


def dumps(value: object) -> bytes:
    return json.dumps(_encode(value)).encode()


def loads(text: bytes, find_class: Callable[[str], type] | None = None) -> Any:
    """Undo `dumps`. The text is a program's, so expect any exception.

    An object comes back as its attributes, in an instance of `find_class(its class's name)`.
    """
    return json.loads(text, object_hook=lambda tagged: _decode(tagged, find_class))


def _encode(value: object) -> object:
    if hasattr(value, "tolist"):  # numpy's arrays and scalars
        value = value.tolist()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, complex):
        return {"complex": repr(complex(value))}
    if isinstance(value, bytes | bytearray):
        return {"bytes": value.hex()}
    if isinstance(value, Mapping):
        return {"dict": [[_encode(key), _encode(item)] for key, item in value.items()]}
    tags = {"tuple": tuple, "frozenset": frozenset, "set": Set, "iterator": Iterator}
    if isinstance(value, Iterable):
        items = [_encode(item) for item in value]
        for tag, kind in tags.items():
            if isinstance(value, kind):
                return {tag: items}
        return items
    if hasattr(value, "as_integer_ratio"):  # Fraction and Decimal
        return {"fraction": value.as_integer_ratio()}
    return {"object": [type(value).__name__, _encode(getattr(value, "__dict__", {}))]}


def _decode(tagged: dict, find_class: Callable[[str], type] | None) -> Any:
    [(tag, content)] = tagged.items()
    if tag == "complex":
        return complex(content)
    if tag == "bytes":
        return bytes.fromhex(content)
    if tag == "fraction":
        from fractions import Fraction  # here, since it is slow to import and rarely needed

        numerator, denominator = content
        return Fraction(numerator, denominator)
    if tag == "object" and find_class:
        name, attributes = content
        instance: object = object.__new__(find_class(name))
        for attribute, value in attributes.items():
            # Libraries obey special names: numpy reads memory where __array_interface__ points.
            if not attribute.startswith("__"):
                object.__setattr__(instance, attribute, value)
        return instance
    return CONTAINERS[tag](content)

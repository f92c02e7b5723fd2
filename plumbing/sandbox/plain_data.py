"""A program's values as JSON. No code leaves a sandbox, so no value can bring its own `__eq__`.

This file is copied into sandboxes, and so imports nothing of ours.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Set
from fractions import Fraction
from typing import Any

Tagger = Callable[[Any], tuple[str, Any] | None]  # a value's tag and content, if it needs its own
CONTAINERS = {"tuple": tuple, "frozenset": frozenset, "set": Set}
# By tag, what makes a value of its content.
MAKERS: dict[str, Any] = {kind.__name__: kind for kind in (dict, tuple, frozenset, set, complex)}
MAKERS |= {"bytes": bytes.fromhex, "fraction": lambda x: Fraction(x[0], x[1])}


def dumps(value: object, tagger: Tagger = lambda _: None) -> bytes:
    return json.dumps(_encode(value, tagger)).encode()


def loads(text: bytes, makers: dict[str, Callable] = MAKERS) -> Any:
    """Undo `dumps`. The text is a program's, so expect any exception."""

    def decode(tagged: dict) -> Any:
        [(tag, content)] = tagged.items()
        return makers[tag](content)

    return json.loads(text, object_hook=decode)


def _encode(value: Any, tagger: Tagger) -> object:
    tagged = tagger(value)
    if tagged:
        return {tagged[0]: _encode(tagged[1], tagger)}
    if hasattr(value, "tolist"):  # numpy's arrays and scalars
        value = value.tolist()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, complex):
        return {"complex": repr(complex(value))}
    if isinstance(value, bytes | bytearray):
        return {"bytes": value.hex()}
    if isinstance(value, Mapping):
        return {"dict": _encode([list(pair) for pair in value.items()], tagger)}
    if not isinstance(value, Iterable):
        return {"fraction": value.as_integer_ratio()}  # Fraction and Decimal. All else fails here.
    items = [_encode(item, tagger) for item in value]
    for tag, kind in CONTAINERS.items():
        if isinstance(value, kind):
            return {tag: items}
    return items

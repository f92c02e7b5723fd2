"""Load a pickle from a run's folder, which someone may have sent, without running code of theirs.

A pickle can call any function that it names. So it may name only those that make plain data.
"""

import io
import pickle
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from plumbing.messages import UserError

Name = tuple[str, str]  # a module, and a class or a function in it

PLAIN = {
    "builtins": "set frozenset bytearray complex range slice bytes int float list dict",
    "__builtin__": "set frozenset bytearray complex xrange slice bytes long float list dict",
    "_codecs": "encode",
    "collections": "OrderedDict Counter defaultdict deque",
    "datetime": "date time datetime timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "numpy": "ndarray dtype",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy._core.numeric": "_frombuffer",
    "torch": "Size",
    "torch._utils": "_rebuild_tensor_v2",
    "deepspeed.runtime.fp16.loss_scaler": "LossScaler",
    "deepspeed.runtime.zero.config": "ZeroStageEnum",
    "deepspeed.utils.tensor_fragment": "fragment_address",
}


class Refused(UserError):
    pass


def _unpickler(also: Collection[Name]) -> type[pickle.Unpickler]:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if name not in PLAIN.get(module, "").split() and (module, name) not in also:
                raise Refused(
                    f"The run's folder holds a pickle that calls {module}.{name}, which is not "
                    "known to be plain data. If you trust it, add it to "
                    "plumbing/training/unpickle.py."
                )
            return super().find_class(module, name)

    return Unpickler


def loads(content: bytes) -> Any:
    return _unpickler(())(io.BytesIO(content)).load()


def load_tensors(path: str | Path, also: Collection[Name]) -> Any:
    unpickler = _unpickler(also)
    module = SimpleNamespace(
        __name__="pickle",
        Unpickler=unpickler,
        load=lambda file, **options: unpickler(file, **options).load(),
    )
    return torch.load(path, map_location="cpu", pickle_module=module, weights_only=False)


def names_in(value: Any) -> set[Name]:
    """What a pickle of this value, which the user's own code made, would name."""
    names = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            names.add((module, name))
            return super().find_class(module, name)

    with suppress(pickle.PicklingError, AttributeError, TypeError):  # then no pickle holds it
        Noting(io.BytesIO(pickle.dumps(value, protocol=2))).load()  # torch's protocol
    return names

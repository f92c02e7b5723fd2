"""Load a pickle from a run's folder, which someone may have sent, without running code of theirs.

A pickle can call any function that it names. So it may name only those that make plain data.
"""

import io
import pickle
import sys
import tomllib
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from plumbing.messages import UserError

Name = tuple[str, str]  # a module, and a class or a function in it

PROTOCOL = 4
NOT_DATA = ("Sampler", "Trainer")  # making one of these loads a model, which can run its code
PLAIN = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


class Trust:
    """Besides plain data, a pickle may hold the script's classes, and those in the problems."""

    def __init__(self, state: object = None, problems: object = None) -> None:
        """`state` is the script's TrainState, which tells us the script."""
        self._problems, self._classes = problems, dict[Name, type]()
        if state is None:
            return
        script = sys.modules[type(state).__module__]
        for name, value in vars(script).items():
            is_its_own = isinstance(value, type) and value.__module__ == script.__name__
            if is_its_own and name not in NOT_DATA:
                # Its module has one name when the script is run, and another when it is imported.
                for module in ("__main__", script.__name__, Path(script.__file__ or "").stem):
                    self._classes[module, name] = value

    @cached_property
    def _in_problems(self) -> set[Name]:
        """What a pickle of the problems, which the user's own code made, would name."""
        names = set()

        class Noting(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                names.add((module, name))
                return super().find_class(module, name)

        with suppress(pickle.PicklingError, AttributeError, TypeError):  # then no pickle holds them
            for protocol in (2, PROTOCOL):  # torch's default, and ours
                Noting(io.BytesIO(pickle.dumps(self._problems, protocol))).load()
        return names

    def unpickler(self) -> type[pickle.Unpickler]:
        trust = self

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                if (module, name) in trust._classes:
                    return trust._classes[module, name]
                if name in PLAIN.get(module, "").split() or (module, name) in trust._in_problems:
                    return super().find_class(module, name)
                raise UserError(
                    f"{module}.{name} is not known to be plain data, so a run's folder may not "
                    "hold it. If you trust it, add it to plumbing/training/unpickle.toml."
                )

        return Unpickler

    def loads(self, content: bytes) -> Any:
        return self.unpickler()(io.BytesIO(content)).load()

    def load(self, path: str | Path, map_location: Any) -> Any:
        """A file that torch saved."""
        import torch

        unpickler = self.unpickler()
        module = SimpleNamespace(
            __name__="pickle",
            Unpickler=unpickler,
            load=lambda file, **options: unpickler(file, **options).load(),
        )
        return torch.load(path, map_location, pickle_module=module, weights_only=False)

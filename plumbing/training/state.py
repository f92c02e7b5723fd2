"""The script's TrainState, as it was at the end of a step.

Each field is copied through a pickle that is loaded at once, so whatever a snapshot holds, a resume
can load. Only the tensors of a large module are not copied: we check that they have not changed.
"""

import io
import pickle
from typing import Any

import torch
from torch import Tensor

from plumbing.messages import UserError, say
from plumbing.training.unpickle import PROTOCOL, Trust

MOST_COPIED = 2**24  # bytes of a module's tensors: a value head is copied, and a critic is not


class Snapshot:
    def __init__(self, state: Any, trust: Trust) -> None:
        self.fields: dict[str, Any] = {}
        self._shared: dict[str, list[Tensor]] = {}  # by field, the tensors that were not copied
        for name, value in vars(state).items():
            try:
                self.fields[name] = self._copy(name, value, trust)
            except Exception as error:  # an object's own pickling can fail in any way
                raise UserError(
                    f"TrainState's field `{name}` cannot be saved: {error} A field takes plain "
                    "values, tensors, episodes, or one object with `state_dict`."
                ) from error
        self._sums = {name: _sums(tensors) for name, tensors in self._shared.items()}

    def _copy(self, name: str, value: Any, trust: Trust) -> Any:
        content, tensors = _pickled(value.state_dict() if has_state(value) else value)
        if has_state(value) and sum(tensor.nbytes for tensor in tensors) > MOST_COPIED:
            self._shared[name] = tensors
        else:
            tensors = [tensor.clone() for tensor in tensors]

        class Unpickler(trust.unpickler()):  # type: ignore[misc]
            def find_class(self, module: str, name: str) -> Any:
                if (module, name) == (__name__, _tensor.__name__):
                    return tensors.__getitem__
                return super().find_class(module, name)

        return Unpickler(io.BytesIO(content)).load()

    def changed(self) -> list[str]:
        """The fields whose values this snapshot has lost."""
        return [name for name, held in self._shared.items() if _sums(held) != self._sums[name]]


def has_state(value: Any) -> bool:
    return hasattr(value, "state_dict")


def _tensor(number: int) -> None:
    """In a pickle, this stands for a tensor."""


def _pickled(value: Any) -> tuple[bytes, list[Tensor]]:
    """A value less its tensors, and those."""
    content, tensors = io.BytesIO(), list[Tensor]()

    class Pickler(pickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            if not isinstance(part, Tensor):
                return NotImplemented
            tensors.append(part.detach())
            return _tensor, (len(tensors) - 1,)

    Pickler(content, PROTOCOL).dump(value)
    return content.getvalue(), tensors


def _sums(tensors: list[Tensor]) -> list[float]:
    sums = [tensor.sum(dtype=torch.float64) for tensor in tensors]
    return [total.item() for total in sums]


def restore(state: Any, fields: dict[str, Any]) -> None:
    """Modules and tensors are filled in place, since an optimizer may hold them too."""
    for name in vars(state).keys() - fields.keys():
        say(f"The checkpoint has no TrainState field `{name}`, which starts afresh.")
    for name, saved in fields.items():
        value: Any = getattr(state, name, None)
        try:
            if has_state(value):
                value.load_state_dict(saved)
            elif isinstance(value, Tensor) and value.shape == getattr(saved, "shape", None):
                value.data = saved
            else:
                setattr(state, name, saved)
        except Exception as error:
            raise UserError(f"TrainState's field `{name}` cannot be loaded: {error}") from error

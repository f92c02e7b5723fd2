"""A stand-in for a GPU, on torch's meta device, where a tensor has a shape and no numbers.

Inside `with MetaGpu() as gpu:`, every operation passes through `__torch_dispatch__`. It refuses
what CUDA would refuse, counts memory and work, and follows the values of small tensors on the CPU,
since masks and indices decide the shapes of large ones.
"""

import math
import weakref
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

META = torch.device("meta")
SMALL = 2**21  # the most elements in a tensor whose values we follow
LARGE = 2**25  # elements; a tensor on the CPU that has more is given no memory
UNKNOWN = 1e-3  # what a float is taken to be, if only a real model could have computed it
BLOCK = 512  # CUDA's allocator rounds each tensor up to so many bytes

PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "mv", "dot"}
ONE_DTYPE = PRODUCTS | {"_varlen_attn", "_scaled_dot_product_flash_attention"}
TAKE_CPU_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
MAKE = {"_to_copy", "empty", "zeros", "empty_like", "zeros_like"}
NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "set_"}
WRITE_ONLY = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "zero_", "fill_"}


class CudaError(RuntimeError):
    """What CUDA would have refused."""


def tensors(*things: Any) -> list[Tensor]:
    found = []
    for thing in things:
        if isinstance(thing, Tensor):
            found.append(thing)
        elif isinstance(thing, list | tuple):
            found += tensors(*thing)
    return found


def layout(thing: Any) -> Any:
    """All that an operation on the meta device can depend on."""
    if isinstance(thing, Tensor):
        return thing.shape, thing.stride(), thing.dtype, thing.device
    if isinstance(thing, list | tuple):
        return tuple(layout(each) for each in thing)
    return type(thing), thing


def key(tensor: Tensor) -> int:
    """Views of one tensor have the same key."""
    return tensor.untyped_storage()._cdata


def bytes_of(tensor: Tensor) -> int:
    """What a kernel reads or writes. It reads a broadcast dimension once."""
    sizes = [size for size, stride in zip(tensor.shape, tensor.stride()) if stride]
    return tensor.element_size() * math.prod(sizes)


def check_as_cuda(name: str, args: Any, inputs: list[Tensor]) -> None:
    if name in TAKE_CPU_INDICES and args[0].is_meta:
        inputs = tensors(args[0], args[2:])
    on_gpu = any(tensor.is_meta for tensor in inputs)
    on_cpu = any(not tensor.is_meta and tensor.dim() for tensor in inputs)  # a scalar may be
    if on_gpu and on_cpu and name != "copy_":
        raise CudaError(f"{name} mixes devices: one tensor is on the GPU, and one on the CPU")
    dtypes = {str(tensor.dtype) for tensor in inputs if tensor.is_floating_point()}
    if name in ONE_DTYPE and len(dtypes) > 1:
        raise CudaError(f"{name} mixes dtypes: {' and '.join(sorted(dtypes))}")


class MetaGpu(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}  # the bytes of each live tensor, by its key
        self.values: dict[int, torch.UntypedStorage] = {}  # on the CPU, for those that we follow
        self.on_host: set[int] = set()  # the keys of large tensors that stand for the host's
        self.answers: dict[Any, Any] = {}
        self.live = 0
        self.peak = 0
        self.kernels: Counter[tuple[str, float, int]] = Counter()  # by kind, FLOPs and bytes moved

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        name = op.overloadpacket.__name__
        inputs = tensors(*args, *kwargs.values())
        if self.is_for_host(name, args, kwargs, inputs):
            return self.on_pretend_host(op, args, kwargs)
        check_as_cuda(name, args, inputs)
        reads_gpu = any(tensor.is_meta for tensor in inputs)

        if reads_gpu and name == "equal":
            return True
        if reads_gpu and self.goes_to_cpu(name, args, kwargs):
            return self.on_cpu(op, args, kwargs)
        if reads_gpu and name == "index":
            args = (args[0], self.masks_to_indices(args[1]))
        if reads_gpu and name != "index" and torch.Tag.dynamic_output_shape in op.tags:
            values = self.on_cpu(op, args, kwargs)  # such as `unique`: the values give the shape
            result = tree_map(lambda tensor: tensor.to(META), values)
        else:
            result = self.on_meta(op, args, kwargs)
            values = None

        outputs = [tensor for tensor in tensors(result) if tensor.is_meta]
        for tensor in outputs:
            self.allocate(tensor)
        if name not in NO_KERNEL and (reads_gpu or outputs):
            self.count(name, args, inputs, outputs)
            if values is None and self.can_follow(name, inputs, outputs):
                values = self.on_cpu(op, args, kwargs)
            self.remember(outputs, values)
        return result

    def on_meta(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Working out a result's shape is slow, and every layer asks the same, so we remember."""
        question = op, layout(args), layout(list(kwargs.items()))
        if question in self.answers:
            shape, stride, dtype = self.answers[question]
            return torch.empty_strided(shape, stride, dtype=dtype, device=META)
        result = op(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_meta:
            shares_memory = any(key(result) == key(tensor) for tensor in tensors(*args))
            if not shares_memory and not op._schema.is_mutable:
                self.answers[question] = result.shape, result.stride(), result.dtype
        return result

    # -- Memory --

    def is_for_host(self, name: str, args: Any, kwargs: Any, inputs: list[Tensor]) -> bool:
        """An offloaded optimizer's tensors would not fit a laptop, so they are on meta too."""
        if kwargs.get("device") == torch.device("cpu") and name in MAKE:
            return (inputs[0].numel() if inputs else math.prod(args[0])) > LARGE
        return bool(inputs) and key(inputs[0]) in self.on_host

    def on_pretend_host(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = op(*args, **kwargs | ({"device": META} if "device" in kwargs else {}))
        for tensor in tensors(result):
            self.on_host.add(key(tensor))
            weakref.finalize(tensor.untyped_storage(), self.on_host.discard, key(tensor))
        return result

    def allocate(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if key(tensor) in self.sizes:
            return
        self.sizes[key(tensor)] = BLOCK * math.ceil(storage.nbytes() / BLOCK)
        self.live += self.sizes[key(tensor)]
        self.peak = max(self.peak, self.live)
        weakref.finalize(storage, self.free, key(tensor))

    def free(self, which: int) -> None:
        self.live -= self.sizes.pop(which, 0)
        self.values.pop(which, None)

    # -- Values --

    def value(self, thing: Any) -> Any:
        """The CPU's counterpart of an operation's argument."""
        if isinstance(thing, torch.device):
            return torch.device("cpu")
        if not isinstance(thing, Tensor) or not thing.is_meta:
            return thing
        if key(thing) not in self.values:
            return torch.full(thing.shape, UNKNOWN * thing.is_floating_point(), dtype=thing.dtype)
        place = thing.storage_offset(), thing.shape, thing.stride()
        return torch.empty(0, dtype=thing.dtype).set_(self.values[key(thing)], *place)

    def on_cpu(self, op: Any, args: Any, kwargs: Any) -> Any:
        return op(*tree_map(self.value, args), **tree_map(self.value, kwargs))

    def goes_to_cpu(self, name: str, args: Any, kwargs: Any) -> bool:
        if name == "_to_copy":
            return kwargs.get("device", META) != META
        return name == "_local_scalar_dense" or (name == "copy_" and not args[0].is_meta)

    def can_follow(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> bool:
        if not outputs or name in PRODUCTS or "attn" in name or "attention" in name:
            return False
        for tensor in [*inputs, *outputs]:
            if tensor.untyped_storage().nbytes() > SMALL * tensor.element_size():
                return False
        return not inputs or any(not t.is_meta or key(t) in self.values for t in inputs)

    def remember(self, outputs: list[Tensor], values: Any) -> None:
        if values is None:
            for tensor in outputs:  # it may have been overwritten
                self.values.pop(key(tensor), None)
        for tensor, value in zip(outputs, tensors(values)):
            if key(tensor) not in self.values:
                blank = torch.zeros(tensor.untyped_storage().nbytes(), dtype=torch.uint8)
                self.values[key(tensor)] = blank.untyped_storage()
            self.value(tensor).copy_(value)

    def masks_to_indices(self, indices: Any) -> list[Tensor | None]:
        """x[mask] has a shape that the mask's values decide, and x[indices] does not."""
        plain: list[Tensor | None] = []
        for index in indices:
            if index is None or index.dtype != torch.bool:
                plain.append(index)
                continue
            for column in self.value(index).nonzero().unbind(dim=1):
                plain.append(column)
        return plain

    # -- Work --

    def count(self, name: str, args: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        written = sum(bytes_of(tensor) for tensor in outputs)
        read = sum(bytes_of(tensor) for tensor in inputs if tensor.is_meta)
        kind, flops = "other", 0.0
        if name in WRITE_ONLY:
            read = 0
        elif name in ("embedding", "index", "gather", "copy_"):
            read = written
        elif name == "_fused_adamw_":  # it writes the weights and both moments in place
            written = 3 * sum(bytes_of(tensor) for tensor in args[0])
        elif name in PRODUCTS:
            left, right = inputs[-2:]
            kind = "float32 product" if left.dtype == torch.float32 else "product"
            flops = 2 * left.numel() * (right.shape[-1] if right.dim() > 1 else 1)
        elif name.startswith(("_varlen_attn", "_scaled_dot_product_flash_attention")):
            kind, flops = "attention", self.attention(name, args)
        self.kernels[kind, flops, read + written] += 1

    def attention(self, name: str, args: Any) -> float:
        """Causal flash attention's FLOPs. Its backward pass also takes memory that torch hides."""
        backward = "backward" in name
        q, k = args[1:3] if backward else args[:2]
        if "varlen" in name:  # (tokens, heads, head size), and where each sequence starts
            starts = args[6:8] if backward else args[3:5]
            queries, keys = (self.value(each).diff().double() for each in starts)
            pairs = float((queries * keys - queries * (queries - 1) / 2).sum())
        else:  # (batch, heads, tokens, head size)
            pairs = q.shape[0] * q.shape[2] * k.shape[2] / 2
        if backward:  # a float32 dq, and dk and dv for every query head
            scratch = 4 * q.numel() + 4 * k.numel() * q.shape[1] // k.shape[1]
            self.peak = max(self.peak, self.live + scratch)
        return 4 * pairs * q.shape[1] * q.shape[-1] * (2.5 if backward else 1)

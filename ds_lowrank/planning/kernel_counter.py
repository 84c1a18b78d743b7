"""Counts the FLOPs, memory traffic and kernel launches of each operator in a trace.

An operator reads each input and writes each output once. So does a fused call, regardless of its intermediates,
with one launch for each group of outputs that share an input.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ds_lowrank.recompute.fusion import KernelObserver

_MATMULS = {"mm", "addmm", "addmm_", "bmm", "baddbmm"}
_METADATA_OPERATORS = {"device", "_unsafe_view", "detach", "lift_fresh", "scalar_tensor", "promote_types"}
_OVERWRITING = {"copy_", "zero_", "fill_"}
_LOOKUPS = {"embedding", "gather", "index_select"}  # these read only as much as they return


class Kernel(NamedTuple):
    kind: Literal["matmul", "attention", "pointwise", "stream"]
    flops: float
    bytes: float
    launches: float = 1
    compiled_calls: float = 0  # each takes longer to launch than a torch operator
    cache_bytes: float = 0  # L2 traffic; counted only for the stream kernel, whose tile size is known

    def scale_by(self, count: float) -> "Kernel":
        return Kernel(self.kind, *(amount * count for amount in self[1:]))


class _Access(NamedTuple):
    """The bytes that one operator reads and writes, by storage id."""

    read: dict[int, int]
    written: dict[int, int]
    sums_over_tokens: bool


def collect_tensors(*trees: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def _count_bytes(tensor: Tensor) -> int:
    """Return the bytes of `tensor`, counting broadcast dimensions once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return tensor.itemsize * math.prod(sizes)


def _count_bytes_by_storage(tree: Any, max_bytes: float = math.inf) -> dict[int, int]:
    sizes: dict[int, int] = {}
    for tensor in collect_tensors(tree):
        storage = tensor.untyped_storage()
        sizes[id(storage)] = int(min(sizes.get(id(storage), 0) + _count_bytes(tensor), storage.nbytes(), max_bytes))
    return sizes


def _describe_access(name: str, arguments: Sequence[Any], kwargs: dict[str, Any], result: Any) -> _Access:
    if name == "scatter_add_":
        written = _count_bytes_by_storage(result, _count_bytes(arguments[-1]))
        return _Access(_count_bytes_by_storage(arguments[1:]), written, False)
    inputs = arguments[1:] if name in _OVERWRITING else arguments
    if name.startswith("new_") or name.endswith("_like"):  # these read only the shape
        inputs = []
    keyword_inputs = [value for key, value in kwargs.items() if key not in ("out", "grad_input")]
    read = _count_bytes_by_storage((inputs, keyword_inputs), _count_bytes(result) if name in _LOOKUPS else math.inf)
    over_tokens = name == "sum" and arguments[0].ndim > 1 and len(arguments) > 1 and 0 in (arguments[1] or ())
    return _Access(read, _count_bytes_by_storage(result), over_tokens)


def _count_flops(name: str, arguments: Sequence[Any]) -> int:
    if name in _MATMULS:
        left, right = arguments[-2:]
        return 2 * left.numel() * right.shape[-1]
    if "scaled_dot_product" in name:  # causal, so half of each matmul; backward has five and forward two
        q, k = arguments[1:3] if "backward" in name else arguments[:2]
        halves = 1 if q.shape[2] == k.shape[2] else 2  # a block of a sliding window is masked, but fully computed
        return (5 if "backward" in name else 2) * halves * q.numel() * k.shape[2]
    return 0


def _find_dependencies(accesses: Sequence[_Access], results: Iterable[int]) -> tuple[dict[int, int], list[int]]:
    """Return the bytes by storage id that the storages `results` depend on, and the indices of those accesses."""
    needed, read, used = set(results), dict[int, int](), []
    for index in reversed(range(len(accesses))):
        if needed & accesses[index].written.keys():
            used.append(index)
            needed |= accesses[index].read.keys()
            read |= {key: max(size, read.get(key, 0)) for key, size in accesses[index].read.items()}
    return read, used


def _count_connected_groups(sets: Iterable[set[int]]) -> int:
    """Count the connected components of `sets`, where sets that intersect are connected."""
    groups: list[set[int]] = []
    for members in sets:
        disjoint = [group for group in groups if not group & members]
        groups = [*disjoint, members.union(*(group for group in groups if group & members))]
    return len(groups)


def _list_fused_kernels(accesses: Sequence[_Access], arguments: Sequence[Any], result: Any) -> list[Kernel]:
    """Return the kernels of a fused call from `arguments` to `result`, whose operators made `accesses`."""
    inputs = _count_bytes_by_storage(arguments)
    written = {key: size for key, size in _count_bytes_by_storage(result).items() if key not in inputs}
    written |= {key: inputs[key] for access in accesses for key in access.written if key in inputs}
    if not written:
        return []

    def count_input_bytes(read: dict[int, int]) -> int:
        return sum(min(size, inputs[key]) for key, size in read.items() if key in inputs)

    read, used = _find_dependencies(accesses, written)
    launches = _count_connected_groups(_find_dependencies(accesses, [key])[0].keys() & inputs for key in written)
    kernels = [Kernel("pointwise", 0, count_input_bytes(read) + sum(written.values()), launches, 1)]
    # A norm weight's gradient sums over tokens, which takes two more kernels and reads its inputs again.
    for index in used:
        if accesses[index].sums_over_tokens:
            read, _ = _find_dependencies(accesses[: index + 1], accesses[index].written)
            kernels.append(Kernel("pointwise", 0, count_input_bytes(read), 2))
    return kernels


class KernelCounter(KernelObserver):
    """A dispatch mode that appends each operator's cost on the device type `device` to `kernels`."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self.device = device
        self.kernels: list[Kernel] = []
        self.repeats = 1.0  # real launches per traced launch
        self._fused_accesses: list[_Access] | None = None
        self._fused_results: list[Any] = []  # prevents the reuse of storage ids during a fused call

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operator(*args, **(kwargs or {})), operator.__name__.split(".")[0]
        if operator.is_view or name in _METADATA_OPERATORS:
            return result
        if self._fused_accesses is None:
            self.on_result(result, (args, kwargs))
        else:
            self._fused_results.append(result)
        if "empty" not in name:
            access = _describe_access(name, args, kwargs or {}, result)
            if self._fused_accesses is not None:
                self._fused_accesses.append(access)
            else:
                flops = _count_flops(name, args)
                kind = "matmul" if name in _MATMULS else "attention" if flops else "pointwise"
                self._record_kernel(Kernel(kind, flops, sum(access.read.values()) + sum(access.written.values())))  # type: ignore[arg-type]
        return result

    def on_result(self, result: Any, arguments: Any) -> None:
        """Called after an operator or a fused call has returned `result`."""

    def trace_fused_call(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        result, kernels = self.run_fused_call(function, arguments)
        for kernel in kernels:
            self._record_kernel(kernel)
        self.on_result(result, arguments)
        return result

    def run_fused_call(self, function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Any, list[Kernel]]:
        """Return the result and the kernels of a fused call, without recording them."""
        self._fused_accesses = []
        try:
            with torch.no_grad():
                result = function(*arguments)
            return result, _list_fused_kernels(self._fused_accesses, arguments, result)
        finally:
            self._fused_accesses = None
            self._fused_results.clear()

    def record_stream_kernel(
        self, flops: int, read: Sequence[Tensor | None], written: Sequence[Tensor | None], operand_bytes: int
    ) -> None:
        moved_bytes = sum(map(_count_bytes, collect_tensors(read, written)))
        self._record_kernel(Kernel("stream", flops, moved_bytes, 1, 1, moved_bytes + operand_bytes))

    def _record_kernel(self, kernel: Kernel) -> None:
        self.kernels.append(kernel.scale_by(self.repeats))

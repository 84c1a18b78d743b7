"""CUDA graphs emulated on a CPU, so that the logic around them can be tested without a GPU.

As on a GPU, a capture changes no existing tensor, a replay runs no Python of the captured function and uses the same
memory, and a device read or a data-dependent shape during capture raises.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from ds_lowrank.graphs.cuda import PoolUsage

_DEVICE_READS = (Tensor.cpu, Tensor.numpy, Tensor.tolist)
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _Call(NamedTuple):
    operator: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    outputs: list[Tensor]  # empty if the operator writes to its arguments


def _list_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _is_data_dependent(operator: Any, arguments: tuple[Any, ...]) -> bool:
    if operator is torch.ops.aten.index.Tensor:
        return any(index.dtype == torch.bool for index in _list_tensors(arguments[1]))
    if operator is torch.ops.aten.lift_fresh.default:  # torch.tensor([...]), which a GPU would copy from the host
        return arguments[0].ndim > 0
    return not _DATA_DEPENDENT.isdisjoint(operator.tags)


class _RejectDeviceReads(TorchFunctionMode):
    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _DEVICE_READS:
            raise RuntimeError(f"Tensor.{function.__name__} reads the device during capture.")
        return function(*args, **(kwargs or {}))


class _EmulatedGraph(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._calls: list[_Call] = []
        self._new_addresses: set[int] = set()
        self._backups: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_data_dependent(operator, args):
            raise RuntimeError(f"{operator} exchanges values between the host and the device during capture.")
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        by_name = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs
        written = [by_name.get(argument.name) for argument in operator._schema.arguments if argument.is_write]
        for tensor in _list_tensors(written):
            self._save_storage(tensor.untyped_storage())
        result = operator(*args, **kwargs)
        outputs = [] if written else _list_tensors(result)
        self._new_addresses.update(output.untyped_storage().data_ptr() for output in outputs)
        if "empty" not in operator.__name__ and operator is not torch.ops.aten._unsafe_view.default:
            # Aliases keep the address that a tensor has now, as a GPU's kernel arguments do.
            self._calls.append(_Call(operator, *tree_map_only(Tensor, Tensor.detach, (args, kwargs, outputs))))
        return result

    def _save_storage(self, storage: torch.UntypedStorage) -> None:
        address = storage.data_ptr()
        if address not in self._new_addresses and address not in self._backups:
            self._backups[address] = storage, storage.clone()

    def restore_storages(self) -> None:
        while self._backups:
            _, (storage, backup) = self._backups.popitem()
            storage.copy_(backup)

    def replay(self) -> None:
        with _disable_current_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            for operator, arguments, keywords, outputs in self._calls:
                result = operator(*arguments, **keywords)
                results = [result] if isinstance(result, Tensor) else _list_tensors(result)
                for output, value in zip(outputs, results, strict=False):
                    output.copy_(value)


class EmulatedRecorder:
    """Has the interface of `CudaRecorder`."""

    def use_capture_stream(self) -> AbstractContextManager[None]:
        return nullcontext()

    def capture_graph(self, function: Callable[[], None]) -> Callable[[], None]:
        graph = _EmulatedGraph()
        try:
            with _RejectDeviceReads(), graph:
                function()
        finally:
            graph.restore_storages()
        return graph.replay

    def measure_pool(self) -> PoolUsage:
        return PoolUsage()

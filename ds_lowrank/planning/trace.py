"""Runs forward and backward on fake tensors, and records the allocations and kernels of each module."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.utils._pytree import tree_map_only
from transformers.initialization import no_init_weights

from ds_lowrank.planning.kernel_counter import Kernel, KernelCounter, collect_tensors
from ds_lowrank.planning.ledger import CHECKPOINTS, LOSS, WORKING

NEW_GRADIENTS = "new gradients"
GRADIENT_READY = "gradient ready"  # autograd passes a gradient to ZeRO; the change is in elements, not bytes
_VIEWS = {getattr(torch.ops.aten, name) for name in ("detach", "select", "slice", "t", "transpose", "view")}
_fused_calls: dict[Hashable, tuple[Any, list[Kernel]]] = {}  # the allocators of each call's outputs, and its kernels


class Segment(NamedTuple):
    """One module's forward or backward. The module is a layer's index, "embedding" or "head"."""

    phase: str
    module: int | str
    changes: list[tuple[str, int, bool]]  # (item, bytes, persistent), as for `Ledger.add`
    kernels: list[Kernel]


@dataclass
class _Block:
    item: str
    bytes: int
    persistent: bool = False


@dataclass
class _OpenSegment:
    phase: str
    module: int | str
    events: list[tuple[_Block, int]] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)


class _FastViewMode(FakeTensorMode):
    """Runs the most frequent views directly on the meta kernels, which is faster than FakeTensorMode's cache."""

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket not in _VIEWS or not isinstance(args[0], FakeTensor) or args[0].constant is not None:
            return super().dispatch(func, types, args, kwargs or {})
        with in_kernel_invocation_manager(self):
            view = func(*args, **(kwargs or {}))
        return FakeTensor(self, view, args[0].fake_device)


def _create_allocator(tensor: Tensor) -> partial[Tensor]:
    return partial(torch.empty_strided, tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _describe_arguments(arguments: Sequence[Any]) -> Iterator[Hashable]:
    """Yield each constant, and each tensor's layout with the size and the index of its storage."""
    storage_indices: dict[int, int] = {}
    for value in arguments:
        if isinstance(value, Tensor):
            storage = value.untyped_storage()
            index = storage_indices.setdefault(id(storage), len(storage_indices))
            yield value.shape, value.stride(), value.dtype, storage.nbytes(), index
        else:
            yield value


def _has_exclusive_storages(outputs: list[Tensor], inputs: list[Tensor]) -> bool:
    """Return whether each of `outputs` fills a storage that no other tensor shares."""
    storages = {id(tensor.untyped_storage()) for tensor in outputs}
    storages -= {id(tensor.untyped_storage()) for tensor in inputs}
    is_dense = all(tensor.nbytes == tensor.untyped_storage().nbytes() for tensor in outputs)
    return is_dense and len(storages) == len(outputs)


class Tracer(KernelCounter):
    """Records allocations, frees and kernels in segments."""

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self._blocks: dict[int, _Block] = {}
        self._segments = [_OpenSegment("forward", "embedding", kernels=self.kernels)]
        self._extra_segments: list[_OpenSegment] = []
        self._item = WORKING

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.prim.device.default:  # half of all calls, so skip the fake mode's dispatch
            return args[0].fake_device
        # Autograd sums a tied weight's two gradients in place, but not under a dispatch mode.
        segment = self._segments[-1]
        if operator is torch.ops.aten.add.Tensor and (segment.phase, segment.module) == ("backward", "embedding"):
            operator = torch.ops.aten.add_.Tensor
        return super().__torch_dispatch__(operator, _types, args, kwargs)

    def run_fused_call(self, function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Any, list[Kernel]]:
        """Fused functions are pure, so a repeated call only allocates its outputs, which skips most operators."""
        key = (function, self.device, torch.is_autocast_enabled("cpu"), *_describe_arguments(arguments))
        if key in _fused_calls:
            outputs, kernels = _fused_calls[key]
            return tree_map_only(partial, lambda allocate: allocate(), outputs), kernels
        result, kernels = super().run_fused_call(function, arguments)
        if _has_exclusive_storages(collect_tensors(result), collect_tensors(arguments)):
            _fused_calls[key] = tree_map_only(Tensor, _create_allocator, result), kernels
        return result, kernels

    def on_result(self, result: Any, arguments: Any) -> None:
        outputs = [tensor.untyped_storage() for tensor in collect_tensors(result)]
        if any(id(storage) not in self._blocks for storage in outputs):
            inputs = {id(tensor.untyped_storage()) for tensor in collect_tensors(arguments)}
            for storage in outputs:
                if id(storage) not in self._blocks and id(storage) not in inputs:
                    self._blocks[id(storage)] = block = _Block(self._item, storage.nbytes())
                    self._segments[-1].events.append((block, 1))
                    weakref.finalize(storage, self._on_free, id(storage))

    def _on_free(self, key: int) -> None:
        self._segments[-1].events.append((self._blocks.pop(key), -1))

    def label_tensors(self, item: str, tensors: Iterable[Tensor], scale: float = 1) -> None:
        """Attribute the storages of `tensors` to `item` for their entire lifetime, with their bytes times `scale`."""
        for tensor in tensors:
            if (block := self._blocks.get(id(tensor.untyped_storage()))) and block.item in (WORKING, LOSS):
                block.item, block.bytes = item, round(block.bytes * scale)

    def start_segment(self, phase: str, module: int | str) -> None:
        self._segments.append(_OpenSegment(phase, module))
        self.kernels = self._segments[-1].kernels
        self._item = LOSS if module == "head" else WORKING
        if (phase, module) == ("backward", "embedding"):
            for block in self._blocks.values():
                block.persistent = True

    @contextmanager
    def record_separately(self, phase: str) -> Iterator[None]:
        """Record the kernels of the block in an extra segment named `phase`."""
        self._extra_segments.append(_OpenSegment(phase, ""))
        self.kernels = self._extra_segments[-1].kernels
        yield
        self.kernels = self._segments[-1].kernels

    def register_hooks(self, model: Any, checkpointed: bool) -> None:
        """Start a segment at each module's forward and backward. `model` may also be a transformers model."""

        def create_pre_hook(module: int | str, previous_module: int | str) -> Callable[..., None]:
            def on_forward(_module: Any, inputs: tuple[Any, ...]) -> None:
                if self._segments[-1].phase == "forward":  # not a checkpoint's recomputation
                    self.start_segment("forward", module)
                    inputs[0].register_hook(lambda _: self.start_segment("backward", previous_module))
                    if checkpointed and module != "head":
                        self.label_tensors(CHECKPOINTS, (value for value in inputs if isinstance(value, Tensor)))

            return on_forward

        def on_gradient(parameter: Tensor) -> None:
            self.label_tensors(NEW_GRADIENTS, [parameter.grad] if parameter.grad is not None else [])
            parameter.grad = None
            self._segments[-1].events.append((_Block(GRADIENT_READY, parameter.numel()), 1))

        layers = model.model.layers
        for index, layer in enumerate(layers):
            layer.register_forward_pre_hook(create_pre_hook(index, index - 1 if index else "embedding"))
        model.model.norm.register_forward_pre_hook(create_pre_hook("head", len(layers) - 1))
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(on_gradient)

    def get_segments(self) -> list[Segment]:
        segments = []
        for segment in self._segments + self._extra_segments:
            changes = [(block.item, sign * block.bytes, block.persistent) for block, sign in segment.events]
            segments.append(Segment(segment.phase, segment.module, changes, segment.kernels))
        return segments


def trace_model(
    build: Callable[[], Any],
    batch_size: int,
    seq_len: int,
    dtype: torch.dtype,
    autocast: bool,
    device: str,
    checkpointed: bool,
    **inputs: Any,
) -> list[Segment]:
    """Trace one micro-batch through the model that `build` returns, on the code paths of the device type `device`.

    `inputs` are extra arguments of its forward. No tensor memory is allocated, and the random state is unchanged.
    """
    tracer, default_dtype = Tracer(device), torch.get_default_dtype()
    with _FastViewMode(), torch.enable_grad(), torch.device("cpu"):
        torch.set_default_dtype(dtype)
        try:
            with no_init_weights():
                model = build().train()
        finally:
            torch.set_default_dtype(default_dtype)
        model.tie_weights()
        tracer.register_hooks(model, checkpointed)
        token_ids = torch.empty(batch_size, seq_len, dtype=torch.int64)
        with tracer:
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                loss = model(input_ids=token_ids, labels=token_ids, use_cache=False, **inputs).loss
            tracer.start_segment("backward", "head")
            loss.backward()
            return tracer.get_segments()

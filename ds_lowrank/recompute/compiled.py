"""`torch.compile` for a pure function that is called thousands of times per step.

All but the last dimension of a tensor are dynamic, so one compilation covers every batch size and every layer.
Dynamo's guards take longer than many of these kernels run on a GPU, so only the first call with a given layout (shapes,
strides and constants) evaluates them. Each graph passes `self_check` before it first runs on real arguments.
"""

import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_lowrank.errors import format_error, is_out_of_memory
from ds_lowrank.recompute.self_check import GuardMissError, SelfCheckError, check_graph

_MAX_GRAPHS = 256  # per function and process: one for each combination of width, precision and family
_MAX_LAYOUTS = 4096  # bounds the cache of direct calls when batch shapes keep changing
# Autotuning would copy the arguments, and make reductions differ from run to run.
_INDUCTOR_OPTIONS = {"deterministic": True, "triton.autotune_pointwise": False}
_INDUCTOR_OPTIONS["cpp.dynamic_threads"] = True  # otherwise a kernel compiled for a small batch stays single-threaded
_INDUCTOR_OPTIONS["size_asserts"] = False  # the guards or the layout have checked them


class _TensorIndex(NamedTuple):
    """A placeholder for the tensor at `position` of a sequence."""

    position: int


class _DirectCall(NamedTuple):
    kernel: Callable[..., Sequence[Any]]
    inputs: Any  # the kernel's inputs, as indices into the function's arguments
    result: Any  # the function's result, as indices into its arguments followed by the kernel's outputs


class _UncheckedGraphError(Exception):
    """Exits Dynamo's frame once a graph is compiled and cached, before that graph mutates any argument."""

    def __init__(self, kernel: Callable[..., Any]) -> None:
        self.kernel = kernel


class CompiledFunction:
    """A call raises SelfCheckError, with its arguments unchanged, if its graph does not match the function."""

    def __init__(self, function: Callable[..., Any], on_compiled: Callable[[float], None]) -> None:
        """`on_compiled` receives the duration of each compilation in seconds."""
        self._guarded = torch.compile(function, backend=self._compile_graph, fullgraph=True, dynamic=False)
        self._function, self._on_compiled = function, on_compiled
        self._checked_kernels: set[Callable[..., Any]] = set()
        self._kernel_under_test: Callable[..., Any] | None = None
        self._direct_calls: dict[Hashable, _DirectCall] = {}
        self._kernel_calls: list[tuple[Any, Sequence[Any], Sequence[Any]]] = []

    def __call__(self, *arguments: Any) -> Any:
        layout = tuple([_get_layout(value) if isinstance(value, Tensor) else value for value in arguments])
        if direct := self._direct_calls.get(layout):
            outputs = direct.kernel(*_resolve_indices(direct.inputs, arguments))
            return _resolve_indices(direct.result, (*arguments, *outputs))

        arguments = tuple(map(_mark_batch_dynamic, arguments))
        try:
            with torch._dynamo.config.patch(recompile_limit=_MAX_GRAPHS):
                result = self._run_checked(arguments)
            self._cache_direct_call(layout, arguments, result)
        finally:
            self._kernel_calls.clear()
        return result

    def _run_checked(self, arguments: Sequence[Any]) -> Any:
        try:
            return self._guarded(*arguments)
        except _UncheckedGraphError as unchecked:
            kernel = unchecked.kernel
        try:
            check_graph(self._function, partial(self._run_under_test, kernel), arguments)
        except Exception as error:
            if isinstance(error, SelfCheckError) or is_out_of_memory(repr(error)):
                raise
            raise SelfCheckError(format_error(error)) from error
        self._checked_kernels.add(kernel)
        return self._guarded(*arguments)

    def _run_under_test(self, kernel: Callable[..., Any], *samples: Any) -> Any:
        """Run `kernel` through its guards. Raise GuardMissError instead of compiling or running another graph."""
        self._kernel_under_test = kernel
        try:
            with torch.compiler.set_stance("fail_on_recompile"):
                return self._guarded(*map(_mark_batch_dynamic, samples))
        except RuntimeError as error:
            if "fail_on_recompile" in str(error):
                raise GuardMissError from None
            raise
        finally:
            self._kernel_under_test = None

    def _compile_graph(self, graph: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        from torch._inductor.compile_fx import compile_fx

        start_time = time.perf_counter()
        kernel: Any = compile_fx(graph, example_inputs, config_patches=_INDUCTOR_OPTIONS)
        self._on_compiled(time.perf_counter() - start_time)

        def run_kernel(*inputs: Any) -> Any:
            if self._kernel_under_test is not None:
                if kernel is not self._kernel_under_test:
                    raise GuardMissError
                return kernel(*inputs)
            if kernel not in self._checked_kernels:
                raise _UncheckedGraphError(kernel)
            outputs = kernel(*inputs)
            self._kernel_calls.append((kernel, inputs, outputs))
            return outputs

        return run_kernel

    def _cache_direct_call(self, layout: Hashable, arguments: Sequence[Any], result: Any) -> None:
        """Let later calls with `layout` skip the guards, if Dynamo only passed tensors to one kernel and back."""
        if len(self._kernel_calls) != 1:
            return
        ((kernel, inputs, outputs),) = self._kernel_calls
        try:
            input_indices = _replace_with_indices(inputs, arguments)
            direct = _DirectCall(kernel, input_indices, _replace_with_indices(result, (*arguments, *outputs)))
        except KeyError:
            return
        if len(self._direct_calls) == _MAX_LAYOUTS:
            self._direct_calls.clear()
        self._direct_calls[layout] = direct


def _get_layout(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.device


def _mark_batch_dynamic(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    value = value.detach()  # otherwise the guards would also cover the base of a view
    if value.ndim > 1:
        torch._dynamo.maybe_mark_dynamic(value, list(range(value.ndim - 1)))
    return value


def _replace_with_indices(values: Any, tensors: Sequence[Any]) -> Any:
    """Replace each tensor in the nested `values` with its index in `tensors`. Raise KeyError if it has none."""
    if isinstance(values, Tensor):
        return _TensorIndex({id(tensor): position for position, tensor in enumerate(tensors)}[id(values)])
    if isinstance(values, tuple | list):
        return tuple(_replace_with_indices(value, tensors) for value in values)
    return values


def _resolve_indices(template: Any, tensors: Sequence[Any]) -> Any:
    if type(template) is tuple:
        return tuple([_resolve_indices(item, tensors) for item in template])
    return tensors[template.position] if type(template) is _TensorIndex else template

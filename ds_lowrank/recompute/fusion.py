"""Runs a pure function of tensors as one compiled kernel, forward and backward."""

import logging
import os
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from ds_lowrank.errors import format_error, is_out_of_memory
from ds_lowrank.model import SITES, LowRankConfig
from ds_lowrank.recompute.compiled import CompiledFunction
from ds_lowrank.recompute.self_check import SelfCheckError
from ds_lowrank.settings.placement import get_placement

_logger = logging.getLogger(__name__)
_SLOW_COMPILATION_SECONDS = 2.0  # a cache hit takes less, and is not logged
# The run size, in projection output elements, above which fusion saves more than the 40 s that compiling takes.
_COMPILE_THRESHOLD = {"cpu": 80_000_000_000 // 3, "cuda": 4_000_000_000_000}
_GPU_LAUNCH_ELEMENTS = 100_000_000  # added per layer, since fusion also removes kernel launches
_DEFAULT_MICRO_BATCH_COUNT = {"cpu": 500, "cuda": 50_000}  # for a run of unknown length


class KernelObserver(TorchDispatchMode):
    """A shape-only trace, which records a fused call as the single kernel that it would be on `device`."""

    device: str

    def trace_fused_call(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        raise NotImplementedError

    def record_stream_kernel(
        self, flops: int, read: Sequence[Tensor | None], written: Sequence[Tensor | None], operand_bytes: int
    ) -> None:
        """Record one launch. `operand_bytes` is the L2 traffic of its tiles for Z and B."""
        raise NotImplementedError


def get_observer() -> KernelObserver | None:
    mode = _get_current_dispatch_mode()
    return mode if isinstance(mode, KernelObserver) else None


def get_device_type(tensor: Tensor) -> str:
    """Return the device type of `tensor`, or the one that an active KernelObserver simulates."""
    return observer.device if (observer := get_observer()) else tensor.device.type


def log_progress(message: str) -> None:
    """Log `message` once per node."""
    if get_placement().local_rank == 0:
        _logger.warning(message)


def is_fusion_disabled() -> bool:
    return os.environ.get("DS_LOWRANK_FUSED") == "0"


def should_compile(config: LowRankConfig, token_count: int, device: str, micro_batch_count: int | None) -> bool:
    """Return whether a run of micro-batches of `token_count` tokens exceeds the size threshold for compiling."""
    if device not in _COMPILE_THRESHOLD or is_fusion_disabled():
        return False
    layer_elements = token_count * sum(config.get_site_shape(site)[1] for site in SITES)
    layer_elements += _GPU_LAUNCH_ELEMENTS if device == "cuda" else 0
    layer_calls = config.num_hidden_layers * (micro_batch_count or _DEFAULT_MICRO_BATCH_COUNT[device])
    return layer_elements * layer_calls > _COMPILE_THRESHOLD[device]


def run_fused(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return function(*arguments), compiled. Under autograd, `function` must return one tensor and mutate none."""
    if torch.is_grad_enabled() and any(isinstance(value, Tensor) and value.requires_grad for value in arguments):
        return _FusedFunction.apply(function, *arguments)
    return _compiler.run(function, arguments)


def get_fallbacks() -> list[str]:
    """Return the warning for each fallback to plain torch in this process."""
    return list(_compiler.fallbacks.values())


def compute_vjp(
    function: Callable[..., Tensor], arguments: Sequence[Any], grad_indices: Sequence[int], grad_output: Tensor
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Return function(*arguments), and the gradients of the arguments at `grad_indices`."""

    def call_function(*values: Tensor) -> Tensor:
        replaced = list(arguments)
        for index, value in zip(grad_indices, values, strict=True):
            replaced[index] = value
        return function(*replaced)

    output, vjp, *_ = torch.func.vjp(call_function, *(arguments[index] for index in grad_indices))
    return output, vjp(grad_output.to(output.dtype))


def _compute_gradients(
    function: Callable[..., Tensor], grad_indices: tuple[int, ...], grad_output: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    return compute_vjp(function, arguments, grad_indices, grad_output)[1]


class _FusedFunction(torch.autograd.Function):
    """Saves only the inputs. The backward kernel recomputes the intermediates, which adds no memory traffic."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        ctx.function = function
        ctx.constants = [None if isinstance(value, Tensor) else value for value in arguments]
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in arguments))
        return _compiler.run(function, arguments).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        arguments = [c if saved is None else saved for saved, c in zip(ctx.saved_tensors, ctx.constants, strict=True)]
        grad_indices = tuple(index for index, needed in enumerate(ctx.needs_input_grad[1:]) if needed)
        call: tuple[Any, ...] = (ctx.function, grad_indices, grad_output, *arguments)
        results = _compute_gradients(*call) if torch.is_grad_enabled() else _compiler.run(_compute_gradients, call)
        gradients = dict(zip(grad_indices, results, strict=True))
        return None, *(gradients.get(index) for index in range(len(arguments)))


class _Compiler:
    def __init__(self) -> None:
        self.fallbacks: dict[Hashable, str] = {}  # by function, or under None for all of them
        self._has_logged = False

    def run(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        if observer := get_observer():
            return observer.trace_fused_call(function, arguments)
        key = (function, arguments[0]) if function is _compute_gradients else function
        # A dispatch mode, such as torch's FLOP counter, must see each operator.
        if None in self.fallbacks or key in self.fallbacks or _get_current_dispatch_mode() is not None:
            return function(*arguments)
        if not self._has_logged:
            self._has_logged = True
            log_progress("Compiling the fused kernels. They are cached, so later runs start sooner.")
        try:
            with torch.no_grad():
                return _compile_function(function)(*arguments)
        except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
            # Raised while compiling, so no argument has changed yet.
            if is_out_of_memory(repr(error)):
                raise
            self._record_fallback(None, "torch.compile does not work here, so training", error)
        except SelfCheckError as error:
            # Safe within a step: the stream passes receive Z·B already rounded, so they differ only in fp32 rounding.
            name = f"gradient of {arguments[0].__name__}" if function is _compute_gradients else function.__name__
            self._record_fallback(key, f"The compiled {name} failed its check against plain torch, so it", error)
        return function(*arguments)

    def _record_fallback(self, key: Hashable, subject: str, error: Exception) -> None:
        self.fallbacks[key] = f"{subject} runs unfused and slower: {format_error(error)}"
        _logger.warning(self.fallbacks[key])


_compiler = _Compiler()


@cache
def _compile_function(function: Callable[..., Any]) -> CompiledFunction:
    def log_compilation(seconds: float) -> None:
        if seconds > _SLOW_COMPILATION_SECONDS:
            log_progress(f"Compiled {function.__name__.strip('_')} in {seconds:.0f} s.")

    return CompiledFunction(function, log_compilation)

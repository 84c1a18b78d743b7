"""Compares a compiled graph with the plain function: its results, and its arguments after the call.

The inputs are seeded samples in the layout of the real arguments, whose own values may be all zero, non-finite or
uninitialized. They have few rows, and the plain function runs on the host, so the check takes little memory.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ds_lowrank.recompute.planes import join_planes

_MIN_ROW_COUNT = 16
_TAIL_ROW_COUNT = 3  # so that vectorized loops run their tail too
_ALIGNMENT = 16  # elements; Inductor takes another path for misaligned arguments
# Covers fp32 sums in any order and approximate exponentials. A lost remainder plane is 32 times larger.
_FP32_TOLERANCE = 2.0**-14
_ROUNDING_MARGIN = 3
_HALF_DTYPES = (torch.bfloat16, torch.float16)


class SelfCheckError(Exception):
    """A compiled graph does not match the plain function, or could not be compared with it."""


class GuardMissError(Exception):
    """The guards of the graph under test reject arguments of these sizes."""


def check_graph(function: Callable[..., Any], run_graph: Callable[..., Any], arguments: Sequence[Any]) -> None:
    """Checks at the smallest sizes for which `run_graph` raises no GuardMissError. Leaves `arguments` unchanged."""
    size_maps = list(_generate_size_maps(arguments))
    attempts = [(sizes, False) for sizes in size_maps] + [(size_maps[-1], True)]
    for sizes, exact_offsets in attempts:
        try:
            for seed in (0, 1):
                _compare_calls(function, run_graph, _draw_samples(arguments, sizes, exact_offsets, seed))
        except GuardMissError:
            continue
        return
    raise SelfCheckError("its guards reject the sample arguments")


def _generate_size_maps(arguments: Sequence[Any]) -> Iterator[dict[int, int]]:
    """Maps each leading size to a sample size, doubling up to the real one. Inductor may guard on a minimum."""
    sizes = sorted({size for value in arguments if isinstance(value, Tensor) for size in value.shape[:-1]})
    for doublings in count():
        limit = (_MIN_ROW_COUNT << doublings) + _TAIL_ROW_COUNT
        yield {size: min(size, limit + index) for index, size in enumerate(sizes)}
        if limit >= max(sizes, default=0):
            return


def _draw_samples(arguments: Sequence[Any], sizes: dict[int, int], exact_offsets: bool, seed: int) -> list[Any]:
    generator = torch.Generator().manual_seed(seed)

    def draw_sample(tensor: Tensor) -> Tensor:
        shape = [*(sizes[size] for size in tensor.shape[:-1]), *tensor.shape[-1:]]
        strides = [_scale_stride(tensor, shape, stride) for stride in tensor.stride()]
        offset = int(tensor.storage_offset())
        if not (exact_offsets and tensor.ndim > 1):  # guards tell 0 and 1 from larger offsets
            offset = min(offset, _ALIGNMENT + offset % _ALIGNMENT)
        length = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
        values = torch.rand(length, generator=generator, dtype=torch.float32, device="cpu")
        # Mostly positive, so that long sums do not cancel. A scalar takes one sign, or truth value, for each seed.
        positive = torch.rand(length, generator=generator, device="cpu") < (1 - seed if tensor.numel() == 1 else 0.75)
        if tensor.dtype == torch.bool:
            values = positive
        elif tensor.is_floating_point():
            values = values.add_(0.25).where(positive, -values)  # away from 0, since some are divisors
        elif tensor.dtype == torch.int16:  # a remainder plane
            values = values.sub_(0.5).mul_(0xFFFF)
        else:  # indices: of columns if there are some for each row, otherwise of rows
            bound = int(tensor.max()) + 1 if tensor.numel() else 1
            values = values.mul_(bound if tensor.ndim > 1 else min([bound, *sizes.values()]))
        return values.to(tensor.dtype).to(tensor.device).as_strided(shape, strides, offset)

    return [draw_sample(value) if isinstance(value, Tensor) else value for value in arguments]


def _scale_stride(tensor: Tensor, shape: Sequence[int], stride: int) -> int:
    """Return `stride` for the new `shape`: rescaled if it spans another dimension, and otherwise unchanged."""
    for size, inner_stride, new_size in zip(tensor.shape, tensor.stride(), shape, strict=True):
        if size > 1 and 0 < stride == size * inner_stride:
            return new_size * _scale_stride(tensor, shape, inner_stride)
    return stride


def _compare_calls(function: Callable[..., Any], run_graph: Callable[..., Any], samples: list[Any]) -> None:
    plain_arguments = [value.to("cpu", copy=True) if isinstance(value, Tensor) else value for value in samples]
    actual = _collect_outputs(run_graph, samples)
    dtypes = [value.dtype if isinstance(value, Tensor) else value for value in samples]
    half_epsilon = max((torch.finfo(dtype).eps for dtype in _HALF_DTYPES if dtype in dtypes), default=0.0)
    widened = _collect_outputs(function, _widen_arguments(plain_arguments)) if half_epsilon else None
    plain = _collect_outputs(function, plain_arguments)
    if actual.keys() != plain.keys():
        raise SelfCheckError(f"it returns {list(actual)}, expected {list(plain)}")
    for name, output in actual.items():
        if output.shape != plain[name].shape:
            raise SelfCheckError(f"{name} has shape {list(output.shape)}, expected {list(plain[name].shape)}")
        error_ratio = _measure_error(output.cpu(), plain[name], (widened or plain)[name], half_epsilon)
        if error_ratio > 1:
            raise SelfCheckError(f"the error of {name} is {error_ratio:.3g} times the tolerance")


def _is_upper_plane(arguments: Sequence[Any], index: int) -> bool:
    dtypes = [value.dtype for value in arguments[index : index + 2] if isinstance(value, Tensor)]
    return dtypes == [torch.bfloat16, torch.int16]


def _widen_arguments(arguments: Sequence[Any]) -> list[Any]:
    """Return copies with fp32 for every 16-bit float, which is how Inductor computes. Two planes already hold fp32."""

    def widen_argument(index: int, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return torch.float32 if value in _HALF_DTYPES else value
        return value.float() if value.dtype in _HALF_DTYPES and not _is_upper_plane(arguments, index) else value.clone()

    return [widen_argument(index, value) for index, value in enumerate(arguments)]


def _collect_outputs(function: Callable[..., Any], arguments: Sequence[Any]) -> dict[str, Tensor]:
    """Return the call's results and arguments by name. Two planes are joined into their fp32 value."""
    outputs = {f"result {index}": value for index, value in enumerate(tree_leaves(function(*arguments)))}
    for index, value in enumerate(arguments):
        if _is_upper_plane(arguments, index):
            outputs[f"argument {index}"] = join_planes(value, arguments[index + 1])
        elif not (index and _is_upper_plane(arguments, index - 1)):
            outputs[f"argument {index}"] = value
    return {name: value for name, value in outputs.items() if isinstance(value, Tensor)}


def _measure_error(actual: Tensor, plain: Tensor, widened: Tensor, half_epsilon: float) -> float:
    """Return the largest error of an element, as a multiple of its tolerance."""
    if not (plain.is_floating_point() and plain.numel()):
        return 0.0 if torch.equal(actual, plain) else torch.inf
    limits = torch.finfo(plain.dtype if plain.itemsize < 4 else torch.float32)
    # An overflow counts as the largest finite value, and NaN matches only NaN.
    if not torch.equal(actual.isnan(), widened.isnan()):
        return torch.inf
    actual, plain, expected = (
        values.float().nan_to_num(0).clamp_(limits.min, limits.max) for values in (actual, plain, widened.to(plain))
    )
    # An element that cancels to nearly 0 keeps the absolute error of its terms, which the mean approximates.
    scale = expected.abs() + expected.abs().mean()
    tolerance = limits.eps * (expected.abs() + limits.tiny) + _FP32_TOLERANCE * scale
    # Only where the plain function rounds intermediate values to 16 bits may the graph do so too.
    if rounding_error := (plain - expected).abs().max().item():
        tolerance += half_epsilon * scale + _ROUNDING_MARGIN * rounding_error
    return ((actual - expected).abs() / tolerance).nan_to_num(0, torch.inf).max().item()

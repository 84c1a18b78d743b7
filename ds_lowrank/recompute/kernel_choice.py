"""Selects the Triton kernel or plain torch. The kernel is used for a shape only after it has matched plain torch."""

import logging
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ds_lowrank.errors import format_error
from ds_lowrank.model.context import Context
from ds_lowrank.model.formulas import Fuse, call_unfused
from ds_lowrank.recompute import fusion
from ds_lowrank.recompute.planes import Planes, join_planes
from ds_lowrank.recompute.stream_passes import KernelPasses, LowRankUpdate, Passes, PlainPasses, count_blocks

_logger = logging.getLogger(__name__)
TRACED_TILE = 128  # the rows and the columns of the tile that the cost model assumes
_CHECKED_TOKEN_COUNT = 200
# A few fp32 roundings. One element of Z·B rounded to a different 16-bit value exceeds it.
_STREAM_TOLERANCE = 2.0**-18
_SUM_TOLERANCE = 1e-4


def should_use_kernel(tensor: Tensor, context: Context) -> bool:
    """Return whether the Triton kernel applies. Below compute capability 8 it would not use tensor cores."""
    has_kernel_dtypes = context.dtype.itemsize == 2 and context.stream_dtype == torch.float32
    if context.fuse is call_unfused or fusion.get_device_type(tensor) != "cuda" or not has_kernel_dtypes:
        return False
    return not tensor.is_cuda or torch.cuda.get_device_capability(tensor.device) >= (8, 0)


def select_passes(stream: Planes, update: LowRankUpdate, fuse: Fuse) -> Passes:
    """Return the same implementation for every call on one projection, so that the rounding of Z·B cancels."""
    if observer := fusion.get_observer():

        def record_launch(value: Tensor, remainder: Tensor | None, z: Tensor, *others: Any) -> None:
            *read, sums, from_zero = others
            read += [z] if from_zero else [z, value, remainder]
            flops = 2 * z.numel() * value.shape[1]
            operand_bytes = 2 * flops // TRACED_TILE  # each element of a tile takes 2 · rank / tile operands of 2 bytes
            written = [value, remainder, sums[: count_blocks(value.shape[1])]]
            observer.record_stream_kernel(flops, read, written, operand_bytes)

        return KernelPasses(record_launch)
    z, width, has_planes = update.z, stream.value.shape[1], stream.remainder is not None
    return get_checked_kernel(z.device, z.dtype, width, z.shape[1], has_planes) or PlainPasses(fuse)


@cache
def _import_kernel_forms() -> Any:
    try:
        return import_module("ds_lowrank.recompute.kernel_forms")
    except ImportError as error:
        _logger.warning(f"Without Triton, CR-Net's streams run unfused and slower: {format_error(error)}")
        return None


@cache
def get_checked_kernel(
    device: torch.device, dtype: torch.dtype, width: int, rank: int, has_planes: bool
) -> Passes | None:
    """Return the fastest kernel for this shape, or warn and return None if it fails or differs from plain torch."""
    if (kernel_forms := _import_kernel_forms()) is None:
        return None
    fusion.log_progress(f"Compiling, timing and checking the stream kernel for width {width} and rank {rank}.")
    try:
        shape = kernel_forms.StreamShape(device, dtype, width, rank, has_planes)
        kernel = KernelPasses(kernel_forms.bind_fastest_forms(shape))
        # The reference runs on the host, because cuBLAS may round partial sums to 16 bits.
        references = _generate_check_results(PlainPasses(call_unfused), torch.device("cpu"), *shape[1:])
        results = _generate_check_results(kernel, *shape)
        for (actual, tolerance), (expected, _) in zip(results, references, strict=True):
            torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=tolerance * expected.abs().max().item())
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # no C compiler for Triton's launcher, or a mismatch
        _logger.warning(f"Streams of width {width} and rank {rank} run unfused and slower: {format_error(error)}")
        return None
    return kernel


def _generate_check_results(
    passes: Passes, device: torch.device, dtype: torch.dtype, width: int, rank: int, has_planes: bool
) -> Iterator[tuple[Tensor, float]]:
    """Run every variant of both passes on seeded values, and yield each result with its relative tolerance."""
    generator = torch.Generator().manual_seed(0)

    def draw_values(*shape: int) -> Tensor:
        # Quarters, whose products sum exactly in fp32 in any order, and still need rounding to 16 bits.
        return (torch.randint(-32, 33, shape, generator=generator, device="cpu") / 4).to(device, dtype)

    plane_dtypes = (torch.bfloat16, torch.int16) if has_planes else (torch.float32,)
    stream = Planes(*(torch.zeros(_CHECKED_TOKEN_COUNT, width, dtype=each, device=device) for each in plane_dtypes))
    sums = torch.zeros(count_blocks(width), _CHECKED_TOKEN_COUNT, dtype=torch.float32, device=device)
    updates = []
    for factor in torch.tensor([0.7, -0.9, 0.6], dtype=torch.float32, device=device).split(1):
        z = draw_values(_CHECKED_TOKEN_COUNT, 2 * rank)[:, rank:]
        updates.append(LowRankUpdate(z, draw_values(width, rank) / 16, factor))
    stream.value.fill_(torch.nan)  # an update with from_zero must not read it
    for layer_updates, from_zero in ((updates[:2], True), (updates[:2], False), (updates[2:], False)):
        passes.update_stream(stream, layer_updates, sums, from_zero)
        yield from ((join_planes(*stream), _STREAM_TOLERANCE), (sums.sum(0), _SUM_TOLERANCE))
    passes.invert_stream(stream, updates[2], draw_values(_CHECKED_TOKEN_COUNT, width), sums)
    yield from ((join_planes(*stream), _STREAM_TOLERANCE), (sums.sum(0), _SUM_TOLERANCE))

"""A layer's low-rank update, and the two passes that apply it to a CR-Net stream, in plain torch or with Triton.

    update_stream    Y_l = c_l·Y_(l−1) + Z_l·B_l        and each token's |Y_l|²
    invert_stream    Y_(l−1) = (Y_l − Z_l·B_l) / c_l    and each token's G_l·Y_(l−1), whose sum is the gradient of β_l

Both modify the stream in place, and write partial sums to `sums` [blocks, tokens], which the caller reduces.
`update_stream` applies one layer per element of `updates`. With `from_zero` it ignores the stream's contents.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ds_lowrank.model.formulas import Fuse, apply_recurrence, get_accum_dtype
from ds_lowrank.model.projections import Projection
from ds_lowrank.recompute.planes import Planes, join_planes, store_planes

KERNEL_COLUMNS = 64
WRITER_SITES = ("o", "down")  # these write to the residual; the other five read from it


class LowRankUpdate(NamedTuple):
    """The operands of Y ← c·Y + Z·B for one projection, layer and tile. `factor` is the c that forward used."""

    z: Tensor  # [tokens, rank], after CoLA's SiLU
    b: Tensor | None  # [width, rank]; None if `z` is already the output
    factor: Tensor | None  # [1]

    def compute_matmul(self) -> Tensor:
        """Return Z·B. Forward and backward make this same call, so that its rounding cancels."""
        return self.z if self.b is None else self.z @ self.b.T


def get_factor_a(projection: Projection) -> Tensor | None:
    """Return A. A full-rank layer saves its narrowest tensors as Z: its readers' inputs and its writers' outputs."""
    if projection.rank is not None:
        return projection.a
    return projection.weight if projection.site in WRITER_SITES else None


def get_factor_b(projection: Projection) -> Tensor | None:
    """Return B, or at full rank the weight if `get_factor_a` does not return it."""
    if projection.rank is not None:
        return projection.b
    return None if projection.site in WRITER_SITES else projection.weight


def count_blocks(width: int) -> int:
    """Return the number of partial sums per token that the kernel writes for a stream of `width`."""
    return -(-width // KERNEL_COLUMNS)


def compute_row_dots(left: Tensor, right: Tensor) -> Tensor:
    dtype = get_accum_dtype(right.dtype)
    return (left.to(dtype) * right.to(dtype)).sum(-1)


def _initialize_stream(value: Tensor, remainder: Tensor | None, matmul: Tensor) -> Tensor:
    output = matmul.to(value.dtype if remainder is None else torch.float32)
    store_planes(value, remainder, output)
    return compute_row_dots(output, output)


def _update_stream(value: Tensor, remainder: Tensor | None, matmul: Tensor, factor: Tensor) -> Tensor:
    output = apply_recurrence(join_planes(value, remainder), matmul, factor)
    store_planes(value, remainder, output)
    return compute_row_dots(output, output)


def _invert_stream(value: Tensor, remainder: Tensor | None, matmul: Tensor, factor: Tensor, gradient: Tensor) -> Tensor:
    output = join_planes(value, remainder)
    previous = (output - matmul.to(output.dtype)) / factor.to(output.dtype)
    store_planes(value, remainder, previous)
    return compute_row_dots(gradient, previous)


def compute_beta_terms(value: Tensor, remainder: Tensor | None, gradient: Tensor) -> Tensor:
    """Return the sums of `invert_stream` [tokens] for a Y_(l−1) that was replayed instead."""
    return compute_row_dots(gradient, join_planes(value, remainder))


class PlainPasses:
    """A torch matmul followed by one pointwise kernel."""

    def __init__(self, fuse: Fuse) -> None:
        self._fuse = fuse

    def update_stream(self, stream: Planes, updates: Sequence[LowRankUpdate], sums: Tensor, from_zero: bool) -> None:
        if from_zero:
            squares = self._fuse(_initialize_stream, *stream, updates[0].compute_matmul())
            updates = updates[1:]
        for update in updates:
            squares = self._fuse(_update_stream, *stream, update.compute_matmul(), update.factor)
        sums[0] = squares

    def invert_stream(self, stream: Planes, update: LowRankUpdate, gradient: Tensor, sums: Tensor) -> None:
        sums[0] = self._fuse(_invert_stream, *stream, update.compute_matmul(), update.factor, gradient)


class KernelPasses:
    """One kernel, which updates the stream in the matmul's epilogue. A multi-layer replay writes the stream once."""

    def __init__(self, launch: Callable[..., None]) -> None:
        self._launch = launch

    def update_stream(self, stream: Planes, updates: Sequence[LowRankUpdate], sums: Tensor, from_zero: bool) -> None:
        self._launch(*stream, *_stack_updates(updates), None, sums, from_zero)

    def invert_stream(self, stream: Planes, update: LowRankUpdate, gradient: Tensor, sums: Tensor) -> None:
        self._launch(*stream, *_stack_updates([update]), gradient, sums, False)


def _stack_updates(updates: Sequence[LowRankUpdate]) -> list[Tensor]:
    """Return Z, B and c, each with a leading layer dimension."""
    return [torch.stack(parts) if len(parts) > 1 else parts[0][None] for parts in zip(*updates, strict=True)]


Passes = PlainPasses | KernelPasses

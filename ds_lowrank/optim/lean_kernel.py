"""The bf16-lean updates as one Triton kernel, which reads and writes each bf16 element once."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ds_lowrank.recompute.planes import QUIET_NAN

_BLOCK_SIZE = 1024  # 16 bytes of each tensor for each thread of 4 warps
_QUIET_NAN = tl.constexpr(QUIET_NAN)


# Triton interprets type annotations, so its functions are not annotated for mypy.
@triton.jit
def _load_fp32(pointers, mask):  # type: ignore[no-untyped-def]
    return (tl.load(pointers, mask).to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _store_bf16(pointers, mask, value, increment):  # type: ignore[no-untyped-def]
    """Rounds away from zero if `increment`, below 2¹⁶, carries into the upper half of `value`."""
    bits = tl.where(value != value, _QUIET_NAN, value.to(tl.int32, bitcast=True))
    tl.store(pointers, ((bits + increment) >> 16).to(tl.int16), mask)


@triton.jit
def _update_block(weights, gradients, means, squares, offsets, mask, noise, scalars):  # type: ignore[no-untyped-def]
    decay_factor, step_size = scalars[0], scalars[1]
    update = _load_fp32(gradients + offsets, mask)
    weight = _load_fp32(weights + offsets, mask)
    if means is not None:
        mean_weight, square_weight, square_correction, eps = scalars[2], scalars[3], scalars[4], scalars[5]
        mean, square = _load_fp32(means + offsets, mask), _load_fp32(squares + offsets, mask)
        mean += mean_weight * (update - mean)
        square += square_weight * (update * update - square)
        to_nearest_even = 0x7FFF + ((mean.to(tl.int32, bitcast=True) >> 16) & 1)
        _store_bf16(means + offsets, mask, mean, to_nearest_even)
        _store_bf16(squares + offsets, mask, square, (noise >> 16) & 0xFFFF)
        update = mean / (tl.sqrt_rn(square / square_correction) + eps)
    _store_bf16(weights + offsets, mask, weight * decay_factor - step_size * update, noise & 0xFFFF)


# One compilation covers every size, step and learning rate.
@triton.jit(do_not_specialize=["element_count", "seed"])
def update_elements(  # type: ignore[no-untyped-def]
    weights,  # bf16 as int16, as are the next three
    gradients,
    means,  # None, as is `squares`, if `gradients` already is the update
    squares,
    element_count: tl.int64,
    seed: tl.int64,
    scalars,
    BLOCK_SIZE: tl.constexpr,
):
    block = tl.program_id(0).to(tl.int64)
    offsets = block * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    # Philox gives four words for each counter. With one counter for each element, it would cost as much as the loads.
    first, second, third, fourth = tl.randint4x(seed, block * (BLOCK_SIZE // 4) + tl.arange(0, BLOCK_SIZE // 4))
    noise = tl.interleave(tl.interleave(first, second), tl.interleave(third, fourth)).to(tl.int32, bitcast=True)
    if (block + 1) * BLOCK_SIZE <= element_count:  # with no mask, the loads are vectorized for any `element_count`
        _update_block(weights, gradients, means, squares, offsets, None, noise, scalars)
    else:
        _update_block(weights, gradients, means, squares, offsets, offsets < element_count, noise, scalars)


def launch_update(tensors: Sequence[Tensor], scalars: Sequence[float], seed: int) -> None:
    """Run the kernel. The arguments are those of either plain update in `stochastic_rounding`."""
    weights, gradients, *moments = (tensor.view(-1).view(torch.int16) for tensor in tensors)
    grid = (triton.cdiv(len(weights), _BLOCK_SIZE),)
    with torch.cuda.device_of(weights):
        update_elements[grid](
            weights, gradients, *(moments or (None, None)), len(weights), seed, tuple(map(float, scalars)), _BLOCK_SIZE
        )
    torch.autograd.graph.increment_version([tensors[0], *tensors[2:]])

"""An fp32 stream stored as two 16-bit planes, of which the upper is its value rounded to bf16.

Attention and the MLP read the upper plane directly, without a cast, and the representation is lossless.
"""

from typing import NamedTuple

import torch
from torch import Tensor

QUIET_NAN = 0x7FC00000  # rounding the bits of some other NaNs would carry into the sign, and give a zero


class Planes(NamedTuple):
    value: Tensor  # [tokens, width]: the upper plane, or the full stream if `remainder` is None
    remainder: Tensor | None = None  # int16

    def slice_tokens(self, slice_tokens: slice) -> "Planes":
        return Planes(self.value[slice_tokens], None if self.remainder is None else self.remainder[slice_tokens])

    def list_tensors(self) -> list[Tensor]:
        return [plane for plane in self if plane is not None]


def join_planes(value: Tensor, remainder: Tensor | None) -> Tensor:
    """Return the fp32 tensor that the planes represent, or `value` itself if `remainder` is None."""
    if remainder is None:
        return value
    return ((value.view(torch.int16).int() << 16) + remainder).view(torch.float32)


def store_planes(value: Tensor, remainder: Tensor | None, exact: Tensor) -> None:
    """Write `exact` to the planes in place."""
    if remainder is None:
        value.copy_(exact)
        return
    bits = torch.where(exact.isnan(), QUIET_NAN, exact.view(torch.int32))
    value.copy_(((bits + 0x8000) >> 16).short().view(torch.bfloat16))
    remainder.copy_(bits.short())

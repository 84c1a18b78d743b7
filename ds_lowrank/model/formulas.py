"""The pointwise operations between a layer's matmuls, as pure functions of tensors.

Each takes [..., width] values with any leading dimensions. They are called through a `Fuse`, which may run one as a
single compiled kernel.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

BETA_MARGIN = 1e-6

Fuse = Callable[..., Any]  # fuse(function, *arguments) returns function(*arguments)


def call_unfused(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def get_accum_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype for sums across layers or tiles: `dtype`, promoted to at least fp32."""
    return torch.promote_types(dtype, torch.float32)


def apply_rms_norm(values: Tensor, weight: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
    """Normalize `values` and cast to `dtype`; without `weight`, only cast. A [head_dim] `weight` applies per head."""
    if weight is None:
        return values.to(dtype)
    groups = values.unflatten(-1, (-1, len(weight))) if len(weight) < values.shape[-1] else values
    groups = groups.to(torch.promote_types(values.dtype, dtype))
    return F.rms_norm(groups, weight.shape, weight.to(groups.dtype), eps).view(values.shape).to(dtype)


def apply_rope(values: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tensor:
    """`values` is [..., heads · head_dim]. `cos` and `sin` are [..., head_dim], the first half of `sin` negated."""
    half = cos.shape[-1] // 2
    pairs = values.to(dtype).unflatten(-1, (-1, 2, half))
    cos, sin = cos.unflatten(-1, (1, 2, half)), sin.unflatten(-1, (1, 2, half))
    return torch.addcmul(pairs * cos, pairs.flip(-2), sin).flatten(-3)


def apply_swiglu(gate: Tensor, up: Tensor, silu: bool, dtype: torch.dtype) -> Tensor:
    gate, up = gate.to(dtype), up.to(dtype)
    return (F.silu(gate) if silu else gate) * up


def add_beta_margin(beta: Tensor) -> Tensor:
    """Return the factor c: `beta` moved `BETA_MARGIN` away from 0, with a gradient of 1 everywhere."""
    beta = beta.to(get_accum_dtype(beta.dtype))
    return beta + torch.where(beta < 0, beta.new_full((), -BETA_MARGIN), BETA_MARGIN)


def apply_recurrence(previous: Tensor, update: Tensor, factor: Tensor) -> Tensor:
    """Return CR-Net's Y_l = c_l·Y_(l−1) + Z_l·B_l, as `factor`·`previous` + `update`, in the dtype of `previous`."""
    return torch.addcmul(update.to(previous.dtype), previous, factor.to(previous.dtype))

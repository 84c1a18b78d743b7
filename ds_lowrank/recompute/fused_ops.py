"""The pointwise operations between two matmuls in mode `lowrank`. Each function compiles to one kernel.

They are composed of the model's formulas, and autograd derives their gradients. Tensors are [tokens, width].
In backward, `grad_stream` is a stream's gradient G, and `next_factor` [1] is c_(l+1). Both are None for CoLA.
"""

import torch
from torch import Tensor

from ds_lowrank.model.formulas import apply_rms_norm, apply_rope, apply_swiglu
from ds_lowrank.recompute.fusion import compute_vjp
from ds_lowrank.recompute.stream_passes import compute_row_dots


def accumulate_stream_gradient(
    grad_local: Tensor, grad_stream: Tensor | None, next_factor: Tensor | None, dtype: torch.dtype
) -> Tensor | None:
    """Set G_l = c_(l+1)·G_(l+1) + `grad_local` in place.

    Return the gradient of the projection's output in `dtype`, or None if `grad_stream` already has that dtype.
    """
    if grad_stream is None or next_factor is None:
        return grad_local.to(dtype)
    total = torch.addcmul(grad_local.to(next_factor.dtype), grad_stream.to(next_factor.dtype), next_factor)
    grad_stream.copy_(total)
    return None if grad_stream.dtype == dtype else total.to(dtype)


def _compute_norm_vjp(
    values: Tensor, weight: Tensor | None, eps: float, grad_output: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the output of `apply_rms_norm`, and the gradients of `values` and `weight`."""
    if weight is None:
        return values.to(dtype), grad_output, None
    output, (grad_values, grad_weight) = compute_vjp(apply_rms_norm, (values, weight, eps, dtype), (0, 1), grad_output)
    return output, grad_values, grad_weight


def prepare_heads(
    values: Tensor, weight: Tensor | None, eps: float, cos: Tensor, sin: Tensor, dtype: torch.dtype
) -> Tensor:
    """Apply the QK norm, if `weight` is given, and RoPE to q or k."""
    return apply_rope(apply_rms_norm(values, weight, eps, dtype), cos, sin, dtype)


def add_output(
    residual: Tensor,
    output: Tensor,
    weight: Tensor | None,
    eps: float,
    new_residual: Tensor,
    added_squares: Tensor,
    residual_squares: Tensor,
) -> None:
    """Write `residual` + norm(`output`) to `new_residual`, and the guard's squared norms, each [tokens, 1]."""
    added = apply_rms_norm(output, weight, eps, residual.dtype)
    total = residual + added
    new_residual.copy_(total)
    added_squares.copy_(compute_row_dots(added, added)[:, None])
    residual_squares.copy_(compute_row_dots(total, total)[:, None])


def subtract_output(
    residual: Tensor,
    subtract: Tensor,
    output: Tensor,
    output_weight: Tensor | None,
    input_weight: Tensor | None,
    eps: float,
    grad_residual: Tensor,
    grad_stream: Tensor | None,
    next_factor: Tensor | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Invert `add_output` in place on `residual`, unless `subtract` [1] is false because it was replayed.

    Return the sublayer's normalized input, and the gradients of `output` and `output_weight`.
    """
    added, grad_output, grad_weight = _compute_norm_vjp(output, output_weight, eps, grad_residual, residual.dtype)
    previous_residual = torch.where(subtract, residual - added, residual)
    residual.copy_(previous_residual)
    inputs = apply_rms_norm(previous_residual, input_weight, eps, dtype)
    return inputs, accumulate_stream_gradient(grad_output, grad_stream, next_factor, dtype), grad_weight


def compute_swiglu_vjp(
    gate: Tensor,
    up: Tensor,
    silu: bool,
    grad_mixed: Tensor,
    grad_gate_stream: Tensor | None,
    next_gate_factor: Tensor | None,
    grad_up_stream: Tensor | None,
    next_up_factor: Tensor | None,
) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradients of `gate` and `up`, and overwrite `grad_mixed` with the SwiGLU output."""
    dtype = grad_mixed.dtype
    mixed, (grad_gate, grad_up) = compute_vjp(
        apply_swiglu, (gate.to(dtype), up.to(dtype), silu, dtype), (0, 1), grad_mixed
    )
    gradients = (
        accumulate_stream_gradient(grad_gate, grad_gate_stream, next_gate_factor, dtype),
        accumulate_stream_gradient(grad_up, grad_up_stream, next_up_factor, dtype),
    )
    grad_mixed.copy_(mixed)
    return gradients


def compute_heads_vjp(
    values: Tensor,
    weight: Tensor | None,
    eps: float,
    cos: Tensor,
    sin: Tensor,
    grad_heads: Tensor,
    grad_stream: Tensor | None,
    next_factor: Tensor | None,
    dtype: torch.dtype,
) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradients of `values` and `weight` for `prepare_heads`."""
    # A rotation's transpose is the opposite rotation, which needs no value from forward.
    grad_normalized = apply_rope(grad_heads, cos, -sin, grad_heads.dtype)
    _, grad_values, grad_weight = _compute_norm_vjp(values, weight, eps, grad_normalized, grad_heads.dtype)
    return accumulate_stream_gradient(grad_values, grad_stream, next_factor, dtype), grad_weight


def compute_input_vjp(
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    grad_inputs: Tensor,
    grad_residual_out: Tensor,
    grad_residual_in: Tensor | None,
    returns_weight_gradient: bool,
) -> Tensor | None:
    """Write the gradient of the input `residual` to `grad_residual_in` or, if that is None, to `grad_residual_out`.

    Return the gradient of the input norm's `weight`, if requested. The compiler omits it otherwise.
    """
    _, grad_residual, grad_weight = _compute_norm_vjp(residual, weight, eps, grad_inputs, grad_inputs.dtype)
    target = grad_residual_out if grad_residual_in is None else grad_residual_in
    target.copy_(grad_residual_out + grad_residual)
    return grad_weight if returns_weight_gradient else None


def split_unweighted_gradient(gradient: Tensor, a: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of `a` [rank, hidden] and of the input norm's `weight` [hidden].

    `gradient` is that of the product a · weight, which is what the inputs give when normalized without `weight`.
    """
    wide_gradient = gradient.float()
    return (wide_gradient * weight).to(gradient.dtype), (wide_gradient * a).sum(0)

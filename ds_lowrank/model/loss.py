"""The output head and its loss, computed in tiles of tokens so that the full logits are never materialized."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .formulas import Fuse, call_unfused, get_accum_dtype

IGNORE_INDEX = -100
_TILE_LOGITS = 1 << 24
_FUSED_TILE_LOGITS = 1 << 27
_MIN_TILE_TOKENS = 256  # smaller matmuls underutilize the device
_MAX_BF16_TERMS = 4  # up to this many terms, a bf16 sum's rounding is negligible beside that of its terms


def split_into_tiles(count: int, max_size: int, multiple: int = 1) -> list[slice]:
    """Split `count` tokens into the fewest near-equal slices of at most `max_size`, at multiples of `multiple`."""
    unit_count = count // multiple
    tile_count = max(1, -(-unit_count // max(1, max_size // multiple)))
    size = max(1, -(-unit_count // tile_count)) * multiple
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def accumulate_matmul(total: Tensor | None, left: Tensor, right: Tensor, term_count: int) -> Tensor:
    """Return `total` + `left` @ `right`, in place if possible, and in fp32 if `term_count` roundings would matter."""
    if total is None:
        return left @ right
    if left.dtype == get_accum_dtype(left.dtype) or (left.dtype == torch.bfloat16 and term_count <= _MAX_BF16_TERMS):
        return total.addmm_(left, right)
    return total.to(get_accum_dtype(left.dtype)).add_(left @ right)


def _get_tile_tokens(token_count: int, vocab_size: int, fused: bool) -> int:
    """Return the tile size. Each tile reads and writes the weight's gradient, so large batches use larger tiles."""
    # Fused, a tile needs no fp32 copy of its logits, and so can be larger.
    fused_size = min(-(-token_count // _MAX_BF16_TERMS), _FUSED_TILE_LOGITS // vocab_size)
    return max(_MIN_TILE_TOKENS, _TILE_LOGITS // vocab_size, fused_size if fused else min(token_count // 16, 2048))


def _compute_tile_loss(
    logits: Tensor, targets: Tensor, is_valid: Tensor, target_logits: Tensor, z_loss: float, needs_grad: bool
) -> Tensor:
    """Return each token's loss, [tokens, 1]. With `needs_grad`, overwrite `logits` with the gradient of the sum.

    The caller gathers `target_logits`, because torch 2.11's compiler would read them after they are overwritten.
    """
    scores = logits.to(get_accum_dtype(logits.dtype))
    max_logit = scores.amax(1, keepdim=True)
    compiling = torch.compiler.is_compiling()
    sum_exp = (scores - max_logit if compiling else scores.sub_(max_logit)).exp_().sum(1, keepdim=True)
    log_sum_exp = sum_exp.log() + max_logit
    weights = is_valid * (1 + 2 * z_loss * log_sum_exp)
    if needs_grad and compiling:  # reusing the exponentials, or a scatter, would make it store them in fp32
        is_target = (torch.arange(scores.shape[1], device=scores.device) == targets) & is_valid
        logits.copy_((scores - log_sum_exp).exp() * weights - is_target.to(scores.dtype))
    elif needs_grad:
        logits.copy_(scores.mul_(weights / sum_exp).scatter_add_(1, targets, -is_valid.to(scores.dtype)))
    return torch.where(is_valid, log_sum_exp - target_logits + z_loss * log_sum_exp.square(), 0)


def _scale_gradient(gradient: Tensor, scale: Tensor) -> None:
    gradient.copy_(gradient.to(scale.dtype).mul_(scale))


class _TiledLoss(torch.autograd.Function):
    """Forward also computes the gradients, unnormalized: dividing before loss scaling would underflow in fp16."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,  # [tokens, width]
        weight: Tensor,
        targets: Tensor,  # [tokens, 1]
        count: Tensor | float,
        z_loss: float,
        grad_enabled: bool,
        fuse: Fuse,
    ) -> Tensor:
        needs_hidden, needs_weight = (grad_enabled and needed for needed in ctx.needs_input_grad[:2])
        matrix = weight.to(hidden.dtype)
        grad_hidden = torch.empty_like(hidden) if needs_hidden else None
        grad_weight = None
        loss_sum = hidden.new_zeros((), dtype=get_accum_dtype(hidden.dtype))
        tiles = split_into_tiles(len(hidden), _get_tile_tokens(len(hidden), len(matrix), fuse is not call_unfused))
        buffer = hidden.new_empty(tiles[0].stop if tiles else 0, len(matrix))
        needs_grad = needs_hidden or needs_weight
        is_valid = targets != IGNORE_INDEX
        targets = torch.where(is_valid, targets, 0)
        for tile in tiles:
            logits = torch.mm(hidden[tile], matrix.T, out=buffer[: tile.stop - tile.start])
            target_logits = logits.gather(1, targets[tile])
            loss_sum += fuse(
                _compute_tile_loss, logits, targets[tile], is_valid[tile], target_logits, z_loss, needs_grad
            ).sum()
            if grad_hidden is not None:
                torch.mm(logits, matrix, out=grad_hidden[tile])
            if needs_weight:
                grad_weight = accumulate_matmul(grad_weight, logits.T, hidden[tile], len(tiles))
        ctx.gradients, ctx.count, ctx.fuse = [grad_hidden, grad_weight], count, fuse
        return loss_sum / count

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.gradients is None:
            raise RuntimeError("A second backward through the same forward is not supported. Run forward again.")
        gradients, ctx.gradients = ctx.gradients, None
        scale = grad_loss / ctx.count
        for gradient in gradients:
            if gradient is not None:
                ctx.fuse(_scale_gradient, gradient, scale)
        return *gradients, None, None, None, None, None


def compute_tiled_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    count: Tensor | float | None = None,
    z_loss: float = 0.0,
    fuse: Fuse = call_unfused,
) -> Tensor:
    """Return the sum of cross-entropy and z-loss, divided by `count` (default: the number of targets not ignored).

    `hidden` is [..., hidden_size], `weight` is [vocab_size, hidden_size], and `targets` [...] are already shifted.
    """
    targets = targets.reshape(-1, 1).to(hidden.device, torch.int64)
    if count is None:
        count = (targets != IGNORE_INDEX).sum()
    # A number stays on the host: copying it to a GPU would wait for all the work queued there.
    count = torch.where(count > 0, count, 1).to(hidden.device) if isinstance(count, Tensor) else float(count) or 1.0
    with torch.autocast(hidden.device.type, enabled=False):
        return _TiledLoss.apply(hidden.flatten(0, -2), weight, targets, count, z_loss, torch.is_grad_enabled(), fuse)


def shift_labels(labels: Tensor) -> Tensor:
    """Return the next-token targets of `labels` [..., seq_len]. The last position is ignored."""
    return F.pad(labels[..., 1:], (0, 1), value=IGNORE_INDEX)


class Head(nn.Linear):
    """Returns the logits or, with `targets`, the loss: ZeRO-3 gathers the weight only during this `forward`."""

    def forward(self, hidden: Tensor, targets: Tensor | None = None, **options: Any) -> Tensor:  # type: ignore[override]
        if targets is None:
            return F.linear(hidden, self.weight.to(hidden.dtype))
        return compute_tiled_loss(hidden, self.weight, targets, **options)

"""Causal attention as batched matmuls, which on a CPU are faster than torch's attention kernel."""

from collections.abc import Callable

import torch
from torch import Tensor

_MAX_SEQ_LEN = 2048  # the probabilities are saved for backward, so memory is quadratic in seq_len
_MAX_FP32_SEQ_LEN = 512  # torch's kernel is faster above this
_MAX_BLOCKS = 8
_MIN_BLOCK_BYTES = 256  # per column of a query block


def select_attention(
    device: str, seq_len: int, dtype: torch.dtype
) -> Callable[[Tensor, Tensor, Tensor], Tensor] | None:
    """Return the blocked implementation where it is the faster one, and otherwise None."""
    max_seq_len = _MAX_SEQ_LEN if dtype.itemsize == 2 else _MAX_FP32_SEQ_LEN
    return compute_blocked_attention if device == "cpu" and seq_len <= max_seq_len else None


def compute_blocked_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attend over [batch, heads, seq_len, head_dim]. Each query block reads only the keys up to its own end."""
    batch_size, head_count, seq_len, head_dim = q.shape
    q, k, v = (values.flatten(0, 1).contiguous() for values in (q, k, v))
    block_size = max(_MIN_BLOCK_BYTES // q.itemsize, -(-seq_len // _MAX_BLOCKS))
    scale = head_dim**-0.5
    blocks, start = [], 0
    for queries in q.split(block_size, 1):
        end = start + queries.shape[1]
        keys = k[:, :end].mT
        bias = q.new_full((end - start, end), -torch.inf).triu_(start + 1)
        if q.itemsize == 2:
            # Scores are rounded to 16 bits. Subtracting each row's maximum first keeps the largest ones accurate.
            bias = bias - torch.baddbmm(bias, queries.detach(), keys.detach(), alpha=scale).amax(-1, keepdim=True)
        probabilities = torch.baddbmm(bias, queries, keys, alpha=scale).softmax(-1)
        blocks.append((probabilities @ v[:, :end]).unflatten(0, (batch_size, head_count)).transpose(1, 2))
        start = end
    return torch.cat(blocks, 1).transpose(1, 2)

"""Causal attention within a sliding window or within each packed document, without a seq_len × seq_len mask.

In 16 bits on a GPU this is one call of variable-length attention. Elsewhere the tokens are split into blocks, and each
block is one call of torch's SDPA. A long document is a block without a mask. Short documents share a block, to limit
the number of calls. With a window, a block is a range of queries. Blocks have no static shape, so `PackedDocuments`
falls back to a dense mask instead.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .config import LowRankConfig
from .formulas import get_accum_dtype
from .varlen_attention import VarlenMask, create_dense_mask, supports_varlen

MAX_SHARED_BLOCK = 512  # the maximum token count of a block that short documents share
_WINDOW_BLOCK = (256, 1024)  # the minimum and maximum query count of a block
_ALIGNMENT = 16  # CUDA's kernel copies a mask whose rows are not aligned

Documents = Sequence[Sequence[int]]  # for each sequence, the lengths of its documents


class PackedDocuments(NamedTuple):
    """A batch's documents with static shapes, so that a CUDA graph can capture the model's call."""

    position_ids: Tensor  # [batch, seq_len], restarting at 0 at each document
    capacity: int  # an upper bound on the batch's document count

    def to(self, device: torch.device) -> "PackedDocuments":
        return self._replace(position_ids=self.position_ids.to(device, non_blocking=True))


def pack_documents(documents: Documents, batch_size: int, seq_len: int) -> PackedDocuments:
    """Convert `documents` to position ids on the CPU, with the exact document count as the capacity."""
    if len(documents) != batch_size or any(sum(sequence) != seq_len or min(sequence) < 1 for sequence in documents):
        raise ValueError(f"document_lengths must hold {batch_size} lists of positive lengths that sum to {seq_len}.")
    sizes = torch.tensor([*chain.from_iterable(documents)], device="cpu")
    token_count = batch_size * seq_len
    starts = (sizes.cumsum(0) - sizes).repeat_interleave(sizes, output_size=token_count)
    return PackedDocuments((torch.arange(token_count, device="cpu") - starts).view(batch_size, seq_len), len(sizes))


def validate_packed_documents(documents: PackedDocuments, batch_size: int, seq_len: int) -> None:
    position_ids, capacity = documents
    if position_ids.shape != (batch_size, seq_len) or capacity < batch_size:
        raise ValueError(
            f"PackedDocuments needs position_ids of shape {(batch_size, seq_len)} and a capacity of {batch_size} "
            f"or more; got {tuple(position_ids.shape)} and {capacity}."
        )
    # The kernel would leave the output of the other tokens uninitialized. This assertion runs on the device.
    starts = position_ids == 0
    message = "PackedDocuments needs position_ids that start each sequence at 0, with at most `capacity` documents."
    torch._assert_async(starts[:, 0].all() & (starts.sum() <= capacity), message)


def supports_packed_documents(config: LowRankConfig, device: torch.device | str, dtype: torch.dtype) -> bool:
    """Whether a graph should capture masked batches. Call it before the capture, since it may run the self-check."""
    device = torch.device(device)
    return config._attn_implementation == "sdpa" and (device.type == "cpu" or uses_varlen(config, device, dtype))


def uses_varlen(config: LowRankConfig, device: torch.device, dtype: torch.dtype) -> bool:
    return not config.fp32_attention and supports_varlen(device, dtype, config.head_dim)


def create_local_masks(
    config: LowRankConfig,
    embeddings: Tensor,
    dtype: torch.dtype,
    documents: Documents | PackedDocuments | None,
    windows: dict[str, int | None],
) -> "dict[str, LocalMask | VarlenMask | None]":
    """Return a mask for each layer type in `windows` (sizes in tokens). None means plain causal attention."""
    (batch_size, seq_len, _), device = embeddings.shape, embeddings.device
    windows = {key: size if size and size < seq_len else None for key, size in windows.items()}
    if (documents is not None or any(windows.values())) and uses_varlen(config, device, dtype):
        if documents is None:
            mask = VarlenMask(torch.arange(seq_len, device=device).expand(batch_size, -1), batch_size)
            return {key: replace(mask, window=size) if size else None for key, size in windows.items()}
        if not isinstance(documents, PackedDocuments):
            documents = pack_documents(documents, batch_size, seq_len).to(device)
        mask = VarlenMask(*documents)
        return {key: replace(mask, window=size) for key, size in windows.items()}
    if isinstance(documents, PackedDocuments):
        return {key: LocalMask(dense=create_dense_mask(documents.position_ids, size)) for key, size in windows.items()}
    dtype = get_accum_dtype(dtype) if config.fp32_attention else dtype
    return {key: create_local_mask(documents, seq_len, size, dtype, device) for key, size in windows.items()}


class AttentionBlock(NamedTuple):
    """Consecutive tokens of one sequence: one long document, or several short ones."""

    length: int
    mask: Tensor | None = None  # a single document has none


def _round_up(count: int) -> int:
    return -(-count // _ALIGNMENT) * _ALIGNMENT


def _create_additive_mask(first: Tensor, last: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """Return [queries, width], in which query i attends to the keys from `first[i]` to `last[i]` inclusive."""
    keys = torch.arange(_round_up(width), device=first.device)
    is_masked = (keys < first[:, None]).logical_or_(keys > last[:, None])
    return torch.zeros_like(is_masked, dtype=dtype).masked_fill_(is_masked, -torch.inf)[:, :width]


def _group_documents(lengths: Sequence[int]) -> list[list[int]]:
    groups: list[list[int]] = []
    remaining = 0
    for length in lengths:
        if length > remaining:
            groups.append([])
            remaining = MAX_SHARED_BLOCK
        groups[-1].append(length)
        remaining -= length
    return groups


def split_documents(boundaries: Tensor) -> Documents | None:
    """Return the document lengths, or None if each sequence is one document.

    `boundaries` is [batch, seq_len − 1], and true where the next token starts a document.
    """
    if not (indices := boundaries.nonzero().tolist()):
        return None
    starts = [[0] for _ in boundaries]
    for sequence, token in indices:
        starts[sequence].append(token + 1)
    seq_len = boundaries.shape[1] + 1
    return [[end - start for start, end in pairwise((*sequence, seq_len))] for sequence in starts]


def create_local_mask(
    documents: Documents | None, seq_len: int, window: int | None, dtype: torch.dtype, device: torch.device
) -> "LocalMask | None":
    """Return the SDPA masks for `documents` and a `window` in tokens. None means plain causal attention."""
    window = window if window and window < seq_len else None
    if documents is None:
        return LocalMask(window, _create_band_mask(window, seq_len, dtype, device)) if window else None

    sequences = [_group_documents(lengths) for lengths in documents]
    first_indices: list[int] = []  # for each token, the index in its block of its document's first token
    token_indices: list[int] = []  # for each token, its index in its block
    for group in chain.from_iterable(sequences):
        start = 0
        for size in group:
            first_indices += [start] * size
            start += size
        token_indices += range(start)
    first, last = torch.tensor([first_indices, token_indices], device="cpu").to(device, non_blocking=True)
    if window:
        first = torch.maximum(first, last - window + 1)
    table = _create_additive_mask(first, last, min(seq_len, MAX_SHARED_BLOCK), dtype)
    if seq_len <= MAX_SHARED_BLOCK:
        return LocalMask(dense=table.view(len(sequences), 1, seq_len, seq_len))

    blocks: list[list[AttentionBlock]] = []
    start = 0
    for sequence in sequences:
        blocks.append([])
        for group in sequence:
            size = sum(group)
            blocks[-1].append(AttentionBlock(size, table[start : start + size, :size] if len(group) > 1 else None))
            start += size
    return LocalMask(window, _create_band_mask(window, seq_len, dtype, device) if window else None, blocks, table=table)


def _create_band_mask(window: int, seq_len: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the mask that all query blocks share, over the keys of the preceding `window` and of the block."""
    block_size = _round_up(min(max(_WINDOW_BLOCK[0], window // 4), _WINDOW_BLOCK[1], seq_len))
    last = torch.arange(block_size, device=device) + _round_up(window)
    return _create_additive_mask(last - window + 1, last, _round_up(window) + block_size, dtype)


@dataclass(frozen=True)
class LocalMask:
    """Documents and a sliding window as masks for SDPA calls. Indexing selects sequences."""

    window: int | None = None
    band: Tensor | None = None
    blocks: list[list[AttentionBlock]] | None = None  # per sequence; None if each sequence is one document
    dense: Tensor | None = None  # [batch, 1, seq_len, seq_len], if each sequence is one block
    table: Tensor | None = None  # the blocks' masks; retained even if unused, so that memory is equal in each step

    def __getitem__(self, batch_slice: slice) -> "LocalMask":
        if self.dense is not None:
            return replace(self, dense=self.dense[batch_slice])
        return self if self.blocks is None else replace(self, blocks=self.blocks[batch_slice])

    def compute_attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """`q`, `k` and `v` are [batch, seq_len, heads, head_dim], as is the result."""
        if self.dense is not None:
            return _call_sdpa(q, k, v, self.dense)
        if self.blocks is None:
            return torch.cat(self._compute_document(q, k, v), 1)
        blocks = [*chain.from_iterable(self.blocks)]
        parts = (y.flatten(0, 1)[None].split([block.length for block in blocks], 1) for y in (q, k, v))
        outputs = []
        for block, block_q, block_k, block_v in zip(blocks, *parts, strict=True):
            if block.mask is None:
                outputs += self._compute_document(block_q, block_k, block_v)
            else:
                outputs.append(_call_sdpa(block_q, block_k, block_v, block.mask))
        return torch.cat(outputs, 1).view(q.shape)

    def _compute_document(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        if self.band is None or q.shape[1] <= (self.window or 0):
            return [_call_sdpa(q, k, v)]
        block_size, width = self.band.shape
        lookback, outputs = width - block_size, []
        for index, queries in enumerate(q.split(block_size, 1)):
            start, count = index * block_size, queries.shape[1]
            key_slice = slice(max(0, start - lookback), start + count)
            mask = self.band[:count, max(0, lookback - start) : lookback + count]
            outputs.append(_call_sdpa(queries, k[:, key_slice], v[:, key_slice], mask))
        return outputs


def _call_sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    q, k, v = (y.transpose(1, 2) for y in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None).transpose(1, 2)

"""The per-batch inputs that all attention layers share: rotary angles, masks and the generation cache."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from transformers import Cache, DynamicCache
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask

from .config import LowRankConfig
from .kinds import FULL, SLIDING
from .local_attention import (
    MAX_SHARED_BLOCK,
    Documents,
    LocalMask,
    PackedDocuments,
    create_local_masks,
    pack_documents,
    split_documents,
    uses_varlen,
    validate_packed_documents,
)
from .rope import compute_angles, is_by_layer_type
from .sdpa_backends import is_cudnn_allowed
from .varlen_attention import VarlenMask

Mask = Tensor | BlockMask | LocalMask | VarlenMask | None  # None is plain causal attention


@dataclass(frozen=True)
class Positions:
    cos: Tensor  # [batch, seq_len, head_dim]
    sin: Tensor  # the same, with its first half negated
    mask: Mask
    sliding_mask: Mask
    cache: Cache | None
    sliding_angles: tuple[Tensor, ...] = ()  # cos and sin of the sliding layers, if their RoPE differs
    options: dict[str, Any] = field(default_factory=dict)  # keywords for transformers' attention function
    allows_cudnn: bool = False  # decided once for the batch, so that recomputation uses the kernel of forward

    @classmethod
    def from_batch(
        cls,
        config: LowRankConfig,
        embeddings: Tensor,
        attention_mask: Tensor | dict[str, Tensor] | None,
        position_ids: Tensor | None,
        cache: Cache | None,
        dtype: torch.dtype,
        documents: Documents | PackedDocuments | None = None,
        options: dict[str, Any] | None = None,
    ) -> "Positions":
        (batch_size, seq_len, _), device = embeddings.shape, embeddings.device
        # A prompt attends only to itself, so its masks ignore the empty cache.
        past = None if cache is not None and type(cache) is DynamicCache and cache.get_seq_length() == 0 else cache
        if documents is not None:
            if attention_mask is not None or position_ids is not None or past is not None:
                raise ValueError("document_lengths cannot be combined with attention_mask, position_ids or a cache.")
            if isinstance(documents, PackedDocuments):
                documents = packed = documents.to(device)
                validate_packed_documents(packed, batch_size, seq_len)
            else:
                packed = pack_documents(documents, batch_size, seq_len).to(device)
                documents = packed if uses_varlen(config, device, dtype) else documents
            position_ids = packed.position_ids
        masks = _create_masks(config, embeddings, attention_mask, position_ids, past, dtype, documents)

        if position_ids is None:
            start = 0 if past is None else past.get_seq_length()
            position_ids = (torch.arange(seq_len, device=device) + start)[None]

        def expand_angles(layer_type: str) -> tuple[Tensor, ...]:
            cos, sin = compute_angles(config, layer_type, position_ids, dtype)
            return cos.expand(batch_size, -1, -1), sin.expand(batch_size, -1, -1)

        cos, sin = expand_angles(FULL)
        sliding_angles = expand_angles(SLIDING) if is_by_layer_type(config.rope_parameters) else ()
        options = {**(options or {}), "position_ids": position_ids}
        allows_cudnn = is_cudnn_allowed(embeddings, cache is not None)
        return cls(cos, sin, masks[FULL], masks.get(SLIDING), cache, sliding_angles, options, allows_cudnn)

    def get_angles(self, sliding: bool) -> tuple[Tensor, ...]:
        """Return (cos, sin) for a sliding-window or a full-attention layer."""
        return self.sliding_angles if sliding and self.sliding_angles else (self.cos, self.sin)

    def slice_tokens(self, token_slice: slice) -> "Positions":
        """Return the positions of `token_slice`, which indexes the flattened batch and covers complete sequences."""
        batch_size, seq_len, _ = self.cos.shape
        batch_slice = slice(token_slice.start // seq_len, token_slice.stop // seq_len)
        if batch_slice.stop - batch_slice.start == batch_size:
            return self
        if self.options.get("cu_seq_lens_q") is not None:
            raise ValueError("cu_seq_lens_q holds offsets into the full batch, so pass the batch as one sequence.")
        return replace(
            self,
            cos=self.cos[batch_slice],
            sin=self.sin[batch_slice],
            mask=_slice_batch(self.mask, batch_slice),
            sliding_mask=_slice_batch(self.sliding_mask, batch_slice),
            sliding_angles=tuple(table[batch_slice] for table in self.sliding_angles),
            options=self.options | {"position_ids": _slice_batch(self.options["position_ids"], batch_slice)},
        )


def _create_masks(
    config: LowRankConfig,
    embeddings: Tensor,
    attention_mask: Tensor | dict[str, Tensor] | None,
    position_ids: Tensor | None,
    past: Cache | None,
    dtype: torch.dtype,
    documents: Documents | PackedDocuments | None,
) -> Mapping[str, Mask]:
    """Return a mask for each layer type: a local one where transformers' mask would be dense or wrong."""
    batch_size, seq_len, _ = embeddings.shape
    windows = {FULL: None} | ({SLIDING: config.sliding_window} if config.sliding_window else {})
    uses_sdpa = config._attn_implementation == "sdpa"
    # Flash attention finds packed documents only at a batch size of 1.
    uses_flash = "flash" in config._attn_implementation and batch_size > 1 and attention_mask is None
    use_local_mask = (uses_sdpa or uses_flash) and past is None
    if use_local_mask and documents is None and (attention_mask is not None or position_ids is not None):
        use_local_mask = _can_infer_documents(attention_mask, batch_size, seq_len)
        if use_local_mask and isinstance(attention_mask, Tensor):
            documents = split_documents(attention_mask.bool().diff())
        elif use_local_mask and position_ids is not None:
            documents = split_documents(position_ids.expand(batch_size, -1).diff() != 1)
    if use_local_mask and (uses_sdpa or documents):
        return create_local_masks(config, embeddings, dtype, documents, windows)

    def create_hf_mask(layer_type: str) -> Mask:
        layer_mask = attention_mask.get(layer_type) if isinstance(attention_mask, dict) else attention_mask
        creator = create_causal_mask if layer_type == FULL else create_sliding_window_causal_mask
        return creator(config, embeddings, layer_mask, past, position_ids=position_ids)

    return {layer_type: create_hf_mask(layer_type) for layer_type in windows}


def _can_infer_documents(attention_mask: Any, batch_size: int, seq_len: int) -> bool:
    """Whether documents can express `attention_mask`. Left or right padding counts as a document."""
    if torch.compiler.is_compiling():
        return False
    if attention_mask is None:
        return True
    is_padding_mask = isinstance(attention_mask, Tensor) and attention_mask.shape == (batch_size, seq_len)
    if not is_padding_mask or seq_len <= MAX_SHARED_BLOCK:
        return False
    is_token = attention_mask.bool()
    span_count = is_token[:, 0] + (is_token[:, 1:] & ~is_token[:, :-1]).sum(1)
    return bool((span_count <= 1).all())


def _slice_batch(mask: Any, batch_slice: slice) -> Any:
    if isinstance(mask, BlockMask):
        return _slice_block_mask(mask, batch_slice)
    return mask if mask is None or (isinstance(mask, Tensor) and len(mask) == 1) else mask[batch_slice]


def _slice_block_mask(mask: BlockMask, batch_slice: slice) -> BlockMask:
    """Select the sequences in `batch_slice`. Indexing a BlockMask would drop its `mask_mod`."""
    offset = mask.kv_indices.new_full((), batch_slice.start)  # an int would become a compile-time constant

    def mask_mod(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return mask.mask_mod(batch + offset, head, query, key)

    tables = (mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices)
    blocks: list[Any] = [_slice_batch(table, batch_slice) for table in tables]
    return BlockMask.from_kv_blocks(
        *blocks, BLOCK_SIZE=mask.BLOCK_SIZE, mask_mod=mask_mod, seq_lengths=mask.seq_lengths
    )  # type: ignore[misc]

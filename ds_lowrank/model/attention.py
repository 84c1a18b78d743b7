"""The attention sublayer."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import eager_attention_forward

from .config import LowRankConfig
from .context import Context
from .formulas import apply_rope, get_accum_dtype
from .kinds import SLIDING
from .local_attention import LocalMask
from .norms import RMSNorm
from .projections import Projection
from .sdpa_backends import disable_cudnn
from .varlen_attention import VarlenMask


class Dispatch(nn.Module):
    """Calls the configured attention implementation. vLLM searches the source of `forward` for this call."""

    def __init__(self, config: LowRankConfig, layer_index: int) -> None:
        super().__init__()
        # transformers' attention functions read these attributes by name.
        self.config, self.layer_idx, self.head_dim = config, layer_index, config.head_dim
        self.is_causal = True
        self.scaling = config.head_dim**-0.5
        self.num_key_value_groups = config.num_attention_heads // (config.num_key_value_heads or 1)
        sliding = config.sliding_window and config.layer_types[layer_index] == SLIDING
        self.sliding_window = config.sliding_window if sliding else None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        """`q`, `k` and `v` are [batch, heads, seq_len, head_dim]. Return [batch, seq_len, heads, head_dim]."""
        name = self.config._attn_implementation
        attention_weights = options.pop("attention_weights", None)
        if "flash" in name and q.dtype.itemsize > 2:
            raise ValueError(f"{name} needs 16 bits, not {q.dtype}: use bf16 or autocast, without fp32_attention.")
        if isinstance(mask, Tensor) and mask.is_floating_point():
            mask = mask.to(q.dtype)
        function = ALL_ATTENTION_FUNCTIONS.get_interface(name, eager_attention_forward)
        output, weights = function(
            self, q, k, v, mask, dropout=0.0, scaling=self.scaling, sliding_window=self.sliding_window, **options
        )
        if attention_weights is not None:
            attention_weights.append(weights)
        return output


class Attention(nn.Module):
    """Causal self-attention with RoPE, optional QK-norm and an optional sliding window."""

    def __init__(self, config: LowRankConfig, layer_index: int) -> None:
        super().__init__()
        self.config, self.layer_idx, self.head_dim = config, layer_index, config.head_dim
        self.fp32_attention = bool(config.fp32_attention)
        self.dispatch = Dispatch(config, layer_index)
        self.sliding = self.dispatch.sliding_window is not None
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (Projection(config, layer_index, site) for site in "qkvo")
        self.q_norm: RMSNorm | None = None
        self.k_norm: RMSNorm | None = None
        if qk_norm := config.architecture.qk_norm:
            self.q_norm = RMSNorm(self.head_dim if qk_norm == "each head" else self.q_proj.out_features, config)
            self.k_norm = RMSNorm(self.head_dim if qk_norm == "each head" else self.k_proj.out_features, config)

    def get_projections(self) -> tuple[Projection, ...]:
        return self.q_proj, self.k_proj, self.v_proj, self.o_proj

    def get_attention_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return get_accum_dtype(dtype) if self.fp32_attention else dtype

    def forward(self, inputs: Tensor, previous: Sequence[Tensor | None], context: Context) -> tuple[Tensor, ...]:
        """Return the outputs of q, k, v and o. `previous` holds those of the previous layer, or None for each."""
        fuse, positions, dtype = context.fuse, context.positions, self.get_attention_dtype(context.dtype)
        outputs = [project(inputs, y, fuse) for project, y in zip(self.get_projections()[:-1], previous, strict=False)]
        q, k, v = outputs
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q, dtype, fuse), self.k_norm(k, dtype, fuse)
        q = fuse(apply_rope, q, *positions.get_angles(self.sliding), dtype)
        k = fuse(apply_rope, k, *positions.get_angles(self.sliding), dtype)
        return *outputs, self.o_proj(self.compute_attention(q, k, v.to(dtype), context), previous[-1], fuse)

    def compute_attention(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        """`q` and `k` are after RoPE. All are [batch, seq_len, heads · head_dim] or [tokens, heads · head_dim]."""
        positions, shape = context.positions, q.shape
        batch_size, seq_len, _ = positions.cos.shape
        q, k, v = (y.reshape(batch_size, seq_len, -1, self.head_dim).transpose(1, 2) for y in (q, k, v))
        options = dict(positions.options)  # a paged cache adds entries for this layer
        if positions.cache is not None:
            k, v = positions.cache.update(k, v, self.layer_idx, kwargs=options)
        mask = positions.sliding_mask if self.sliding else positions.mask
        is_causal_sdpa = self.config._attn_implementation == "sdpa" and mask is None and seq_len > 1
        custom_attention = context.causal_attention if is_causal_sdpa and positions.cache is None else None
        group_size = q.shape[1] // k.shape[1]
        is_fp32_sdpa = is_causal_sdpa and q.dtype == torch.float32
        if group_size > 1 and (isinstance(mask, LocalMask) or custom_attention or is_fp32_sdpa):
            # Only the flash kernel supports grouped heads; otherwise CUDA would materialize all attention scores.
            k, v = k.repeat_interleave(group_size, 1), v.repeat_interleave(group_size, 1)
        with nullcontext() if mask is None and positions.allows_cudnn else disable_cudnn(q.device):
            if isinstance(mask, LocalMask | VarlenMask):
                output = mask.compute_attention(*(y.transpose(1, 2) for y in (q, k, v)))
            elif custom_attention:
                output = custom_attention(q, k, v).transpose(1, 2)
            else:
                output = self.dispatch(q, k, v, mask, options)
        return output.reshape(shape).to(context.dtype)

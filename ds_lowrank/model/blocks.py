"""A decoder layer. Each of its two sublayers is  X + output_norm(block(input_norm(X))),  with one of the two norms."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from .attention import Attention
from .config import LowRankConfig
from .context import Context, ForwardPass
from .formulas import apply_swiglu
from .norms import RMSNorm
from .projections import Projection


class MLP(nn.Module):
    """The SwiGLU feed-forward block."""

    def __init__(self, config: LowRankConfig, layer_index: int) -> None:
        super().__init__()
        self.gate_proj = Projection(config, layer_index, "gate")
        self.up_proj = Projection(config, layer_index, "up")
        self.down_proj = Projection(config, layer_index, "down")
        self.outer_silu = config.outer_silu or not config.kind.nonlinear

    def get_projections(self) -> tuple[Projection, ...]:
        return self.gate_proj, self.up_proj, self.down_proj

    def forward(self, inputs: Tensor, previous: Sequence[Tensor | None], context: Context) -> tuple[Tensor, ...]:
        """Return the outputs of gate, up and down. `previous` holds those of the previous layer, or None for each."""
        gate = self.gate_proj(inputs, previous[0], context.fuse)
        up = self.up_proj(inputs, previous[1], context.fuse)
        activations = context.fuse(apply_swiglu, gate, up, self.outer_silu, context.dtype)
        return gate, up, self.down_proj(activations, previous[2], context.fuse)


class Sublayer(NamedTuple):
    """A block with its norm: `input_norm` in a pre-norm family, otherwise `output_norm`."""

    block: Attention | MLP
    input_norm: RMSNorm | None = None
    output_norm: RMSNorm | None = None

    @property
    def eps(self) -> float:
        norm = self.input_norm or self.output_norm
        assert norm is not None
        return norm.eps


class DecoderLayer(GradientCheckpointingLayer):
    """Parameter names are those of transformers' Llama, Olmo2 and Qwen3."""

    def __init__(self, config: LowRankConfig, index: int) -> None:
        super().__init__()
        self.index = index
        self.pre_norm = config.architecture.pre_norm
        self.returns_streams = config.kind.cross_layer and index + 1 < config.num_hidden_layers
        self.self_attn = Attention(config, index)
        self.mlp = MLP(config, index)
        if self.pre_norm:
            self.input_layernorm = RMSNorm(config.hidden_size, config)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config)
        if not self.pre_norm:
            self.post_feedforward_layernorm = RMSNorm(config.hidden_size, config)

    def get_sublayers(self) -> tuple[Sublayer, Sublayer]:
        if self.pre_norm:
            return Sublayer(self.self_attn, self.input_layernorm), Sublayer(self.mlp, self.post_attention_layernorm)
        return (
            Sublayer(self.self_attn, output_norm=self.post_attention_layernorm),
            Sublayer(self.mlp, output_norm=self.post_feedforward_layernorm),
        )

    def get_projections(self) -> tuple[Projection, ...]:
        return *self.self_attn.get_projections(), *self.mlp.get_projections()

    def forward(self, *state: Tensor, forward_pass: ForwardPass) -> tuple[Tensor, ...]:
        # The pass runs inside this call, because ZeRO-3 gathers the layer's parameters only for its duration.
        return forward_pass(self, *state)

    def compute_outputs(self, context: Context, residual: Tensor, *previous: Tensor) -> tuple[Tensor, ...]:
        """Return the new `residual` [batch, seq_len, hidden_size] and, if the next layer adds them, the seven outputs.

        `previous` holds the previous layer's seven projection outputs on CR-Net, and is empty otherwise.
        """
        residual = residual.to(context.residual_dtype)
        remaining = iter(previous)
        streams: list[Tensor] = []
        for block, input_norm, output_norm in self.get_sublayers():
            if input_norm is None:
                inputs = residual.to(context.dtype)
            else:
                inputs = input_norm(residual, context.dtype, context.fuse)
            outputs = block(inputs, [next(remaining, None) for _ in block.get_projections()], context)
            if self.returns_streams:
                streams += [output.to(context.stream_dtype) for output in outputs]
            update = outputs[-1] if output_norm is None else output_norm(outputs[-1], residual.dtype, context.fuse)
            residual = residual + update
            del inputs, outputs, update
        return residual, *streams

"""The state that all layers share in one forward call, and the base classes of recompute modes and ZeRO-3 access."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .formulas import Fuse, call_unfused
from .positions import Positions


@dataclass(frozen=True)
class Context:
    positions: Positions
    dtype: torch.dtype  # of matmuls
    residual_dtype: torch.dtype
    stream_dtype: torch.dtype  # of the projection outputs that CR-Net passes to the next layer
    fuse: Fuse = call_unfused
    # Replaces unmasked causal SDPA, on [batch, heads, seq_len, head_dim].
    causal_attention: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None


class ForwardPass:
    """One forward call through the layers. This base class uses plain autograd."""

    def __init__(self, context: Context) -> None:
        self.context = context

    def __call__(self, layer: Any, *state: Tensor) -> tuple[Tensor, ...]:
        """Run `layer`. `state` is the previous layer's result, whose first element is the residual."""
        return layer.compute_outputs(self.context, *state)


class ShardAccessor:
    """Accesses parameters outside their layer's forward call. An engine that shards them supplies a subclass."""

    def gather_parameters(self, parameters: list[Tensor]) -> list[Tensor]:
        return parameters

    def assign_parameter(self, parameter: Tensor, value: Tensor) -> None:
        parameter.copy_(value)

    def all_reduce_max(self, table: Tensor, parameter: Tensor) -> None:
        """Replace `table` in place by its maximum over the ranks that gather `parameter` together."""

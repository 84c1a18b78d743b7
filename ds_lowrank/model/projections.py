"""One of a layer's seven projections, of any kind."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization

from .config import LowRankConfig
from .formulas import Fuse, add_beta_margin, apply_recurrence, call_unfused


def _add_previous_output(previous: Tensor, update: Tensor, beta: Tensor) -> Tensor:
    return apply_recurrence(previous, update, add_beta_margin(beta))


class Projection(nn.Module):
    """Has `weight` [out, in] at full rank; otherwise `a` [rank, in], `b` [out, rank] and, on CR-Net, `beta` [1]."""

    def __init__(self, config: LowRankConfig, layer_index: int, site: str) -> None:
        super().__init__()
        self.site = site
        self.in_features, self.out_features = config.get_site_shape(site)
        self.rank = config.get_layer_ranks()[layer_index]
        self.nonlinear = config.kind.nonlinear
        self.beta: nn.Parameter | None = None
        if self.rank is None:
            self.weight = nn.Parameter(torch.empty(self.out_features, self.in_features))
            return
        self.a = nn.Parameter(torch.empty(self.rank, self.in_features))
        self.b = nn.Parameter(torch.empty(self.out_features, self.rank))
        if config.kind.cross_layer and layer_index > 0:
            self.beta = nn.Parameter(torch.empty(1), requires_grad=config.learn_beta)

    def init_parameters(self, config: LowRankConfig) -> None:
        if self.rank is None:
            initialization.normal_(self.weight, std=config.initializer_range)
            return
        std = (self.rank * (self.in_features + self.out_features)) ** -0.25
        initialization.normal_(self.a, std=std)
        # A small B makes a CR-Net layer's initial output close to c times the previous layer's.
        initialization.normal_(self.b, std=std if self.beta is None else std * config.b_init_scale)
        if self.beta is not None:
            initialization.constant_(self.beta, config.beta_init)

    def apply_activation(self, z: Tensor) -> Tensor:
        return F.silu(z) if self.nonlinear else z

    def forward(self, inputs: Tensor, previous: Tensor | None = None, fuse: Fuse = call_unfused) -> Tensor:
        """Project `inputs` [..., in]. CR-Net adds c times `previous` [..., out], this site's previous-layer output."""
        if self.rank is None:
            return F.linear(inputs, self.weight.to(inputs.dtype))
        z = F.linear(inputs, self.a.to(inputs.dtype))
        update = F.linear(self.apply_activation(z), self.b.to(inputs.dtype))
        if self.beta is None:
            return update
        if previous is None:
            raise ValueError("previous is None, but a CR-Net projection needs its site's output in the previous layer.")
        if inputs.shape[-2] == 1 and not (self.training or torch.is_grad_enabled()):
            # Decoding is bound by kernel launches. β's margin costs five, and only the inverse needs it.
            return torch.addcmul(update, previous, self.beta)
        return fuse(_add_previous_output, previous, update, self.beta)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, rank={self.rank}"

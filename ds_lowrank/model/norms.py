import torch
from torch import Tensor, nn

from .config import LowRankConfig
from .formulas import Fuse, apply_rms_norm, call_unfused


class RMSNorm(nn.Module):
    def __init__(self, width: int, config: LowRankConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.eps: float = config.rms_norm_eps or 0.0

    def forward(self, values: Tensor, dtype: torch.dtype | None = None, fuse: Fuse = call_unfused) -> Tensor:
        return fuse(apply_rms_norm, values, self.weight, self.eps, dtype or values.dtype)

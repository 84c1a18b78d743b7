"""How a ds_config lays out weights, gradients and optimizer state."""

import math
from dataclasses import dataclass

import torch

LEAN_CHUNK = 1 << 22  # elements that the optimizer for bf16 states upcasts to fp32 at once
NORM_CHUNK = 1 << 16  # elements that the gradient norm upcasts at once on a CPU
MUON_CHUNK = 1 << 23  # elements that a rank orthogonalizes at once, or one matrix if that is larger


def get_pinned_bytes(size: float) -> int:
    """Return the bytes allocated for a pinned buffer of `size` bytes: torch rounds up to a power of two."""
    return 1 << (math.ceil(size) - 1).bit_length() if size else 0


@dataclass(frozen=True)
class ZeroConfig:
    """The options of an effective ds_config that determine memory use. Sizes and thresholds are in elements."""

    stage: int
    world_size: int
    device: str
    dtype: torch.dtype  # of the weights that forward uses
    autocast: bool
    lean: bool  # master weights and optimizer state in bf16
    gradient_dtype: torch.dtype
    moments: int  # optimizer states per element
    accumulating: bool
    bucket_size: int
    contiguous: bool
    overlap: bool
    offload_optimizer: bool
    offload_parameters: bool
    prefetch_size: int
    persistence_threshold: int
    reuse_distance: int
    max_live_parameters: int = 10**9  # the limit above which nothing is prefetched
    pin_optimizer: bool = True  # whether offloaded tensors are in pinned memory
    pin_parameters: bool = True
    muon: bool = False  # the matrices inside the layers then have one optimizer state, whatever `moments` is
    muon_dtype: torch.dtype = torch.bfloat16  # of its Newton-Schulz iteration
    graphs: bool = False  # micro-batches are replayed as CUDA graphs, and DeepSpeed gets each step's gradient sums

    @property
    def sums_in_fp32(self) -> bool:
        """Whether ds-lowrank keeps the fp32 gradient sum itself, as it does where each rank accumulates locally."""
        return (self.stage < 2 or self.graphs) and self.gradient_dtype != self.dtype

    @property
    def gradient_dtype_in_zero(self) -> torch.dtype:
        return self.dtype if self.sums_in_fp32 else self.gradient_dtype

    @property
    def uses_autograd_gradients(self) -> bool:
        """Whether stages 1 and 2 use autograd's gradient tensors without a copy, on a single rank with no bucket."""
        upcasts = self.gradient_dtype_in_zero != self.dtype
        return self.world_size == 1 and not (self.contiguous or self.offload_optimizer or upcasts)

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.autocast else self.dtype

    @property
    def precision(self) -> str:
        names = {torch.bfloat16: "bf16-lean" if self.lean else "bf16", torch.float16: "fp16"}
        return names.get(self.dtype, "autocast" if self.autocast else "fp32")

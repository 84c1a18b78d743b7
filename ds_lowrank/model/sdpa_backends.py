"""When SDPA may use its cuDNN backend.

On Hopper cuDNN is SDPA's first choice and its fastest, but it builds an execution plan for each new shape, which takes
far longer than the call. Some of its releases also return NaN with an explicit mask.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

_CUDNN_LENGTH_MULTIPLE = 128  # bounds the number of plans under dynamic padding


def is_cudnn_allowed(embeddings: Tensor, has_cache: bool) -> bool:
    """Whether unmasked calls may use cuDNN. It depends on this batch only, so a resumed run uses the same kernels."""
    training = torch.is_grad_enabled() and embeddings.requires_grad
    return training and not has_cache and embeddings.shape[1] % _CUDNN_LENGTH_MULTIPLE == 0


def disable_cudnn(device: torch.device) -> AbstractContextManager[Any]:
    """SDPA selects another backend in this context. Backward uses the backend of its forward call."""
    if not torch.compiler.is_compiling():
        return _clear_cudnn_flag()
    # Dynamo cannot trace the flags' getters.
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(backends) if device.type == "cuda" else nullcontext()


@contextmanager
def _clear_cudnn_flag() -> Iterator[None]:
    has_alternative = cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.math_sdp_enabled()
    # The flag is process-wide. Only the caller that cleared it sets it again, so threads cannot leave it cleared.
    if not (has_alternative and cuda.cudnn_sdp_enabled()):
        yield
        return
    cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(True)

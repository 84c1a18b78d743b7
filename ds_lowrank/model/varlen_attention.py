"""Documents and sliding windows as one call of torch's variable-length flash attention, and that call's self-check.

All shapes are static and no value is read on the host, so a CUDA graph can capture the call.
"""

import logging
from dataclasses import dataclass, field, replace
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .sdpa_backends import disable_cudnn

_CHECK_DOCUMENTS = ((1, 170, 2, 127), (300,))  # shorter and longer than the kernel's blocks
_CHECK_CAPACITY = 8  # which leaves three empty sequences
_CHECK_WINDOWS = (None, 5, 150)  # an off-by-one shows in the short one
_CHECK_TOLERANCE = 4  # in machine epsilons, relative to a tensor's largest value


def create_dense_mask(position_ids: Tensor, window: int | None) -> Tensor:
    """Return [batch, 1, seq_len, seq_len], true where a query attends to a key."""
    document_ids = (position_ids == 0).cumsum(1)
    mask = (document_ids[:, :, None] == document_ids[:, None]).tril()
    return (mask.triu(1 - window) if window else mask)[:, None]


def compute_offsets(position_ids: Tensor, capacity: int) -> Tensor:
    """Return [capacity + 1]: each document's start index in the flattened batch, padded with the token count."""
    document_ids = (position_ids.flatten() == 0).cumsum(0)
    return torch.searchsorted(document_ids, torch.arange(1, capacity + 2, device=position_ids.device), out_int32=True)


@dataclass(frozen=True)
class VarlenMask:
    """Documents and a sliding window as the arguments of `varlen_attn`. Indexing selects sequences."""

    position_ids: Tensor  # [batch, seq_len]
    capacity: int  # an upper bound on the document count
    window: int | None = None
    batch_offset: int = 0  # the index of the first sequence in the full batch
    # Keyed by (batch_offset, batch_size). All tiles and layers of a batch share this cache.
    offsets: dict[tuple[int, int], Tensor] = field(default_factory=dict)

    def __getitem__(self, batch_slice: slice) -> "VarlenMask":
        position_ids = self.position_ids[batch_slice]
        capacity = self.capacity - (len(self.position_ids) - len(position_ids))  # each other sequence has a document
        batch_offset = self.batch_offset + batch_slice.start
        return replace(self, position_ids=position_ids, capacity=capacity, batch_offset=batch_offset)

    def compute_attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """`q`, `k`, `v` and the result are [batch, seq_len, heads, head_dim]. `k` and `v` may have fewer heads."""
        from torch.nn.attention.varlen import varlen_attn  # an export must load under a torch that lacks it

        batch_size, seq_len, heads, _ = q.shape
        if (key := (self.batch_offset, batch_size)) not in self.offsets:
            self.offsets[key] = compute_offsets(self.position_ids, min(self.capacity, batch_size * seq_len))
        offsets = self.offsets[key]
        if (group_size := heads // k.shape[2]) > 1:  # torch 2.11 has no enable_gqa
            k, v = k.repeat_interleave(group_size, 2), v.repeat_interleave(group_size, 2)
        window_size = (self.window - 1 if self.window else -1, 0)  # keys before and after the query's own
        queries, keys, values = (y.flatten(0, 1) for y in (q, k, v))
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # later releases prefer cuDNN, which builds a plan for each shape
            output = varlen_attn(queries, keys, values, offsets, offsets, seq_len, seq_len, window_size=window_size)
        assert isinstance(output, Tensor)
        return output.unflatten(0, (batch_size, seq_len))


def supports_varlen(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """The first call for each combination runs the self-check, which reads the device and so cannot be captured."""
    if torch.compiler.is_compiling() or not has_flash_kernel(device, dtype, head_dim):
        return False
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return check_varlen(device, dtype, head_dim)


def has_flash_kernel(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    if device.type != "cuda" or dtype not in (torch.bfloat16, torch.float16) or head_dim % 8 or head_dim > 256:
        return False
    return torch.backends.cuda.flash_sdp_enabled() and torch.cuda.get_device_capability(device)[0] >= 8


@cache
def check_varlen(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Whether the kernel's output and gradients match SDPA's. Logs a warning if they do not."""
    try:
        # The caller may be in inference mode, under autocast or inside a checkpoint.
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
        ):
            for window in _CHECK_WINDOWS:
                _compare_with_dense_mask(device, dtype, head_dim, window)
    except torch.OutOfMemoryError:
        raise  # not a defect of the kernel, so it must not be cached
    except Exception as error:
        logging.getLogger(__name__).warning(
            f"Variable-length attention failed its self-check on {device} with {dtype} and head_dim {head_dim} "
            f"({type(error).__name__}: {error}). Masked documents and sliding windows use SDPA, which is slower."
        )
        return False
    return True


def _compare_with_dense_mask(device: torch.device, dtype: torch.dtype, head_dim: int, window: int | None) -> None:
    """Raise if the output or a gradient differs from that of SDPA in fp32."""
    sequences = [torch.cat([torch.arange(size, device=device) for size in sequence]) for sequence in _CHECK_DOCUMENTS]
    position_ids, generator = torch.stack(sequences), torch.Generator(device).manual_seed(0)
    *inputs, grad_output = (
        torch.randn(*position_ids.shape, heads, head_dim, generator=generator, device=device, dtype=dtype)
        for heads in (4, 2, 2, 4)
    )
    output = VarlenMask(position_ids, _CHECK_CAPACITY, window).compute_attention(*(y.requires_grad_() for y in inputs))
    actual = output, *torch.autograd.grad(output, inputs, grad_output)

    q, k, v = (y.float().transpose(1, 2) for y in inputs)
    k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
    with disable_cudnn(device):
        output = F.scaled_dot_product_attention(q, k, v, create_dense_mask(position_ids, window)).transpose(1, 2)
    expected = output, *torch.autograd.grad(output, inputs, grad_output.float())

    names = "output", "gradient of q", "gradient of k", "gradient of v"
    for name, result, reference in zip(names, actual, expected, strict=True):
        error = ((result.float() - reference.float()).abs().max() / reference.abs().max()).item()
        if not error <= _CHECK_TOLERANCE * torch.finfo(dtype).eps:  # NaN fails too
            raise ArithmeticError(f"the {name} has a relative error of {error:.2g} with window={window}")

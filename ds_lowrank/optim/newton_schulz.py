"""Orthogonalizes matrices that are sharded across ranks. Each matrix is gathered and processed on one owner rank."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ds_lowrank.settings.zero_config import MUON_CHUNK

# The quintic of torch.optim.Muon. It maps every singular value to approximately 1.
_A, _B, _C = 3.4445, -4.7750, 2.0315
NS_STEPS = 5
_MIN_NORM = 1e-7


class ShardedMatrix(NamedTuple):
    """A matrix whose local shard is in `flat_buffer.grad`, starting at element `offset`."""

    shape: tuple[int, ...]
    spans: tuple[range, ...]  # for each rank, the elements of the flattened matrix that it stores
    flat_buffer: Tensor
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def get_shard(self, rank: int) -> Tensor:
        """Return the local shard as a view of the gradient. `rank` must be this process's rank."""
        assert self.flat_buffer.grad is not None
        return self.flat_buffer.grad.view(-1)[self.offset : self.offset + len(self.spans[rank])]

    def get_sent_span(self, sender: int, owner: int) -> range:
        """Return the elements that rank `sender` sends to rank `owner`: none if `owner` already has the full matrix."""
        return self.spans[sender] if sender == owner or len(self.spans[owner]) < self.size else range(0)


Round = list[list[ShardedMatrix]]  # for each rank, the matrices that it owns


def run_newton_schulz(matrices: Tensor, steps: int) -> Tensor:
    """Return `matrices` [count, rows, columns], with rows <= columns, orthogonalized. The input is overwritten."""
    x = matrices.div_(matrices.norm(dim=(1, 2), keepdim=True).clamp_(min=_MIN_NORM))
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x


def count_newton_schulz_flops(shape: Sequence[int]) -> int:
    """Return the FLOPs of one iteration on a matrix of `shape`."""
    short, long = sorted(shape)
    return 2 * short * short * (2 * long + short)


def get_matmul_dtype(device: torch.device) -> torch.dtype:
    """Return bf16, as torch.optim.Muon uses, or fp32 if `device` only emulates bf16, which is many times slower."""
    if device.type == "cpu":
        is_native = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    else:  # when planning without a GPU, assume one that supports bf16
        is_native = not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if is_native else torch.float32


def assign_matrices_to_ranks(matrices: Iterable[ShardedMatrix], loads: list[int]) -> list[Round]:
    """Split `matrices` into rounds of about MUON_CHUNK elements per rank, balancing the FLOPs within each round.

    `loads` has each rank's FLOPs so far, breaks ties, and is updated in place.
    """
    world_size = len(loads)
    rounds: list[Round] = []
    capacity, round_loads = 0, [0] * world_size
    for matrix in sorted(matrices, key=lambda matrix: -count_newton_schulz_flops(matrix.shape)):
        if matrix.size > capacity and (not rounds or all(round_loads)):
            rounds.append([[] for _ in range(world_size)])
            capacity, round_loads = world_size * MUON_CHUNK, [0] * world_size
        _, _, owner = min(zip(round_loads, loads, range(world_size), strict=True))
        rounds[-1][owner].append(matrix)
        round_loads[owner] += count_newton_schulz_flops(matrix.shape)
        loads[owner] += count_newton_schulz_flops(matrix.shape)
        capacity -= matrix.size
    return rounds


def orthogonalize_shards(by_owner: Round, rank: int, device: torch.device, steps: int) -> None:
    """Replace each local shard by the same shard of the orthogonalized matrix. All ranks must call this function."""
    ranks, local = range(len(by_owner)), by_owner[rank]
    buffers = [torch.empty(matrix.size, dtype=torch.bfloat16, device=device) for matrix in local]

    # Gather each matrix on its owner.
    outgoing = [[m.get_shard(rank) for m in by_owner[owner] if m.get_sent_span(rank, owner)] for owner in ranks]
    incoming = [_slice_spans(buffers, [matrix.get_sent_span(sender, rank) for matrix in local]) for sender in ranks]
    _exchange_tensors(outgoing, incoming, device)
    _orthogonalize_local([buffer.view(matrix.shape) for buffer, matrix in zip(buffers, local, strict=True)], steps)
    # Scatter the results.
    outgoing = [_slice_spans(buffers, [matrix.spans[receiver] for matrix in local]) for receiver in ranks]
    incoming = [[matrix.get_shard(rank) for matrix in by_owner[owner] if matrix.spans[rank]] for owner in ranks]
    _exchange_tensors(outgoing, incoming, device)


def _slice_spans(buffers: list[Tensor], spans: list[range]) -> list[Tensor]:
    return [buffer[span.start : span.stop] for buffer, span in zip(buffers, spans, strict=True) if span]


def _orthogonalize_local(matrices: list[Tensor], steps: int) -> None:
    """Orthogonalize `matrices` in place, batched by shape."""
    by_shape = defaultdict(list)
    for matrix in matrices:
        wide = matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
        by_shape[wide.shape].append(wide)
    for same_shape in by_shape.values():
        dtype = get_matmul_dtype(same_shape[0].device)
        _copy_tensors(same_shape, run_newton_schulz(torch.stack(same_shape).to(dtype), steps).unbind())


def _exchange_tensors(outgoing: list[list[Tensor]], incoming: list[list[Tensor]], device: torch.device) -> None:
    """Sends `outgoing[r]` to rank r and fills `incoming[r]` from it, in one collective and in bf16."""
    if len(outgoing) == 1:
        _copy_tensors(incoming[0], outgoing[0])
        return
    sources, targets = list(chain(*outgoing)), list(chain(*incoming))
    sent_sizes, received_sizes = ([sum(map(len, tensors)) for tensors in side] for side in (outgoing, incoming))
    sent = torch.empty(sum(sent_sizes), dtype=torch.bfloat16, device=device)
    received = sent.new_empty(sum(received_sizes))
    _copy_tensors(sent.split([len(source) for source in sources]), sources)
    dist.all_to_all_single(received, sent, received_sizes, sent_sizes)
    _copy_tensors(targets, received.split([len(target) for target in targets]))


def _copy_tensors(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))

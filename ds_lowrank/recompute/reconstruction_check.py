"""Saves a few tokens of every stream in forward, against which backward measures its reconstruction error."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from ds_lowrank.model.formulas import Fuse
from ds_lowrank.recompute.guard import SQUARED_NORM_FLOOR
from ds_lowrank.recompute.planes import Planes, join_planes

_SAMPLE_COUNT = 4
_MAX_STREAMS = 5  # of one sublayer: the residual, and q, k, v and o


def _sample_tokens(indices: Tensor, *planes: Tensor) -> Tensor:
    """Return [len(indices), total width] in fp32. `planes` alternates each stream's value and remainder."""
    samples = [None if plane is None else plane.index_select(0, indices) for plane in planes]
    return torch.cat(
        [join_planes(samples[index], samples[index + 1]).float() for index in range(0, len(samples), 2)], 1
    )  # type: ignore[arg-type]


def _compute_squares(expected: Tensor, indices: Tensor, *planes: Tensor) -> Tensor:
    return torch.cat((_sample_tokens(indices, *planes) - expected, expected)).square()


class ReconstructionChecker:
    def __init__(self, token_count: int, sublayer_count: int, device: torch.device, fuse: Fuse) -> None:
        # An odd stride, so that the tokens have different positions in their sequences.
        self._token_indices = torch.arange(0, token_count, (token_count // _SAMPLE_COUNT + 1) | 1, device=device)
        self._fuse = fuse
        self._samples: dict[int, Tensor] = {}
        self._membership_matrices: dict[tuple[int, ...], Tensor] = {}
        # For each sublayer and stream, the samples' squared errors and then their squared norms.
        self._table = torch.zeros(
            sublayer_count, 2 * len(self._token_indices), _MAX_STREAMS, device=device, dtype=torch.float32
        )

    def save_samples(self, index: int, streams: Sequence[Planes]) -> None:
        """Save the sampled tokens of `streams` after the forward of sublayer `index`."""
        self._samples[index] = self._fuse(_sample_tokens, self._token_indices, *chain.from_iterable(streams))

    def check_samples(self, index: int, streams: Sequence[Planes]) -> None:
        """Record the errors of the reconstructed `streams` before the backward of sublayer `index`."""
        planes = chain.from_iterable(streams)
        squares = self._fuse(_compute_squares, self._samples.pop(index), self._token_indices, *planes)
        widths = tuple(stream.value.shape[1] for stream in streams)
        torch.mm(squares, self._get_membership_matrix(widths), out=self._table[index])

    def compute_error(self) -> Tensor:
        """Return the largest relative error so far, as a scalar on the device."""
        errors, norms = self._table.chunk(2, 1)
        relative = (errors / (norms + SQUARED_NORM_FLOOR)).sqrt().nan_to_num(torch.inf, torch.inf)
        return torch.where(norms.isfinite(), relative, 0).max()  # an overflow in forward is no reconstruction error

    def _get_membership_matrix(self, widths: tuple[int, ...]) -> Tensor:
        """Return [columns, streams], with 1 where a column belongs to a stream, so that one matmul sums them all."""
        if widths not in self._membership_matrices:
            identity = torch.eye(_MAX_STREAMS, device=self._table.device, dtype=torch.float32)
            blocks = [identity[index].expand(width, -1) for index, width in enumerate(widths)]
            self._membership_matrices[widths] = torch.cat(blocks)
        return self._membership_matrices[widths]

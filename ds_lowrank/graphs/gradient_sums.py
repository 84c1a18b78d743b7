"""The sum of each parameter's gradients over the micro-batches of one optimizer step."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

_ALIGNMENT = 64  # elements, so that vectorized kernels can add to each sum


class GradientSums:
    """With `accumulating`, the sums are views of one buffer of `dtype`, at fixed addresses that a graph can capture.

    Without it there is no buffer: a step's only gradient is its sum, and stays in the memory that backward allocated.
    """

    def __init__(self, parameters: Iterable[Tensor], dtype: torch.dtype, accumulating: bool) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.buffers: dict[Tensor, Tensor] = {}
        self._sums: dict[Tensor, Tensor] = {}
        self._sizes = [-(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT for parameter in self.parameters]
        self._flat_buffer = self.parameters[0].new_zeros(sum(self._sizes) if accumulating else 0, dtype=dtype)
        if accumulating:
            self.buffers = self._split_by_parameter(self._flat_buffer)

    @property
    def is_empty(self) -> bool:
        return not self._sums

    def add_gradient(self, parameter: Tensor, gradient: Tensor) -> None:
        total = self.buffers.get(parameter, self._sums.get(parameter))
        self._sums[parameter] = gradient if total is None else total.add_(gradient)

    def add_replayed_gradients(self, gradients: dict[Tensor, Tensor]) -> None:
        """Record a backward graph's `gradients`: the buffers, to which it has already added, or its static tensors."""
        if self.buffers or self.is_empty:
            self._sums.update(gradients)
            return
        for parameter, gradient in gradients.items():
            self.add_gradient(parameter, gradient)

    def pop_sums(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each parameter with its sum, in the parameter's dtype. The sums are valid until `clear_sums`."""
        sums, self._sums = self._sums, {}
        dtype = self.parameters[0].dtype
        needs_downcast = self.buffers and self._flat_buffer.dtype != dtype
        # Downcast in place: in this order, each sum overwrites only itself and those before it.
        targets = (
            self._split_by_parameter(self._flat_buffer.view(dtype)[: sum(self._sizes)]) if needs_downcast else None
        )
        for parameter in self.parameters:
            if (total := sums.pop(parameter, None)) is not None:
                yield parameter, total.detach() if targets is None else targets[parameter].copy_(total.to(dtype))

    def clear_sums(self) -> None:
        self._sums = {}
        self._flat_buffer.zero_()

    def _split_by_parameter(self, flat_buffer: Tensor) -> dict[Tensor, Tensor]:
        return {
            parameter: part[: parameter.numel()].view(parameter.shape)
            for parameter, part in zip(self.parameters, flat_buffer.split(self._sizes), strict=True)
        }

"""Storage of the low-rank activations Z between forward and backward."""

import torch
from torch import Tensor


class ActivationStore:
    """Leaves Z on the device. A sublayer's `z_buffers` are two [tokens, width] tensors."""

    def save_activations(self, z_buffers: list[Tensor]) -> list[Tensor]:
        """Return the tensors to save on the tape, which the other methods take as `saved`."""
        return z_buffers

    def prefetch_activations(self, saved: list[Tensor]) -> None:
        """Start loading `saved`, which backward takes next."""

    def take_activations(self, saved: list[Tensor]) -> list[Tensor]:
        """Return `saved` on the device."""
        return saved

    def load_tile(self, saved: Tensor) -> Tensor:
        """Return a token slice of one saved buffer on the device, for a replay."""
        return saved


class HostActivationStore(ActivationStore):
    """Offloads Z to pinned host memory. Copies run on a side stream, one sublayer ahead of their use."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._offloading: list[Tensor] = []
        self._prefetched: tuple[list[Tensor], list[Tensor]] | None = None

    def save_activations(self, z_buffers: list[Tensor]) -> list[Tensor]:
        self._wait_for_copies()
        # This reference stops the allocator from reusing the sources before the copy has finished.
        self._offloading = z_buffers
        return self._copy_async(z_buffers, [self.allocate_host_buffer(z) for z in z_buffers])

    def prefetch_activations(self, saved: list[Tensor]) -> None:
        self._wait_for_copies()
        self._prefetched = saved, self._copy_async(saved, [torch.empty_like(z, device=self._device) for z in saved])

    def take_activations(self, saved: list[Tensor]) -> list[Tensor]:
        if self._prefetched is None or self._prefetched[0] is not saved:
            self.prefetch_activations(saved)
        self._wait_for_copies()
        assert self._prefetched
        _, z_buffers = self._prefetched
        self._prefetched = None
        return z_buffers

    def load_tile(self, saved: Tensor) -> Tensor:
        if self._offloading:
            self._wait_for_copies()
        return saved.to(self._device, non_blocking=True, copy=True)

    def allocate_host_buffer(self, z: Tensor) -> Tensor:
        return torch.empty_like(z, device="cpu", pin_memory=self._copy_stream is not None)

    def _copy_async(self, sources: list[Tensor], targets: list[Tensor]) -> list[Tensor]:
        if self._copy_stream is None:
            return [target.copy_(source) for source, target in zip(sources, targets, strict=True)]
        self._copy_stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._copy_stream):
            return [target.copy_(source, non_blocking=True) for source, target in zip(sources, targets, strict=True)]

    def _wait_for_copies(self) -> None:
        if self._copy_stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._copy_stream)
        self._offloading = []

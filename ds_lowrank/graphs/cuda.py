"""Capture of CUDA graphs that share one memory pool."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch


class PoolUsage(NamedTuple):
    reserved_bytes: int = 0
    allocated_bytes: int = 0  # the part that live tensors occupy, and that the allocator's statistics count


class CudaRecorder:
    """Captures graphs on `device` into one private memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    @contextmanager
    def use_capture_stream(self) -> Iterator[None]:
        """Switch streams. Memory is cached by stream, so the caches are released before and after."""
        self._release_caches()
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            self._release_caches()

    def _release_caches(self) -> None:
        torch.cuda.synchronize(self._device)
        # A capture then allocates cuBLAS's workspace in its own pool. torch frees any other when some graph is deleted.
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()

    def capture_graph(self, function: Callable[[], None]) -> Callable[[], None]:
        """Record the kernels of `function` without running them. Return the function that replays them."""
        graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # a finalizer that frees a CUDA object would invalidate the capture
        try:
            with self.use_capture_stream():
                self._record_graph(graph, function)
        finally:
            if was_collecting:
                gc.enable()
        return graph.replay

    def _record_graph(self, graph: torch.cuda.CUDAGraph, function: Callable[[], None]) -> None:
        # In the default mode, NCCL's watchdog thread invalidates the capture.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            function()
        except BaseException:
            self._abort_capture(graph)
            raise
        graph.capture_end()

    def _abort_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # After an invalidated capture, torch leaves the allocator and the random generator in capture mode.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
                torch._C._cuda_releasePool(self._device.index, self._pool)
            with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=self._stream, capture_error_mode="thread_local"):
                torch.zeros(1, device=self._device)

    def measure_pool(self) -> PoolUsage:
        """Return the pool's size, and reset the allocator's peak, which would count the warm-up as well as the pool."""
        segments = [segment for segment in torch.cuda.memory_snapshot() if segment["segment_pool_id"] == self._pool]
        torch.cuda.reset_peak_memory_stats(self._device)
        return PoolUsage(*(sum(segment[key] for segment in segments) for key in ("total_size", "allocated_size")))

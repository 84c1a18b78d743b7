"""Measures each optimizer step's memory with the allocation log, the CUDA allocator, NVML and the OS."""

from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor, nn

from ds_lowrank.training.allocation_log import AllocationLog, AllocationPeaks, count_reachable_bytes


class Measurement(NamedTuple):
    bytes: int | None
    step: int  # the step at which it was measured


class MemoryMonitor:
    """Measures the steps of `owner`, an engine or a model, which must reference all tensors that outlive a step."""

    def __init__(self, owner: object, first_layer: nn.Module, device: torch.device) -> None:
        self._owner, self._first_layer, self._device = owner, first_layer, device
        self._nvml, self._process = NvmlMonitor(device), psutil.Process()
        self._log: AllocationLog | None = None
        self._peaks: AllocationPeaks | None = None
        self._marked = False
        self._logged = dict.fromkeys(("peak_bytes", "activation_bytes"), Measurement(None, 0))

    def start_step(self, log_allocations: bool) -> None:
        """Start measuring. Activation bytes, and the peak on a CPU, are updated only with `log_allocations`."""
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
        if log_allocations and AllocationLog.is_available():
            self._initial_bytes = count_reachable_bytes(self._owner) if self._device.type == "cpu" else 0
            self._hook = self._first_layer.register_forward_pre_hook(self._register_input_hook)
            self._log, self._marked = AllocationLog(self._device), False

    def _register_input_hook(self, _layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        def mark_backward_end(_gradient: Tensor) -> None:
            if self._log:
                self._log.mark_backward_end()
                self._marked = True

        if self._marked and self._device.type == "cuda":
            self._close_log()  # the allocator tracks the peak, and one micro-batch suffices for the activations
        elif inputs[0].requires_grad:
            inputs[0].register_hook(mark_backward_end)

    def _close_log(self) -> None:
        if self._log:
            self._peaks, self._log = self._log.close(), None
            self._hook.remove()

    def finish_step(self, step: int) -> dict[str, Measurement]:
        """Stop measuring `step`, and return the latest measurement of each metric."""
        self._close_log()
        peaks, self._peaks = self._peaks, None
        if peaks:
            self._logged = {
                "peak_bytes": Measurement(self._initial_bytes + peaks.growth_bytes, step),
                "activation_bytes": Measurement(peaks.activation_bytes, step),
            }
        current: dict[str, Any] = {
            "reserved_bytes": None,
            "nvml_bytes": self._nvml.get_used_bytes(),
            "rss_bytes": self._process.memory_info().rss,
        }
        if self._device.type == "cuda":
            current["peak_bytes"] = torch.cuda.max_memory_allocated(self._device)
            current["reserved_bytes"] = torch.cuda.max_memory_reserved(self._device)
            graphs = getattr(self._owner, "graphs", None)
            if graphs and (pool := graphs.pool_usage).reserved_bytes:
                # The allocator counts a graph's temporaries as free memory, though nothing else can use it.
                current["peak_bytes"] += pool.reserved_bytes - pool.allocated_bytes
                current["activation_bytes"] = pool.reserved_bytes
        return self._logged | {name: Measurement(value, step) for name, value in current.items()}


class NvmlMonitor:
    """Reads the memory use that nvidia-smi shows for `device`."""

    def __init__(self, device: torch.device) -> None:
        self._handle = _find_handle(device) if device.type == "cuda" else None

    def get_used_bytes(self) -> int | None:
        """Return the GPU's bytes in use by all processes, less the driver's reserve, or None if NVML cannot tell."""
        if self._handle is None:
            return None
        import pynvml

        try:
            return int(pynvml.nvmlDeviceGetMemoryInfo(self._handle, pynvml.nvmlMemory_v2).used)
        except pynvml.NVMLError:
            return None


def _find_handle(device: torch.device) -> Any:
    try:
        import pynvml
    except ImportError:
        return None
    # NVML's indices ignore CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER. The UUID identifies the GPU in both APIs.
    uuid = torch.cuda.get_device_properties(device).uuid
    for prefix in ("MIG", "GPU"):
        try:
            pynvml.nvmlInit()
            return pynvml.nvmlDeviceGetHandleByUUID(f"{prefix}-{uuid}")
        except pynvml.NVMLError:
            continue
    return None

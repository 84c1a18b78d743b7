"""The device memory that a configuration requires, including overheads."""

from ds_lowrank.config.resolve import ResolvedConfig
from ds_lowrank.planning.memory_model import Workload, estimate_min_bytes, predict_memory
from ds_lowrank.settings.zero_config import ZeroConfig

_PREDICTION_ERROR = 0.05
# Not measured on a GPU: the allocator's fragmentation, the CUDA context with its libraries, and NCCL's buffers.
_FRAGMENTATION, CONTEXT_BYTES, _NCCL_BYTES = 0.05, 1 << 30, 1 << 29
_MAX_MICRO_BATCH = 4096


def add_memory_overhead(peak_bytes: int, zero_config: ZeroConfig) -> int:
    """Return the device memory required for a predicted `peak_bytes` of tensors."""
    if zero_config.device == "cpu":
        return round(peak_bytes * (1 + _PREDICTION_ERROR))
    nccl_bytes = _NCCL_BYTES if zero_config.world_size > 1 else 0
    return round(peak_bytes * (1 + _PREDICTION_ERROR + _FRAGMENTATION)) + CONTEXT_BYTES + nccl_bytes


def estimate_required_bytes(resolved_config: ResolvedConfig) -> int:
    workload = Workload.from_config(resolved_config)
    return add_memory_overhead(predict_memory(workload).peak_bytes, workload.zero_config)


def is_within_budget(resolved_config: ResolvedConfig, budget: int) -> bool:
    """Return whether the required memory is at most `budget` bytes. The cheaper lower bound is tested first."""
    workload = Workload.from_config(resolved_config)
    min_bytes = add_memory_overhead(estimate_min_bytes(workload), workload.zero_config)
    return min_bytes <= budget and estimate_required_bytes(resolved_config) <= budget


def list_micro_batch_sizes(global_batch: int, world_size: int) -> list[int]:
    """Return the micro-batch sizes that divide a rank's part of `global_batch`, in ascending order."""
    local_batch = global_batch // world_size
    return [size for size in range(1, min(local_batch, _MAX_MICRO_BATCH) + 1) if local_batch % size == 0]

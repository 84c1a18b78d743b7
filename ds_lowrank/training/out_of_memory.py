"""Converts an out-of-memory error into a message that lists remedies."""

from collections.abc import Iterator
from contextlib import contextmanager

from ds_lowrank.config.resolve import ResolvedConfig
from ds_lowrank.errors import RunError, is_out_of_memory
from ds_lowrank.planning.memory_model import Workload, predict_memory
from ds_lowrank.reporting.formatting import format_bytes


@contextmanager
def handle_out_of_memory(resolved_config: ResolvedConfig) -> Iterator[None]:
    """Re-raise an out-of-memory error as a RunError with the predicted peak of `resolved_config` and remedies."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(repr(error)):
            raise
        prediction = predict_memory(Workload.from_config(resolved_config))
        largest = max(prediction.items, key=prediction.items.__getitem__)
        zero_config = resolved_config.zero_config
        has_small_state = zero_config.offload_optimizer or zero_config.lean
        remedies = {
            f"lower --micro-batch, with --global-batch {resolved_config.global_batch}": resolved_config.micro_batch > 1,
            "drop --recompute": resolved_config.recompute.mode == "none",
            "use --checkpoints 0": resolved_config.checkpoints > 0,
            "raise --zero-stage": zero_config.world_size > 1 and zero_config.stage < 3,
            "use --deepspeed_config zero2-offload or zero3-lean": not has_small_state,
            "shorten --seq-len": True,
        }
        raise RunError(
            f"Out of memory. These settings need {format_bytes(prediction.peak_bytes)} per device, mainly for "
            f"{largest} ({format_bytes(prediction.items[largest])}). Pass --budget SIZE to select settings "
            f"automatically, or {'; or '.join(remedy for remedy, applies in remedies.items() if applies)}."
        ) from error

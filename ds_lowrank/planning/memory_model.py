"""Predicts the itemized peak memory of an optimizer step from shapes, for `plan` and the step metrics."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ds_lowrank.config.resolve import ResolvedConfig
from ds_lowrank.model import LowRankConfig
from ds_lowrank.model.counts import get_parameter_shapes
from ds_lowrank.planning.activation_trace import HOST_ACTIVATIONS, ReplayPlan, trace_activations
from ds_lowrank.planning.ledger import GRADIENTS, LOW_RANK_ACTIVATIONS, Ledger
from ds_lowrank.planning.trace import GRADIENT_READY, NEW_GRADIENTS, Segment
from ds_lowrank.planning.zero_model import Replicated, create_stage_model
from ds_lowrank.recompute import RecomputeConfig
from ds_lowrank.settings.zero_config import ZeroConfig, get_pinned_bytes


class Workload(NamedTuple):
    """Everything that determines a step's memory. `batch_size` is the number of sequences in a micro-batch."""

    model: LowRankConfig
    recompute: RecomputeConfig
    batch_size: int
    seq_len: int
    zero_config: ZeroConfig
    mask_documents: bool = False

    @classmethod
    def from_config(cls, config: ResolvedConfig) -> "Workload":
        seq_len, mask_documents = config.job.seq_len, config.job.mask_documents
        return cls(config.model, config.recompute, config.micro_batch, seq_len, config.zero_config, mask_documents)

    def trace_segments(self, replays: ReplayPlan | None = None) -> list[Segment]:
        model, recompute, batch_size, seq_len, zero_config, masked = self
        dtype, autocast, device = zero_config.dtype, zero_config.autocast, zero_config.device
        return trace_activations(model, recompute, batch_size, seq_len, dtype, autocast, device, replays, masked)


@dataclass(frozen=True)
class Prediction:
    """The peak of one rank, with the phase in which it occurs and its bytes by item. The fields are stored keys."""

    peak_bytes: int
    phase: str
    items: dict[str, int]
    activation_bytes: int
    host_bytes: int  # per rank; 0 on a CPU, where they are part of `peak_bytes`
    host_items: dict[str, int]


def predict_memory(workload: Workload) -> Prediction:
    return simulate_step(workload.trace_segments(), workload.model, workload.zero_config)


def estimate_min_bytes(workload: Workload) -> int:
    """Return a lower bound on the peak, from one trace for all batch sizes: the states plus saved activations."""
    model, recompute, batch_size, seq_len, zero_config, _ = workload
    states = _allocate_states([], model, zero_config)
    recompute = replace(recompute, compile=recompute.should_compile(model, batch_size * seq_len, zero_config.device))
    segments = workload._replace(recompute=recompute, batch_size=1).trace_segments()
    forward = (change for segment in segments[: 1 + model.num_hidden_layers] for change in segment.changes)
    sequence_bytes = sum(size for item, size, _ in forward if item != HOST_ACTIVATIONS)
    if zero_config.autocast:  # the bf16 copies of the weights do not grow with the batch
        sequence_bytes -= 2 * states.total
    return states.device.peak + batch_size * max(0, sequence_bytes)


def simulate_step(segments: list[Segment], model: LowRankConfig, zero_config: ZeroConfig) -> Prediction:
    """Simulate the traced `segments` of a micro-batch, interleaved with the allocations of the ZeRO stage."""
    zero = _allocate_states(segments, model, zero_config)
    device = zero.device
    if zero_config.graphs:
        _reserve_graph_pool(segments, zero_config, device)
        zero.receive_sums()
    else:
        _simulate_micro_batches(segments, zero)
    device.phase = "optimizer step"
    zero.step()
    host = Ledger() if zero.host is device else zero.host
    return Prediction(
        device.peak, device.peak_phase, device.peak_items, device.activation_peak, host.peak, host.peak_items
    )


def _allocate_states(segments: list[Segment], model: LowRankConfig, zero_config: ZeroConfig) -> Replicated:
    device = Ledger()
    host = device if zero_config.device == "cpu" else Ledger()
    zero = create_stage_model(zero_config, get_parameter_shapes(model), device, host)
    zero.allocate_states(segments)
    return zero


def _simulate_micro_batches(segments: list[Segment], zero: Replicated) -> None:
    """Simulate one eager micro-batch, or the first and the last if the step accumulates."""
    zero_config, device, host = zero.config, zero.device, zero.host
    for zero.is_first, zero.is_last in [(True, False), (False, True)] if zero_config.accumulating else [(True, True)]:
        for segment in segments:
            _update_phase(device, segment)
            zero.on_segment_start(segment)
            for item, change, persistent in segment.changes:
                if item == GRADIENT_READY:
                    zero.receive_gradient(change)
                elif item == NEW_GRADIENTS:
                    device.add(GRADIENTS, change, persistent or zero.keeps_gradients)
                elif item == HOST_ACTIVATIONS:
                    buffer_bytes = get_pinned_bytes(abs(change)) if zero_config.device == "cuda" else abs(change)
                    host.add(LOW_RANK_ACTIVATIONS, buffer_bytes if change > 0 else -buffer_bytes, persistent)
                else:
                    device.add(item, change, persistent)
            zero.on_segment_end(segment)
        zero.finish_backward()


def _update_phase(ledger: Ledger, segment: Segment) -> None:
    ledger.phase = "loss" if segment.module == "head" else segment.phase
    ledger.tracks_activations &= (segment.phase, segment.module) != ("backward", "embedding")


def _reserve_graph_pool(segments: list[Segment], zero_config: ZeroConfig, device: Ledger) -> None:
    """Reserve the graphs' pool for the full step: a micro-batch's peak, with gradients unless the step accumulates."""
    pool = Ledger()
    for segment in segments:
        _update_phase(pool, segment)
        for item, change, persistent in segment.changes:
            if item == GRADIENT_READY:
                pool.add(GRADIENTS, 0 if zero_config.accumulating else change * zero_config.dtype.itemsize)
            elif item == NEW_GRADIENTS:
                pool.add(GRADIENTS, change, persistent or not zero_config.accumulating)
            else:
                pool.add(item, change, persistent)
    device.phase, device.activation_peak, device.tracks_activations = pool.peak_phase, pool.activation_peak, False
    for item, size in pool.peak_items.items():
        device.add(item, size)


class Comparison(NamedTuple):
    """A workload's prediction and those of its baselines. The fields are keys of run.json."""

    ours: Prediction
    checkpoint: Prediction  # the same model under gradient checkpointing
    full_rank: Prediction  # the full-rank model under gradient checkpointing
    unsharded: Prediction  # the workload on one rank, without ZeRO offload

    def get_metrics(self) -> dict[str, int]:
        return {
            "traced_peak_bytes": self.ours.peak_bytes,
            "traced_activation_bytes": self.ours.activation_bytes,
            "checkpoint_peak_bytes": self.checkpoint.peak_bytes,
            "checkpoint_activation_bytes": self.checkpoint.activation_bytes,
            "full_rank_checkpoint_peak_bytes": self.full_rank.peak_bytes,
            "full_rank_checkpoint_activation_bytes": self.full_rank.activation_bytes,
            "unsharded_peak_bytes": self.unsharded.peak_bytes,
        }


def compare_memory(workload: Workload) -> Comparison:
    """Predict `workload` and its baselines, which get the same ds_config, batch, fusions and tiled loss."""
    model, recompute, batch_size, seq_len, zero_config, _ = workload
    compiles = recompute.should_compile(model, batch_size * seq_len, zero_config.device)
    # Baselines keep Y and the residual in the compute precision, as in the papers, which is smaller and faster.
    baseline = RecomputeConfig("checkpoint", carry_fp32=False, compile=compiles)
    unsharded = replace(zero_config, world_size=1, offload_optimizer=False, offload_parameters=False)
    return Comparison(
        predict_memory(workload),
        predict_memory(workload._replace(recompute=baseline)),
        predict_memory(workload._replace(model=model.to_full_rank(), recompute=baseline)),
        predict_memory(workload._replace(zero_config=unsharded)),
    )

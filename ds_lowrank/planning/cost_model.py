"""The FLOPs, bytes and kernel launches of one micro-batch's forward and backward, and their duration."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from ds_lowrank.model import SITES, LowRankConfig
from ds_lowrank.planning.activation_trace import ReplayPlan, select_checkpoint_layers
from ds_lowrank.planning.gpu_specs import DeviceThroughput
from ds_lowrank.planning.kernel_counter import Kernel
from ds_lowrank.planning.memory_model import Workload
from ds_lowrank.planning.trace import Segment
from ds_lowrank.recompute.guard import GRAPH_MARGIN, NormStatistics, get_amplification_limit, make_schedule

# Fitted to steps on an H100 with a Xeon host.
LAUNCH_SECONDS = 20e-6  # for Python and torch to launch one operator
COMPILED_CALL_SECONDS = 75e-6  # extra, for the wrappers of a compiled function or a Triton kernel
LAYER_SECONDS = 3e-3  # extra per layer of an eager micro-batch on a GPU: autograd's nodes and attention's setup
EAGER_EFFICIENCY = 0.87  # the fraction of the memory bandwidth that torch's uncompiled pointwise operators reach
CACHE_SPEEDUP = 2.1  # L2's bandwidth as a multiple of the memory's
# Assumed: the GPU's idle time between two kernels, and while the host checks a replay schedule.
KERNEL_GAP_SECONDS = 1e-6
GRAPH_SECONDS = 1e-3
DEFAULT_BETAS = (0.2, 1.0)
_SUBLAYER_OUTPUT_RATIO = 0.3  # typical norm of a sublayer's output, relative to the residual's


def sample_betas(layer_count: int, betas: tuple[float, float]) -> torch.Tensor:
    """Return seeded β of shape (layer_count - 1, sites), uniform in the range `betas`, for trials and predictions."""
    generator = torch.Generator().manual_seed(0)
    return torch.empty(layer_count - 1, len(SITES)).uniform_(*sorted(betas), generator=generator)


def predict_replays(workload: Workload, betas: tuple[float, float]) -> ReplayPlan | None:
    """Return the guard's replays for β in the range `betas`, assuming equal output norms in all layers."""
    model, dtype = workload.model, workload.zero_config.compute_dtype
    if workload.recompute.mode != "lowrank" or not model.kind.cross_layer:
        return None
    checkpoints = select_checkpoint_layers(model, workload.recompute, dtype)
    statistics, limit = _build_uniform_statistics(model, betas), get_amplification_limit(dtype)
    margin = GRAPH_MARGIN if workload.zero_config.graphs else 1.0
    schedule = make_schedule(statistics, checkpoints, limit, limit_by_logits=False, margin=margin)
    starts = [0, *(2 * layer + 2 for layer in checkpoints)]
    return ReplayPlan(
        tuple((site, first, last) for (site, last), first in schedule.replay_starts.items()),
        tuple((max(start for start in starts if start <= end), end) for end in sorted(schedule.refreshed_sublayers)),
    )


def _build_uniform_statistics(model: LowRankConfig, betas: tuple[float, float]) -> NormStatistics:
    layer_count = model.num_hidden_layers
    factors = np.log(np.abs(sample_betas(layer_count, betas).numpy().T) + 1e-6)
    return NormStatistics(
        outputs=np.zeros((len(SITES), layer_count, layer_count)),
        residuals=np.zeros((2 * layer_count + 1, 2 * layer_count + 1)),
        added=np.full((2 * layer_count, 2 * layer_count + 1), np.log(_SUBLAYER_OUTPUT_RATIO)),
        factors=np.pad(factors, ((0, 0), (1, 0))),
        logits=np.zeros(layer_count),
    )


def collect_kernels(segments: Iterable[Segment]) -> list[Kernel]:
    return [kernel for segment in segments for kernel in segment.kernels]


def trace_kernels(workload: Workload, betas: tuple[float, float] = DEFAULT_BETAS) -> list[Kernel]:
    """Return the kernels of one micro-batch, including the replays for β in the range `betas`."""
    return collect_kernels(workload.trace_segments(predict_replays(workload, betas)))


def estimate_device_seconds(kernels: Sequence[Kernel], throughput: DeviceThroughput) -> float:
    """Sum the kernels' times. A kernel's compute, memory and L2 times overlap on a GPU, and add up on a CPU."""
    combine = max if throughput.overlaps else sum
    total = KERNEL_GAP_SECONDS * sum(kernel.launches for kernel in kernels) if throughput.overlaps else 0.0
    for kernel in kernels:
        compute_seconds = kernel.flops / (throughput.attention if kernel.kind == "attention" else throughput.matmul)
        cache_seconds = kernel.cache_bytes / throughput.memory / CACHE_SPEEDUP
        is_eager_on_gpu = throughput.overlaps and kernel.kind == "pointwise" and not kernel.compiled_calls
        memory_seconds = kernel.bytes / throughput.memory / (EAGER_EFFICIENCY if is_eager_on_gpu else 1)
        total += combine((compute_seconds, memory_seconds, cache_seconds))
    return total


def estimate_seconds(
    kernels: Sequence[Kernel], throughput: DeviceThroughput, extra_host_seconds: float = 0, graphs: bool = False
) -> float:
    """Return the seconds of one micro-batch. A GPU runs while the host launches; `graphs` replace the launches."""
    device_seconds = estimate_device_seconds(kernels, throughput)
    if graphs and throughput.overlaps:
        return device_seconds + GRAPH_SECONDS
    host_seconds = extra_host_seconds + sum(
        LAUNCH_SECONDS * kernel.launches + COMPILED_CALL_SECONDS * kernel.compiled_calls for kernel in kernels
    )
    return max(device_seconds, host_seconds) if throughput.overlaps else device_seconds + host_seconds


def compute_cost_metrics(
    kernels: Sequence[Kernel], token_count: int, throughput: DeviceThroughput, graphs: bool
) -> dict[str, Any]:
    """Return the cost entries of a plan or profile for the `kernels` of `token_count` tokens."""
    return {
        "flops_per_token": round(sum(kernel.flops for kernel in kernels) / token_count),
        "bytes_per_token": round(sum(kernel.bytes for kernel in kernels) / token_count),
        "launches": round(sum(kernel.launches for kernel in kernels)),
        "predicted_tokens_per_second": token_count / estimate_seconds(kernels, throughput, graphs=graphs),
    }

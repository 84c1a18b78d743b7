"""Predicts the duration of an optimizer step: micro-batches from a trace, ZeRO's collectives and update by formula."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ds_lowrank.config.resolve import ResolvedConfig
from ds_lowrank.model import SITES
from ds_lowrank.model.counts import get_parameter_sizes
from ds_lowrank.optim.newton_schulz import NS_STEPS, count_newton_schulz_flops
from ds_lowrank.planning.cost_model import LAUNCH_SECONDS, LAYER_SECONDS, estimate_seconds, trace_kernels
from ds_lowrank.planning.gpu_specs import DeviceThroughput, GpuSpec, get_nominal_throughput
from ds_lowrank.planning.kernel_counter import Kernel
from ds_lowrank.planning.memory_model import Workload

# Assumed, since they depend on the cluster: bytes/s between ranks, and the latency of each collective.
_NETWORK_BANDWIDTH = {"cpu": 1e9, "cuda": 5e10}
_LATENCY = {"cpu": 3e-4, "cuda": 5e-5}
_PCIE_BANDWIDTH = _HOST_BANDWIDTH = 2e10
_LAUNCHES_PER_PARAMETER = (1, 2, 10, 40)  # by ZeRO stage, in its hooks, per micro-batch
_UPDATE_BYTES = 40  # memory traffic of an optimizer step, per parameter


def predict_step_seconds(
    resolved_config: ResolvedConfig, kernels: Sequence[Kernel], throughput: DeviceThroughput
) -> float:
    """Return the seconds of an optimizer step, given the `kernels` of one micro-batch."""
    zero_config, model, accumulation = resolved_config.zero_config, resolved_config.model, resolved_config.accumulation
    stage, world_size, sizes = zero_config.stage, zero_config.world_size, get_parameter_sizes(model)
    parameter_count = sum(sizes.values())
    weight_bytes = parameter_count * zero_config.dtype.itemsize

    skips_buckets = stage < 3 and zero_config.uses_autograd_gradients
    adds_gradients = zero_config.accumulating or (stage > 1 and not skips_buckets)
    sum_bytes = weight_bytes + 2 * parameter_count * zero_config.gradient_dtype.itemsize
    sums = Kernel("pointwise", 0, sum_bytes if adds_gradients else 0, 0)
    hook_launches = len(sizes) * _LAUNCHES_PER_PARAMETER[min(stage, 1) if skips_buckets else stage]
    layer_seconds = LAYER_SECONDS * model.num_hidden_layers if throughput.overlaps else 0
    host_seconds = LAUNCH_SECONDS * hook_launches + layer_seconds
    micro_batch_seconds = estimate_seconds([*kernels, sums], throughput, host_seconds, zero_config.graphs)
    transfer_count = zero_config.offload_optimizer + 2 * zero_config.offload_parameters
    micro_batch_seconds += weight_bytes / world_size / _PCIE_BANDWIDTH * transfer_count

    exchange_count = (2, 3, 2 * accumulation + 1, 3 * accumulation)[stage] if world_size > 1 else 0
    latency = parameter_count / max(zero_config.bucket_size, model.hidden_size**2) * _LATENCY[zero_config.device]
    exchange_seconds = weight_bytes / _NETWORK_BANDWIDTH[zero_config.device] + latency

    # ZeRO also copies the gradients into its flat partition, and the weights back.
    updated = 1.5 * parameter_count / world_size if stage else parameter_count
    update_seconds = _UPDATE_BYTES * updated / (_HOST_BANDWIDTH if zero_config.offload_optimizer else throughput.memory)
    if zero_config.muon:
        update_seconds += _count_newton_schulz_flops(resolved_config) / world_size / throughput.matmul
    return accumulation * micro_batch_seconds + exchange_count * exchange_seconds + update_seconds


def _count_newton_schulz_flops(resolved_config: ResolvedConfig) -> int:
    model, flops = resolved_config.model, 0
    for rank, site in itertools.product(model.get_layer_ranks(), SITES):
        inputs, outputs = model.get_site_shape(site)
        shapes = [(outputs, inputs)] if rank is None else [(rank, inputs), (outputs, rank)]
        flops += sum(map(count_newton_schulz_flops, shapes))
    return resolved_config.config.get("optimizer.params.ns_steps", NS_STEPS) * flops


def estimate_step_seconds(resolved_config: ResolvedConfig, gpu: GpuSpec | None) -> float:
    """Approximate a step's seconds to sort candidates: at nominal throughput, extrapolated from batch sizes 1 and 2."""
    workload = Workload.from_config(resolved_config)
    model, recompute, batch_size, seq_len, zero_config, _ = workload
    tile_tokens = recompute.get_tile_tokens(model, zero_config.device)
    tile_count = math.ceil(batch_size * seq_len / tile_tokens) if recompute.mode == "lowrank" else 1
    one_tile = replace(recompute, compile=resolved_config.compiles, tile_tokens=max(tile_tokens, 2 * seq_len))
    totals = [_sum_by_kind(trace_kernels(workload._replace(recompute=one_tile, batch_size=size))) for size in (1, 2)]

    kernels = []
    for single, double in zip(*totals, strict=True):
        sequence_bytes = max(0, double.bytes - single.bytes)
        total_bytes = batch_size * sequence_bytes + tile_count * (single.bytes - sequence_bytes)
        flops, cache_bytes = single.flops * batch_size, single.cache_bytes * batch_size
        kernels.append(single.scale_by(tile_count)._replace(flops=flops, bytes=total_bytes, cache_bytes=cache_bytes))
    throughput = get_nominal_throughput(zero_config.device, gpu, zero_config.compute_dtype)
    return predict_step_seconds(resolved_config, kernels, throughput)


def _sum_by_kind(kernels: Sequence[Kernel]) -> list[Kernel]:
    by_kind: dict[str, list[Kernel]] = defaultdict(list)
    for kernel in kernels:
        by_kind[kernel.kind].append(kernel)
    return [Kernel(group[0].kind, *np.sum([kernel[1:] for kernel in group], 0)) for _, group in sorted(by_kind.items())]

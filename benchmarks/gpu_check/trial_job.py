"""One variant of one profile, measured by `profile`'s own trial, and optionally its time by kernel."""

import gc
import shlex
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.profiler import ProfilerActivity

from benchmarks.gpu_check.catalog import CONTEXT_BYTES
from benchmarks.gpu_check.protocol import GIB, PASSED, Client, format_flags, run_job
from ds_lowrank.config.resolve import ResolvedConfig
from ds_lowrank.distributed import process_group
from ds_lowrank.inference.evaluate import build_model_inputs
from ds_lowrank.model.counts import get_parameter_sizes
from ds_lowrank.planning.candidates import SearchContext
from ds_lowrank.planning.gpu_specs import get_nominal_throughput
from ds_lowrank.planning.memory_requirements import add_memory_overhead
from ds_lowrank.planning.search import select_gpu_defaults
from ds_lowrank.planning.variants import COMPILED, HF_BASELINES, HF_DEFAULT
from ds_lowrank.settings import TrialArguments
from ds_lowrank.tuning.profile import assemble_profile, resolve_variant, trace_variant
from ds_lowrank.tuning.trial import MEASURED
from ds_lowrank.tuning.trial_worker import Trial, WarningRecorder, build_variant, draw_batch

_PRECOMPILED_LAYER_COUNT = 4
_MAX_BASELINE_FRACTION = 0.8  # of the GPU memory; the remainder is for the other jobs' CUDA contexts


def trace_nominal(
    variant: str, context: SearchContext, config: ResolvedConfig, flags: TrialArguments
) -> dict[str, Any]:
    # Measured throughput would be wrong here, while other jobs use the device.
    throughput = get_nominal_throughput(context.device, context.gpu, config.zero_config.compute_dtype)
    return trace_variant(variant, config, flags.betas, throughput)


def trace_for_reservation(
    variant: str, context: SearchContext, config: ResolvedConfig, flags: TrialArguments
) -> dict[str, Any]:
    """`profile` traces the compiled baseline with a tiled loss, but it holds all the logits."""
    return trace_nominal(HF_DEFAULT if variant == COMPILED else variant, context, config, flags)


def select_baseline_micro_batch(flags: TrialArguments, min_micro_batch: int, compared_models: list[str]) -> int:
    """At least `min_micro_batch` and the default of each compared model, halved until the baseline fits."""
    contexts = [SearchContext.from_flags(flags.with_overrides(model=model)) for model in compared_models]
    configs = [context.resolve_config(select_gpu_defaults(context)) for context in contexts]
    micro_batch = min(max(min_micro_batch, *(config.micro_batch for config in configs)), configs[0].global_batch)
    context = SearchContext.from_flags(flags)
    while context.gpu and micro_batch > 1:
        config = resolve_variant(HF_DEFAULT, context, {"micro_batch": micro_batch})
        peak_bytes = trace_nominal(HF_DEFAULT, context, config, flags)["peak_bytes"]
        if add_memory_overhead(peak_bytes, config.zero_config) <= _MAX_BASELINE_FRACTION * context.gpu.memory_bytes:
            break
        micro_batch //= 2
    return micro_batch


def run_micro_batch(variant: str, config: ResolvedConfig, flags: TrialArguments) -> None:
    model, config = build_variant(variant, config, flags.betas)
    if variant not in HF_BASELINES:
        model.model.recompute = config.recompute
    tokens, separator = draw_batch(np.random.default_rng(0), config, config.micro_batch)
    inputs = build_model_inputs(tokens, process_group.get_device(), separator)
    model(**inputs, use_cache=False, num_items_in_batch=float(tokens.size)).loss.backward()


def precompile_kernels(
    client: Client, variant: str, context: SearchContext, config: ResolvedConfig, flags: TrialArguments
) -> None:
    """Compiles on a few layers with no optimizer, so that many jobs fit the GPU during their slowest stage."""
    layers = f"num_hidden_layers={min(_PRECOMPILED_LAYER_COUNT, config.model.num_hidden_layers)}"
    changes = {"set": (*config.job.set, layers), "micro_batch": config.micro_batch, "compile": config.compiles}
    shallow = resolve_variant(variant, context, changes)
    shallow = replace(shallow, zero_config=replace(shallow.zero_config, stage=0))
    parameter_count = sum(get_parameter_sizes(shallow.model.to_full_rank()).values())
    parameter_bytes = parameter_count * shallow.zero_config.dtype.itemsize
    peak_bytes = trace_for_reservation(variant, context, shallow, flags)["activation_bytes"] + 2 * parameter_bytes
    client.reserve_memory(max(CONTEXT_BYTES, add_memory_overhead(peak_bytes, config.zero_config)))
    run_micro_batch(variant, shallow, flags)
    gc.collect()
    torch.cuda.empty_cache()
    print(f"Precompiled. {torch.cuda.memory_allocated() / GIB:.3f} GiB remain allocated.")
    client.reserve_memory(CONTEXT_BYTES)


def summarize_kernels(profiler: Any, device: str) -> dict[str, Any]:
    """On a CPU the operators take the place of kernels, and nested ones count twice."""
    microseconds: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    # The raw events, because `key_averages` takes seconds to build a tree of them.
    for event in profiler.profiler.kineto_results.events():
        if event.device_type().name.lower() == device and not event.is_user_annotation():
            microseconds[event.name()] += event.duration_ns() // 1000
            calls[event.name()] += 1
    if not calls:
        raise RuntimeError(f"torch.profiler recorded no {device} kernel.")
    kernels = [{"name": name, "ms": total / 1000, "calls": calls[name]} for name, total in microseconds.most_common()]
    return {"kernel_ms": microseconds.total() / 1000, "kernel_count": calls.total(), "kernels": kernels}


def measure_variant(
    client: Client,
    device: str,
    settings: dict[str, Any],
    variant: str,
    kernels_name: str | None = None,
    memory_limit: int | None = None,
    **baseline_bounds: Any,
) -> None:
    warnings = WarningRecorder()
    settings |= {"device": device}
    if baseline_bounds:
        settings["micro_batch"] = select_baseline_micro_batch(TrialArguments.from_values(**settings), **baseline_bounds)
    flags = TrialArguments.from_values(**settings)
    context = SearchContext.from_flags(flags)
    config = resolve_variant(variant, context, select_gpu_defaults(context))
    row = trace_nominal(variant, context, config, flags)
    peak_bytes = (trace_for_reservation(variant, context, config, flags) if variant == COMPILED else row)["peak_bytes"]
    gpu_bytes = max(CONTEXT_BYTES, add_memory_overhead(peak_bytes, config.zero_config))
    if context.gpu and gpu_bytes > context.gpu.memory_bytes:
        client.reserve_memory(gpu_bytes)  # the scheduler skips the job, before it compiles

    process_group.init_distributed()
    if memory_limit and context.gpu:  # the allocator then behaves as on a GPU of that size
        torch.cuda.set_per_process_memory_fraction(min(1.0, (memory_limit - CONTEXT_BYTES) / context.gpu.memory_bytes))
    if variant != HF_DEFAULT:
        precompile_kernels(client, variant, context, config, flags)
    client.reserve_memory(gpu_bytes)
    torch.manual_seed(config.job.seed)
    trial = Trial(variant, config, flags.betas)
    trial.run_warmup()
    with client.run_exclusively(gpu_bytes):
        metrics = trial.measure_steps(flags.timed_steps)
    # NVML's reading would include the other jobs' memory.
    row |= metrics | {"how": MEASURED, "status": MEASURED, "nvml_bytes": None, "warnings": warnings.messages}
    command = shlex.join(["ds-lowrank", "profile", *format_flags(settings)])
    profile = {"command": command, **assemble_profile(context, config, flags.betas, [row])}
    client.send_result(
        {"status": PASSED, "memory_limit": memory_limit, "warnings": row["warnings"], "profile": profile}
    )

    if kernels_name:
        activity = ProfilerActivity.CUDA if device == "cuda" else ProfilerActivity.CPU
        with torch.profiler.profile(activities=[activity]) as profiler, client.run_exclusively(gpu_bytes):
            profiled_seconds = trial.time_step()
        step_seconds = config.global_batch * config.job.seq_len / metrics["tokens_per_second"]
        times = {"step_ms": 1000 * step_seconds, "profiled_step_ms": 1000 * profiled_seconds}
        client.send_result({"name": kernels_name, "status": PASSED, **times, **summarize_kernels(profiler, device)})


if __name__ == "__main__":
    run_job(measure_variant)

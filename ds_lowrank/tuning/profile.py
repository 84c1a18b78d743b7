"""The `profile` subcommand: the memory, throughput and gradient error of each variant."""

import platform
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import psutil
import torch

from ds_lowrank.config.resolve import ResolvedConfig
from ds_lowrank.distributed import process_group
from ds_lowrank.planning.candidates import SearchContext, summarize_config, to_ds_config
from ds_lowrank.planning.cost_model import collect_kernels, compute_cost_metrics, trace_kernels
from ds_lowrank.planning.gpu_specs import DeviceThroughput, describe_throughput, estimate_throughput
from ds_lowrank.planning.memory_model import Workload, predict_memory, simulate_step
from ds_lowrank.planning.memory_requirements import add_memory_overhead
from ds_lowrank.planning.search import select_gpu_defaults
from ds_lowrank.planning.step_time import predict_step_seconds
from ds_lowrank.planning.variants import HF_BASELINES, TILED, UNTRACEABLE, apply_variant, list_modes, select_variants
from ds_lowrank.runs.record import get_library_versions
from ds_lowrank.settings import TrialArguments
from ds_lowrank.tuning.hf_baselines import trace_hf_baseline
from ds_lowrank.tuning.trial import GRADIENTS, MEASURED, run_trial

TRACED = "traced by shapes"
_PROCESS_BYTES = 2 << 30  # Python, its libraries and the allocator's slack, for each rank on a CPU


def describe_hardware() -> str:
    if process_group.get_device_type() == "cuda":
        return f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}"
    import cpuinfo

    return f"{cpuinfo.get_cpu_info().get('brand_raw', platform.machine())}, {torch.get_num_threads()}-core"


def get_available_bytes(world_size: int, device: str) -> int:
    """Return the memory that this machine has for each of `world_size` ranks, or 0 if it has too few GPUs."""
    if device == "cpu":
        return psutil.virtual_memory().available // world_size - _PROCESS_BYTES
    return torch.cuda.get_device_properties(0).total_memory if torch.cuda.device_count() >= world_size else 0


def resolve_variant(variant: str, context: SearchContext, changes: Mapping[str, Any]) -> ResolvedConfig:
    """Resolve `changes` for `variant`. The Hugging Face baselines do not support CUDA graphs."""
    return context.resolve_config({**changes, "cuda_graphs": False} if variant in HF_BASELINES else changes)


def trace_variant(
    variant: str, resolved_config: ResolvedConfig, betas: tuple[float, float], throughput: DeviceThroughput
) -> dict[str, Any]:
    """Return the profile row of `variant` with predicted values only, for β in the range `betas`."""
    resolved_config = apply_variant(variant, resolved_config)
    workload = Workload.from_config(resolved_config)
    model, _, batch_size, seq_len, zero_config, _ = workload
    if variant in HF_BASELINES:
        traced_variant = TILED if variant in UNTRACEABLE else variant
        segments = trace_hf_baseline(traced_variant, model, batch_size, seq_len, zero_config)
        resolved_config = replace(resolved_config, model=model.to_full_rank())
        memory, kernels = simulate_step(segments, resolved_config.model, zero_config), collect_kernels(segments)
    else:
        memory, kernels = predict_memory(workload), trace_kernels(workload, betas)
    costs = compute_cost_metrics(kernels, batch_size * seq_len, throughput, zero_config.graphs)
    costs["predicted_step_seconds"] = predict_step_seconds(resolved_config, kernels, throughput)
    costs["traced"] = asdict(memory)
    row: dict[str, Any] = {"variant": variant, "how": TRACED, "tokens_per_second": None, "gradient_error": None}
    row |= {"peak_bytes": memory.peak_bytes, "activation_bytes": memory.activation_bytes}
    return row | (dict.fromkeys(costs) if variant in UNTRACEABLE else costs)


def profile_variants(
    context: SearchContext,
    flags: TrialArguments,
    requested: tuple[str, ...],
    trace_only: bool,
    log: Callable[[str], None],
) -> dict[str, Any]:
    """Trace the `requested` variants and, unless `trace_only`, measure those that fit. `log` receives progress."""
    batch_settings = select_gpu_defaults(context)
    resolved_config = context.resolve_config(batch_settings)
    for name, alternative in (("budget", "`plan` or `sweep`"), ("recompute", "--variants")):
        if name in flags.model_fields_set:
            log(f"--{name} has no effect on a profile. Use {alternative}.")
    for note in resolved_config.config.notes:
        log(note)
    available_bytes = 0 if trace_only else get_available_bytes(context.world_size, context.device)
    throughput = estimate_throughput(context.device, context.gpu, resolved_config.zero_config.compute_dtype)
    rows = []
    with tempfile.TemporaryDirectory(prefix="ds-lowrank-") as directory:
        for variant in select_variants(resolved_config, requested):
            variant_config = resolve_variant(variant, context, batch_settings)
            row = trace_variant(variant, variant_config, flags.betas, throughput)
            if add_memory_overhead(row["peak_bytes"], variant_config.zero_config) <= available_bytes:
                log(f"Measuring {variant}")
                result = run_trial(variant_config, flags, Path(directory), variant)
                row |= result | {"how": MEASURED if result["status"] == MEASURED else TRACED}
                for warning in result.get("warnings", ()):
                    log(f"{variant}: {warning}")
            elif variant in UNTRACEABLE:
                row |= {"how": "not run", "peak_bytes": None, "activation_bytes": None}
            if row["how"] != "not run" or requested:
                rows.append(row)
        checked_modes = set(list_modes(resolved_config)) - {"none"}
        modes = [row["variant"] for row in rows if row["how"] == MEASURED and row["variant"] in checked_modes]
        if modes:
            log("Checking gradients")
            batch_sizes = dict.fromkeys(("micro_batch", "global_batch"), resolved_config.micro_batch)
            single_rank = replace(context, world_size=1).resolve_config(batch_sizes)
            errors = run_trial(single_rank, flags, Path(directory), GRADIENTS, modes=modes)
            if errors["status"] != MEASURED:
                log(f"The gradient check {errors['status']}: {errors['error']}")
            for row in rows:
                row["gradient_error"] = errors.get(row["variant"])
    return assemble_profile(context, resolved_config, flags.betas, rows)


def assemble_profile(
    context: SearchContext, resolved_config: ResolvedConfig, betas: tuple[float, float], rows: list[Any]
) -> dict[str, Any]:
    measured = any(row["how"] == MEASURED for row in rows)
    return {
        "settings": summarize_config(resolved_config) | {"betas": betas},
        "hardware": describe_hardware() if measured else None,
        "rates": describe_throughput(context.device, context.gpu),
        "versions": get_library_versions(),
        "rows": rows,
        "ds_config": to_ds_config(resolved_config),
    }

"""The `plan` subcommand: the predicted memory and time of a job and its baselines, and the largest model that fits."""

from bisect import bisect_left
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from ds_lowrank.config.resolve import RECOMPUTE_SETTINGS, ResolvedConfig
from ds_lowrank.errors import UserError
from ds_lowrank.model import LowRankConfig
from ds_lowrank.model.counts import get_parameter_sizes
from ds_lowrank.model.presets import PRESETS, get_preset_fields
from ds_lowrank.planning.candidates import SearchContext, summarize_config, to_ds_config
from ds_lowrank.planning.cost_model import compute_cost_metrics, trace_kernels
from ds_lowrank.planning.gpu_specs import describe_throughput, estimate_throughput
from ds_lowrank.planning.memory_model import Workload, compare_memory, predict_memory
from ds_lowrank.planning.memory_requirements import add_memory_overhead, is_within_budget
from ds_lowrank.planning.search import format_no_fit_message, select_config, select_gpu_defaults
from ds_lowrank.planning.step_time import predict_step_seconds
from ds_lowrank.planning.variants import apply_variant
from ds_lowrank.reporting.formatting import compute_savings
from ds_lowrank.settings import JobConfig

_WIDTHS = range(512, 16_385, 256)
_MIN_MEMORY_SETTINGS = {"zero_stage": 3, "micro_batch": 1, "checkpoints": 0}


def plan_job(context: SearchContext) -> dict[str, Any]:
    """Return the result of `plan --json`."""
    budget, notes = context.job.budget, context.resolve_config().config.notes
    if budget:
        planned, remedies = select_config(context, budget)
    else:
        planned, remedies = context.resolve_config(select_gpu_defaults(context)), None
    costs = _predict_costs(planned, context)
    models = {"checkpoint": planned.model, "full_rank_checkpoint": planned.model.to_full_rank()}
    baselines = {name: _resolve_baseline(model, planned, context) for name, model in models.items()}
    return {
        **costs,
        "parameters": sum(get_parameter_sizes(planned.model).values()),
        "how": "traced by shapes",
        "rates": describe_throughput(context.device, context.gpu),
        "steps": planned.job.steps,
        "predicted_run_seconds": planned.job.steps * costs["predicted_step_seconds"],
        "budget_bytes": budget,
        "fits": None if budget is None else not remedies,
        "card": context.gpu and context.gpu._asdict() | {"fits": costs["needed_bytes"] <= context.gpu.memory_bytes},
        "advice": format_no_fit_message(planned, budget, remedies) if budget and remedies else None,
        "baselines": {name: _predict_costs(baseline, context) for name, baseline in baselines.items()},
        "savings": compute_savings(compare_memory(Workload.from_config(planned)).get_metrics()),
        "notes": notes,
        "ds_config": to_ds_config(planned),
    }


def _resolve_baseline(model: LowRankConfig, planned: ResolvedConfig, context: SearchContext) -> ResolvedConfig:
    """Resolve `model` with gradient checkpointing: configured as `planned`, or under a budget by its own search."""
    if context.job.budget is None:
        return replace(apply_variant("checkpoint", planned), model=model)
    explicit, dropped = context.job.get_explicit_values(), RECOMPUTE_SETTINGS - {"compile"}
    settings = {name: value for name, value in explicit.items() if name not in dropped}
    job = JobConfig.from_values(**settings, recompute="checkpoint")
    baseline = replace(context, job=job, fixed_model=model, as_baseline=True)
    return select_config(baseline, context.job.budget, planned.global_batch)[0]


def _predict_costs(resolved_config: ResolvedConfig, context: SearchContext) -> dict[str, Any]:
    workload, zero_config = Workload.from_config(resolved_config), resolved_config.zero_config
    prediction, kernels = predict_memory(workload), trace_kernels(workload)
    throughput = estimate_throughput(context.device, context.gpu, zero_config.compute_dtype)
    return {
        "settings": summarize_config(resolved_config),
        **asdict(prediction),
        "needed_bytes": add_memory_overhead(prediction.peak_bytes, zero_config),
        **compute_cost_metrics(kernels, workload.batch_size * workload.seq_len, throughput, zero_config.graphs),
        "predicted_step_seconds": predict_step_seconds(resolved_config, kernels, throughput),
    }


def list_model_sizes(projection: str, family: str) -> list[tuple[str, tuple[str, ...]]]:
    """Return (preset, --set assignments) by ascending width: the presets, and scaled copies at `_WIDTHS`."""
    presets = {}
    for name in PRESETS:
        fields = get_preset_fields(name)
        if (fields["projection"], fields["family"]) == (projection, family):
            presets[fields["hidden_size"]] = name, fields
    depths = [fields["num_hidden_layers"] for _, fields in presets.values()]
    models = []
    for width in sorted({*presets, *_WIDTHS}):
        preset_width = max(size for size in presets if size <= width)
        name, fields = presets[preset_width]
        growth = width / preset_width
        changes = {
            "hidden_size": width,
            "intermediate_size": round(fields["intermediate_size"] * growth / 64) * 64,
            "num_attention_heads": width // max(64, preset_width // fields["num_attention_heads"]),
            "num_hidden_layers": round(np.interp(width, list(presets), depths, right=depths[-1] * growth)),
            "rank": fields["rank"] and round(fields["rank"] * growth / 32) * 32,
        }
        models.append((name, tuple(f"{key}={value}" for key, value in changes.items() if value and growth > 1)))
    return models


def _has_valid_model(candidate: SearchContext) -> bool:
    """Return whether the user's --set fields, such as num_key_value_heads, are valid at this width."""
    try:
        return candidate.model is not None
    except UserError:
        return False


def find_largest_model(context: SearchContext) -> SearchContext:
    """Return the context of the largest model that fits, with `_MIN_MEMORY_SETTINGS` where the user set none."""
    if (budget := context.job.budget) is None:
        raise UserError("--largest needs --budget, the memory of one device, or a --card.")
    if context.job.model.lower() not in PRESETS:
        raise UserError(f"--largest scales a preset, so --model must name one, not {context.job.model!r}.")
    minimal = {name: value for name, value in _MIN_MEMORY_SETTINGS.items() if getattr(context.job, name) is None}
    minimal["global_batch"] = context.resolve_config().global_batch
    candidates = [
        replace(context, job=context.job.with_overrides(model=name, set=(*changes, *context.job.set)))
        for name, changes in list_model_sizes(context.model.projection, context.model.family)
    ]
    candidates = list(filter(_has_valid_model, candidates)) or [context]
    count = bisect_left(candidates, True, key=lambda other: not is_within_budget(other.resolve_config(minimal), budget))
    return candidates[max(0, count - 1)]

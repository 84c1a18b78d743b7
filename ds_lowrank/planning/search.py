"""Selects the micro-batch size, or all memory settings for a budget, at a fixed global batch size and precision."""

import itertools
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ds_lowrank.config.ds_config import ACCUMULATION_KEY, GLOBAL_BATCH_KEY, MICRO_BATCH_KEY
from ds_lowrank.config.merge import MergedConfig
from ds_lowrank.config.resolve import ResolvedConfig, resolve_config
from ds_lowrank.config.validation import ZERO
from ds_lowrank.distributed import process_group
from ds_lowrank.errors import UserError
from ds_lowrank.model import LowRankConfig
from ds_lowrank.planning.candidates import STAGE_KEY, SearchContext, summarize_config
from ds_lowrank.planning.gpu_specs import GpuSpec
from ds_lowrank.planning.memory_model import Workload, estimate_min_bytes
from ds_lowrank.planning.memory_requirements import (
    CONTEXT_BYTES,
    estimate_required_bytes,
    is_within_budget,
    list_micro_batch_sizes,
)
from ds_lowrank.planning.step_time import estimate_step_seconds
from ds_lowrank.reporting.formatting import format_bytes, format_settings
from ds_lowrank.settings.config_tree import ConfigTree

_MIN_SPEEDUP = 1.01  # a larger micro-batch that gains less than this is not worth its memory


class _Candidate(NamedTuple):
    changes: dict[str, Any]
    resolved_config: ResolvedConfig

    @property
    def offloads(self) -> bool:
        return bool(summarize_config(self.resolved_config)["offload"])


def select_gpu_defaults(context: SearchContext, global_batch: int | None = None) -> dict[str, int]:
    """Return the default ds_config keys for the GPU. A resumed run passes its `global_batch` and keeps its stage."""
    if global_batch is None and context.gpu and _can_lower_stage(context):
        stage_one = ConfigTree(context.user_config)
        context.set_ds_config_keys(stage_one, {STAGE_KEY: 1}, reason="chosen")
        changes = {STAGE_KEY: 1} | _select_micro_batch(replace(context, user_config=stage_one.values), None)
        resolved_config = context.resolve_config(changes)
        if resolved_config.zero_config.graphs and is_within_budget(resolved_config, context.gpu.memory_bytes):
            return changes
    return _select_micro_batch(context, global_batch)


def _can_lower_stage(context: SearchContext) -> bool:
    """On several GPUs the default stage 2 rules out CUDA graphs, and reduces the gradients of every micro-batch."""
    is_default = not {"deepspeed_config", "zero_stage", "init_from"} & context.job.model_fields_set
    return is_default and context.world_size > 1


def _select_micro_batch(context: SearchContext, global_batch: int | None) -> dict[str, int]:
    """Return the ds_config keys for the largest micro-batch size that gains speed and fits the GPU.

    It divides `global_batch`, by default that of `context`. There are none if the user set it or the GPU is unknown.
    """
    user_config = ConfigTree(context.user_config)
    is_set = context.job.micro_batch or any(map(user_config.get_explicit, (MICRO_BATCH_KEY, ACCUMULATION_KEY)))
    if context.gpu is None or is_set:
        return {}
    global_batch, budget = global_batch or context.resolve_config().global_batch, context.gpu.memory_bytes
    options: list[ResolvedConfig] = []
    for micro_batch in list_micro_batch_sizes(global_batch, context.world_size):
        try:
            options.append(context.resolve_config({GLOBAL_BATCH_KEY: global_batch, MICRO_BATCH_KEY: micro_batch}))
        except UserError:  # above the limit on a micro-batch's tokens
            break
    durations = [estimate_step_seconds(option, context.gpu) for option in options]
    best = next(index for index, seconds in enumerate(durations) if seconds <= _MIN_SPEEDUP * min(durations))
    if not is_within_budget(options[best], budget):
        fit_count = bisect_left(options, True, hi=best, key=lambda option: not is_within_budget(option, budget))
        best = max(0, fit_count - 1)
    changes = {MICRO_BATCH_KEY: options[best].micro_batch}
    if not (context.job.global_batch or user_config.get_explicit(GLOBAL_BATCH_KEY)):
        changes[GLOBAL_BATCH_KEY] = global_batch
    return changes


def iter_candidates(context: SearchContext, global_batch: int) -> Iterator[dict[str, Any]]:
    """Yield the `changes` of each candidate for `SearchContext.resolve_config`. Explicit settings are not varied."""
    model = context.model
    modes: list[dict[str, Any]] = [{"recompute": "none"}, {"recompute": "checkpoint"}]
    if model.kind.factored:
        counts = (0, 1, 3) if model.kind.cross_layer and model.num_hidden_layers >= 16 else (0,)
        modes += [{"recompute": "lowrank", "checkpoints": count} for count in counts]
        if context.device == "cuda":
            modes.append({"recompute": "lowrank", "offload_codes": True})
    stages: list[dict[str, Any]] = [{"zero_stage": stage, **_get_offload_keys()} for stage in range(4)]
    if context.device == "cuda":
        stages.append({"zero_stage": 2, **_get_offload_keys("optimizer")})
        stages.append({"zero_stage": 3, **_get_offload_keys("optimizer", "param")})
        if context.world_size == 1:  # without the graphs' pool, the optimizer step reuses the activations' memory
            stages.append({"zero_stage": 2, "cuda_graphs": False, **_get_offload_keys()})
    factors = (1, 8) if context.world_size > 1 else (1,)
    buckets = [{f"{ZERO}.reduce_bucket_size": factor * model.hidden_size**2} for factor in factors]
    batches = [{"micro_batch": size} for size in list_micro_batch_sizes(global_batch, context.world_size)]
    explicit = {name: value for name, value in context.job.get_explicit_values().items() if value is not None}
    if "micro_batch" in explicit:
        batches = [{}]
    seen = []
    for mode, stage, bucket, batch in itertools.product(modes, stages, buckets, batches):
        changes = {"global_batch": global_batch, **mode, **stage, **bucket, **batch}
        if all(explicit.get(key, changes[key]) == changes[key] for key in ("recompute", "zero_stage")):
            changes = {key: value for key, value in changes.items() if key not in explicit}
            if changes not in seen:
                seen.append(changes)
                yield changes


def _get_offload_keys(*parts: str) -> dict[str, str]:
    return {f"{ZERO}.offload_{part}.device": "cpu" if part in parts else "none" for part in ("optimizer", "param")}


def select_config(
    context: SearchContext, budget: int, global_batch: int | None = None
) -> tuple[ResolvedConfig, list[str] | None]:
    """Return the fastest configuration within `budget` bytes and None, or else the smallest and a list of remedies."""
    candidates: list[_Candidate] = []
    for changes in iter_candidates(context, global_batch or context.resolve_config().global_batch):
        with suppress(UserError):  # such as bf16 master weights at stage 0
            candidates.append(_Candidate(changes, context.resolve_config(changes)))
    if not candidates:
        raise UserError(f"--budget {format_bytes(budget)} has no valid candidate with the other given settings.")
    for offloads in (False, True):  # the budget does not cover host memory, so offload comes last
        options = (candidate.resolved_config for candidate in candidates if candidate.offloads == offloads)
        for option in sorted(options, key=lambda option: estimate_step_seconds(option, context.gpu)):
            if is_within_budget(option, budget):
                hint = _get_lean_state_hint(context, candidates, budget) if offloads else []
                return option.replace_notes([*option.config.notes, *hint]), None
    smallest = _filter_min_micro_batch(candidates)
    smallest.sort(key=lambda candidate: estimate_min_bytes(Workload.from_config(candidate.resolved_config)))
    changes, closest = min(smallest[:12], key=lambda candidate: estimate_required_bytes(candidate.resolved_config))
    return closest, _find_remedies(context, changes, closest, budget) or ["a smaller model or a larger device"]


def _filter_min_micro_batch(candidates: list[_Candidate]) -> list[_Candidate]:
    min_size = min((candidate.resolved_config.micro_batch for candidate in candidates), default=0)
    return [candidate for candidate in candidates if candidate.resolved_config.micro_batch == min_size]


def _can_fit(context: SearchContext, changes: dict[str, Any], budget: int) -> bool:
    with suppress(UserError):
        return is_within_budget(context.resolve_config(changes), budget)
    return False


def _get_lean_state_hint(context: SearchContext, candidates: list[_Candidate], budget: int) -> list[str]:
    """Return a note if bf16-lean fits `budget` without offload. It changes the numerics, so it is only suggested."""
    on_device = _filter_min_micro_batch([candidate for candidate in candidates if not candidate.offloads])
    if any(_can_fit(context, changes | {"precision": "bf16-lean"}, budget) for changes, _ in on_device):
        return ["With --precision bf16-lean, this would fit without offload."]
    return []


def _find_remedies(context: SearchContext, changes: dict[str, Any], closest: ResolvedConfig, budget: int) -> list[str]:
    """Return each flag, with its first value, for which the candidate `changes` would fit `budget`."""
    micro_batch = closest.micro_batch
    world_sizes = [context.world_size << shift for shift in range(1, 8)]
    seq_lens = [context.job.seq_len >> shift for shift in range(1, 4)]
    options: dict[str, dict[Any, dict[str, Any]]] = {
        "--micro-batch": {1: {"micro_batch": 1}} if micro_batch > 1 else {},
        "--precision": {name: {"precision": name, "zero_stage": 3} for name in ("bf16", "bf16-lean")},
        "--optimizer": {"muon": {"optimizer": "muon"}},
        "--world-size": {size: {"global_batch": size * micro_batch, "zero_stage": 3} for size in world_sizes},
        "--seq-len": {seq_len: {"seq_len": seq_len} for seq_len in seq_lens if seq_len > 1},
    }
    remedies = []
    for flag, changes_by_value in options.items():
        for value, extra_changes in changes_by_value.items():
            flag_context = replace(context, world_size=value) if flag == "--world-size" else context
            if _can_fit(flag_context, changes | extra_changes, budget):
                remedies.append(f"{flag} {value}")
                break
    return remedies


def format_no_fit_message(closest: ResolvedConfig, budget: int, remedies: list[str]) -> str:
    required, settings = format_bytes(estimate_required_bytes(closest)), format_settings(summarize_config(closest))
    advice = f"It would fit with {', or with '.join(remedies)}."
    return f"Nothing fits {format_bytes(budget)}. The closest needs {required}: {settings}. {advice}"


def _find_smallest_gpu() -> GpuSpec:
    """Return the GPU with the least free memory among all ranks, so that they select the same settings."""

    def get_local_gpu() -> GpuSpec:
        device = process_group.get_device()
        gpu, free_bytes = GpuSpec.from_device(device), torch.cuda.mem_get_info(device)[0]
        return gpu._replace(memory_bytes=min(gpu.memory_bytes, free_bytes + CONTEXT_BYTES))

    return min(process_group.run_and_all_gather(get_local_gpu), key=lambda gpu: gpu.memory_bytes)


def plan_config(merged: MergedConfig, model: LowRankConfig, world_size: int, device: str) -> ResolvedConfig:
    """Resolve `merged` for `model` on `world_size` ranks of type `device`, with the planner's choices.

    Those are the fastest settings that fit --budget, or else the default micro-batch size and stage on a GPU.
    """
    if merged.is_planned:
        return resolve_config(merged, model, world_size, device)
    gpu = _find_smallest_gpu() if device == "cuda" else None
    context = SearchContext(merged.job, merged.config.values, world_size, device, gpu, fixed_model=model)
    if (budget := merged.job.budget) is None:
        config = merged.config.copy()
        context.set_ds_config_keys(config, select_gpu_defaults(context, merged.resumed_batch), "chosen for this card")
        return resolve_config(replace(merged, config=config), model, world_size, device)
    unplanned = resolve_config(merged, model, world_size, device)
    planned, remedies = select_config(context, budget, unplanned.global_batch)
    if remedies:
        raise UserError(format_no_fit_message(planned, budget, remedies))
    note = f"For {format_bytes(budget)}, chose {format_settings(summarize_config(planned))}."
    return planned.replace_notes([*unplanned.config.notes, note])

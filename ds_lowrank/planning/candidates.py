"""Resolves a job under candidate settings, and converts the result to a ds_config or a summary."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from ds_lowrank.config.merge import MergedConfig, merge_config
from ds_lowrank.config.resolve import ResolvedConfig, resolve_config
from ds_lowrank.data import DataSpec, load_corpus_tokenizer
from ds_lowrank.distributed import process_group
from ds_lowrank.errors import UserError
from ds_lowrank.model import LowRankConfig
from ds_lowrank.planning.gpu_specs import GpuSpec
from ds_lowrank.pretrained.inherited_settings import merge_source_config
from ds_lowrank.pretrained.source import PretrainedSource
from ds_lowrank.settings import JobConfig, PlanArguments
from ds_lowrank.settings.config_tree import AUTO, DEFAULT, ConfigTree, Origin

STAGE_KEY = "zero_optimization.stage"
# Left out of the "lowrank" block: DeepSpeed's keys express them, or they would start another search.
_OMITTED_FLAGS = {"deepspeed_config", "budget", "micro_batch", "global_batch", "zero_stage", "precision", "optimizer"}


@dataclass(frozen=True)
class SearchContext:
    """The inputs that all candidates of a search share."""

    job: JobConfig
    user_config: dict[str, Any]  # the ds_config, without its "lowrank" block
    world_size: int
    device: str
    gpu: GpuSpec | None = None  # None on a CPU, and if there is neither --card nor a local GPU
    tokenizer_size: int | None = None
    fixed_model: LowRankConfig | None = None  # replaces the model that `job` names
    as_baseline: bool = False  # Y is carried in the compute precision

    @classmethod
    def from_flags(cls, flags: PlanArguments) -> "SearchContext":
        """Create the context for `flags`. Without --data or --tokenizer, a preset keeps its vocabulary size."""
        merged = merge_config(flags)
        if merged.job.init_from:
            merged = merge_source_config(merged, PretrainedSource.from_name(merged.job.init_from), flags.world_size)
        job, tokenizer_size = merged.job, None
        if {"data", "tokenizer"} & job.model_fields_set:
            tokenizer_size = len(load_corpus_tokenizer(DataSpec.from_settings(job)))
        if flags.card and flags.device == "cpu":
            raise UserError(f"--card {flags.card} names a GPU, so it conflicts with --device cpu.")
        device = "cuda" if flags.card else flags.device or process_group.get_device_type()
        gpu = GpuSpec.from_name(flags.card) if flags.card else None
        if gpu is None and device == "cuda" and torch.cuda.is_available():
            gpu = GpuSpec.from_device(process_group.get_device())
        return cls(job, merged.config.values, flags.world_size, device, gpu, tokenizer_size)

    @cached_property
    def model(self) -> LowRankConfig:
        return self.fixed_model or self._build_model_config(self.job)

    def _build_model_config(self, job: JobConfig) -> LowRankConfig:
        merged = MergedConfig(job, ConfigTree({}))
        if job.init_from:
            merged = merge_source_config(merged, PretrainedSource.from_name(job.init_from), self.world_size)
        return merged.build_model_config(self.tokenizer_size)

    def set_ds_config_keys(self, config: ConfigTree, changes: Mapping[str, Any], reason: str) -> None:
        """Set the ds_config keys among `changes` in `config`, with `reason` as their origin."""
        if STAGE_KEY in changes and "deepspeed_config" not in self.job.model_fields_set:
            config.origins[STAGE_KEY] = DEFAULT  # the user gave no file, so there is no override to report
        for key, value in changes.items():
            if key not in JobConfig.model_fields:
                config.set_value(key, value, Origin.from_reason(reason))

    def resolve_config(self, changes: Mapping[str, Any] | None = None) -> ResolvedConfig:
        """Resolve the job with `changes`, whose keys are `JobConfig` fields or dotted ds_config keys."""
        changes = changes or {}
        job = self.job.with_overrides(**{key: value for key, value in changes.items() if key in JobConfig.model_fields})
        config = ConfigTree(self.user_config)
        self.set_ds_config_keys(config, changes, reason="chosen")
        model = self._build_model_config(job) if {"model", "set"} & set(changes) else self.model
        result = resolve_config(MergedConfig(job, config), model, self.world_size, self.device)
        return replace(result, recompute=replace(result.recompute, carry_fp32=False)) if self.as_baseline else result


def to_ds_config(resolved_config: ResolvedConfig) -> dict[str, Any]:
    """Return a ds_config that reproduces `resolved_config` without flags. The schedule still follows --steps."""
    config, job = ConfigTree(resolved_config.config.values), resolved_config.job
    for key, origin in resolved_config.config.origins.items():
        if key.startswith("scheduler.") and origin.replaced_auto:
            config.set_value(key, AUTO, origin)
    job = job.with_overrides(model=job.model, seq_len=job.seq_len, recompute=resolved_config.recompute.mode)
    return config.values | {"lowrank": job.model_dump(mode="json", include=job.model_fields_set - _OMITTED_FLAGS)}


def summarize_config(resolved_config: ResolvedConfig) -> dict[str, Any]:
    """Return the "settings" entry of plans, profiles and sweeps."""
    zero_config = resolved_config.zero_config
    offloaded = {
        "optimizer": zero_config.offload_optimizer,
        "parameters": zero_config.offload_parameters,
        "Z": resolved_config.recompute.offload,
    }
    return {
        "model": resolved_config.job.model + "".join(f" {change}" for change in resolved_config.job.set),
        "vocab_size": resolved_config.model.vocab_size,
        "seq_len": resolved_config.job.seq_len,
        "micro_batch": resolved_config.micro_batch,
        "accumulation": resolved_config.accumulation,
        "world_size": zero_config.world_size,
        "device": zero_config.device,
        "precision": zero_config.precision,
        "optimizer": resolved_config.config.get("optimizer.type"),
        "zero_stage": zero_config.stage,
        "bucket": zero_config.bucket_size if zero_config.stage else None,
        "offload": [name for name, is_offloaded in offloaded.items() if is_offloaded],
        "recompute": resolved_config.recompute.mode,
        "checkpoints": resolved_config.checkpoints,
        "compiled": resolved_config.compiles,
        "cuda_graphs": zero_config.graphs,
    }

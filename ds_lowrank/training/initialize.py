"""`deepspeed.initialize`, with ds-lowrank's parameter groups, ds_config validation and step metrics."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ds_lowrank.config.merge import merge_config
from ds_lowrank.config.optimization import LR_KEY, get_decay_steps, get_warmup_steps, set_script_optimizer
from ds_lowrank.config.resolve import RECOMPUTE_SETTINGS, ResolvedConfig, resolve_config
from ds_lowrank.config.validation import warn_ignored_block, warn_ignored_settings, warn_unused_by_scripts
from ds_lowrank.distributed import process_group
from ds_lowrank.errors import UserError
from ds_lowrank.integrations.deepspeed.patches import patch_engine
from ds_lowrank.model import LowRankModel
from ds_lowrank.optim.factory import build_optimizer, build_parameter_groups, get_optimizer_factory
from ds_lowrank.optim.lr_scheduler import GroupLRScheduler, WarmupDecayScheduler, get_scheduler_factory
from ds_lowrank.optim.zero_compatibility import check_zero_compatibility
from ds_lowrank.recompute import find_base_model
from ds_lowrank.settings import JobConfig, OptimizationConfig
from ds_lowrank.settings.config_tree import ConfigTree
from ds_lowrank.training.model_factory import cast_parameters
from ds_lowrank.training.step_metrics import StepMetricsCollector

_ENGINE_SETTINGS = ("micro_batch", "global_batch", "zero_stage", "precision", "cuda_graphs")
_SCHEDULE_SETTINGS = ("schedule", "warmup_steps", "decay_steps")


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Any = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    *,
    config: str | Path | Mapping[str, Any] | None = None,
    config_params: str | Path | Mapping[str, Any] | None = None,
    **options: Any,
) -> tuple[Any, Any, Any, Any]:
    """Accept the keywords of `deepspeed.initialize` and return its four results. See docs/python.md.

    After each optimizer step, `engine.step_report` holds that step's metrics, including the memory of both baselines.
    """
    configs = [value for value in (config, config_params, getattr(args, "deepspeed_config", None)) if value is not None]
    if model is None or len(configs) != 1:
        raise UserError("initialize needs a model and one ds_config, as config= or as args.deepspeed_config.")
    if options.get("mpu") or options.get("mesh_param"):
        raise UserError("ds-lowrank supports only ZeRO, not model or sequence parallelism (mpu=, mesh_param=).")
    base_model = find_base_model(model)
    process_group.init_distributed()
    merged = merge_config(JobConfig(), configs[0])
    job, tree = merged.job, merged.config.copy()
    if tree.get("scheduler.params.total_num_steps") == "auto" and "steps" not in job.model_fields_set:
        raise UserError('ds_config: scheduler.params.total_num_steps is "auto". Set it, or "lowrank": {"steps": N}.')
    model_parameters = None if model_parameters is None else list(model_parameters)
    _warn_overridden(tree, job, optimizer, model_parameters, lr_scheduler)
    set_script_optimizer(tree, job)
    world_size, device = process_group.get_world_size(), process_group.get_device_type()
    resolved_config = resolve_config(replace(merged, config=tree), base_model.config, world_size, device)
    resolved_config = resolved_config.with_model_recompute(base_model)
    log_notes(resolved_config.config.notes)
    options["training_data"] = training_data
    engine = start_engine(model, resolved_config, optimizer, model_parameters, lr_scheduler, **options)
    StepMetricsCollector(engine, resolved_config.zero_config, resolved_config.config.get("steps_per_print", 10))
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler


def log_notes(notes: Iterable[str]) -> None:
    """Log each of `notes` as a warning, on rank 0 only."""
    for note in notes if process_group.get_rank() == 0 else ():
        logging.getLogger(__name__).warning(note)


def _warn_overridden(config: ConfigTree, job: JobConfig, optimizer: Any, parameters: Any, scheduler: Any) -> None:
    """Add a note to `config` for each setting that a script's `optimizer`, `parameters` or `scheduler` overrides."""
    warn_unused_by_scripts(config, job, {*OptimizationConfig.model_fields, *_ENGINE_SETTINGS, *RECOMPUTE_SETTINGS})
    if optimizer is not None:
        warn_ignored_block(config, "optimizer", "initialize was given optimizer=")
        warn_ignored_settings(config, job, ["optimizer", "lr", "weight_decay"], "initialize was given optimizer=")
    if isinstance(optimizer, Optimizer) or _has_groups(parameters or []):
        warn_ignored_settings(config, job, ["lr_factor", "decay_embeddings"], "the script has its own parameter groups")
    if scheduler is not None:
        warn_ignored_block(config, "scheduler", "initialize was given lr_scheduler=")
        warn_ignored_settings(config, job, ["steps", *_SCHEDULE_SETTINGS], "initialize was given lr_scheduler=")
    elif config.get("scheduler") is None and "steps" not in job.model_fields_set:
        warn_ignored_settings(config, job, _SCHEDULE_SETTINGS, 'without "steps" the learning rate is constant')


def _has_groups(parameters: list[Any]) -> bool:
    return any(isinstance(group, dict) for group in parameters)


def start_engine(
    model: Any,
    resolved_config: ResolvedConfig,
    optimizer: Any = None,
    parameters: Iterable[Any] | None = None,
    scheduler: Any = None,
    **options: Any,
) -> Any:
    """Return a patched DeepSpeed engine for `model`, passing `options` on to `deepspeed.initialize`.

    `optimizer` and `scheduler` are instances or factories, and default to those of `resolved_config`. `parameters` are
    the parameters or parameter groups to train, by default all.
    """
    config, job = resolved_config.config, resolved_config.job
    for module in model.modules():
        if isinstance(module, LowRankModel):
            module.recompute = resolved_config.recompute
    cast_parameters(model, resolved_config.zero_config.dtype)
    groups = list(model.parameters() if parameters is None else parameters)
    if not _has_groups(groups):
        selected = set(groups)
        named = {name: parameter for name, parameter in model.named_parameters() if parameter in selected}
        groups = build_parameter_groups(named, resolved_config.model.projection, job)
    optimizer = optimizer or get_optimizer_factory(config)
    if optimizer is None:  # DeepSpeed builds its compiled Adam
        groups = [{"lr": config.get(LR_KEY) * group.get("lr_factor", 1.0)} | group for group in groups]
    else:
        optimizer = optimizer if isinstance(optimizer, Optimizer) else build_optimizer(optimizer, groups, model)
        check_zero_compatibility(optimizer, resolved_config.zero_config)

    scheduler = scheduler or get_scheduler_factory(config)
    if scheduler is None and "steps" in job.model_fields_set:
        scheduler = partial(
            WarmupDecayScheduler,
            warmup=get_warmup_steps(job),
            decay=get_decay_steps(job),
            steps=job.steps,
            cosine=job.schedule == "cosine",
        )
    if callable(scheduler):
        scheduler = partial(GroupLRScheduler, make=scheduler)
    engine, *_ = process_group.load_deepspeed().initialize(
        model=model,
        optimizer=optimizer,
        model_parameters=groups,
        lr_scheduler=scheduler,
        config=resolved_config.to_deepspeed_config(),
        **options,
    )
    patch_engine(engine, resolved_config.zero_config)
    return engine

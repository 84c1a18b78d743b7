"""transformers' Trainer, with ds-lowrank's parameter groups, ds_config validation and memory metrics."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers.trainer import TRAINING_ARGS_NAME

from ds_lowrank.config import validation
from ds_lowrank.config.ds_config import ACCUMULATION_KEY, GLOBAL_BATCH_KEY, MICRO_BATCH_KEY
from ds_lowrank.config.merge import MergedConfig, merge_config
from ds_lowrank.config.optimization import (
    LR_KEY,
    WEIGHT_DECAY_KEY,
    apply_optimizer_flag,
    extend_scheduler,
    set_script_optimizer,
    set_warmup,
)
from ds_lowrank.config.resolve import RECOMPUTE_SETTINGS, ResolvedConfig, resolve_config
from ds_lowrank.config.validation import ZERO
from ds_lowrank.distributed import process_group
from ds_lowrank.errors import UserError
from ds_lowrank.integrations.deepspeed.patches import patch_engine
from ds_lowrank.integrations.transformers_patches import patch_training_arguments
from ds_lowrank.model import LowRankModel
from ds_lowrank.model.loss import IGNORE_INDEX, shift_labels
from ds_lowrank.optim.factory import build_optimizer, build_parameter_groups, get_optimizer_factory, is_muon
from ds_lowrank.optim.lr_scheduler import GroupLRScheduler, get_scheduler_factory
from ds_lowrank.optim.zero_compatibility import check_zero_compatibility
from ds_lowrank.recompute import find_base_model
from ds_lowrank.settings import JobConfig
from ds_lowrank.settings.config_tree import AUTO, ConfigTree, ConfigView, Origin
from ds_lowrank.training.initialize import log_notes
from ds_lowrank.training.model_factory import cast_parameters
from ds_lowrank.training.step_metrics import StepMetricsCollector

_LOGGED_MEMORY_KEYS = ("peak_bytes", "activation_bytes", "checkpoint_peak_bytes", "full_rank_checkpoint_peak_bytes")
_ARGUMENTS_ORIGIN = Origin.from_reason("TrainingArguments")
_DEFAULT_STEPS_ORIGIN = Origin.from_flag("steps")._replace(replaced_auto=True)
_GATHER_KEY = f"{ZERO}.stage3_gather_16bit_weights_on_model_save"
_SETTINGS = {"optimizer", "lr", "lr_factor", "weight_decay", "decay_embeddings", "clip", "zero_stage", "precision"}

patch_training_arguments()


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` for a ds-lowrank `model`. `args.deepspeed` must be set. See docs/python.md."""

    def __init__(self, model: Any = None, args: Any = None, *arguments: Any, **options: Any) -> None:
        if model is None or args is None or not args.deepspeed:
            raise UserError("ds_lowrank.Trainer needs a model, and TrainingArguments with deepspeed= set.")
        process_group.init_distributed()
        if args.world_size != process_group.get_world_size():
            raise UserError("Without a GPU, transformers' Trainer runs DeepSpeed on one rank only. Launch one.")
        ds_config, base_model = args.hf_deepspeed_config.config, find_base_model(model)
        self._scheduler_block = ds_config.get("scheduler")
        self._resolved_config, self._optimizer_in_config = resolve_trainer_config(ds_config, args, base_model)
        base_model.recompute = self._resolved_config.recompute
        cast_parameters(model, self._resolved_config.zero_config.dtype)
        # DeepSpeed would build these two blocks with one learning rate and weight decay for all parameters.
        ds_config.clear()
        ds_config.update(self._resolved_config.to_deepspeed_config())
        for block in ("optimizer", "scheduler"):
            ds_config.pop(block, None)
        super().__init__(model, args, *arguments, **options)
        # Under DeepSpeed, transformers discards these two when training starts.
        self._user_optimizer: Any = self.optimizer  # type: ignore[has-type]
        self._user_scheduler: Any = self.lr_scheduler  # type: ignore[has-type]
        self._warn_overridden()
        self._smoothing = self.label_smoother is not None and self.compute_loss_func is None  # type: ignore[has-type]
        if self._smoothing:
            self.compute_loss_func = self._compute_smoothed_loss

    def _warn_overridden(self) -> None:
        notes = list(self._resolved_config.config.notes)
        if self._user_optimizer or self.optimizer_cls_and_kwargs:
            notes.append("The optimizer that the Trainer was given overrides any in the ds_config or `optim`.")
        if self._user_scheduler and self._scheduler_block:
            notes.append("ds_config: scheduler has no effect: the Trainer was given one in optimizers=.")
        if self.compute_loss_func is not None:  # type: ignore[has-type]
            z_loss = self._resolved_config.model.z_loss
            terms = {"label_smoothing_factor": self.args.label_smoothing_factor, "z_loss": z_loss}
            notes += [f"{name} has no effect: compute_loss_func defines the loss." for name in terms if terms[name]]
        log_notes(notes)

    def compute_loss(self, model: Any, inputs: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        if self.compute_loss_func is not None:
            inputs = {**inputs, "skip_logits": False}
        if self._smoothing:
            is_shifted = "shift_labels" in inputs
            inputs["labels"] = inputs.pop("shift_labels") if is_shifted else shift_labels(inputs["labels"])
        return super().compute_loss(model, inputs, *arguments, **options)

    def _compute_smoothed_loss(self, outputs: Any, targets: Tensor, num_items_in_batch: Any = None) -> Tensor:
        """Return the label-smoothed loss for `targets` [batch, seq_len], which are already shifted.

        transformers' smoother shifts labels only for model classes that it lists, and would drop the z-loss.
        """
        logits, targets = outputs["logits"].flatten(0, -2).float(), targets.flatten()
        is_target = targets != IGNORE_INDEX
        total = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=self.args.label_smoothing_factor)
        if self.model.training and (z_loss := self._resolved_config.model.z_loss):
            total = total + z_loss * (logits.logsumexp(-1).square() * is_target).sum()
        return total / max(1, is_target.sum() if num_items_in_batch is None else num_items_in_batch)

    def create_optimizer(self, *_model: Any, **_options: Any) -> Any:
        if self.optimizer is None:  # type: ignore[has-type]
            # ZeRO has wrapped `self.optimizer` by the time that the scheduler is made.
            self._unwrapped_optimizer: Any = self._user_optimizer or self._build_optimizer()
            check_zero_compatibility(self._unwrapped_optimizer, self._resolved_config.zero_config)
            self.optimizer = self._unwrapped_optimizer
        return self.optimizer

    def _build_optimizer(self) -> Any:
        config, job = self._resolved_config.config, self._resolved_config.job
        groups = build_parameter_groups(
            dict(self.model.named_parameters()), self._resolved_config.model.projection, job
        )
        if self._optimizer_in_config and not self.optimizer_cls_and_kwargs:
            if (factory := get_optimizer_factory(config)) is None:
                raise UserError('ds_config: under the Trainer, remove "torch_adam": false.')
            return build_optimizer(factory, groups, self.model)
        if self.optimizer_cls_and_kwargs:
            optimizer_class, options = self.optimizer_cls_and_kwargs
            options = {"lr": config.get(LR_KEY)} | options
        else:
            optimizer_class, options = self.get_optimizer_cls_and_kwargs(self.args, self.model)
            options = options | {"lr": config.get(LR_KEY)}
        if options.keys() & {"params", "model", "optimizer_dict"}:
            raise UserError(
                f"{optimizer_class.__name__} selects its own parameters, which this Trainer does not support."
            )
        for group in groups:
            group.setdefault("weight_decay", options.get("weight_decay", config.get(WEIGHT_DECAY_KEY)))
        return build_optimizer(partial(optimizer_class, **options), groups, self.model)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.lr_scheduler is None and self._user_scheduler:  # type: ignore[has-type]
            self.lr_scheduler = self._user_scheduler
        if self.lr_scheduler is None and self._scheduler_block:
            config = resolve_scheduler(
                self._resolved_config.config, self._scheduler_block, self.args, num_training_steps
            )
            log_notes(config.notes)
            factory = get_scheduler_factory(config)
            assert factory
            self.lr_scheduler = GroupLRScheduler(self._unwrapped_optimizer, factory)
        return super().create_scheduler(num_training_steps, optimizer)

    def evaluation_loop(self, *arguments: Any, **options: Any) -> Any:
        if self.deepspeed is None and self._resolved_config.zero_config.stage < 3:  # type: ignore[has-type]
            # Before training there is no engine. transformers would ask for one, which only stage 3 can give.
            self.deepspeed = self.accelerator.prepare_model(self.model, device_placement=True, evaluation_mode=True)
        return super().evaluation_loop(*arguments, **options)

    def train(self, *arguments: Any, **options: Any) -> Any:
        if "step_report" in vars(self.model_wrapped):  # type: ignore[has-type]
            raise UserError("Under DeepSpeed a Trainer trains once. Resume from its checkpoint with a new Trainer.")
        # transformers destroys an engine that was made for evaluation, and would then train with it.
        self.model_wrapped, self.deepspeed = self.model, None
        return super().train(*arguments, **options)

    def training_step(self, model: Any, *arguments: Any, **options: Any) -> Any:
        if "step_report" not in vars(model):
            patch_engine(model, self._resolved_config.zero_config)
            StepMetricsCollector(model, self._resolved_config.zero_config)
        return super().training_step(model, *arguments, **options)

    def _save(self, output_dir: str | None = None, *arguments: Any, **options: Any) -> None:
        """Save the model, and give its weight files the usual mode: safetensors creates them owner-only."""
        super()._save(output_dir, *arguments, **options)
        directory = Path(output_dir or self.args.output_dir)
        for weights in directory.glob("*model*.safetensors"):
            with suppress(OSError):  # a mounted object store has no file modes
                shutil.copymode(directory / TRAINING_ARGS_NAME, weights)

    def log(self, logs: dict[str, Any], *arguments: Any, **options: Any) -> None:
        if "loss" in logs and (report := getattr(self.model_wrapped, "step_report", None)):
            metrics = {name: report["memory"].get(name) for name in _LOGGED_MEMORY_KEYS}
            metrics["reconstruction_error"] = report["reconstruction_error"]
            logs |= {name: value for name, value in metrics.items() if value is not None}
        super().log(logs, *arguments, **options)


def resolve_trainer_config(
    user_config: Mapping[str, Any], args: Any, base_model: LowRankModel
) -> tuple[ResolvedConfig, bool]:
    """Resolve the ds_config `user_config` for `base_model`, with the TrainingArguments `args` as its defaults.

    Also returns whether the ds_config selects the optimizer, rather than `args.optim`.
    """
    merged = merge_config(JobConfig(), user_config, infer_steps=False)
    config, supported = merged.config.copy(), _SETTINGS | RECOMPUTE_SETTINGS | {"cuda_graphs"}
    validation.warn_unused_by_scripts(config, merged.job, supported)
    explicit = merged.job.get_explicit_values()
    job = JobConfig.from_values(**{name: value for name, value in explicit.items() if name in supported})
    has_optimizer = config.get("optimizer") is not None or job.optimizer is not None
    apply_optimizer_flag(config, job)
    set_script_optimizer(config, job)
    _apply_arguments(config, args)
    device = process_group.get_device_type()
    resolved_config = resolve_config(MergedConfig(job, config), base_model.config, args.world_size, device)

    config, zero_config = resolved_config.config.copy(), resolved_config.zero_config
    if zero_config.stage == 3 and config.get(_GATHER_KEY.replace("16bit", "fp16")) is None:  # the key's older name
        config.set_default(_GATHER_KEY, True, Origin.from_reason("or save_model would write no weights"))
    if zero_config.lean and not has_optimizer and not args.optim.value.startswith("adamw_torch"):
        raise UserError(f"bf16 master weights need ds-lowrank's own AdamW. Remove optim={args.optim.value!r}.")
    has_optimizer = has_optimizer or zero_config.lean
    if has_optimizer:
        _warn_ignored(config, args, ("optim", "optim_args"), "the ds_config chooses the optimizer")
    for setting, argument in {"lr": "learning_rate", "weight_decay": "weight_decay", "clip": "max_grad_norm"}.items():
        if getattr(job, setting) not in (None, getattr(args, argument)):
            _warn_ignored(config, args, (argument,), f"lowrank.{setting} overrides it")
    if job.precision:
        overridden = tuple(name for name in ("bf16", "fp16") if not job.precision.startswith(name))
        _warn_ignored(config, args, overridden, "lowrank.precision overrides it")
    if config.get("scheduler.type"):
        _warn_ignored(config, args, ("lr_scheduler_type", "lr_scheduler_kwargs"), "the ds_config has a scheduler")
    return replace(resolved_config.with_model_recompute(base_model), config=config.freeze()), has_optimizer


def _apply_arguments(config: ConfigTree, args: Any) -> None:
    """Set the batch sizes of `config` from `args`, and fill its absent keys. transformers has filled "auto"."""
    micro_batch, accumulation = args.per_device_train_batch_size, args.gradient_accumulation_steps
    global_batch = micro_batch * accumulation * args.world_size
    batch_sizes = {MICRO_BATCH_KEY: micro_batch, ACCUMULATION_KEY: accumulation, GLOBAL_BATCH_KEY: global_batch}
    for key, value in batch_sizes.items():
        config.pop(key)  # such as the accumulation of 1 that accelerate writes where there is none
        config.set_value(key, value, _ARGUMENTS_ORIGIN)
    values = {"gradient_clipping": args.max_grad_norm, LR_KEY: args.learning_rate, WEIGHT_DECAY_KEY: args.weight_decay}
    if "adam" in str(config.get("optimizer.type")).lower() or is_muon(config):
        values["optimizer.params.betas"] = [args.adam_beta1, args.adam_beta2]
        values["optimizer.params.eps"] = args.adam_epsilon
    values |= {f"{name}.enabled": True for name in ("bf16", "fp16") if getattr(args, name)}
    for key, value in values.items():
        config.set_default(key, value, _ARGUMENTS_ORIGIN)


def _warn_ignored(config: ConfigTree, args: Any, names: tuple[str, ...], reason: str) -> None:
    """Add a note to `config` for each of `names` that the TrainingArguments `args` set to a non-default value."""
    defaults = {field.name: field.default for field in fields(args)}
    for name in names:
        if getattr(args, name) and getattr(args, name) != defaults[name]:
            config.notes.append(f"{_ARGUMENTS_ORIGIN}: {name} has no effect: {reason}.")


def resolve_scheduler(resolved: ConfigView, block: Mapping[str, Any], args: Any, steps: int) -> ConfigView:
    """Return `resolved` with the user's scheduler `block` fitted to `steps` and the warm-up of `args`.

    The Trainer knows `steps` only as training starts. The result has only the notes that this adds.
    """
    config, params, warmup = resolved.copy(), block.get("params", {}), args.get_warmup_steps(steps)
    config.notes.clear()
    for name, value in params.items():
        if value == AUTO and config.origins.get(key := f"scheduler.params.{name}") == _DEFAULT_STEPS_ORIGIN:
            config.set_value(key, steps, _ARGUMENTS_ORIGIN)
    if warmup or params.get("warmup_num_steps") == AUTO:
        set_warmup(config, warmup, Origin.from_reason("warmup_steps"))
    extend_scheduler(config, steps, Origin.from_reason("the Trainer's steps"))
    return config.freeze()

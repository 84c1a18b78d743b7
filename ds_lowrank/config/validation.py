"""Rejects misspelt or unsafe ds_config keys, by DeepSpeed's own parser, and reports settings that have no effect."""

import copy
import difflib
from collections.abc import Collection, Iterator
from importlib.util import find_spec
from typing import Any, get_args

from pydantic import ValidationError

from ds_lowrank.distributed.process_group import load_deepspeed
from ds_lowrank.errors import UserError, format_suggestion
from ds_lowrank.integrations.deepspeed.startup import get_config_classes
from ds_lowrank.settings import JobConfig, format_flag
from ds_lowrank.settings.config_tree import AUTO, DEFAULT, USER_FILE, ConfigTree

ZERO = "zero_optimization"
STAGE_KEY = f"{ZERO}.stage"
# Any other ZeRO option must keep its default, because the activation manager has not been tested with it.
_TESTED_ZERO_OPTIONS = {
    *("stage", "contiguous_gradients", "reduce_scatter", "overlap_comm"),
    *("reduce_bucket_size", "allgather_bucket_size", "allgather_partitions", "sub_group_size"),
    *("prefetch_bucket_size", "param_persistence_threshold", "max_live_parameters", "max_reuse_distance"),
    *("offload_param", "offload_optimizer", "gather_16bit_weights_on_model_save", "log_trace_cache_warnings"),
}
# Each key with its only supported value.
_UNSUPPORTED = {
    "tensor_parallel.autotp_size": 1,
    "sequence_parallel_size": 1,
    "hybrid_engine.enabled": False,
    "autotuning.enabled": False,
    "elasticity.enabled": False,
    "compile.deepcompile": False,
    "expert_parallel.enabled": False,
    "data_efficiency.data_routing.enabled": False,
    "weight_quantization": None,
    "managed_gradient_accumulation": True,
    "gradient_allreduce_op": "mean",
    "data_types.param_dtype": None,
    "data_types.keep_in_fp32_modules": AUTO,
    "fp16.fp16_master_weights_and_grads": False,
    f"{ZERO}.offload_optimizer.device": "cpu",
    f"{ZERO}.offload_optimizer.ratio": 1,
    f"{ZERO}.offload_optimizer.super_offload": False,
    f"{ZERO}.offload_param.device": "cpu",
}
_STAGE3_ONLY = ("offload_param", "sub_group_size", "log_trace_cache_warnings")
_MONITOR_PACKAGES = {"tensorboard": "tensorboard", "wandb": "wandb", "comet": "comet_ml"}
_NVME_REASON = "only NVMe offload uses it"
_NVME_PARAM_KEYS = ("nvme_path", "buffer_count", "buffer_size", "max_in_cpu")
_NVME_OPTIMIZER_KEYS = ("nvme_path", "buffer_count", "pipeline_read", "pipeline_write", "fast_init")
_IGNORED_KEYS = {
    "activation_checkpointing": "--recompute selects the activations that are saved for backward",
    "compile": "ds-lowrank does not use DeepCompile",
    "pipeline": "ds-lowrank has no pipeline stages",
    "aio": _NVME_REASON,
    "seq_parallel_communication_data_type": "ds-lowrank has no sequence parallelism",
    "use_data_before_expert_parallelism": "the model has no experts",
    "disable_allgather": "DeepSpeed no longer uses it",
    "vocabulary_size": "the model's config has the vocabulary",
    "optimizer.legacy_fusion": "it is for DeepSpeed's fused Lamb",
    "bf16.immediate_grad_update": "gradients are always accumulated as they arrive",
    "data_types.buffer_dtype": "the model has no buffers",
    f"{ZERO}.allgather_partitions": "DeepSpeed no longer uses it",
    f"{ZERO}.allgather_bucket_size": "DeepSpeed gathers each parameter group in one call",
    f"{ZERO}.cpu_offload_use_pin_memory": "set pin_memory in the offload blocks",
    **{f"{ZERO}.offload_param.{name}": _NVME_REASON for name in _NVME_PARAM_KEYS},
    **{f"{ZERO}.offload_optimizer.{name}": _NVME_REASON for name in _NVME_OPTIMIZER_KEYS},
}
_OPTIONAL_BLOCKS = (
    *("bf16", "fp16", "torch_autocast", "flops_profiler", "comms_logger"),
    *("tensorboard", "wandb", "csv_monitor", "comet", "data_efficiency", "datastates"),
    *("autotuning", "elasticity", "hybrid_engine", "expert_parallel"),
)
_DYNAMIC_SCALE = ("initial_scale_power", "loss_scale_window", "hysteresis", "consecutive_hysteresis", "min_loss_scale")
_CHECKPOINT_REASON, _DATA_REASON = "`train` writes its own checkpoints", "`train` reads the data itself"
_IGNORED_BY_TRAIN = {
    "checkpoint": _CHECKPOINT_REASON,
    "datastates": _CHECKPOINT_REASON,
    f"{ZERO}.load_from_fp32_weights": _CHECKPOINT_REASON,
    f"{ZERO}.stage3_gather_16bit_weights_on_model_save": "`export` gathers the weights",
    f"{ZERO}.stage3_gather_fp16_weights_on_model_save": "`export` gathers the weights",
    "data_efficiency": _DATA_REASON,
    "dataloader_drop_last": _DATA_REASON,
}
_PRINT_KEYS = ("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state", "flops_profiler.enabled")


def reject_unsupported(config: ConfigTree, device: str) -> None:
    for key, supported in _UNSUPPORTED.items():
        if config.get(key, supported) not in (supported, AUTO):
            raise UserError(f"ds_config: {key} = {config.get(key)!r} is not supported by ds-lowrank. Remove it.")
    if config.get("deterministic_mode") is True and device != "cuda":
        raise UserError("ds_config: DeepSpeed has deterministic_mode on NVIDIA GPUs only. Remove it.")


def require_monitors(config: ConfigTree) -> None:
    """Raise UserError if an enabled monitor lacks its package, which DeepSpeed imports late and only on rank 0."""
    for block, package in _MONITOR_PACKAGES.items():
        if config.get(f"{block}.enabled") is True and find_spec(package) is None:
            raise UserError(f"ds_config: {block}.enabled needs a package that is missing. Run `pip install {package}`.")


def _get_min_stage(name: str) -> int:
    """Return the lowest stage that uses the key `name` of zero_optimization, or 0 if DeepSpeed does not know it."""
    for field_name, field in _get_zero_class().model_fields.items():
        if name != "stage" and name in (field_name, field.alias):
            return 3 if "stage3" in (field.alias or name) or name in _STAGE3_ONLY else 1
    return 0


def normalize_offload_keys(config: ConfigTree) -> None:
    """Convert the legacy cpu_offload keys to blocks, and remove each block whose device is "none"."""
    for part, legacy_key in (("optimizer", "cpu_offload"), ("param", "cpu_offload_param")):
        if config.pop(f"{ZERO}.{legacy_key}") is True:
            config.set_default(f"{ZERO}.offload_{part}.device", "cpu", USER_FILE)
        if config.get(f"{ZERO}.offload_{part}.device") == "none":
            config.pop(f"{ZERO}.offload_{part}")


def normalize_stage3_keys(config: ConfigTree) -> None:
    """Rename the ZeRO keys that have two accepted names to their alias, which has the "stage3_" prefix."""
    for name, field in _get_zero_class().model_fields.items():
        if field.alias and (value := config.pop(f"{ZERO}.{name}")) is not None:
            if config.get(f"{ZERO}.{field.alias}", value) != value:
                raise UserError(f"ds_config: {name} and its alias {field.alias} have different values. Remove one.")
            config.set_value(f"{ZERO}.{field.alias}", value, USER_FILE)


def check_with_deepspeed(config: ConfigTree, auto_keys: set[str]) -> None:
    """Parse `config` with DeepSpeed. Reject misspelt keys and untested ZeRO options, and remove unread keys.

    `auto_keys` had the value "auto" and are already removed; a misspelling among them is only a warning.
    """
    deepspeed, tracked = load_deepspeed(), _AccessTrackingDict(config.values)
    del tracked["train_batch_size"]  # DeepSpeed checks it against the current world size, not the planned one
    try:
        parsed = deepspeed.DeepSpeedConfig(tracked)
    except ValidationError as error:
        raise UserError(_format_validation_error(error, config)) from None
    except Exception as error:  # DeepSpeed reports invalid values by assertions and bare exceptions
        raise UserError(f"ds_config: DeepSpeed rejects it: {error}") from None
    unread_auto = [(key, tracked.accessed) for key in sorted(auto_keys - tracked.accessed) if "." not in key]
    for key, accessed in [*tracked.iter_unread(), *unread_auto]:
        matches = difflib.get_close_matches(key.rpartition(".")[2].lower(), accessed, 1, cutoff=0.8)
        hint = f" Did you mean {matches[0]!r}?" if matches else ""
        if matches and key not in auto_keys:
            raise UserError(f"ds_config: DeepSpeed would ignore {key!r}.{hint}")
        config.pop(key)
        config.notes.append(f"ds_config: {key} has no effect: DeepSpeed does not read it.{hint}")
    defaults = _get_zero_class()(stage=parsed.zero_config.stage)
    for name, field in _get_zero_class().model_fields.items():
        is_exempt = name in _TESTED_ZERO_OPTIONS or (field.json_schema_extra or {}).get("deprecated")
        if not is_exempt and getattr(parsed.zero_config, name) != getattr(defaults, name):
            raise UserError(f"ds_config: {ZERO}.{field.alias or name} has not been tested with ds-lowrank. Remove it.")


class _AccessTrackingDict(dict[str, Any]):
    """A deep copy of a config block that records which of its keys are accessed."""

    def __init__(self, block: dict[str, Any]) -> None:
        for key, value in block.items():
            self[key] = _AccessTrackingDict(value) if isinstance(value, dict) else copy.deepcopy(value)
        self.accessed: set[str] = set()

    def __copy__(self) -> "_AccessTrackingDict":
        return self

    def __contains__(self, key: Any) -> bool:
        self.accessed.add(key)
        return super().__contains__(key)

    def __getitem__(self, key: str) -> Any:
        self.accessed.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[str]:
        self.accessed.update(super().keys())
        return super().__iter__()

    def items(self) -> Any:
        return [(key, self[key]) for key in self]

    def keys(self) -> Any:
        return self  # DeepSpeed writes `key in config.keys()`

    def iter_unread(self, prefix: str = "") -> Iterator[tuple[str, set[str]]]:
        """Yield each unread dotted key with the accessed keys of its block.

        A block with no accessed key is skipped, because DeepSpeed validates it as a unit. So is "params", which is
        validated by constructing the optimizer or the scheduler.
        """
        for key, value in super().items():
            if key not in self.accessed:
                yield prefix + key, self.accessed
            elif isinstance(value, _AccessTrackingDict) and value.accessed and key != "params":
                yield from value.iter_unread(f"{prefix}{key}.")


def _get_zero_class() -> Any:
    _, zero_class = get_config_classes(load_deepspeed())
    return zero_class


def _format_validation_error(error: ValidationError, config: ConfigTree) -> str:
    detail = error.errors()[0]
    location = [str(part) for part in detail["loc"]]
    suffix = ".".join(location)
    key = next((key for key, _ in config.list_leaves() if f".{suffix}." in f".{key}."), suffix or error.title)
    if detail["type"] != "extra_forbidden":
        return f"ds_config: {key}: {detail['msg']}" + (f" (got {detail['input']!r})." if location else ".")
    base, _ = get_config_classes(load_deepspeed())
    model = next(model for model in base.__subclasses__() if model.__name__ == error.title)
    for name in location[:-1]:
        annotation = model.model_fields[name].annotation
        model = (*get_args(annotation), annotation)[0]
    known_keys = {field.alias for field in model.model_fields.values() if field.alias} | set(model.model_fields)
    hint = format_suggestion(location[-1], known_keys) or " Remove it."
    return f"ds_config: DeepSpeed does not know {key}.{hint}"


def drop_ignored_keys(config: ConfigTree) -> None:
    """Remove the keys of `config` that have no effect in any interface."""
    stage = config.get(STAGE_KEY)
    if config.pop(key := f"{ZERO}.round_robin_gradients") is True:
        config.notes.append(f"ds_config: {key} is disabled: DeepSpeed would map master weights to wrong parameters.")
    for name in list(config.get(ZERO)):
        if stage < _get_min_stage(name):
            _drop_ignored_key(config, f"{ZERO}.{name}", f"has no effect at stage {stage}.")
    for key, reason in _IGNORED_KEYS.items():
        _drop_ignored_key(config, key, f"has no effect: {reason}.")


def _drop_ignored_key(config: ConfigTree, key: str, reason: str) -> None:
    """Remove `key`, with the warning `reason` unless its value is "auto" or a default."""
    is_default = config.get_explicit(key) is None or config.origins.get(key) == DEFAULT
    config.pop(key, None if is_default else reason)


def warn_disabled_blocks(config: ConfigTree) -> None:
    """Warn of blocks that have values but are not enabled. Most are kept, since a resume's flags may enable them."""
    for block in _OPTIONAL_BLOCKS:
        if _has_user_values(config, block) and config.get(f"{block}.enabled") is None:
            config.notes.append(f"ds_config: {block} has no effect: {block}.enabled is not true.")
    for block in (f"{ZERO}.offload_optimizer", f"{ZERO}.offload_param"):
        if config.get(block) and config.get(f"{block}.device") is None:
            config.pop(block, 'has no effect without "device": "cpu".')
    if config.get("fp16.enabled") and config.get("fp16.loss_scale"):
        for name in (name for name in _DYNAMIC_SCALE if config.get_user_value(f"fp16.{name}") is not None):
            config.notes.append(f"ds_config: fp16.{name} has no effect: fp16.loss_scale fixes the scale.")


def _has_user_values(config: ConfigTree, block: str) -> bool:
    keys = [key for key, _ in config.list_leaves() if key.startswith(f"{block}.")]
    return any(config.get_user_value(key) is not None for key in keys)


def warn_ignored_block(config: ConfigTree, block: str, reason: str) -> None:
    if _has_user_values(config, block):
        config.notes.append(f"ds_config: {block} has no effect: {reason}.")


def describe_ignored_settings(job: JobConfig, names: Collection[str], reason: str) -> list[str]:
    """Return a note that the settings `names` have no effect for `reason`, unless `job` has them at their defaults."""
    fields = JobConfig.model_fields
    flags = [format_flag(name) for name in fields if name in names and getattr(job, name) != fields[name].default]
    return [f"{', '.join(flags)} {'have' if len(flags) > 1 else 'has'} no effect: {reason}."] if flags else []


def warn_ignored_settings(config: ConfigTree, job: JobConfig, names: Collection[str], reason: str) -> None:
    config.notes += describe_ignored_settings(job, names, reason)


def warn_inapplicable_settings(config: ConfigTree, job: JobConfig, projection: str, mode: str) -> None:
    """Warn of the settings of `job` that have no effect with `projection` or the recompute `mode`."""
    if projection == "full":
        warn_ignored_settings(config, job, ["lr_factor"], "a full-rank model has no A and B")
    if mode != "lowrank":
        warn_ignored_settings(config, job, ["checkpoints", "tile_tokens", "offload_codes"], f"--recompute is {mode}")


def warn_unused_by_train(config: ConfigTree, job: JobConfig) -> None:
    """Warn of the keys of `config` and the settings of `job` that have no effect in `train`."""
    for key, reason in _IGNORED_BY_TRAIN.items():
        if config.get_explicit(key):
            config.notes.append(f"ds_config: {key} has no effect: {reason}.")
    if print_keys := [key for key in _PRINT_KEYS if config.get_explicit(key)]:
        config.notes.append(f"ds_config: the output of {' and '.join(print_keys)} goes to logs/ in the run directory.")
    if not job.eval_data:
        warn_ignored_settings(config, job, ["eval_every", "eval_tokens"], "there is no --eval-data")


def warn_unused_by_scripts(config: ConfigTree, job: JobConfig, used: Collection[str]) -> None:
    """Warn of the explicit settings of `job` that are not in `used`: a script has its own model, data and loop."""
    if names := sorted(job.model_fields_set - set(used)):
        config.notes.append(f'ds_config: in a script, these keys of "lowrank" have no effect: {", ".join(names)}.')

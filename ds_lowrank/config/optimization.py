"""The rules that select the optimizer and complete a ds_config's optimizer and scheduler blocks."""

import math
from typing import Any

from ds_lowrank.config.validation import STAGE_KEY, warn_ignored_settings
from ds_lowrank.errors import UserError
from ds_lowrank.model import LowRankConfig
from ds_lowrank.optim.factory import EMBEDDING_FACTOR_KEY, OPTIMIZER_NAMES, is_lean, is_muon
from ds_lowrank.settings import JobConfig
from ds_lowrank.settings.config_tree import AUTO, ConfigTree, ConfigView, Origin, OriginKind

LR_KEY, WEIGHT_DECAY_KEY = "optimizer.params.lr", "optimizer.params.weight_decay"
# Schedulers that ignore the optimizer's learning rate, with their keys for the maximum and the minimum.
_SCHEDULER_LR_KEYS = {
    "WarmupLR": ("warmup_max_lr", "warmup_min_lr"),
    "WarmupDecayLR": ("warmup_max_lr", "warmup_min_lr"),
    "OneCycle": ("cycle_max_lr", "cycle_min_lr"),
    "CyclicLR": ("max_lr", "base_lr"),
    "OneCycleLR": ("max_lr", None),
    "LRRangeTest": ("lr_range_test_min_lr", None),  # its initial value
}
# Schedulers with a fixed length. After it they stay near 0, increase again or raise an exception.
_SCHEDULER_LENGTH_KEYS = {
    "WarmupDecayLR": "total_num_steps",
    "WarmupCosineLR": "total_num_steps",
    "OneCycleLR": "total_steps",
    "CosineAnnealingLR": "T_max",
    "PolynomialLR": "total_iters",
}
_WARMUP_SCHEDULERS = ("WarmupLR", "WarmupDecayLR", "WarmupCosineLR")
_MOMENTUM_SCHEDULERS = ("OneCycle", "OneCycleLR", "CyclicLR")
OPTIMIZER_TYPE_KEY, _PARAMS = "optimizer.type", "optimizer.params"
# Orthogonalization takes the same time at any batch size. From this many tokens per step and unit of hidden size,
# it adds at most a third to the arithmetic of a full-rank model, and far less to that of a low-rank one.
MUON_TOKENS_PER_WIDTH = 16
_EMBEDDING_FACTOR = 4
_ADAM_KEYS = ("lr", "weight_decay", "betas", "eps")
_SHARED_LR_REASON = "Muon and AdamW share optimizer.params.lr here, which is on AdamW's scale (such as 3e-3, not 0.02)"


def get_warmup_steps(job: JobConfig) -> int:
    if job.warmup_steps is not None:
        return job.warmup_steps
    before_decay = job.steps - (job.decay_steps or 0) if job.schedule == "wsd" else job.steps
    return max(0, min(job.steps // 10, before_decay))


def get_decay_steps(job: JobConfig) -> int:
    """Return the number of final steps in which the built-in schedule decays the learning rate."""
    after_warmup = max(0, job.steps - get_warmup_steps(job))
    if job.schedule == "wsd":
        return job.decay_steps or min(job.steps // 5, after_warmup)
    return 0 if job.schedule == "constant" else after_warmup


def get_scheduler_steps(config: ConfigView) -> int | None:
    """Return the length in steps of the scheduler block of `config`, or None if it has no explicit length."""
    steps = config.get_explicit(key) if (key := _get_length_key(config)) else None
    return steps if type(steps) is int and steps > 0 else None


def resolve_number(config: ConfigTree, key: str, job: JobConfig, setting: str, default: Any) -> None:
    """Set `key` from `job`'s `setting`, else the file, else `default`, and check that it is finite and at least 0."""
    if (value := getattr(job, setting)) is not None:
        config.set_value(key, value, Origin.from_flag(setting))
    config.set_default(key, default)
    value = config.get(key)
    if type(value) not in (int, float) or not 0 <= value < math.inf:
        raise UserError(f"ds_config: {key} must be a number of at least 0, not {value!r}.")


def resolve_optimization(config: ConfigTree, job: JobConfig, model: LowRankConfig, resuming: bool) -> None:
    """Complete the optimizer and scheduler blocks of `config` in place. The batch sizes must be resolved."""
    if "schedule" in job.model_fields_set:
        config.pop("scheduler", f"has no effect: --schedule is {job.schedule}.")
    if config.get("scheduler") and not config.get("scheduler.type"):
        raise UserError("ds_config: the scheduler block has no scheduler.type, so DeepSpeed would ignore it.")
    # A resumed run's scheduler keeps its peak, unless --lr has changed.
    is_new_lr = job.lr is not None and not (resuming and config.get(LR_KEY) == job.lr)
    _resolve_optimizer(config, job, model)
    if (scheduler := config.get("scheduler.type")) is None:
        _check_builtin_schedule(config, job)
        return
    warn_ignored_settings(config, job, ["decay_steps"], f"the ds_config's {scheduler} sets the schedule")
    _resolve_peak_lr(config, is_new_lr)
    warmup_flag, steps_flag = Origin.from_flag("warmup_steps"), Origin.from_flag("steps")
    if job.warmup_steps is not None:
        set_warmup(config, job.warmup_steps, warmup_flag, may_add=not resuming)
    config.set_default("scheduler.params.warmup_num_steps", max(1, get_warmup_steps(job)), warmup_flag, only_auto=True)
    if length := _get_length_key(config):
        config.set_default(length, job.steps, steps_flag, only_auto=True)
    if "steps" in job.model_fields_set:
        extend_scheduler(config, job.steps, steps_flag)
    cycles_momentum = scheduler in _MOMENTUM_SCHEDULERS and config.get("scheduler.params.cycle_momentum", True)
    if cycles_momentum and config.get_user_value("optimizer.params.betas"):
        config.notes.append("ds_config: scheduler.params.cycle_momentum overrides optimizer.params.betas.")


def _check_builtin_schedule(config: ConfigTree, job: JobConfig) -> None:
    if job.schedule != "wsd":
        warn_ignored_settings(config, job, ["decay_steps"], f"--schedule is {job.schedule}, not wsd")
    if "steps" not in job.model_fields_set:
        return
    warmup, decay = get_warmup_steps(job), get_decay_steps(job)
    if decay and warmup + decay > job.steps:
        raise UserError(f"--decay-steps {decay} and {warmup} steps of warm-up do not fit in --steps {job.steps}.")
    if warmup > job.steps:
        config.notes.append(f"The run ends at step {job.steps}, within its {warmup} steps of warm-up.")


def set_warmup(config: ConfigTree, steps: int, origin: Origin, may_add: bool = True) -> None:
    """Set the scheduler's warm-up to `steps`, or warn that `origin` has no effect. `may_add` permits a new key."""
    key = "scheduler.params.warmup_num_steps"
    if _get_scheduler_type(config) in _WARMUP_SCHEDULERS and (may_add or config.get(key) is not None):
        config.set_value(key, max(1, steps), origin)
    else:
        config.notes.append(f"{origin} has no effect: the ds_config's {_get_scheduler_type(config)} sets the schedule.")


def extend_scheduler(config: ConfigTree, steps: int, origin: Origin) -> None:
    """Extend the scheduler's length to `steps`. A longer schedule is kept, so that a run can be paused within it."""
    key, length = _get_length_key(config), get_scheduler_steps(config)
    if key and length and length < steps:
        config.set_value(key, steps, origin)
    elif length and length > steps:
        config.notes.append(f"ds_config: {key} is {length}, so the run ends at step {steps} ({origin}) in mid-decay.")


def _get_scheduler_type(config: ConfigView) -> str:
    return str(config.get("scheduler.type"))


def _get_length_key(config: ConfigView) -> str | None:
    name = _SCHEDULER_LENGTH_KEYS.get(_get_scheduler_type(config))
    return name and f"scheduler.params.{name}"


def _get_lr_keys(config: ConfigTree) -> list[str | None]:
    names = _SCHEDULER_LR_KEYS.get(_get_scheduler_type(config), (None, None))
    return [name and f"scheduler.params.{name}" for name in names]


def _resolve_optimizer(config: ConfigTree, job: JobConfig, model: LowRankConfig) -> None:
    # DeepSpeed treats an optimizer block without weight_decay as 0, although the default of torch's AdamW is 0.01.
    no_decay = config.get("optimizer") is not None and config.get(WEIGHT_DECAY_KEY) is None
    select_optimizer(config, job, config.get("train_batch_size") * job.seq_len, model.hidden_size)
    resolve_muon_options(config, model)
    peak, _ = _get_lr_keys(config)
    explicit_peak = config.get_explicit(peak) if peak else None
    lr = explicit_peak if isinstance(explicit_peak, int | float) else get_default_lr(config, job, model)
    resolve_number(config, "gradient_clipping", job, "clip", 1.0)
    resolve_number(config, LR_KEY, job, "lr", lr)
    resolve_number(config, WEIGHT_DECAY_KEY, job, "weight_decay", 0.0 if no_decay else 0.01)
    _resolve_adam_options(config)
    if config.get(STAGE_KEY):
        config.set_value("zero_allow_untested_optimizer", True, Origin.from_reason("ds-lowrank checks the optimizer"))
        origin = Origin.from_reason("torch's fused AdamW runs on the host too")
        config.set_value("zero_force_ds_cpu_optimizer", False, origin)


def _resolve_adam_options(config: ConfigTree) -> None:
    name = str(config.get(OPTIMIZER_TYPE_KEY)).lower()
    is_adam = name in ("adam", "adamw")
    if "adam" in name or is_muon(config):
        only_auto = not (is_adam or is_muon(config))
        config.set_default(f"{_PARAMS}.betas", [0.9, 0.95 if is_muon(config) else 0.999], only_auto=only_auto)
        config.set_default(f"{_PARAMS}.eps", 1e-8, only_auto=only_auto)
    implied_mode = True if name == "adamw" else None
    if name != "adam" and config.get(f"{_PARAMS}.adam_w_mode") is not implied_mode:
        config.pop(f"{_PARAMS}.adam_w_mode", "has no effect: only the type Adam takes it.")
    if is_adam and not is_lean(config):
        config.set_default(f"{_PARAMS}.torch_adam", True, Origin.from_reason("needs no compiler"))
    elif config.pop(f"{_PARAMS}.torch_adam") is False:
        config.notes.append("ds_config: optimizer.params.torch_adam has no effect: this optimizer is not compiled.")
    if config.get(f"{_PARAMS}.torch_adam", True) and config.get(f"{_PARAMS}.fp32_optimizer_states") is False:
        config.pop(f"{_PARAMS}.fp32_optimizer_states", "has no effect: for bf16 states, use bf16-lean.")


def _resolve_peak_lr(config: ConfigTree, is_new_lr: bool) -> None:
    """Reconcile the scheduler's peak with the optimizer's learning rate, which overrides it if `is_new_lr`."""
    peak, min_key = _get_lr_keys(config)
    lr = config.get(LR_KEY)
    config.set_default("scheduler.params.warmup_min_lr", 0, only_auto=True)
    if peak is None:
        return
    config.set_default(peak, lr, Origin.from_reason("the optimizer's rate"), only_auto=True)
    previous_peak = config.get(peak)
    if is_new_lr:
        config.set_value(peak, lr, Origin.from_flag("lr"))
        min_lr = config.get(min_key) if min_key else None
        is_scalable = isinstance(previous_peak, int | float) and previous_peak != 0
        if min_key and is_scalable and isinstance(min_lr, int | float) and min_lr > lr:
            config.set_value(min_key, min_lr * lr / previous_peak, Origin.from_reason("in proportion to --lr"))
    elif previous_peak is None and _get_scheduler_type(config) == "WarmupLR":
        return  # only this scheduler defaults to the optimizer's learning rate
    elif previous_peak != lr and (origin := config.origins[LR_KEY]).kind is not OriginKind.DEFAULT:
        override = f"the default of {peak}" if previous_peak is None else f"{peak} = {previous_peak!r}"
        config.notes.append(f"The learning rate {lr!r} ({origin.label}) has no effect: {override} overrides it.")


def get_optimizer_kind(name: str) -> str:
    """Return an identifier for the optimizer type `name`, equal for types whose states are interchangeable."""
    return "adamw" if name.lower() == "adam" else name.lower()


def select_optimizer(config: ConfigTree, job: JobConfig, step_tokens: int, hidden_size: int) -> None:
    """Set the optimizer type. The default ignores the projection and the layout, so that compared runs share it."""
    is_auto = config.get("optimizer") is None or config.get(OPTIMIZER_TYPE_KEY) == AUTO
    apply_optimizer_flag(config, job)
    if not is_auto:
        config.set_default(OPTIMIZER_TYPE_KEY, "AdamW")
    elif step_tokens >= (min_tokens := MUON_TOKENS_PER_WIDTH * hidden_size):
        config.set_default(OPTIMIZER_TYPE_KEY, "Muon")
    else:
        origin = Origin.from_reason(f"default below {min_tokens:,} tokens per step")
        config.set_default(OPTIMIZER_TYPE_KEY, "AdamW", origin)


def set_script_optimizer(config: ConfigTree, job: JobConfig) -> None:
    """Default to AdamW in a script: its sequence length is unknown, and its checkpoints load into one optimizer."""
    if config.get("optimizer") is None:
        config.set_default(f"{_PARAMS}.weight_decay", AUTO)  # a block without this key would mean no decay
    if job.optimizer is None:
        config.set_default(OPTIMIZER_TYPE_KEY, "AdamW")


def apply_optimizer_flag(config: ConfigTree, job: JobConfig) -> None:
    """Apply --optimizer to `config`, and remove the options that the new optimizer would interpret differently."""
    file_type = str(config.get_explicit(OPTIMIZER_TYPE_KEY) or "").lower()
    if job.optimizer in (None, file_type):
        return
    config.set_value(OPTIMIZER_TYPE_KEY, OPTIMIZER_NAMES[job.optimizer], Origin.from_flag("optimizer"))
    if file_type and (file_type, job.optimizer) != ("adam", "adamw"):
        shared = _ADAM_KEYS if "adam" in file_type or file_type == "muon" else _ADAM_KEYS[:2]
        note = f"has no effect: --optimizer is {job.optimizer}."
        for key in [f"{_PARAMS}.{name}" for name in _list_optimizer_options(config) if name not in shared]:
            config.pop(key, None if config.get_user_value(key) is None else note)


def get_default_lr(config: ConfigTree, job: JobConfig, model: LowRankConfig) -> float:
    """Return the default peak learning rate. Under Muon it is higher for narrow models, and AdamW's for wide ones."""
    adamw_lr = min(3e-3, 4 / model.hidden_size) / (1 if model.kind.factored else 3)
    if job.init_from:  # the learning rate for random weights would degrade pretrained ones
        return adamw_lr / 10
    return max(adamw_lr, min(1.6e-2, 2 / model.hidden_size)) if is_muon(config) else adamw_lr


def resolve_muon_options(config: ConfigTree, model: LowRankConfig) -> None:
    if not is_muon(config):
        return
    key = f"{_PARAMS}.{EMBEDDING_FACTOR_KEY}"
    config.set_default(key, 1 if model.tie_word_embeddings else _EMBEDDING_FACTOR)  # if tied, it is also the head
    if type(factor := config.get(key)) not in (int, float) or not 0 < factor < math.inf:
        raise UserError(f"ds_config: {key} must be a number above 0, not {factor!r}.")
    # These are options of DeepSpeed's own Muon, which ds-lowrank does not use.
    for name in ("muon_lr", "adam_lr"):
        if name in _list_optimizer_options(config):
            raise UserError(f"ds_config: {_PARAMS}.{name} is not supported: {_SHARED_LR_REASON}. Remove it.")
    config.pop(f"{_PARAMS}.ns_method", "has no effect: the Newton-Schulz iteration is that of torch.optim.Muon.")


def _list_optimizer_options(config: ConfigTree) -> list[str]:
    config.get(f"{_PARAMS}.lr")  # raises UserError if params is not a block
    return list(config.get(_PARAMS, {}))

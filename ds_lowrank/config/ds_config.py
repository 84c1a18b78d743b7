"""The rules that complete a ds_config's batch sizes, precision and ZeRO options. Flags override the file."""

import math
from collections import Counter

import torch

from ds_lowrank.config import validation
from ds_lowrank.config.optimization import resolve_number, resolve_optimization
from ds_lowrank.config.validation import STAGE_KEY, ZERO
from ds_lowrank.distributed import process_group
from ds_lowrank.distributed.log_redirect import disable_deepspeed_logger
from ds_lowrank.errors import UserError
from ds_lowrank.model import LowRankConfig
from ds_lowrank.model.counts import get_parameter_sizes
from ds_lowrank.optim.factory import check_optimizer_and_schedule, is_lean
from ds_lowrank.settings import JobConfig
from ds_lowrank.settings.config_tree import AUTO, LAYOUT, RESUMED_RUN, USER_FILE, ConfigTree, ConfigView, Origin

MICRO_BATCH_KEY = "train_micro_batch_size_per_gpu"
ACCUMULATION_KEY = "gradient_accumulation_steps"
GLOBAL_BATCH_KEY = "train_batch_size"
GRAD_DTYPE_KEY = "data_types.grad_accum_dtype"
_DEFAULT_MICRO_BATCH = 8
_MAX_STEP_TOKENS = 1 << 28
_MAX_MICRO_TOKENS = 1 << 22
_MAX_BF16_ACCUMULATION = 8
_BUCKET_COUNT, _MAX_BUCKET_SIZE = 16, 50_000_000
_PRECISION_KEYS = {
    "bf16.enabled": ("bf16", "bf16-lean"),
    "fp16.enabled": ("fp16",),
    "torch_autocast.enabled": ("autocast",),
}
_LEAN_KEYS = ("bf16.bf16_master_weights_and_grads", "bf16.bf16_optimizer_states")
DTYPES = {
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp16", "float16", "half"), torch.float16),
    **dict.fromkeys(("fp32", "float32", "float"), torch.float32),
}


def resolve_ds_config(
    config: ConfigTree, job: JobConfig, model: LowRankConfig, world_size: int, device: str, resumed_batch: int | None
) -> None:
    """Complete and validate `config` in place, so that it has no "auto" value and DeepSpeed accepts it.

    `device` is "cpu" or "cuda". `resumed_batch` is the global batch size of a resumed run, in sequences.
    """
    _resolve_batch(config, job, world_size, resumed_batch)
    _resolve_precision(config, job, device)
    _resolve_accumulation(config)
    _resolve_stage(config, job)
    validation.normalize_stage3_keys(config)
    validation.normalize_offload_keys(config)
    validation.reject_unsupported(config, device)
    validation.drop_ignored_keys(config)
    if job.cuda_graphs and (blocker := find_graph_blocker(config, job, world_size)):
        config.notes.append(f"--cuda-graphs has no effect: {blocker}.")
    graphs = uses_graphs(config, job, world_size, device)
    if graphs and device == "cpu":
        config.notes.append("--cuda-graphs is emulated on a CPU. That is for testing, and costs time and memory.")
    if config.get(STAGE_KEY) > 0:
        _set_reduction_defaults(config, model, world_size, device, graphs)
    if config.get(STAGE_KEY) == 3:
        _set_gather_defaults(config, model, world_size, device)
    reason = "or each micro-batch would wait for the device twice"
    config.set_default("timers.throughput.synchronized", False, Origin.from_reason(reason))
    resolve_optimization(config, job, model, resuming=resumed_batch is not None)
    auto_keys = {key for key, value in config.list_leaves() if value == AUTO}
    for key in auto_keys:
        config.pop(key)
    with disable_deepspeed_logger():
        validation.check_with_deepspeed(config, auto_keys)
        check_optimizer_and_schedule(config)
    validation.warn_disabled_blocks(config)
    validation.require_monitors(config)


def _resolve_batch(config: ConfigTree, job: JobConfig, world_size: int, resumed_batch: int | None) -> None:
    """Set the micro-batch size, the accumulation steps and the global batch size, from those that are given."""
    for key in (MICRO_BATCH_KEY, ACCUMULATION_KEY, GLOBAL_BATCH_KEY):
        value = config.get_explicit(key)
        if value is not None and (type(value) is not int or value < 1):
            raise UserError(f"ds_config: {key} must be an integer of at least 1, not {value!r}.")
    micro = job.micro_batch or config.get_explicit(MICRO_BATCH_KEY)
    total = job.global_batch or config.get_explicit(GLOBAL_BATCH_KEY) or resumed_batch
    accumulation = config.get_explicit(ACCUMULATION_KEY)
    if total and (job.micro_batch or job.global_batch or resumed_batch):
        accumulation = None  # derived again below, because the global batch size takes precedence
    if total and resumed_batch and micro and total % (micro * world_size):
        requested, micro = micro, math.gcd(micro, total // world_size)
        config.pop(MICRO_BATCH_KEY)
        config.notes.append(f"The micro-batch is {micro}, not {requested}, so that the run keeps its batch of {total}.")
    if micro is None and total:
        micro = total // world_size // (accumulation or 1)
        if not accumulation:
            micro = max(size for size in range(1, _DEFAULT_MICRO_BATCH + 1) if micro % size == 0)
    micro = micro or _DEFAULT_MICRO_BATCH
    accumulation = accumulation or max(1, (total or 0) // (micro * world_size))
    if total and total != micro * accumulation * world_size:
        raise UserError(
            f"A global batch of {total} is impossible with {world_size} rank(s), a micro-batch of {micro} and "
            f"{accumulation} accumulation step(s): it must be their product."
        )
    total = micro * accumulation * world_size
    limits = (("batch", total, _MAX_STEP_TOKENS, " per step"), ("micro-batch", micro, _MAX_MICRO_TOKENS, ""))
    for name, size, limit, scope in limits:
        if size * job.seq_len > limit:
            raise UserError(f"A {name} of {size:,} × {job.seq_len:,} is above the limit of {limit:,} tokens{scope}.")
    derived = Origin.from_reason("derived from the batch sizes")
    config.set_value(MICRO_BATCH_KEY, micro, Origin.from_flag("micro_batch") if job.micro_batch else derived)
    config.set_value(ACCUMULATION_KEY, accumulation, derived)
    without_flag = RESUMED_RUN if resumed_batch else derived
    config.set_value(GLOBAL_BATCH_KEY, total, Origin.from_flag("global_batch") if job.global_batch else without_flag)


def _resolve_precision(config: ConfigTree, job: JobConfig, device: str) -> None:
    for name, value in (config.pop("bfloat16") or {}).items():  # the legacy name of bf16
        config.set_value(f"bf16.{name}", value, USER_FILE)
    if job.precision:
        for key, precisions in (_PRECISION_KEYS | dict.fromkeys(_LEAN_KEYS, ("bf16-lean",))).items():
            if job.precision in precisions or config.get(key) is not None:
                config.set_value(key, job.precision in precisions, Origin.from_flag("precision"))
        if job.precision == "autocast":
            config.set_value("torch_autocast.dtype", "bfloat16", Origin.from_flag("precision"))
    _select_auto_precision(config, device)
    for key in _PRECISION_KEYS:
        if type(config.get(key, False)) is not bool:
            raise UserError(f"ds_config: {key} must be true or false, not {config.get(key)!r}.")
    if config.get("torch_autocast.enabled"):
        config.set_default("torch_autocast.dtype", "bfloat16")
        if parse_dtype(config.get("torch_autocast.dtype")) != torch.bfloat16 or config.get("fp16.enabled"):
            raise UserError("ds_config: torch_autocast supports bfloat16 only. For fp16, use fp16.enabled without it.")
    if config.get("bf16.enabled"):
        if config.get("bf16.check_grad_overflow") is False:
            origin = Origin.from_reason("ds-lowrank never applies a non-finite step")
            config.set_value("bf16.check_grad_overflow", True, origin)
        if config.get_explicit(_LEAN_KEYS[0]) and not config.get_explicit(_LEAN_KEYS[1]):
            raise UserError(f"ds_config: {_LEAN_KEYS[0]} needs {_LEAN_KEYS[1]}: true as well.")


def get_compute_capability() -> int:
    """Return the major compute capability of the current GPU, or 8 for a plan that is made without a GPU."""
    if process_group.get_device_type() != "cuda":
        return 8
    return torch.cuda.get_device_capability(process_group.get_device())[0]


def _select_auto_precision(config: ConfigTree, device: str) -> None:
    """Replace "auto" with the fastest precision of `device`. Below compute capability 8, bf16 is emulated."""
    capability = get_compute_capability()
    selected_key, reason = None, f"for a {device} device"
    if device == "cuda" and not any(config.get_explicit(key) for key in _PRECISION_KEYS):
        if capability >= 8:
            selected_key = "bf16.enabled"
        elif capability == 7 and config.get("fp16.enabled") is not False:
            selected_key, reason = "fp16.enabled", "for a GPU without bf16"
            if config.get("bf16.enabled") == AUTO:
                config.set_default(selected_key, True, Origin.from_reason(reason))
    for key in _PRECISION_KEYS:
        config.set_default(key, key == selected_key, Origin.from_reason(reason), only_auto=True)
    if device == "cuda" and capability < 8 and (config.get("bf16.enabled") or config.get("torch_autocast.enabled")):
        config.notes.append("This GPU only emulates bf16, so it will be slow. fp16 is its fast precision.")


def get_weight_dtype_name(config: ConfigView) -> str:
    if config.get("bf16.enabled"):
        return "bf16"
    return "fp16" if config.get("fp16.enabled") else "fp32"


def _resolve_accumulation(config: ConfigTree) -> None:
    """Select fp32 for long gradient accumulation: in bf16, the rounding error is 2% after 256 micro-batches."""
    explicit, dtype = config.get_explicit(GRAD_DTYPE_KEY), get_weight_dtype_name(config)
    if explicit is not None and parse_dtype(explicit) not in (torch.float32, DTYPES[dtype]):
        choices = "fp32" if dtype == "fp32" else f"{dtype} or fp32"
        raise UserError(f"ds_config: with {dtype} weights, {GRAD_DTYPE_KEY} must be {choices}, not {explicit!r}.")
    if dtype != "bf16" or explicit or config.get(ACCUMULATION_KEY) <= _MAX_BF16_ACCUMULATION:
        return
    if is_lean(config):
        config.notes.append(
            f"bf16-lean sums {config.get(ACCUMULATION_KEY)} micro-batches' gradients in bf16, which rounds them. "
            f'For 2 more bytes per parameter, set {GRAD_DTYPE_KEY} to "fp32".'
        )
    else:
        config.set_default(GRAD_DTYPE_KEY, "fp32", LAYOUT)


def _resolve_stage(config: ConfigTree, job: JobConfig) -> None:
    resolve_number(config, STAGE_KEY, job, "zero_stage", 0)
    if (stage := config.get(STAGE_KEY)) not in range(4):
        raise UserError(f"ds_config: {STAGE_KEY} must be 0, 1, 2 or 3, not {stage}.")
    if stage == 0 and config.get("fp16.enabled"):
        reason = "DeepSpeed's stage 0 unscales fp16 gradients that it never scaled"
        config.pop(STAGE_KEY)
        config.set_value(STAGE_KEY, 1, Origin.from_reason(reason))
        config.notes.append(f"ds_config: {STAGE_KEY} is 1, not 0, with the same update: {reason}.")


def find_graph_blocker(config: ConfigTree, job: JobConfig, world_size: int) -> str | None:
    """Return the reason why `config` cannot replay micro-batches as CUDA graphs, or None if it can."""
    stage = config.get(STAGE_KEY)
    if stage == 3:
        return "ZeRO stage 3 gathers the parameters inside each micro-batch"
    if stage == 2 and world_size > 1:
        return "on several ranks, ZeRO stage 2 reduces the gradients inside each micro-batch"
    if config.get(f"{ZERO}.offload_optimizer.device") == "cpu" or job.offload_codes:
        return "offload copies to the host inside each micro-batch"
    return None


def uses_graphs(config: ConfigTree, job: JobConfig, world_size: int, device: str) -> bool:
    requested = device == "cuda" if job.cuda_graphs is None else job.cuda_graphs
    return requested and find_graph_blocker(config, job, world_size) is None


def _set_reduction_defaults(
    config: ConfigTree, model: LowRankConfig, world_size: int, device: str, graphs: bool
) -> None:
    """Overlap a few large gradient reductions with backward on several GPUs. A single rank needs no bucket."""
    stage, bucket_size = config.get(STAGE_KEY), model.hidden_size**2
    is_multi_gpu = device == "cuda" and world_size > 1
    if is_multi_gpu:
        bucket_size = max(bucket_size, min(_MAX_BUCKET_SIZE, sum(get_parameter_sizes(model).values()) // _BUCKET_COUNT))
    config.set_default(f"{ZERO}.reduce_bucket_size", bucket_size, LAYOUT)
    if stage == 3:
        return  # stage 3 overlaps by default
    config.set_default(f"{ZERO}.overlap_comm", is_multi_gpu and not graphs, LAYOUT)
    needs_bucket = (
        world_size > 1
        or config.get_user_value(f"{ZERO}.reduce_bucket_size")
        or config.get(f"{ZERO}.overlap_comm")
        or config.get(f"{ZERO}.offload_optimizer")
        or (stage == 2 and config.get_explicit(GRAD_DTYPE_KEY) and not graphs)
    )
    if not needs_bucket:
        config.set_default(f"{ZERO}.contiguous_gradients", False, LAYOUT)


def _set_gather_defaults(config: ConfigTree, model: LowRankConfig, world_size: int, device: str) -> None:
    """Set the ZeRO-3 defaults, so that parameters are released after use and prefetched one layer ahead."""
    from_size = Origin.from_reason("from the model's size")
    config.set_default(f"{ZERO}.stage3_param_persistence_threshold", 10 * model.hidden_size, from_size)
    # DeepSpeed's 1e9 would keep most models fully gathered between forward and backward.
    config.set_default(f"{ZERO}.stage3_max_reuse_distance", 0, from_size)
    prefetch_key = f"{ZERO}.stage3_prefetch_bucket_size"
    if world_size == 1 and not (device == "cuda" and config.get(f"{ZERO}.offload_param")):
        # No parameter is transferred, so transformers' value is sufficient.
        config.set_default(prefetch_key, int(0.9 * model.hidden_size**2), LAYOUT)
    elif config.get_explicit(prefetch_key) is None:
        # Prefetch one full layer. CR-Net's first layer has full rank, so it is larger than the others.
        first_size, *other_sizes = _count_layer_parameters(model)
        layer_size = max(other_sizes, default=first_size)
        config.set_default(prefetch_key, layer_size, LAYOUT)
        # Every module call prefetches another bucket, so only this limit bounds the number of gathered layers.
        config.set_default(f"{ZERO}.stage3_max_live_parameters", max(first_size, layer_size) + layer_size, LAYOUT)


def _count_layer_parameters(model: LowRankConfig) -> list[int]:
    sizes: Counter[str] = Counter()
    for name, size in get_parameter_sizes(model).items():
        if ".layers." in name:
            sizes[name.split(".")[2]] += size
    return list(sizes.values())


def parse_dtype(name: object) -> torch.dtype | None:
    return DTYPES.get(str(name).lower().removeprefix("torch."))

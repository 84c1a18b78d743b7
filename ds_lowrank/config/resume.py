"""What a run stores of its configuration, the merge of that with a resume's file and flags, and its checks."""

import glob
from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, cast

from pydantic import ByteSize

from ds_lowrank.config.ds_config import ACCUMULATION_KEY, GLOBAL_BATCH_KEY, GRAD_DTYPE_KEY, MICRO_BATCH_KEY
from ds_lowrank.config.merge import (
    MergedConfig,
    merge_config,
    merge_settings,
    parse_assignments,
    serialize_model_config,
)
from ds_lowrank.config.optimization import get_decay_steps, get_optimizer_kind, get_warmup_steps
from ds_lowrank.config.resolve import ResolvedConfig, build_recompute_config
from ds_lowrank.config.validation import STAGE_KEY
from ds_lowrank.errors import UserError
from ds_lowrank.model import LowRankConfig
from ds_lowrank.model.counts import count_parameters_and_flops
from ds_lowrank.optim.factory import get_lr_factor
from ds_lowrank.runs.migrations import infer_user_values
from ds_lowrank.runs.record import Counts, RunRecord, format_value, get_library_versions
from ds_lowrank.settings import FLAG_OF_KEY, JobConfig
from ds_lowrank.settings.config_tree import (
    AUTO,
    BUNDLED_DIRECTORIES,
    USER_FILE,
    ConfigTree,
    Origin,
    OriginKind,
    read_ds_config,
)
from ds_lowrank.storage import read_settings_file

_PATH_SETTINGS = ("data", "eval_data", "tokenizer")
_SCHEDULE_SETTINGS = ("steps", "schedule", "decay_steps")
_PLANNED_SETTINGS = ("micro_batch", "zero_stage", "recompute", "checkpoints", "tile_tokens", "offload_codes")
# Interdependent keys, which a file replaces all at once if it edits one, and the settings that override them.
_KEY_GROUPS = {
    ("bf16.*", "bfloat16.*", "fp16.*", "torch_autocast.*"): ("precision",),
    (MICRO_BATCH_KEY, ACCUMULATION_KEY, GLOBAL_BATCH_KEY): ("micro_batch", "global_batch"),
    ("scheduler.*",): ("schedule", "decay_steps", "warmup_steps"),
}


def merge_resumed_config(flags: JobConfig, record: RunRecord, world_size: int, device: str) -> MergedConfig:
    """Merge `flags` over the run stored as `record`, to resume it on `world_size` ranks of type `device`.

    A setting that is not given keeps the value with which the run trained, whatever the current default is.
    """
    overrides, stored = flags.select_fields(JobConfig).get_explicit_values(), get_stored_settings(record)
    config, user_config = _restore_ds_config(record), record["written_ds_config"]
    edited: dict[str, Any] = {}
    superseded: set[str] = set()
    if "deepspeed_config" in overrides and not _is_same_bundled_config(flags.deepspeed_config, record):
        previous_block = merge_config(JobConfig(), user_config or {}).job.get_explicit_values()
        user_config = read_ds_config(flags.deepspeed_config)
        block = merge_config(JobConfig(), user_config).job.get_explicit_values()
        edited = {name: value for name, value in block.items() if previous_block.get(name) != value}
        is_same_file = Path(flags.deepspeed_config).name == Path(record["settings"]["deepspeed_config"]).name
        superseded = _apply_file_edits(config, record, user_config, is_same_file=is_same_file)

    budget = (stored | edited | overrides).get("budget")
    is_planned = (budget, world_size, device) == (record["settings"]["budget"], record["world_size"], record["device"])
    needs_plan = bool(budget) and not is_planned
    if needs_plan:
        superseded.update(_PLANNED_SETTINGS)
    stored = {name: value for name, value in stored.items() if name not in superseded}
    job = merge_settings(stored=stored, file=edited, flags=overrides)

    stage = config.get(STAGE_KEY) if job.zero_stage is None else job.zero_stage
    if stage != record["ds_config"][STAGE_KEY]["value"]:
        _drop_derived_keys(config, "zero_optimization.*")
    if "precision" in superseded or job.precision not in (None, record["precision"]):
        _drop_derived_keys(config, GRAD_DTYPE_KEY)
    fields = _merge_model_fields(job, record, reads_model_file="model" in edited | overrides)
    job = _restore_derived_settings(job, config, record, restores_recompute=not needs_plan)
    resumed_batch = record["ds_config"][GLOBAL_BATCH_KEY]["value"]
    return MergedConfig(job, config.freeze(), user_config, fields, resumed_batch, is_planned)


def get_stored_settings(record: RunRecord) -> dict[str, Any]:
    """Return the settings of `record` that differ from the current defaults, and `steps`, as `JobConfig` values.

    The others are omitted because some checks distinguish an explicit value from a default.
    """
    defaults = JobConfig().model_dump(mode="json")
    settings = {name: value for name, value in record["settings"].items() if value != defaults.get(name, value)}
    settings["steps"] = record["settings"]["steps"]
    if "budget" in settings:
        settings["budget"] = ByteSize(settings["budget"])
    directory = Path(record["working_folder"])
    for name in settings.keys() & _PATH_SETTINGS:
        if isinstance(settings[name], str):
            settings[name] = _resolve_path(settings[name], directory)
        else:
            settings[name] = [_resolve_path(pattern, directory) for pattern in settings[name]]
    return settings


def _resolve_path(pattern: str, working_directory: Path) -> str:
    """Return the path or glob `pattern`, prefixed with the run's `working_directory` if it matches only there."""

    def has_match(path: Path) -> bool:
        return path.exists() or any(glob.iglob(str(path), recursive=True))  # noqa: PTH207 (the pattern is absolute)

    prefixed = working_directory / pattern
    return str(prefixed) if not has_match(Path(pattern)) and has_match(prefixed) else pattern


def _restore_ds_config(record: RunRecord) -> ConfigTree:
    """Rebuild the effective ds_config of `record`, without the values that depend on the world size or `steps`."""
    config = ConfigTree({})
    for key, entry in record["ds_config"].items():
        origin = Origin.from_string(entry["origin"])
        if key.startswith("scheduler.") and origin.replaced_auto:
            config.set_value(key, AUTO, USER_FILE)
        elif key != ACCUMULATION_KEY and origin.kind is not OriginKind.LAYOUT:
            config.set_value(key, entry["value"], origin)
    return config


def _is_same_bundled_config(name: str, record: RunRecord) -> bool:
    """Return whether `name` is the bundled ds_config of `record`, whose edits are this release's, not the user's."""
    path, previous_name = Path(name).expanduser(), record["settings"]["deepspeed_config"]
    if name == previous_name and not path.is_file():
        return True
    is_bundled = path.resolve().parent in map(Path.resolve, BUNDLED_DIRECTORIES)
    return is_bundled and record["written_ds_config"] is None and path.stem == Path(previous_name).stem


def _apply_file_edits(
    config: ConfigTree, record: RunRecord, user_config: Mapping[str, Any], *, is_same_file: bool
) -> set[str]:
    """Apply to `config` the keys in which `user_config` differs from the file of `record`.

    `is_same_file` says whether both files have one name. Returns the stored settings that the edits supersede.
    """
    current = _flatten_user_config(user_config)
    if record["written_ds_config"] is None:
        previous = infer_user_values(record["ds_config"], unedited=current if is_same_file else {})
    else:
        previous = _flatten_user_config(record["written_ds_config"])
    superseded: set[str] = set()
    for patterns in dict.fromkeys(map(_get_key_group, previous | current)):
        explicit = _select_explicit(current, patterns)
        is_unchanged = explicit == _select_explicit(previous, patterns)
        if is_unchanged or (not explicit and _is_retained(patterns[0], is_same_file)):
            continue
        for key in _select_keys(dict(config.list_leaves()), patterns):
            _drop_key(config, key)
        for key, value in _select_keys(current, patterns).items():
            config.set_value(key, value, USER_FILE)
        superseded.update(_KEY_GROUPS.get(patterns) or [FLAG_OF_KEY[key] for key in patterns if key in FLAG_OF_KEY])
    return superseded


def _is_retained(key: str, is_same_file: bool) -> bool:
    """Return whether a run keeps `key` when its ds_config omits it. Another file need not repeat the optimizer."""
    if key.startswith(("optimizer.", "scheduler.")) and not is_same_file:
        return True
    return key == "bf16.*" or (key in FLAG_OF_KEY and not key.startswith("zero_optimization."))


def _flatten_user_config(user_config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in ConfigTree(user_config).list_leaves() if not key.startswith("lowrank.")}


def _get_key_group(key: str) -> tuple[str, ...]:
    return next((patterns for patterns in _KEY_GROUPS if _select_keys({key: None}, patterns)), (key,))


def _select_keys(values: Mapping[str, Any], patterns: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if any(fnmatch(key, pattern) for pattern in patterns)}


def _select_explicit(values: Mapping[str, Any], patterns: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in _select_keys(values, patterns).items() if value != AUTO}


def _drop_derived_keys(config: ConfigTree, pattern: str) -> None:
    """Remove the keys of `config` that match `pattern` and were derived for another ZeRO stage or precision."""
    for key in _select_keys(dict(config.list_leaves()), (pattern,)):
        if key not in FLAG_OF_KEY and config.origins[key] != USER_FILE:
            _drop_key(config, key)


def _drop_key(config: ConfigTree, key: str) -> None:
    """Remove `key` from `config`, and the blocks that become empty: to DeepSpeed, an empty block enables a feature."""
    config.pop(key)
    while (key := key.rpartition(".")[0]) and config.get(key) == {}:
        config.pop(key)


def _merge_model_fields(job: JobConfig, record: RunRecord, *, reads_model_file: bool) -> dict[str, Any] | None:
    """Return the model fields of `record` with the new assignments of `job`, or None if `job` names another model.

    With `reads_model_file`, the fields in the file `job.model` apply too, so that an edit is rejected by its name.
    """
    if job.model.lower() != record["settings"]["model"].lower():
        return None
    fields, path = record["model"], Path(job.model).expanduser()
    from_file = {}
    if reads_model_file and path.is_file():
        content = read_settings_file(path)
        from_file = {name: content[name] for name in content.keys() & {*fields, "rope_theta"} - {"model_type"}}
    # The stored fields already include the previous assignments, with the defaults of that release.
    previous, current = parse_assignments(record["settings"]["set"]), parse_assignments(job.set)
    changes = {name: value for name, value in from_file.items() if name not in current}
    changes |= {name: value for name, value in current.items() if (name, value) not in previous.items()}
    return LowRankConfig.apply_overrides(fields, changes)


def _restore_derived_settings(
    job: JobConfig, config: ConfigTree, record: RunRecord, *, restores_recompute: bool
) -> JobConfig:
    """Return `job` with the values of `record` for the derived defaults that would change under `job` and `config`.

    For example, more --steps must not start a second warm-up. `restores_recompute` includes the recompute mode.
    """
    model = LowRankConfig.from_fields(**record["model"])
    derived: dict[str, Any] = {"lr_factor": get_lr_factor(model.projection, job)}
    has_builtin_schedule = config.get("scheduler") is None or "schedule" in job.model_fields_set
    if has_builtin_schedule or config.get("scheduler.params.warmup_num_steps") == AUTO:
        derived["warmup_steps"] = get_warmup_steps(job)
    if restores_recompute:
        derived["recompute"] = build_recompute_config(job, model).mode
    stored = {name: record.get(name) for name in derived if getattr(job, name) is None}
    return job.with_overrides(**{name: value for name, value in stored.items() if value != derived[name]})


def create_run_record(resolved_config: ResolvedConfig, corpus: str, validation_corpus: str | None) -> RunRecord:
    """Create the record of a new run of `resolved_config`. `corpus` and `validation_corpus` are fingerprints."""
    job = resolved_config.job
    optimizer = get_optimizer_kind(str(resolved_config.config.get("optimizer.type")))
    identity = {"corpus": corpus, "seq_len": job.seq_len, "seed": job.seed, "padded": job.padded}
    return {
        "model": serialize_model_config(resolved_config.model),
        "identity": identity | {"optimizer": optimizer},
        "settings": job.model_dump(mode="json"),
        "validation_corpus": validation_corpus,
        "counts": cast(Counts, count_parameters_and_flops(resolved_config.model, job.seq_len)),
        "recompute": resolved_config.recompute.mode,
        "precision": resolved_config.zero_config.precision,
        "warmup_steps": get_warmup_steps(job),
        "lr_factor": get_lr_factor(resolved_config.model.projection, job),
        "ds_config": resolved_config.config.with_origins(),
        "world_size": resolved_config.zero_config.world_size,
        "device": resolved_config.zero_config.device,
        "versions": get_library_versions(),
        "working_folder": str(Path.cwd()),
        "written_ds_config": None,
        "changes": [],
        "started_from": None,
        "has_saved": False,
    }


def check_same_run(previous: RunRecord, record: RunRecord, directory: Path) -> None:
    """Raise UserError if `record` has another identity or model than `previous`, the run in `directory`."""
    # Rebuilt by this release, so that a field which is newer than the run has its default on both sides.
    previous_model = serialize_model_config(LowRankConfig.from_fields(**previous["model"]))
    parts = (("", previous["identity"], record["identity"]), ("model: ", previous_model, record["model"]))
    for prefix, before, after in parts:
        for name, value in before.items():
            if after.get(name) != value:
                detail = f"{prefix}{name} was {format_value(value)}, and is now {format_value(after.get(name))}"
                raise UserError(
                    f"{directory} holds another run ({'corpus or tokenizer' if name == 'corpus' else detail}). "
                    f"Choose another --output; with --init-from {directory}, it starts from this run's weights."
                )


def check_same_source(previous: RunRecord, init_from: str | None, directory: Path) -> None:
    """Raise UserError unless `init_from` names the source, which may be deleted, of `previous` in `directory`."""
    if init_from is None or init_from == previous["settings"].get("init_from"):
        return
    if source := previous["started_from"]:
        path, weights = Path(init_from).expanduser().resolve(), Path(source["path"])
        if path == weights or (source["step"] is not None and path == weights.parent.parent):
            return
    raise UserError(
        f"{directory} holds a run that started from {source['name'] if source else 'random weights'}, "
        f"not from {init_from}. Choose another --output for a new run, or omit --init-from to resume this one."
    )


def is_decay_extended(previous: RunRecord, record: RunRecord, step: int) -> bool:
    """Return whether the built-in schedule of `previous` was decaying at `step`, and `record` has more steps."""
    schedule = {name: value for name, value in previous["settings"].items() if name in _SCHEDULE_SETTINGS}
    job = JobConfig.from_values(**schedule, warmup_steps=previous["warmup_steps"])
    is_longer = record["settings"]["steps"] > job.steps and "scheduler.type" not in previous["ds_config"]
    return is_longer and step > job.steps - get_decay_steps(job)

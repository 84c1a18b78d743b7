"""The first stage of configuration: combines defaults, a stored run or source, the ds_config file and the flags."""

import copy
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import hjson

from ds_lowrank.config.model_source import read_model_fields
from ds_lowrank.config.optimization import get_scheduler_steps
from ds_lowrank.errors import UserError
from ds_lowrank.model import LowRankConfig
from ds_lowrank.settings import JobConfig, format_flag
from ds_lowrank.settings.config_tree import DEFAULT, USER_FILE, ConfigTree, ConfigView, read_ds_config

Layer = Mapping[str, Any]  # values by the name of their setting
_EMPTY: Layer = MappingProxyType({})
_VOCABULARY_MULTIPLE = 64


@dataclass(frozen=True)
class MergedConfig:
    """The input of `resolve_config`. Values that depend on the model or the devices are still unset or "auto"."""

    job: JobConfig
    config: ConfigView  # without its "lowrank" block, which is part of `job`
    user_config: dict[str, Any] | None = None  # the ds_config as the user gave it, if that is known
    model_fields: dict[str, Any] | None = None  # of a stored model, which replaces the current preset
    resumed_batch: int | None = None  # the global batch size of the resumed run
    is_planned: bool = False  # a resume on the same budget and devices, which skips the planner

    def build_model_config(self, tokenizer_size: int | None = None) -> LowRankConfig:
        """Build the stored model's config, or else the one that `job` names, for `tokenizer_size` tokens."""
        if self.model_fields is None:
            return create_model_config(self.job, tokenizer_size)
        return LowRankConfig.from_fields(**copy.deepcopy(self.model_fields))


def merge_settings(
    *, defaults: Layer = _EMPTY, stored: Layer = _EMPTY, file: Layer = _EMPTY, flags: Layer = _EMPTY
) -> JobConfig:
    """Apply the order of precedence: `defaults` < `stored` (a resumed run or a source) < `file` < `flags`.

    The assignments of `set` accumulate, so that --set does not discard those of a recipe or of a stored run.
    """
    layers = (defaults, stored, file, flags)
    values = {name: value for layer in layers for name, value in layer.items()}
    if "set" in values:
        pairs = [pair for layer in layers for pair in layer.get("set", ())]
        values["set"] = tuple(pair for index, pair in enumerate(pairs) if pair not in pairs[index + 1 :])
    return JobConfig.from_values(**values)


def merge_config(
    flags: JobConfig, user_config: str | Path | Mapping[str, Any] | None = None, *, infer_steps: bool = True
) -> MergedConfig:
    """Merge `flags` over `user_config`: a ds_config's path or content, by default the one that `flags` names.

    With `infer_steps`, the length of the ds_config's scheduler is the default of `steps`.
    """
    is_default = user_config is None and "deepspeed_config" not in flags.model_fields_set
    user_config = flags.deepspeed_config if user_config is None else user_config
    content = dict(user_config) if isinstance(user_config, Mapping) else read_ds_config(user_config)
    config = ConfigTree(content, DEFAULT if is_default else USER_FILE)
    block = _pop_lowrank_block(config)
    overrides = flags.select_fields(JobConfig).get_explicit_values()
    for name in sorted(overrides.keys() & block.keys() - {"set", "deepspeed_config"}):
        if overrides[name] != block[name]:
            config.notes.append(
                f"ds_config: lowrank.{name} is {overrides[name]!r} ({format_flag(name)}), not {block[name]!r}."
            )
    steps = get_scheduler_steps(config) if infer_steps and "steps" not in {*block, *overrides} else None
    job = merge_settings(defaults={"steps": steps} if steps else {}, file=block, flags=overrides)
    return MergedConfig(job, config.freeze(), content)


def _pop_lowrank_block(config: ConfigTree) -> Layer:
    """Remove the "lowrank" block from `config`, and return its validated settings."""
    block = config.pop("lowrank") or {}
    if not isinstance(block, dict):
        raise UserError('ds_config: "lowrank" must be a block in braces.')
    values = {key.replace("-", "_"): value for key, value in block.items()}
    try:
        return JobConfig.from_values(**values).get_explicit_values()
    except UserError as error:
        raise UserError(f'ds_config, in the "lowrank" block: {error}') from None


def add_train_defaults(merged: MergedConfig) -> MergedConfig:
    """Return `merged` with the defaults that only a new run of `train` has."""
    defaults: dict[str, Any] = {"steps": merged.job.steps}  # only an explicit value creates a schedule
    if merged.job.data == ("demo",):
        defaults["eval_data"] = ("demo-validation",)
    return replace(merged, job=merge_settings(defaults=defaults, flags=merged.job.get_explicit_values()))


def parse_assignments(pairs: Iterable[str], flag: str = "--set") -> dict[str, Any]:
    """Parse the KEY=VALUE `pairs` of `flag`. Each value has the syntax of a ds_config value."""
    values = {}
    for pair in pairs:
        key, _, text = pair.partition("=")
        try:
            if not text:
                raise ValueError
            values[key] = hjson.loads(f"{{value: {text}\n}}")["value"]
        except (ValueError, RecursionError):
            raise UserError(f"{flag} takes KEY=VALUE, not {pair[:80]!r}.") from None
    return values


def create_model_config(job: JobConfig, tokenizer_size: int | None = None) -> LowRankConfig:
    """Create the config of `job.model` with `job.set` applied, and a vocabulary of at least `tokenizer_size`."""
    preset, file_fields = read_model_fields(job.model)
    if tokenizer_size:
        preset["vocab_size"] = math.ceil(tokenizer_size / _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE
    fields = LowRankConfig.apply_overrides(preset | file_fields, parse_assignments(job.set))
    config = LowRankConfig.from_fields(**fields)
    if tokenizer_size and config.vocab_size < tokenizer_size:
        raise UserError(
            f"The tokenizer has token ids up to {tokenizer_size - 1}, past the model's vocabulary of "
            f"{config.vocab_size}. Omit vocab_size to derive it from the tokenizer."
        )
    return config


def serialize_model_config(model: LowRankConfig) -> dict[str, Any]:
    fields = model.to_diff_dict()
    fields.pop("transformers_version", None)
    return fields

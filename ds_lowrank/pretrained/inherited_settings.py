"""The settings that a new run inherits from its --init-from source, and the model fields that must match it."""

import dataclasses
from dataclasses import replace
from typing import Any

from ds_lowrank.config.ds_config import ACCUMULATION_KEY, GLOBAL_BATCH_KEY, MICRO_BATCH_KEY
from ds_lowrank.config.merge import MergedConfig, merge_settings, parse_assignments, serialize_model_config
from ds_lowrank.config.model_source import read_model_fields
from ds_lowrank.config.optimization import OPTIMIZER_TYPE_KEY, get_optimizer_kind
from ds_lowrank.config.resume import get_stored_settings
from ds_lowrank.config.validation import warn_ignored_settings
from ds_lowrank.errors import UserError
from ds_lowrank.model import LowRankConfig
from ds_lowrank.pretrained.source import PretrainedSource
from ds_lowrank.runs.record import RunRecord, format_value
from ds_lowrank.settings import FLAG_OF_KEY, DataConfig, JobConfig, format_flag
from ds_lowrank.settings.config_tree import ConfigTree, Origin

_SHAPE_FIELDS = (
    *("family", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "vocab_size", "tie_word_embeddings"),
)
_INITIALIZATION_FIELDS = ("initializer_range", "embedding_init_std", "beta_init", "b_init_scale")
_SERIALIZATION_FIELDS = ("architectures", "dtype")
_SEQUENCE_SETTINGS = ("seq_len", "padded", "mask_documents")
_DATA_SETTINGS = ("seed", *(name for name in DataConfig.model_fields if name != "tokenizer"))
_KERNEL_KEYS = ("optimizer.params.torch_adam", "optimizer.params.fp32_optimizer_states")


def merge_source_config(merged: MergedConfig, source: PretrainedSource, world_size: int) -> MergedConfig:
    """Return `merged` with the model of `source`, and with its settings where the flags and the file have none.

    The source's global batch is inherited only if `world_size` ranks can share it. A note lists what is inherited.
    """
    job = merge_settings(stored={"model": source.name}, flags=merged.job.get_explicit_values())
    config = merged.config.copy()
    model = _inherit_model_config(job, config, source)
    inherited = {name: source.settings[name] for name in _SEQUENCE_SETTINGS if name in source.settings}
    inherited_keys: list[str] = []
    if job.continue_data:
        if source.run is None:
            raise UserError(f"--continue-data needs a run or a checkpoint as --init-from, not {source.name}.")
        inherited |= {name: value for name, value in get_stored_settings(source.run).items() if name in _DATA_SETTINGS}
    if source.run and model.projection == source.model.projection:
        inherited |= _inherit_global_batch(job, config, source.run, world_size)
        if _get_requested_optimizer(job, config) in (None, source.run["identity"]["optimizer"]):
            inherited |= {name: source.settings[name] for name in ("lr_factor", "decay_embeddings")}
            inherited_keys = _inherit_optimizer(config, source.run)
    inherited = {name: value for name, value in inherited.items() if value != getattr(job, name)}

    listed = {name: value for name, value in inherited.items() if name not in job.model_fields_set}
    for key in inherited_keys:
        if key in FLAG_OF_KEY and getattr(job, FLAG_OF_KEY[key]) is None:
            listed[FLAG_OF_KEY[key]] = config.get(key)
    if listed:
        config.notes.append(f"As in {source.name}: {', '.join(_format_flag(*setting) for setting in listed.items())}.")
    if model.projection == source.model.projection:
        warn_ignored_settings(config, job, ["fit_tokens"], "the source is not converted")
    job = merge_settings(stored=inherited, flags=job.get_explicit_values())
    if "data" not in job.model_fields_set and source.settings.get("data", ["demo"]) != ["demo"]:
        config.notes.append("With no --data the run trains on the demo text. --continue-data takes the source's data.")
    return replace(merged, job=job, config=config.freeze(), model_fields=serialize_model_config(model))


def _format_flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return format_flag(name if value else f"no_{name}")
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    return f"{format_flag(name)} {text:.80}"


def _inherit_model_config(job: JobConfig, config: ConfigTree, source: PretrainedSource) -> LowRankConfig:
    """Return the config of `source` with --model and --set of `job` applied. Adds notes to `config`."""
    field_names = {field.name for field in dataclasses.fields(LowRankConfig)}.difference(_SERIALIZATION_FIELDS)
    fields = {name: value for name, value in serialize_model_config(source.model).items() if name in field_names}
    # RoPE scaling extends the context from this length.
    fields["max_position_embeddings"] = source.settings.get("seq_len", source.model.max_position_embeddings)
    if job.model != source.name:
        preset, overrides = read_model_fields(job.model)
        preset.pop("vocab_size", None)  # the tokenizer determines it, not the preset
        fields = LowRankConfig.apply_overrides(fields, preset | overrides)
    model = LowRankConfig.from_fields(**LowRankConfig.apply_overrides(fields, parse_assignments(job.set, "--set")))
    _check_same_shape(source, model)

    ignored = [name for name in _INITIALIZATION_FIELDS if getattr(model, name) != getattr(source.model, name)]
    if ignored:
        config.notes.append(f"Model config: all weights are loaded, so these have no effect: {', '.join(ignored)}.")
    if not model.kind.factored and model.rank not in (None, source.model.rank):
        config.notes.append("Model config: rank has no effect at full rank. To convert, add --set projection=crnet.")
    return model


def _check_same_shape(source: PretrainedSource, model: LowRankConfig) -> None:
    """Raise UserError unless the weights of `source` can be loaded into `model`, or converted to it."""
    stored = source.model
    compared = {name: (getattr(stored, name), getattr(model, name)) for name in _SHAPE_FIELDS}
    if model.projection == stored.projection:
        compared["the rank of each layer"] = (stored.get_layer_ranks(), model.get_layer_ranks())
        if model.kind.nonlinear:
            compared["outer_silu"] = (stored.outer_silu, model.outer_silu)
    for name, (source_value, requested) in compared.items():
        if source_value != requested:
            raise UserError(
                f"{source.name} is a model of another shape: {name} is {format_value(source_value)} there, and "
                f"{format_value(requested)} here. Without --model and --set, the run takes the source's shape."
            )
    if model.projection != stored.projection and (stored.projection, model.projection) != ("full", "crnet"):
        reason = " A matrix cannot be factored around CoLA's SiLU." if model.kind.nonlinear else ""
        raise UserError(
            f"--init-from cannot turn {source.name} ({stored.projection}) into a {model.projection} model: "
            f"it converts only full to crnet.{reason}"
        )


def _inherit_global_batch(job: JobConfig, config: ConfigTree, run: RunRecord, world_size: int) -> dict[str, int]:
    """Return the global batch of `run`, which its learning rate suits, unless it conflicts with the new layout."""
    global_batch = run["ds_config"][GLOBAL_BATCH_KEY]["value"]
    micro_batch = job.micro_batch or config.get_explicit(MICRO_BATCH_KEY) or 1
    is_explicit = config.get_explicit(GLOBAL_BATCH_KEY) or config.get_explicit(ACCUMULATION_KEY)
    if is_explicit or type(micro_batch) is not int or global_batch % (micro_batch * world_size):
        return {}
    return {"global_batch": global_batch}


def _get_requested_optimizer(job: JobConfig, config: ConfigTree) -> str | None:
    name = job.optimizer or config.get_user_value(OPTIMIZER_TYPE_KEY)
    return get_optimizer_kind(str(name)) if name else None


def _inherit_optimizer(config: ConfigTree, run: RunRecord) -> list[str]:
    """Copy the optimizer keys of `run` that the user did not set into `config`, and return those keys."""
    keys = [key for key in run["ds_config"] if key.startswith("optimizer.") or key == "gradient_clipping"]
    keys = [key for key in keys if key not in _KERNEL_KEYS and config.get_user_value(key) is None]
    for key in keys:
        config.set_value(key, run["ds_config"][key]["value"], Origin.from_flag("init_from"))
    return keys

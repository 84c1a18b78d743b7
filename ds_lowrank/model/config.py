"""The model's configuration, with transformers' field names, validated on construction."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from transformers import GenerationConfig, PreTrainedConfig

from .checks import FIXED_FIELDS, find_field_errors, is_count
from .errors import UserError, format_suggestion
from .hf_configs import convert_hf_config
from .kinds import FAMILIES, FULL, PROJECTIONS, Family, ProjectionKind, get_layer_types, has_default_layer_types
from .presets import get_preset_fields
from .rope import fill_rope_defaults, find_rope_errors, is_by_layer_type, map_parameter_sets

SITES = ("q", "k", "v", "o", "gate", "up", "down")
FORMAT_VERSION = 1
_LOWRANK_FIELDS = ("projection", "rank", "outer_silu", "full_first_layer", "beta_init", "learn_beta", "b_init_scale")
_LEGACY_FIELDS = ("rope_theta", "rope_scaling")  # transformers 5 moved both into rope_parameters
_FILE_KEYS = (*_LEGACY_FIELDS, *FIXED_FIELDS, "layer_types", "model_type", "auto_map", "pretraining_tp", "torch_dtype")
# Keywords that transformers passes to the constructor of any config.
_GENERAL_KEYWORDS = (
    *("attn_implementation", "experts_implementation", "output_attentions", "num_labels", "name_or_path"),
    *("quantization_config", "finetuning_task", "task_specific_params", *vars(GenerationConfig())),
)
_TYPO_CUTOFF = 0.85  # the similarity to a low-rank field from which a key counts as misspelled


def _raise_errors(errors: list[str]) -> None:
    sentences = [error if error.endswith("?") else f"{error}." for error in errors]
    if len(sentences) > 1:
        raise UserError("\n  ".join((f"Model config, {len(sentences)} errors:", *sentences)))
    if sentences:
        raise UserError(f"Model config: {sentences[0]}")


def _is_like_lowrank_field(name: str) -> bool:
    return bool(format_suggestion(name, _LOWRANK_FIELDS, _TYPO_CUTOFF))


class LowRankConfig(PreTrainedConfig):
    """A decoder of one `family` whose projections, seven in each layer, are all of one kind. See docs/models.md."""

    model_type = "ds_lowrank"
    keys_to_ignore_at_inference: ClassVar = ["past_key_values", "cache"]

    family: str = "llama"
    projection: str = "crnet"
    vocab_size: int = 32_000
    hidden_size: int = 512
    intermediate_size: int = 1376
    num_hidden_layers: int = 8
    num_attention_heads: int = 8
    num_key_value_heads: int | None = None
    head_dim: int = None  # type: ignore[assignment]
    max_position_embeddings: int = 2048
    rms_norm_eps: float | None = None
    rope_parameters: dict[str, Any] | None = None
    sliding_window: int | None = None
    tie_word_embeddings: bool = False
    initializer_range: float = 0.02
    embedding_init_std: float | None = None
    attention_dropout: float = 0.0
    fp32_attention: bool | None = None
    z_loss: float = 0.0
    rank: int | list[int] | None = None
    outer_silu: bool = False
    full_first_layer: bool = True
    beta_init: float = 0.5
    learn_beta: bool = True
    b_init_scale: float = 0.1
    use_cache: bool = True
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        strict = kwargs.pop("_strict", False)
        if (model_type := kwargs.pop("model_type", None)) not in (None, self.model_type):
            kwargs = self.convert_fields(vars(self) | kwargs | {"model_type": model_type})
            self.update({name: kwargs.pop(name) for name in self._get_field_names() if name in kwargs})
        is_saved = model_type == self.model_type  # a saved model must load even with keys that it ignored
        if self.format_version != FORMAT_VERSION:
            _raise_errors([f"format_version {self.format_version!r} is from a later release. Upgrade ds-lowrank"])

        family = FAMILIES[self.family if self.family in tuple(FAMILIES) else "llama"]
        if self.rms_norm_eps is None:
            self.rms_norm_eps = family.rms_norm_eps
        layer_count = self.num_hidden_layers if is_count(self.num_hidden_layers, 1024) else 4
        layer_types = get_layer_types(layer_count, bool(self.sliding_window))
        explicit_types = kwargs.pop("layer_types", None)
        rope = kwargs.pop("rope_scaling", None) or self.rope_parameters
        self.rope_parameters = fill_rope_defaults(rope, kwargs.pop("rope_theta", family.rope_theta), layer_types)

        errors = [*self._find_unknown_fields(kwargs, strict)] if strict or not is_saved else []
        errors += [*find_field_errors(vars(self) | kwargs), *find_rope_errors(self.rope_parameters, is_saved)]
        if explicit_types and not is_saved and not has_default_layer_types(explicit_types, bool(self.sliding_window)):
            errors.append("layer_types can only be three sliding layers and then a full one, with a sliding_window")
        _raise_errors(errors)

        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        if self.sliding_window:
            self.layer_types = layer_types
        super().__post_init__(**{name: value for name, value in kwargs.items() if name not in FIXED_FIELDS})

    def convert_rope_params_to_dict(self, **kwargs: Any) -> dict[str, Any]:
        """Override transformers' hook, which in some releases adds a key beside the sets of each layer type."""
        self.standardize_rope_params()
        return kwargs

    @classmethod
    def _get_field_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def _find_unknown_fields(cls, names: Iterable[str], strict: bool) -> Iterator[str]:
        known = [*cls._get_field_names(), *_FILE_KEYS]
        for name in names:
            is_general = name == "_name_or_path" or (not strict and (name in _GENERAL_KEYWORDS or name.startswith("_")))
            if name not in known and not is_general:
                yield f"there is no field {name!r}.{format_suggestion(name, known)}".rstrip(".")

    @classmethod
    def convert_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Convert the `fields` of any supported config.json to fields of this class.

        Unknown keys of a Hugging Face config are dropped, except misspelled low-rank fields, which validation rejects.
        """
        if fields.get("model_type") in (None, cls.model_type):
            return dict(fields)
        known = {*cls._get_field_names(), *_FILE_KEYS}
        converted = convert_hf_config(fields)
        return {name: value for name, value in converted.items() if name in known or _is_like_lowrank_field(name)}

    @classmethod
    def apply_overrides(cls, fields: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
        """Return `fields` updated with `overrides`. Derived fields are removed, so that they are derived again."""
        fields, overrides = cls.convert_fields(fields), dict(overrides)
        head_count, head_dim = fields.get("num_attention_heads"), fields.get("head_dim")
        if type(head_count) is type(head_dim) is int and head_count * head_dim == fields.get("hidden_size"):  # type: ignore[operator]
            del fields["head_dim"]
        if "sliding_window" in overrides:
            fields.pop("layer_types", None)

        rope = fields.pop("rope_scaling", None) or fields.get("rope_parameters")
        if new_rope := overrides.pop("rope_scaling", None) or overrides.get("rope_parameters"):
            old_rope: Any = rope[FULL] if is_by_layer_type(rope) else rope  # type: ignore[index]
            has_theta = isinstance(old_rope, dict) and "rope_theta" in old_rope
            base = {"rope_theta": old_rope["rope_theta"]} if has_theta else {}
            rope = map_parameter_sets(new_rope, lambda parameters: base | parameters)
        elif "rope_parameters" in overrides:
            rope = None
        if "rope_theta" in overrides:
            theta = {"rope_theta": overrides.pop("rope_theta")}
            rope = map_parameter_sets(rope, lambda parameters: parameters | theta)
        return fields | overrides | {"rope_parameters": rope}

    @classmethod
    def from_fields(cls, **fields: Any) -> "LowRankConfig":
        """Construct from user input. Unlike the constructor, this also rejects transformers' general keywords."""
        return cls(**cls.convert_fields(fields), _strict=True)

    @classmethod
    def from_preset(cls, name: str, **overrides: Any) -> "LowRankConfig":
        return cls.from_fields(**{**get_preset_fields(name), **overrides})

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Validate the overrides of `from_pretrained`, which transformers would assign after construction."""
        if config_dict.get("model_type") == cls.model_type:  # saved, possibly with attributes that the model ignored
            config_dict = {name: value for name, value in config_dict.items() if name not in FIXED_FIELDS}
        elif kwargs.get("return_unused_kwargs"):  # called by a model that will load full-rank weights
            config_dict = {"projection": "full", **config_dict}
        inherited = {field.name for field in dataclasses.fields(PreTrainedConfig)}
        names = [name for name in (*cls._get_field_names(), *_LEGACY_FIELDS, *FIXED_FIELDS) if name not in inherited]
        overrides = {name: kwargs.pop(name) for name in names if name in kwargs}
        _raise_errors([*cls._find_unknown_fields(filter(_is_like_lowrank_field, kwargs), strict=True)])
        return super().from_dict(cls.apply_overrides(config_dict, overrides), **kwargs)

    def to_full_rank(self) -> "LowRankConfig":
        """Return the config of the full-rank model of the same family and size."""
        return type(self)(**{**self.to_dict(), "projection": "full", "rank": None})

    @property
    def kind(self) -> ProjectionKind:
        return PROJECTIONS[self.projection]

    @property
    def architecture(self) -> Family:
        return FAMILIES[self.family]

    def get_site_shape(self, site: str) -> tuple[int, int]:
        """Return (in_features, out_features) of the projection at `site`, one of `SITES`."""
        hidden, mlp = self.hidden_size, self.intermediate_size
        q_width = self.head_dim * self.num_attention_heads
        kv_width = self.head_dim * (self.num_key_value_heads or self.num_attention_heads)
        outputs = {"q": q_width, "k": kv_width, "v": kv_width, "gate": mlp, "up": mlp}
        return {"o": q_width, "down": mlp}.get(site, hidden), outputs.get(site, hidden)

    def get_layer_ranks(self) -> list[int | None]:
        """Return each layer's rank, or None for a full-rank layer."""
        layer_count = self.num_hidden_layers
        if not self.kind.factored:
            return [None] * layer_count
        full_count = int(self.kind.cross_layer and self.full_first_layer)
        rank = max(1, self.hidden_size // 4) if self.rank is None else self.rank
        ranks = list(rank) if isinstance(rank, list | tuple) else [rank] * layer_count
        return [None] * full_count + ranks[len(ranks) - layer_count + full_count :]

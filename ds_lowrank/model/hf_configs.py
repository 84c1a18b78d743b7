"""Conversion of configs from and to transformers' Llama, OLMo and Qwen3, whose parameter names are the same."""

from typing import Any, NamedTuple

from transformers import AutoConfig, PreTrainedConfig

from .checks import is_count
from .errors import UserError
from .kinds import FULL, SLIDING, get_layer_types, has_default_layer_types
from .rope import fill_rope_defaults, is_by_layer_type

# Fields that have the same name and meaning in both configs.
LLAMA_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "rms_norm_eps", "tie_word_embeddings", "max_position_embeddings", "head_dim"),
)
_TOKEN_IDS = ("pad_token_id", "bos_token_id", "eos_token_id")


class HfDefaults(NamedTuple):
    """The family of a Hugging Face `model_type`, and the defaults of its config class."""

    family: str
    rope_theta: float
    head_dim: int | None = None


HF_MODEL_TYPES = {
    "llama": HfDefaults("llama", 10_000.0),
    "olmo2": HfDefaults("olmo", 10_000.0),
    "olmo3": HfDefaults("olmo", 500_000.0),
    "qwen3": HfDefaults("qwen3", 10_000.0, head_dim=128),
}


def convert_hf_config(hf_fields: dict[str, Any]) -> dict[str, Any]:
    """Convert the `hf_fields` of a Hugging Face config to those of `LowRankConfig`. Unknown keys are retained."""
    fields = dict(hf_fields)
    if (model_type := fields.pop("model_type")) not in tuple(HF_MODEL_TYPES):
        raise UserError(f"Model config: model_type is {model_type!r}; use a Llama, Olmo2, Olmo3 or Qwen3 config.")
    defaults = HF_MODEL_TYPES[model_type]
    fields.update(family=defaults.family, head_dim=fields.get("head_dim") or defaults.head_dim, architectures=None)
    fields.pop("auto_map", None)
    for name in _TOKEN_IDS:
        if fields.get(name) == -1:  # early Llama configs write -1 for None
            fields[name] = None

    explicit_types = fields.pop("layer_types", None)
    types = explicit_types if isinstance(explicit_types, list) else None
    layer_count = fields["num_hidden_layers"] if is_count(fields.get("num_hidden_layers"), 1024) else 4
    if model_type == "qwen3" and fields.get("use_sliding_window"):
        first_sliding = fields["max_window_layers"] if type(fields.get("max_window_layers")) is int else 28
        types = types or [SLIDING if layer >= first_sliding else FULL for layer in range(layer_count)]
    elif model_type == "olmo3":
        types = types or get_layer_types(layer_count, sliding=True)
    else:
        types = []
    fields["sliding_window"] = fields.get("sliding_window", 4096) if SLIDING in types else None
    if SLIDING in types and not has_default_layer_types(types, sliding=True):
        fields["layer_types"] = types  # so that validation rejects them

    theta = fields.pop("rope_theta", None) or defaults.rope_theta
    scaling = fields.pop("rope_scaling", None)
    rope = scaling or fields.get("rope_parameters")
    if scaling and model_type == "olmo3":  # OLMo 3 scales only the full-attention layers
        rope = {FULL: scaling, SLIDING: {}}
    return fields | {"rope_parameters": fill_rope_defaults(rope, theta, [FULL, SLIDING])}


def to_hf_config(config: Any) -> PreTrainedConfig:
    """Return the Hugging Face config with the family and shape of `config`. See `has_hf_equivalent`."""
    model_type = {"olmo": "olmo3" if config.sliding_window else "olmo2"}.get(config.family, config.family)
    fields = {name: getattr(config, name) for name in (*LLAMA_FIELDS, *_TOKEN_IDS, "initializer_range")}
    rope = config.rope_parameters
    by_type = rope if is_by_layer_type(rope) else dict.fromkeys((FULL, SLIDING), rope)
    fields["rope_parameters"] = dict(by_type[FULL])
    if config.sliding_window and model_type != "llama":
        fields |= {"sliding_window": config.sliding_window, "layer_types": list(config.layer_types)}
        if model_type == "olmo3":
            fields["rope_parameters"] = {layer_type: dict(rope) for layer_type, rope in by_type.items()}
        else:
            fields["use_sliding_window"] = True
    fields |= {name: float(fields[name]) for name in ("rms_norm_eps", "initializer_range")}
    return AutoConfig.for_model(model_type, **fields)


def has_hf_equivalent(config: Any) -> bool:
    """Whether the model of `to_hf_config(config)` computes the same function.

    Llama has no sliding window, and only OLMo 3 has RoPE parameters for each layer type.
    """
    if config.kind.factored or (config.family == "llama" and config.sliding_window):
        return False
    return config.family == "olmo" or not is_by_layer_type(config.rope_parameters)

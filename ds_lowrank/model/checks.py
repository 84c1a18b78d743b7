"""Validation of a model config. It yields every error, so that a user can fix all of them at once."""

import math
from collections.abc import Iterator
from typing import Any

from .kinds import FAMILIES, PROJECTIONS

_LIMITS = {
    "vocab_size": 1 << 22,
    "hidden_size": 1 << 17,
    "intermediate_size": 1 << 19,
    "num_hidden_layers": 1024,
    "num_attention_heads": 1024,
    "max_position_embeddings": 1 << 24,
}
_OPTIONAL_LIMITS = {"num_key_value_heads": 1024, "head_dim": 1 << 17, "sliding_window": 1 << 24}
# Fields of transformers' decoders, each with the only supported value.
FIXED_FIELDS = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "partial_rotary_factor": 1}


def is_count(value: object, maximum: int) -> bool:
    return type(value) is int and 1 <= value <= maximum


def find_field_errors(fields: dict[str, Any]) -> Iterator[str]:
    """Yield a message for each invalid entry of `fields`, whose values may be of any type."""
    for name, choices in (("family", FAMILIES), ("projection", PROJECTIONS)):
        if fields[name] not in tuple(choices):
            yield f"{name} is {fields[name]!r}; use one of {', '.join(choices)}"
    valid_counts = {}
    for name, maximum in (_LIMITS | _OPTIONAL_LIMITS).items():
        if is_count(fields[name], maximum):
            valid_counts[name] = fields[name]
        elif fields[name] is not None or name in _LIMITS:
            yield f"{name} is {fields[name]!r}; it must be an integer from 1 to {maximum:,}"
    numeric_fields = ["rms_norm_eps", "initializer_range", "z_loss", "b_init_scale", "beta_init"]
    if fields["embedding_init_std"] is not None:
        numeric_fields.append("embedding_init_std")
        if fields["tie_word_embeddings"]:
            yield "embedding_init_std needs tie_word_embeddings=false, or it would scale the logits too"
    for name in numeric_fields:
        if type(value := fields[name]) not in (int, float) or not -math.inf < value < math.inf:
            yield f"{name} is {value!r}, not a number"
        elif value < 0 and name != "beta_init":
            yield f"{name} is {value!r}; it must not be negative"
    for name in ("tie_word_embeddings", "outer_silu", "full_first_layer", "learn_beta"):
        if type(fields[name]) is not bool:
            yield f"{name} is {fields[name]!r}; it must be true or false"
    for name, value in FIXED_FIELDS.items():
        if fields.get(name) not in (None, value):
            yield f"{name} can only be {value!r}, not {fields[name]!r}"
    if dropouts := [f"{name} is {value!r}" for name, value in fields.items() if "dropout" in name and value]:
        yield f"{', '.join(dropouts)}; dropout is not supported, because backward reconstructs the activations"
    yield from _find_head_errors(fields, valid_counts)
    if fields["projection"] in tuple(PROJECTIONS) and PROJECTIONS[fields["projection"]].factored:
        yield from _find_rank_errors(fields, valid_counts)


def _find_head_errors(fields: dict[str, Any], valid_counts: dict[str, int]) -> Iterator[str]:
    if not (head_count := valid_counts.get("num_attention_heads")):
        return
    if head_count % (kv_head_count := valid_counts.get("num_key_value_heads", 1)):
        yield f"num_key_value_heads ({kv_head_count}) must divide num_attention_heads ({head_count})"
    if valid_counts.get("head_dim", 2) % 2:
        yield f"head_dim is {valid_counts['head_dim']}; RoPE needs an even value"
    divisor = head_count if fields["head_dim"] else 2 * head_count  # a derived head_dim must be even
    if valid_counts.get("hidden_size", divisor) % divisor:
        yield f"hidden_size is {fields['hidden_size']}; with {head_count} heads it must be a multiple of {divisor}"


def _find_rank_errors(fields: dict[str, Any], valid_counts: dict[str, int]) -> Iterator[str]:
    if fields["rank"] is None and "hidden_size" not in valid_counts:
        return
    ranks = max(1, valid_counts["hidden_size"] // 4) if fields["rank"] is None else fields["rank"]
    if not isinstance(ranks, list | tuple):
        ranks = [ranks]
    elif layer_count := valid_counts.get("num_hidden_layers"):
        has_full_layer = PROJECTIONS[fields["projection"]].cross_layer and fields["full_first_layer"]
        factored_count = layer_count - 1 if has_full_layer else layer_count
        if len(ranks) not in (layer_count, factored_count):
            yield f"rank lists {len(ranks)} values for {layer_count} layers"
        ranks = ranks[max(0, len(ranks) - factored_count) :]
    maximum = min(valid_counts.get(name, _LIMITS[name]) for name in ("hidden_size", "intermediate_size"))
    for rank in ranks:
        if not is_count(rank, maximum):
            yield f"rank {rank!r} is impossible; use 1 to {maximum}"
            return

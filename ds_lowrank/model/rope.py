"""Rotary position embeddings: their parameters as transformers writes them, and their angles.

`rope_parameters` is one set of parameters or, as in OLMo 3, a set for each layer type.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from .formulas import get_accum_dtype
from .kinds import FULL, SLIDING

# The required and optional parameters of each type. Types whose frequencies depend on seq_len are unsupported.
_NUMERIC_PARAMETERS = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor"), ("original_max_position_embeddings",)),
    "yarn": (
        ("factor",),
        ("original_max_position_embeddings", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
    ),
}


def is_by_layer_type(rope: Any) -> bool:
    return isinstance(rope, dict) and rope.keys() == {FULL, SLIDING} and all(isinstance(v, dict) for v in rope.values())


def map_parameter_sets(rope: Any, transform: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """Apply `transform` to each parameter set of `rope`. An invalid `rope` is returned unchanged, for validation."""
    if is_by_layer_type(rope):
        return {layer_type: transform(parameters) for layer_type, parameters in rope.items()}
    return transform(rope or {}) if isinstance(rope or {}, dict) else rope


def fill_rope_defaults(rope: Any, theta: Any, layer_types: list[str]) -> Any:
    """Return a copy of `rope` with `rope_type` and `rope_theta`, as a single set if all `layer_types` use the same."""

    def fill_defaults(parameters: dict[str, Any]) -> dict[str, Any]:
        result = {"rope_theta": theta, "rope_type": parameters.get("type", "default"), **parameters}
        result.pop("type", None)
        return result

    rope = map_parameter_sets(rope, fill_defaults)
    if is_by_layer_type(rope) and (rope[FULL] == rope[SLIDING] or len(set(layer_types)) == 1):
        return rope[layer_types[0]]
    return rope


def find_rope_errors(rope: Any, is_saved: bool) -> Iterator[str]:
    """Yield a message for each invalid entry of `rope`. With `is_saved`, default RoPE may have unknown keys."""
    if not isinstance(rope, dict):
        yield f"rope_parameters is {rope!r}; it must be an object such as {{rope_type: yarn, factor: 4}}"
        return
    for parameters in rope.values() if is_by_layer_type(rope) else [rope]:
        if (rope_type := parameters.get("rope_type")) not in tuple(_NUMERIC_PARAMETERS):
            yield f"the RoPE type is {rope_type!r}; use one of {', '.join(_NUMERIC_PARAMETERS)}"
            continue
        required, optional = _NUMERIC_PARAMETERS[rope_type]
        for name in ("rope_theta", *required, *(name for name in optional if parameters.get(name) is not None)):
            value: Any = parameters.get(name)
            if type(value) not in (int, float) or not 0 < value < math.inf:
                yield f"{name} of {rope_type} RoPE is {value!r}; it must be a positive number"
        if rope_type == "llama3" and parameters.get("low_freq_factor", 1) == parameters.get("high_freq_factor"):
            yield f"high_freq_factor of llama3 RoPE must be > low_freq_factor ({parameters.get('low_freq_factor', 1)})"
        known = {"rope_type", "rope_theta", *required, *optional, *(["truncate"] if rope_type == "yarn" else [])}
        for name in sorted(parameters.keys() - known):
            if (name, parameters[name]) != ("partial_rotary_factor", 1) and not (is_saved and rope_type == "default"):
                yield f"{rope_type} RoPE takes no {name!r}"


def compute_angles(
    config: PreTrainedConfig, layer_type: str, position_ids: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return cos and sin for `apply_rope`, each [batch, seq_len, head_dim]."""
    by_type = is_by_layer_type(config.rope_parameters)
    rope = config.rope_parameters[layer_type] if by_type else config.rope_parameters
    device = position_ids.device
    if rope["rope_type"] == "default":
        indices = torch.arange(0, config.head_dim, 2, device=device, dtype=get_accum_dtype(dtype))
        frequencies, scale = 1.0 / rope["rope_theta"] ** (indices / config.head_dim), 1.0
    else:
        # Created on the device, because a copy from the host would synchronize. Dynamo cannot trace `with device`.
        with nullcontext() if torch.compiler.is_compiling() else device:
            init_function = ROPE_INIT_FUNCTIONS[rope["rope_type"]]
            frequencies, scale = init_function(config, device, layer_type=layer_type if by_type else None)
    angles = position_ids[:, :, None] * frequencies.to(get_accum_dtype(dtype))
    cos, sin = ((table if scale == 1 else table * scale).to(dtype) for table in (angles.cos(), angles.sin()))
    return torch.cat((cos, cos), -1), torch.cat((-sin, sin), -1)

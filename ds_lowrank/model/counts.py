"""Parameter and FLOP counts of a config, without allocating the model."""

import json
from functools import lru_cache

import torch

from .causal_lm import LowRankForCausalLM
from .config import LowRankConfig
from .kinds import SLIDING, get_layer_types


def get_parameter_shapes(config: LowRankConfig) -> dict[str, torch.Size]:
    return _build_parameter_shapes(json.dumps(config.to_dict()))


def get_parameter_sizes(config: LowRankConfig) -> dict[str, int]:
    return {name: shape.numel() for name, shape in get_parameter_shapes(config).items()}


@lru_cache(maxsize=16)
def _build_parameter_shapes(fields: str) -> dict[str, torch.Size]:
    with torch.device("meta"):
        model = LowRankForCausalLM(LowRankConfig(**json.loads(fields)))
    return {name: parameter.shape for name, parameter in model.named_parameters()}


def _count_attended_keys(config: LowRankConfig, seq_len: int) -> int:
    """Return twice the mean number of keys that a token attends to, summed over the layers."""
    window = min(config.sliding_window or seq_len, seq_len)
    sliding_count = get_layer_types(config.num_hidden_layers, bool(config.sliding_window)).count(SLIDING)
    full_count = config.num_hidden_layers - sliding_count
    return full_count * seq_len + sliding_count * (2 * window - window * window // seq_len)


def count_parameters_and_flops(config: LowRankConfig, seq_len: int) -> dict[str, int]:
    """FLOPs count the matmuls of forward and backward at `seq_len`, with causal attention and no recomputation."""
    sizes = get_parameter_sizes(config)
    layer_size = sum(size for name, size in sizes.items() if ".layers." in name)
    attention_size = config.get_site_shape("q")[1] * _count_attended_keys(config, seq_len)
    return {
        "parameters": sum(sizes.values()),
        "non_embedding_parameters": layer_size + config.hidden_size,
        "flops_per_token": 6 * (layer_size + config.vocab_size * config.hidden_size + attention_size),
    }

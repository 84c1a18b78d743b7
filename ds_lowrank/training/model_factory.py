"""Builds a model on its training device, in its training precision and, under ZeRO-3, already sharded."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from ds_lowrank.config.merge import merge_config
from ds_lowrank.config.resolve import ResolvedConfig, resolve_config
from ds_lowrank.distributed import process_group
from ds_lowrank.integrations.hf_model import LowRankForCausalLM
from ds_lowrank.model import LowRankConfig
from ds_lowrank.settings import JobConfig


def build_model(model_config: LowRankConfig, config: str | Path | Mapping[str, Any]) -> LowRankForCausalLM:
    """Return a new model for `initialize` with the ds_config `config`. Under ZeRO-3 it may exceed one device."""
    process_group.init_distributed()
    world_size, device = process_group.get_world_size(), process_group.get_device_type()
    resolved_config = resolve_config(merge_config(JobConfig(), config), model_config, world_size, device)
    return instantiate_model(LowRankForCausalLM, model_config, resolved_config)


def cast_parameters(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Cast the parameters of `model` to `dtype`. In fp32, DeepSpeed would train a 16-bit model with no masters."""
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
            if (shard := getattr(parameter, "ds_tensor", None)) is not None:
                shard.data = shard.data.to(dtype)


def instantiate_model(
    architecture: type[PreTrainedModel], model_config: PreTrainedConfig, resolved_config: ResolvedConfig
) -> Any:
    """Return a randomly initialized `architecture(model_config)`, placed and sharded as `resolved_config` says."""
    zero = process_group.load_deepspeed().zero
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(resolved_config.zero_config.dtype)
        stack.enter_context(no_init_weights())
        if resolved_config.zero_config.stage == 3:
            stack.enter_context(zero.Init(config_dict_or_path=resolved_config.to_deepspeed_config()))
        else:
            stack.enter_context(process_group.get_device())
        model = architecture(model_config)
    model.tie_weights()
    # Under ZeRO-3 a constructor sees empty placeholders. Initializing here gives a seed the same weights at any stage.
    for module in model.modules():
        if parameters := list(module.parameters(recurse=False)):
            with zero.GatheredParameters(parameters, modifier_rank=0):
                model._init_weights(module)
    return model

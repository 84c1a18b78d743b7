"""Opens a checkpoint that the CoLA authors' code saved: a Llama with `cola_a` [in, r] and `cola_b` [r, out]."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ds_lowrank.errors import UserError, format_error
from ds_lowrank.integrations.hf_model import LowRankForCausalLM
from ds_lowrank.model.config import LowRankConfig
from ds_lowrank.model.hf_configs import LLAMA_FIELDS
from ds_lowrank.pretrained.weights import read_tensors
from ds_lowrank.storage import read_settings_file

# Their memory-efficient model, `cola_m`, stores the two factors of each projection in different modules.
_COLA_M_FACTOR = re.compile(r"model\.layers\.(\d+)\.(\w+)\.(?:pre|post)_([a-z]+)_proj\.(cola_[ab])")


def load_cola(folder: str | Path, dtype: torch.dtype = torch.float32) -> LowRankForCausalLM:
    """Return the CoLA checkpoint in the directory `folder` as a model in `dtype` and in evaluation mode."""
    folder = Path(folder).expanduser()
    config, weights = read_cola_config(folder / "config.json"), read_cola_weights(folder)
    with torch.device("meta"):
        model = LowRankForCausalLM(config)
    if config.tie_word_embeddings and "model.embed_tokens.weight" in weights:
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    try:
        model.load_state_dict(weights, assign=True)
    except RuntimeError as error:
        raise UserError(f"The weights in {folder} do not match its config: {format_error(error)}") from None
    model.tie_weights()
    return model.to(dtype).eval()


def read_cola_config(path: Path) -> LowRankConfig:
    """Convert the config.json at `path`, written by the CoLA authors' code, to a LowRankConfig."""
    config_fields = read_settings_file(path)
    if config_fields.get("rank") is None:
        raise UserError(f"{path} has no rank, so it is not a CoLA checkpoint.")
    for key in ("hidden_act", "lr_act_type"):
        if (config_fields.get(key) or "silu") != "silu":
            raise UserError(f"{path}: {key} is {config_fields[key]!r}, and ds-lowrank supports only SiLU.")
    if type(inner_only := config_fields.get("only_lr_act", True)) is not bool:
        raise UserError(f"{path}: only_lr_act must be true or false, not {inner_only!r}.")
    keys = (*LLAMA_FIELDS, "rank", "rope_theta", "rope_parameters", "rope_scaling", "bos_token_id", "eos_token_id")
    fields: dict[str, Any] = {key: config_fields[key] for key in keys if config_fields.get(key) is not None}
    return LowRankConfig(projection="cola", outer_silu=not inner_only, **fields)


def read_cola_weights(directory: Path) -> dict[str, Tensor]:
    """Read the weights in `directory` under this package's names, with A as [rank, in] and B as [out, rank]."""
    weights = {}
    if not (files := sorted(directory.glob("model*.safetensors")) or sorted(directory.glob("pytorch_model*.bin"))):
        raise UserError(f"{directory} has no model.safetensors or pytorch_model.bin.")
    for file in files:
        for name, tensor in read_tensors([file], mmap=False).items():
            prefix, separator, factor = _convert_cola_m_name(name).rpartition("cola_")
            if not separator:
                weights[name] = tensor
            elif prefix + factor in weights:
                raise UserError(f"{directory} holds two weights for {prefix}cola_{factor}.")
            else:
                weights[prefix + factor] = tensor.T.contiguous()
    return weights


def _convert_cola_m_name(name: str) -> str:
    """Map a `cola_m` weight `name` to plain CoLA's. `cola_m` stores down_proj's B factor in the next layer."""
    if not (match := _COLA_M_FACTOR.fullmatch(name)):
        return name
    layer, module, site, factor = match.groups()
    block = "mlp" if site in ("gate", "up", "down") else "self_attn"
    return f"model.layers.{int(layer) - (module == 'last_layer_post_mlp')}.{block}.{site}_proj.{factor}"

"""Reads weights in transformers' formats. Files are memory-mapped, so a rank reads only its own ranges."""

import pickle
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ds_lowrank.checkpoint.format import WEIGHT
from ds_lowrank.errors import UserError
from ds_lowrank.model import LowRankConfig
from ds_lowrank.model.causal_lm import LowRankForCausalLM
from ds_lowrank.storage import read_settings_file

_WEIGHT_FILENAMES = ("model.safetensors", "pytorch_model.bin")
_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


@dataclass(frozen=True)
class NamedTensors:
    """A `WeightReader` over tensors in memory."""

    tensors: dict[str, Tensor]

    @torch.no_grad()
    def read_into(self, target: Tensor, name: str, state: str = WEIGHT, start: int = 0) -> None:
        target.view(-1).copy_(self.tensors[name].reshape(-1)[start : start + target.numel()])


def has_weights(directory: Path) -> bool:
    return any((directory / name).exists() or (directory / f"{name}.index.json").exists() for name in _WEIGHT_FILENAMES)


def list_weight_files(directory: Path) -> list[Path]:
    for name in _WEIGHT_FILENAMES:
        if (directory / name).exists():
            return [directory / name]
        if (index := directory / f"{name}.index.json").exists():
            shards = read_settings_file(index).get("weight_map")
            if not isinstance(shards, dict) or not shards:
                raise UserError(f"{index} has no weight_map.")
            return sorted({directory / Path(str(shard)).name for shard in shards.values()})
    raise UserError(
        f"{directory} has no {' or '.join(_WEIGHT_FILENAMES)}. To start from random weights, give it as --model."
    )


def read_tensors(files: list[Path], *, mmap: bool = True) -> dict[str, Tensor]:
    """Read the weights in `files`, safetensors or pickles, by name. With `mmap`, torch's pre-1.6 format is rejected."""
    tensors: dict[str, Tensor] = {}
    for file in files:
        if not file.is_file():
            raise UserError(f"{file} is missing.")
        try:
            is_safetensors = file.suffix == ".safetensors"
            tensors |= load_file(file) if is_safetensors else torch.load(file, "cpu", weights_only=True, mmap=mmap)
        except (OSError, SafetensorError, RuntimeError, EOFError, TypeError, pickle.UnpicklingError) as error:
            raise UserError(f"Cannot read {file}: it is corrupt, or holds more than tensors.") from error
    return {name: tensor for name, tensor in tensors.items() if not name.endswith("rotary_emb.inv_freq")}


def validate_weights(tensors: dict[str, Tensor], config: LowRankConfig, source_name: str) -> NamedTensors:
    """Return a reader of `tensors`, which must be exactly the parameters of `config`: an extra bias changes outputs."""
    tensors = dict(tensors)
    head = tensors.pop(_HEAD, None) if config.tie_word_embeddings else None
    if head is not None and not torch.equal(tensors.setdefault(_EMBEDDING, head)[:1], head[:1]):
        raise UserError(f"The config of {source_name} ties the head to the embedding, but their weights differ.")
    with torch.device("meta"):
        shapes = {name: parameter.shape for name, parameter in LowRankForCausalLM(config).named_parameters()}
    for name, shape in shapes.items():
        if not isinstance(tensor := tensors.get(name), Tensor):
            raise UserError(f"{source_name} lacks the weight {name}.")
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise UserError(f"{source_name} is quantized ({name} is {tensor.dtype}). Use 16-bit or 32-bit weights.")
        if tensor.shape != shape:
            raise UserError(
                f"In {source_name}, {name} has shape {list(tensor.shape)}, but its config gives {list(shape)}."
            )
    if unexpected := tensors.keys() - shapes.keys():
        raise UserError(f"{source_name} has the weight {min(unexpected)}, which its config does not define.")
    return NamedTensors(tensors)

"""Writes a stored model as a transformers directory that does not depend on this package."""

import shutil
from pathlib import Path

import torch
from transformers import GenerationConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ds_lowrank.data.model_tokenizer import load_prompt_tokenizer, resolve_model_tokenizer
from ds_lowrank.model.hf_configs import has_hf_equivalent, to_hf_config
from ds_lowrank.pretrained.model_card import render_model_card
from ds_lowrank.pretrained.source import READING, READING_VERSION, StoredModel, open_model
from ds_lowrank.storage import create_directory_atomically, write_record

_READING_SETTINGS = ("seq_len", "padded", "whole_files", "text_column", "token_dtype", "mask_documents")
_MODEL_CARD = "README.md"


def export_model(path: Path, output: Path, dtype: torch.dtype, tokenizer_name: str | None = None) -> StoredModel:
    """Write the model at `path` to the new directory `output` in `dtype`, with tokenizer and model card.

    `tokenizer_name` supplies the tokenizer of a model that has none.
    """
    with create_directory_atomically(output) as directory:
        stored = open_model(path, dtype)
        model, config = stored.model, stored.model.config
        tokenizer = load_prompt_tokenizer(resolve_model_tokenizer(stored.source.tokenizer_directory, tokenizer_name))
        eos_id = config.eos_token_id = tokenizer.eos_token_id
        # `eval` and other tools use this as the sequence length for evaluation.
        config.max_position_embeddings = stored.settings.get("seq_len", config.max_position_embeddings)
        # Documents start after EOS. Unused vocabulary ids are not suppressed, because added tokens get them.
        model.generation_config = GenerationConfig(bos_token_id=eos_id, eos_token_id=eos_id, pad_token_id=eos_id)
        if has_hf_equivalent(config):
            _save_as_hf_model(model, directory)
        else:
            model.save_pretrained(directory)
        tokenizer.save_pretrained(directory)
        data_settings = {name: stored.settings[name] for name in _READING_SETTINGS if name in stored.settings}
        write_record(directory / READING, "reading", READING_VERSION, data_settings)
        if (path / READING).exists() and (path / _MODEL_CARD).is_file():  # only that card describes the run
            shutil.copyfile(path / _MODEL_CARD, directory / _MODEL_CARD)
        else:
            (directory / _MODEL_CARD).write_text(render_model_card(stored), encoding="utf-8")
    return stored


def _save_as_hf_model(model: PreTrainedModel, directory: Path) -> None:
    """Save `model` as its equivalent transformers architecture, which has the same weight names."""
    PreTrainedModel.save_pretrained(model, directory)
    config = to_hf_config(model.config)
    config.architectures, config.dtype = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]], model.dtype
    config.save_pretrained(directory)

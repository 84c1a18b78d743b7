"""A trained model's tokenizer: validates a --tokenizer override, and converts it for export."""

import json
import logging
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from ds_lowrank.data.encoder import Encoder, get_deterministic_definition
from ds_lowrank.data.tokenizer import load_tokenizer
from ds_lowrank.errors import UserError


def check_same_tokenizer(override: str, model: str) -> None:
    if Encoder(load_tokenizer(override)).identity != Encoder(load_tokenizer(model)).identity:
        raise UserError(
            f"--tokenizer {override} gives other token ids than the model was trained on ({model}). Omit --tokenizer."
        )


def check_same_tokenizer_if_any(override: str, model: str) -> None:
    """Run `check_same_tokenizer`, unless the tokenizer of `model` is missing or unusable."""
    try:
        Encoder(load_tokenizer(model))
    except UserError:
        return
    check_same_tokenizer(override, model)


def resolve_model_tokenizer(directory: Path, override: str | None) -> str:
    """Return the tokenizer name to load. `override` must match the tokenizer in `directory`, if there is one."""
    if any((directory / name).exists() for name in ("tokenizer_config.json", "tokenizer.json", "tokenizer.model")):
        if override:
            check_same_tokenizer(override, str(directory))
    elif not override:
        raise UserError(f"{directory} has no tokenizer. Give the one that the model was trained with as --tokenizer.")
    return override or str(directory)


def load_prompt_tokenizer(name: str) -> Any:
    """Load a tokenizer that adds no special tokens, as in training, but does parse them in a prompt."""
    from transformers import PreTrainedTokenizerFast

    tokenizer = load_tokenizer(name)
    end_of_text = tokenizer.convert_ids_to_tokens(Encoder(tokenizer).end_of_text)
    if (definition := get_deterministic_definition(tokenizer)) is None:
        tokenizer.eos_token = end_of_text
        tokenizer.split_special_tokens = tokenizer.init_kwargs["split_special_tokens"] = False
        if tokenizer.num_special_tokens_to_add():
            logging.getLogger(__name__).warning(
                f"{type(tokenizer).__name__} is written in Python and always adds special tokens, which training did "
                "not. Encode prompts with add_special_tokens=False."
            )
        return tokenizer
    # The base class, because a subclass such as T5's restores its post-processor whenever it is loaded.
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(definition | {"post_processor": None})),
        **tokenizer.special_tokens_map | {"eos_token": end_of_text},
        extra_special_tokens=[str(token) for token in tokenizer.extra_special_tokens],
        chat_template=tokenizer.chat_template,
        padding_side=tokenizer.padding_side,
        clean_up_tokenization_spaces=tokenizer.clean_up_tokenization_spaces,
        model_input_names=["input_ids", "attention_mask"],
    )

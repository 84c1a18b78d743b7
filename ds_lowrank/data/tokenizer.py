"""Load, build and train tokenizers."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from ds_lowrank.errors import UserError, format_error

END_OF_TEXT = "<|endoftext|>"
MAX_TRAINED_VOCABULARY = 1 << 20


def load_tokenizer(name: str) -> Any:
    """Load `bytes`, or a transformers tokenizer by hub name or directory. Never executes remote code."""
    if name == "bytes":
        return _to_transformers(_build_byte_level(models.BPE(_build_byte_vocabulary(), [])))
    from transformers import AutoTokenizer

    path = Path(name).expanduser()
    if path.is_file():
        raise UserError(f"--tokenizer {name} is a file. Pass the directory that contains the tokenizer's files.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            str(path) if path.exists() else name, trust_remote_code=False, split_special_tokens=True
        )
    except Exception as error:  # tokenizers raises plain Exception
        raise UserError(
            f"Cannot load the tokenizer {name!r}. Pass `bytes`, a directory or a hub name. {format_error(error)}"
        ) from error
    # For a model directory without tokenizer files, transformers builds a tokenizer of only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UserError(f"--tokenizer {name} has no vocabulary. Are its tokenizer files missing?")
    return tokenizer


def train_tokenizer(documents: Iterable[str], size: int) -> Any:
    """Train a byte-level BPE of `size` entries, or fewer if `documents` have no more pairs to merge."""
    if not 257 <= size <= MAX_TRAINED_VOCABULARY:
        raise UserError(f"--train-tokenizer must be from 257 to {MAX_TRAINED_VOCABULARY:,}, not {size}.")
    backend = _build_byte_level(models.BPE())
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size - 1, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(documents, trainer)
    return _to_transformers(backend)


def _build_byte_vocabulary() -> dict[str, int]:
    """Map each byte to its value. ByteLevel encodes printable bytes as themselves, and the rest from U+0100 on."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    substitutes = (char for char in alphabet if ord(char) > 255)
    return {chr(byte) if chr(byte) in alphabet else next(substitutes): byte for byte in range(256)}


def _build_byte_level(model: models.Model) -> Tokenizer:
    backend = Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _to_transformers(backend: Tokenizer) -> Any:
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=END_OF_TEXT,
        pad_token=END_OF_TEXT,
        split_special_tokens=True,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )

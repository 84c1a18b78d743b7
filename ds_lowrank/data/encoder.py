"""Converts documents to token ids, and token ids to UTF-8 byte counts."""

import json
import pickle
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from ds_lowrank.data import documents
from ds_lowrank.data.digest import compute_digest
from ds_lowrank.data.plain_text import TextChunk, is_document_end
from ds_lowrank.data.tokenizer import load_tokenizer
from ds_lowrank.errors import UserError

BATCH_CHARACTERS = 1 << 21
PROBE = "The quick brown fox's 12,345.6 Jumps:\n\tnaïve  café, ＡＢ 漢字 🙂 e\u0301 "


def iter_batches(documents: Iterable[str]) -> Iterator[list[str]]:
    """Group `documents` into batches large enough to use every core, and small enough to bound memory."""
    batch, characters = [], 0
    for document in documents:
        batch.append(document)
        characters += len(document) + 64  # a short document costs more memory than its length
        if characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


class Encoder:
    """Wraps a transformers tokenizer so that encoding is deterministic and special tokens in a text stay text."""

    _pickled_tokenizer: bytes

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.vocab_size = len(tokenizer)
        self.end_of_text = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        if self.end_of_text is None:
            raise UserError(f"The tokenizer {tokenizer.name_or_path} has no end-of-text token. Set its eos_token.")
        vocabulary = sorted(tokenizer.get_vocab().items())
        if (max_id := max(id_ for _, id_ in vocabulary)) >= self.vocab_size:
            raise UserError(
                f"The tokenizer {tokenizer.name_or_path} has {self.vocab_size:,} entries but ids up to {max_id:,}."
            )
        self.dtype = np.dtype("<u2" if self.vocab_size <= 1 << 16 else "<u4")
        self.definition = _get_plain_text_definition(tokenizer)
        # Hashes the output, because a tokenizer's serialized form differs between library releases.
        self.identity = compute_digest(vocabulary, self.end_of_text, list(self._tokenize_texts([PROBE])))

    def __getstate__(self) -> dict[str, Any]:
        """`tokenizer` is unpickled on first use: that imports transformers and torch, which `encode` rarely needs."""
        state = self.__dict__ | {"_is_bytes": self._is_bytes, "_pickled_tokenizer": pickle.dumps(self.tokenizer)}
        del state["tokenizer"]
        state.pop("_backend", None)  # its pickle omits encode_special_tokens
        return state

    @cached_property
    def tokenizer(self) -> Any:
        return pickle.loads(self._pickled_tokenizer)

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """Return the ids of each text, with end-of-text appended if it ends a document."""
        if self._is_bytes:
            arrays = (np.frombuffer(text.encode(), np.uint8).astype(self.dtype) for text in texts)
        else:
            arrays = (np.asarray(ids, self.dtype) for ids in self._encode_in_context(texts))
        end = np.array([self.end_of_text], self.dtype)
        pairs = zip(texts, arrays, strict=True)
        return [np.concatenate([ids, end]) if is_document_end(text) else ids for text, ids in pairs]

    def truncate_document(self, ids: np.ndarray, seq_len: int) -> np.ndarray:
        """Truncate `ids` to `seq_len` tokens that end in end-of-text, as T5's tokenizer does in the papers' code."""
        return ids if len(ids) <= seq_len else np.concatenate([ids[: seq_len - 1], [self.end_of_text]])

    def count_predicted_bytes(self, batch: np.ndarray, masked: bool = False) -> int:
        """Count the UTF-8 bytes of `batch`, without padding and the first token of a sequence or `masked` document."""
        inner_lengths, initial_lengths = self._byte_lengths
        is_predicted = documents.make_labels(batch, self.end_of_text if masked else None)[:, 1:] >= 0
        targets, previous = batch[:, 1:][is_predicted], batch[:, :-1][is_predicted]
        return int(np.where(previous == self.end_of_text, initial_lengths[targets], inner_lengths[targets]).sum())

    def _encode_in_context(self, texts: list[str]) -> Iterator[list[int]]:
        """Encode each chunk after its `previous_character`. Otherwise SentencePiece would prepend a space."""
        prefixes = [text.previous_character if isinstance(text, TextChunk) else "" for text in texts]
        encoded = self._tokenize_texts([prefix + text for prefix, text in zip(prefixes, texts, strict=True)])
        for prefix, text, ids in zip(prefixes, texts, encoded, strict=True):
            prefix_ids = next(iter(self._tokenize_texts([prefix]))) if prefix else []
            is_unmerged = ids[: len(prefix_ids)] == prefix_ids
            yield ids[len(prefix_ids) :] if is_unmerged else next(iter(self._tokenize_texts([str(text)])))

    def _tokenize_texts(self, texts: list[str]) -> Iterable[list[int]]:
        if self._backend is None:
            return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return (encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False))

    @cached_property
    def _backend(self) -> Tokenizer | None:
        if self.definition is None:
            return None
        backend = Tokenizer.from_str(self.definition)
        backend.encode_special_tokens = True
        return backend

    @cached_property
    def _is_bytes(self) -> bool:
        return self.vocab_size == 257 and self.identity == Encoder(load_tokenizer("bytes")).identity

    @cached_property
    def _byte_lengths(self) -> tuple[np.ndarray, np.ndarray]:
        """Each token's byte count inside a document, and at its start, where SentencePiece's added space is no text."""
        ids = range(self.vocab_size)
        anchor_ids = next(iter(self._tokenize_texts(["a"])))
        tokens = self.tokenizer.convert_ids_to_tokens(list(ids))
        # Only the tokenizer's decoder can map a token to text. Each is decoded after `anchor_ids`, and in isolation.
        decode = (getattr(self.tokenizer, "backend_tokenizer", None) or self.tokenizer).decode

        def count_bytes(prefix_ids: list[int], id_: int) -> int:
            text, token = decode([*prefix_ids, id_], skip_special_tokens=True), tokens[id_]
            if re.fullmatch("<0x[0-9A-F]{2}>", token):
                return 1
            if "\ufffd" in text and "\ufffd" not in token:  # a partial character, with one symbol per byte
                return len(token)
            if len(token) == 1 and not self._backend:  # ByT5 drops partial characters when it decodes
                return 1
            return len(text.encode()) - len(decode(prefix_ids).encode())

        return np.array([count_bytes(anchor_ids, id_) for id_ in ids]), np.array([count_bytes([], id_) for id_ in ids])


def get_deterministic_definition(tokenizer: Any) -> dict[str, Any] | None:
    """Return the backend's JSON without truncation, padding and dropout, or None for a Python tokenizer."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return None
    definition = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    if definition["model"]["type"] == "BPE":
        definition["model"]["dropout"] = None
    return definition


def _get_plain_text_definition(tokenizer: Any) -> str | None:
    if (definition := get_deterministic_definition(tokenizer)) is None:
        return None
    model = definition["model"]
    if model["type"] == "Unigram":
        # Unigram also lists special tokens in its vocabulary, where their literal text would match. Rename them.
        for token in definition["added_tokens"]:
            if token["special"] and token["id"] < len(model["vocab"]):
                model["vocab"][token["id"]][0] = token["content"] = f"\U0010ffff{token['content']}"
    return json.dumps(definition)

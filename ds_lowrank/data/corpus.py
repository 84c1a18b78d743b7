"""The corpus and reader interfaces, and the packing of token ids into sequences."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from ds_lowrank.data.digest import compute_digest
from ds_lowrank.data.encoder import Encoder
from ds_lowrank.data.spec import PADDING
from ds_lowrank.errors import UserError


def stack_sequences(sequences: Sequence[np.ndarray], seq_len: int, dtype: type = np.int64) -> np.ndarray:
    """Return `sequences` as an array [len(sequences), seq_len], right-padded with PADDING."""
    stacked: np.ndarray = np.full((len(sequences), seq_len), PADDING, dtype)
    for target, sequence in zip(stacked, sequences, strict=True):
        target[: len(sequence)] = sequence
    return stacked


def check_vocabulary(ids: np.ndarray, vocab_size: int) -> None:
    """Check `ids`, not the tokenizer's size, against `vocab_size`: CoLA's models omit T5's unused ids."""
    if ids.max() >= vocab_size:
        raise UserError(f"Token id {ids.max()} is outside the model's vocabulary of {vocab_size}. Use its tokenizer.")


class SequenceReader(ABC):
    """An infinite, resumable stream of training sequences, in an order that depends only on the seed."""

    def __init__(self, corpus: "Corpus", seq_len: int, seed: int, padded: bool) -> None:
        _check_seq_len(seq_len)
        self.seq_len, self.seed, self.padded = seq_len, int(seed), padded
        self._settings = {"corpus": corpus.fingerprint, "seq_len": seq_len, "seed": self.seed, "padded": padded}
        self._position: Any = None

    @abstractmethod
    def take(self, count: int) -> np.ndarray:
        """Return the next sequences, int64 [count, seq_len]. The position is unchanged if this raises."""

    @property
    def epoch(self) -> float | None:
        """Epochs read so far, or None for a stream or a mixture."""
        return None

    @property
    def estimated_epoch(self) -> float:
        """`epoch`, or an estimate for a stream."""
        return self.epoch or 0.0

    @property
    def epochs(self) -> dict[str, float] | None:
        """Epochs read so far by source name, for a mixture."""
        return None

    @abstractmethod
    def close(self) -> None:
        """Stop prefetching. The next `take` restarts it."""

    def cancel(self) -> None:  # noqa: B027 (most readers cannot)
        """Make a `take` that is blocked on another thread raise, if the reader supports that."""

    def state_dict(self) -> dict[str, Any]:
        return {**self._settings, "position": self._position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in self._settings.items():
            if state.get(name) != value:
                raise UserError(f"The saved data position is for another {name}: {state.get(name)}, not {value}.")
        self.close()
        self._position = state["position"]


class PaddingStats(NamedTuple):
    """The effect of truncating each document to one sequence."""

    token_fraction: float  # of the corpus's tokens that remain
    mean_length: float  # tokens per sequence, without padding

    @classmethod
    def from_lengths(cls, lengths: np.ndarray, seq_len: int) -> "PaddingStats":
        if not lengths.size:
            return cls(1, seq_len)
        truncated = np.minimum(lengths, seq_len)
        return cls(float(truncated.sum() / lengths.sum()), float(truncated.mean()))


class Corpus(ABC):
    """Tokenized text. `fingerprint` hashes the tokenizer and `content`; `token_count` is None for a stream."""

    def __init__(self, encoder: Encoder, content: list[str], token_count: int | None) -> None:
        self.encoder, self.vocab_size = encoder, encoder.vocab_size
        self.fingerprint = compute_digest(encoder.identity, content)[:32]
        self.token_count = token_count

    @property
    def tokenizer(self) -> Any:
        return self.encoder.tokenizer

    @abstractmethod
    def training_rows(self, seq_len: int, seed: int, *, padded: bool = False) -> SequenceReader:
        """Return a reader of packed sequences or, if `padded`, of one truncated and padded document per sequence."""

    @abstractmethod
    def _iter_chunks(self) -> Iterator[np.ndarray]:
        """Yield all token ids in order, in arrays of any length."""

    @abstractmethod
    def _iter_truncated_documents(self, seq_len: int) -> Iterator[np.ndarray]:
        """Yield each document in order, truncated to `seq_len` tokens."""

    def evaluation_batches(
        self, seq_len: int, rows: int, *, padded: bool = False, max_tokens: int | None = None, masked: bool = False
    ) -> Iterator[tuple[np.ndarray, int]]:
        """Yield batches [at most `rows`, seq_len] in order, each with the UTF-8 byte count of its predicted tokens.

        `max_tokens` limits the predicted tokens in total. With `masked`, no document's first token is predicted.
        """
        _check_seq_len(seq_len)
        if rows < 1 or (max_tokens is not None and max_tokens < 1):
            raise UserError(f"Evaluation needs rows >= 1 and max_tokens >= 1, not {rows} and {max_tokens}.")
        sequences = self._iter_evaluation_sequences(seq_len, padded, max_tokens)
        if max_tokens is not None:
            sequences = _truncate_predictions(sequences, max_tokens)
        batches = (stack_sequences(batch, seq_len) for batch in batched(sequences, rows))
        return ((batch, self.encoder.count_predicted_bytes(batch, masked)) for batch in batches)

    def _iter_evaluation_sequences(self, seq_len: int, padded: bool, max_tokens: int | None) -> Iterator[np.ndarray]:
        return self._iter_truncated_documents(seq_len) if padded else self._iter_overlapping_sequences(seq_len)

    def _iter_overlapping_sequences(self, seq_len: int) -> Iterator[np.ndarray]:
        """Each sequence starts with the previous one's last token, so that every token is predicted once."""
        buffer = np.array([self.encoder.end_of_text])
        for chunk in self._iter_chunks():
            buffer = np.concatenate([buffer, chunk], dtype=np.int64)
            while len(buffer) >= seq_len:
                yield buffer[:seq_len]
                buffer = buffer[seq_len - 1 :]
        if len(buffer) > 1:
            yield buffer


class SourceCorpus(Corpus):
    """A corpus that is not a mixture."""

    @abstractmethod
    def sample_tokens(self, max_tokens: int) -> Iterator[np.ndarray]:
        """Yield contiguous spans of token ids from across the corpus, up to about `max_tokens` in total."""

    @abstractmethod
    def measure_padding(self, seq_len: int) -> PaddingStats:
        """Measure the effect of truncation to `seq_len` on a sample of the documents."""

    @abstractmethod
    def count_epoch_sequences(self, seq_len: int, padded: bool) -> float | None:
        """Return the number of sequences per epoch. For a stream, it is an estimate or None."""


def _truncate_predictions(sequences: Iterable[np.ndarray], max_tokens: int) -> Iterator[np.ndarray]:
    for sequence in sequences:
        yield sequence[: max_tokens + 1]
        max_tokens -= len(sequence) - 1
        if max_tokens <= 0:
            return


def _check_seq_len(seq_len: int) -> None:
    if seq_len < 2:
        raise UserError(f"--seq-len must be at least 2, not {seq_len}: a sequence's first token is never predicted.")

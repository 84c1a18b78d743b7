"""A corpus that is tokenized as it is read.

Shards are read in a shuffled order, and their documents are grouped into windows. Sequences are shuffled within a
window. The state therefore stores the window's start instead of the shuffle buffer, and resuming rebuilds the window.
"""

from collections.abc import Generator, Iterator
from functools import cached_property
from itertools import chain, count
from threading import Event
from typing import NamedTuple

import numpy as np

from ds_lowrank.data.corpus import PaddingStats, SequenceReader, SourceCorpus, stack_sequences
from ds_lowrank.data.encoder import Encoder, iter_batches
from ds_lowrank.data.formats import TextFile
from ds_lowrank.data.permutation import make_permutation
from ds_lowrank.data.plain_text import TextChunk, is_document_start
from ds_lowrank.data.prefetch import prefetch_items
from ds_lowrank.data.shards import HubShard, Shard, iter_first_documents, read_with_retries, select_evenly
from ds_lowrank.errors import RunError

WINDOW_CHARACTERS = 1 << 23
SAMPLED_CHARACTERS, SAMPLED_SHARDS = 1 << 21, 32
TOKEN_CHARACTERS = 64  # a safe upper bound on the mean characters per token

TokenIds = tuple[int, ...]


class WindowStart(NamedTuple):
    """The position at which a window begins. The field names are keys in checkpoints."""

    epoch: int = 0
    shard: int = 0  # an index into this epoch's shard order
    document: int = 0
    remainder: TokenIds = ()  # the previous window's tokens after its last full sequence


class Window(NamedTuple):
    start: WindowStart
    sequences: np.ndarray
    end_shard: int


class ShardSample(NamedTuple):
    """The first documents of a shard."""

    documents: list[np.ndarray]
    file_bytes: int | None  # their size in the file, if known


class StreamedCorpus(SourceCorpus):
    def __init__(self, shards: list[Shard], encoder: Encoder, content: list[str]) -> None:
        super().__init__(encoder, ["streamed", *content], None)
        self.shards = shards

    def training_rows(self, seq_len: int, seed: int, *, padded: bool = False) -> SequenceReader:
        return StreamedReader(self, seq_len, seed, padded)

    def sample_tokens(self, max_tokens: int) -> Iterator[np.ndarray]:
        shard_tokens = max_tokens // len(self._samples)
        return (np.concatenate(sample.documents)[:shard_tokens] for sample in self._samples if sample.documents)

    def measure_padding(self, seq_len: int) -> PaddingStats:
        lengths = [len(ids) for sample in self._samples for ids in sample.documents]
        return PaddingStats.from_lengths(np.array(lengths), seq_len)

    def count_epoch_sequences(self, seq_len: int, padded: bool) -> float | None:
        measured = [sample for sample in self._samples if sample.file_bytes]
        documents = [ids for sample in measured for ids in sample.documents]
        if not documents or any(shard.size is None for shard in self.shards):
            return None
        scale = sum(shard.size or 0 for shard in self.shards) / sum(sample.file_bytes or 0 for sample in measured)
        return scale * (len(documents) if padded else sum(map(len, documents)) / seq_len)

    @cached_property
    def _samples(self) -> list[ShardSample]:
        local = [shard for shard in self.shards if not isinstance(shard, HubShard)]
        remote = [shard for shard in self.shards if isinstance(shard, HubShard)]
        shards = [*select_evenly(local, SAMPLED_SHARDS), *remote[:1]]
        return [self._sample_shard(shard, SAMPLED_CHARACTERS // len(shards)) for shard in shards]

    def _sample_shard(self, shard: Shard, characters: int) -> ShardSample:
        texts = list(iter_first_documents([shard], characters))
        documents: list[np.ndarray] = []
        for text, ids in zip(texts, self.encoder.encode(texts) if texts else [], strict=True):
            documents.append(ids if is_document_start(text) else np.concatenate([documents.pop(), ids]))
        if sum(map(len, texts)) < characters:
            return ShardSample(documents, shard.size)
        is_sequential = isinstance(shard, TextFile) and shard.suffix not in (".parquet", ".arrow")
        return ShardSample(documents, shard.bytes_read if is_sequential and shard.bytes_read != shard.size else None)

    def _iter_chunks(self, join_characters: int | None = None) -> Iterator[np.ndarray]:
        streams = (read_with_retries(shard, join_characters=join_characters) for shard in self.shards)
        for batch in iter_batches(chain.from_iterable(streams)):
            yield from self.encoder.encode(batch)

    def _iter_truncated_documents(self, seq_len: int) -> Iterator[np.ndarray]:
        documents = self._iter_chunks(join_characters=seq_len * TOKEN_CHARACTERS)
        return (self.encoder.truncate_document(ids, seq_len) for ids in documents if len(ids) > 1)


class StreamedReader(SequenceReader):
    def __init__(self, corpus: StreamedCorpus, seq_len: int, seed: int, padded: bool) -> None:
        super().__init__(corpus, seq_len, seed, padded)
        self._corpus = corpus
        self._settings["shuffle_window"] = WINDOW_CHARACTERS
        self._position = _serialize_position(WindowStart(), 0)
        self._windows: Generator[Window, None, None] | None = None
        self._closed = Event()
        self._window = Window(WindowStart(), stack_sequences([], seq_len), 0)

    @property
    def estimated_epoch(self) -> float:
        """Completed epochs plus the fraction of shards read, interpolated linearly within a window."""
        start, offset = WindowStart(**self._position["window"]), self._position["row"]
        shard_progress = 0.0
        if self._windows and offset:
            shard_progress = offset / len(self._window.sequences) * (self._window.end_shard - start.shard)
        return start.epoch + (start.shard + shard_progress) / len(self._corpus.shards)

    def take(self, count: int) -> np.ndarray:
        start, offset = WindowStart(**self._position["window"]), self._position["row"]
        batches = [stack_sequences([], self.seq_len)]
        try:
            if self._windows is None:
                self._windows = prefetch_items(self._read_windows(start, self._closed), 1)
                self._window = next(self._windows)
            while count:
                if offset == len(self._window.sequences):
                    self._window, offset = next(self._windows), 0
                batches.append(self._window.sequences[offset : offset + count])
                offset += len(batches[-1])
                count -= len(batches[-1])
        except BaseException:
            self.close()
            raise
        self._position = _serialize_position(self._window.start, offset)
        return np.concatenate(batches, dtype=np.int64)

    def close(self) -> None:
        self._closed.set()
        if self._windows:
            self._windows.close()
        self._windows, self._closed = None, Event()

    def _read_windows(self, start: WindowStart, closed: Event) -> Iterator[Window]:
        for epoch in count(start.epoch):
            is_full_epoch, has_tokens = (start.shard, start.document) == (0, 0), False
            for texts, shard, document in self._iter_text_windows(start, closed):
                documents = list(self._encode_texts(texts))
                has_tokens = has_tokens or bool(documents)
                sequences, remainder = self._pack_sequences(documents, start.remainder)
                order = make_permutation(len(sequences), self.seed, epoch, start.shard, start.document)
                yield Window(start, sequences[order], shard)
                start = WindowStart(epoch, shard, document, remainder)
            if is_full_epoch and not has_tokens:
                raise RunError(f"The data source {self._corpus.shards[0].name} produced no tokens in a full epoch.")
            start = WindowStart(epoch + 1, remainder=start.remainder)

    def _encode_texts(self, texts: list[str]) -> Iterator[np.ndarray]:
        """Yield the ids of `texts`, skipping documents that encode to only end-of-text."""
        for batch in iter_batches(texts):
            for text, ids in zip(batch, self._corpus.encoder.encode(batch), strict=True):
                if len(ids) > 1 or isinstance(text, TextChunk):
                    yield ids

    def _iter_text_windows(self, start: WindowStart, closed: Event) -> Iterator[tuple[list[str], int, int]]:
        """Yield the epoch's remaining windows: their texts, and the shard and document index that follow."""
        shards = self._corpus.shards
        order = make_permutation(len(shards), self.seed, start.epoch)
        join_characters = self.seq_len * TOKEN_CHARACTERS if self.padded else None
        texts, characters = [], 0
        for index in range(start.shard, len(shards)):
            first = start.document if index == start.shard else 0
            shard_texts = read_with_retries(shards[order[index]], first, closed, join_characters=join_characters)
            for next_document, text in enumerate(shard_texts, first + 1):
                texts.append(text)
                characters += max(len(text), self.seq_len if self.padded else 0)  # padding takes memory too
                if characters >= WINDOW_CHARACTERS:
                    yield texts, index, next_document
                    texts, characters = [], 0
        yield texts, len(shards), 0

    def _pack_sequences(self, documents: list[np.ndarray], remainder: TokenIds) -> tuple[np.ndarray, TokenIds]:
        if self.padded:
            sequences = [self._corpus.encoder.truncate_document(ids, self.seq_len) for ids in documents]
            return stack_sequences(sequences, self.seq_len, np.int32), ()
        ids = np.concatenate([np.array(remainder, np.int32), *documents], dtype=np.int32)
        packed_length = len(ids) - len(ids) % self.seq_len
        return ids[:packed_length].reshape(-1, self.seq_len), tuple(ids[packed_length:].tolist())


def _serialize_position(start: WindowStart, offset: int) -> dict[str, object]:
    return {"window": start._asdict() | {"remainder": list(start.remainder)}, "row": offset}

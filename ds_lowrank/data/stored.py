"""A corpus of token files, with random access to any sequence."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, lru_cache
from itertools import accumulate
from pathlib import Path

import numpy as np

from ds_lowrank.data.cache import get_cached_file, get_file_version
from ds_lowrank.data.corpus import PaddingStats, SequenceReader, SourceCorpus, stack_sequences
from ds_lowrank.data.digest import compute_digest
from ds_lowrank.data.encoder import Encoder
from ds_lowrank.data.permutation import shuffle_indices
from ds_lowrank.data.token_file import TokenFile, read_slice
from ds_lowrank.errors import UserError

CHUNK_TOKENS = 1 << 20
ORDER_BLOCK = 4096
SAMPLED_DOCUMENTS = 1 << 16
SPAN = np.dtype([("start", "<i8"), ("length", "<i8")])


class StoredCorpus(SourceCorpus):
    token_count: int

    def __init__(self, files: list[TokenFile], encoder: Encoder, is_multi_file: bool = False) -> None:
        self._is_multi_file = is_multi_file
        self._files = [file for file in files if file.token_count]
        self._starts = [0, *accumulate(file.token_count for file in self._files)]
        if not self._files:
            raise UserError(f"There are no tokens in {files[0].path}: the data is empty.")
        super().__init__(encoder, [file.digest for file in self._files], self._starts[-1])

    def training_rows(self, seq_len: int, seed: int, *, padded: bool = False) -> SequenceReader:
        return StoredReader(self, seq_len, seed, padded)

    def read(self, start: int, count: int) -> np.ndarray:
        """Read `count` tokens at offset `start` of the concatenated files, wrapping around at the end."""
        chunks = []
        while count:
            start %= self.token_count
            index = bisect_right(self._starts, start) - 1
            length = min(count, self._starts[index + 1] - start)
            chunks.append(self._files[index].read(start - self._starts[index], length))
            start, count = start + length, count - length
        return np.concatenate(chunks, dtype=np.int64)

    def read_document(self, index: int, seq_len: int) -> np.ndarray:
        start, length = read_slice(self.document_index[0], SPAN, index, 1)[0].item()
        return self._read_span(start, length, seq_len)

    @cached_property
    def document_index(self) -> tuple[Path, int]:
        """The cached file of document spans, and the document count. Only padded sequences need it."""
        key = compute_digest(self.fingerprint, [get_file_version(file.path) for file in self._files])
        return get_cached_file(f"spans-{key[:32]}", self._iter_spans, SPAN)

    def sample_tokens(self, max_tokens: int) -> Iterator[np.ndarray]:
        if self.token_count <= max_tokens:
            return self._iter_chunks()
        length = min(CHUNK_TOKENS, max_tokens // 16)
        starts = np.linspace(0, self.token_count - length, max_tokens // length, dtype=np.int64)
        return (self.read(start, length) for start in starts.tolist())

    def measure_padding(self, seq_len: int) -> PaddingStats:
        path, document_count = self.document_index
        spans = np.memmap(path, SPAN, "r") if document_count else np.empty(0, SPAN)
        return PaddingStats.from_lengths(spans["length"][:: 1 + document_count // SAMPLED_DOCUMENTS], seq_len)

    def count_epoch_sequences(self, seq_len: int, padded: bool) -> int:
        return self.document_index[1] if padded else -(-self.token_count // seq_len)

    def _iter_evaluation_sequences(self, seq_len: int, padded: bool, max_tokens: int | None) -> Iterator[np.ndarray]:
        """With `max_tokens`, use a stride across the corpus: consecutive sequences would all be in the first file."""
        if not self._is_multi_file or max_tokens is None or max_tokens >= self.token_count:
            return super()._iter_evaluation_sequences(seq_len, padded, max_tokens)
        step = seq_len - 1
        sequence_count = self.document_index[1] if padded else -(-self.token_count // step)
        stride = math.ceil(sequence_count / math.ceil(max_tokens / step))
        order = (index for offset in range(stride) for index in range(offset, sequence_count, stride))
        if padded:
            return (self.read_document(index, seq_len) for index in order)
        starts = (index * step for index in order)
        return (self.read(start - 1, 1 + min(step, self.token_count - start)) for start in starts)

    def _iter_chunks(self) -> Iterator[np.ndarray]:
        for start in range(0, self.token_count, CHUNK_TOKENS):
            yield self.read(start, min(CHUNK_TOKENS, self.token_count - start))

    def _iter_spans(self) -> Iterator[np.ndarray]:
        """Yield arrays of document spans, split after end-of-text. Skip one-token documents, which have no target."""
        start = scanned = 0
        for chunk in self._iter_chunks():
            ends = scanned + 1 + np.flatnonzero(chunk == self.encoder.end_of_text)
            scanned += len(chunk)
            corpus_end = [scanned] if scanned == self.token_count else []
            bounds = np.concatenate([[start], ends, corpus_end]).astype(np.int64)
            spans = np.rec.fromarrays([bounds[:-1], np.diff(bounds)], dtype=SPAN)
            yield spans[spans["length"] > 1]
            start = int(bounds[-1])

    def _read_span(self, start: int, length: int, seq_len: int) -> np.ndarray:
        return self.encoder.truncate_document(self.read(start, min(length, seq_len + 1)), seq_len)

    def _iter_truncated_documents(self, seq_len: int) -> Iterator[np.ndarray]:
        for spans in self._iter_spans():
            yield from (self._read_span(start, length, seq_len) for start, length in spans.tolist())


class StoredReader(SequenceReader):
    """Sequence n is a function of n and the seed, so the position is the number of sequences taken."""

    def __init__(self, corpus: StoredCorpus, seq_len: int, seed: int, padded: bool) -> None:
        super().__init__(corpus, seq_len, seed, padded)
        self._corpus, self._position = corpus, 0
        self._epoch_length = corpus.count_epoch_sequences(seq_len, padded)
        if not self._epoch_length or (not padded and corpus.token_count < seq_len):
            raise UserError(
                f"The data has {corpus.token_count:,} tokens, too few for one sequence of --seq-len {seq_len}. "
                "Add data, or reduce --seq-len."
            )
        self._get_order_block = lru_cache(2)(self._compute_order_block)
        self._executor = ThreadPoolExecutor(1, "ds-lowrank-data")
        self._prefetched: dict[tuple[int, int], Future[np.ndarray]] = {}

    @property
    def epoch(self) -> float:
        return self._position / self._epoch_length

    def take(self, count: int) -> np.ndarray:
        future = self._prefetched.pop((self._position, count), None)
        batch = future.result() if future else self._read_batch(self._position, count)
        self._position += count
        # Random reads that miss the page cache are slow, so a batch of the same size is prefetched during the step.
        self._prefetched = {(self._position, count): self._executor.submit(self._read_batch, self._position, count)}
        return batch

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)
        self._executor = ThreadPoolExecutor(1, "ds-lowrank-data")  # starts no thread until the next `take`
        self._prefetched = {}

    def _read_batch(self, start: int, count: int) -> np.ndarray:
        return stack_sequences([self._read_sequence(start + index) for index in range(count)], self.seq_len)

    def _read_sequence(self, position: int) -> np.ndarray:
        epoch, offset = divmod(position, self._epoch_length)
        index = int(self._get_order_block(epoch, offset // ORDER_BLOCK)[offset % ORDER_BLOCK])
        if self.padded:
            return self._corpus.read_document(index, self.seq_len)
        return self._corpus.read(index * self.seq_len, self.seq_len)

    def _compute_order_block(self, epoch: int, block: int) -> np.ndarray:
        offsets = np.arange(block * ORDER_BLOCK, min((block + 1) * ORDER_BLOCK, self._epoch_length))
        return shuffle_indices(offsets, self._epoch_length, self.seed, epoch)

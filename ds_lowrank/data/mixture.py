"""Interleaves several corpora so that each provides a fixed fraction of the tokens."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from ds_lowrank.data.corpus import Corpus, SequenceReader, SourceCorpus, stack_sequences
from ds_lowrank.data.spec import PADDING
from ds_lowrank.errors import UserError

BLOCK_SEQUENCES = 32  # stored positions depend on this value


class Mixture(Corpus):
    """Weighted corpora. The fingerprint omits `weights`, so that a run can resume with different ones."""

    def __init__(self, sources: dict[str, SourceCorpus], weights: Sequence[float]) -> None:
        counts = [corpus.token_count for corpus in sources.values()]
        content = ["mixture", *(corpus.fingerprint for corpus in sources.values())]
        encoder = next(iter(sources.values())).encoder
        super().__init__(encoder, content, None if None in counts else sum(filter(None, counts)))
        self.sources = sources
        self.token_fractions = {name: weight / sum(weights) for name, weight in zip(sources, weights, strict=True)}

    def training_rows(self, seq_len: int, seed: int, *, padded: bool = False) -> SequenceReader:
        return MixtureReader(self, seq_len, seed, padded)

    def compute_sequence_fractions(self, seq_len: int, padded: bool) -> dict[str, float]:
        """Return each source's fraction of the sequences. If `padded`, a source of short documents needs more."""
        counts = {
            name: self.token_fractions[name] / (corpus.measure_padding(seq_len).mean_length if padded else seq_len)
            for name, corpus in self.sources.items()
        }
        return {name: count / sum(counts.values()) for name, count in counts.items()}

    def _iter_chunks(self) -> Iterator[np.ndarray]:
        return (chunk for corpus in self.sources.values() for chunk in corpus._iter_chunks())

    def _iter_truncated_documents(self, seq_len: int) -> Iterator[np.ndarray]:
        return (ids for corpus in self.sources.values() for ids in corpus._iter_truncated_documents(seq_len))


@dataclass
class SourcePosition:
    """One source's position in a mixture. The field names are keys in checkpoints."""

    block: dict[str, Any]  # the source reader's state at the start of the current block
    passes: float = 0.0  # the source's epoch at the start of the current block
    row: int = 0  # the next sequence's index in the block
    tokens: int = 0  # taken since the weights last changed


class SourceCursor:
    """Returns one source's sequences one at a time. It reads them in blocks, which `reader` can prefetch."""

    def __init__(self, reader: SequenceReader, position: SourcePosition) -> None:
        self._reader, self.position = reader, position
        reader.load_state_dict(position.block)
        self._read_block()

    @property
    def estimated_epoch(self) -> float:
        start_epoch = self.position.passes
        return start_epoch + (self._reader.estimated_epoch - start_epoch) * self.position.row / BLOCK_SEQUENCES

    def get_next_midpoint(self) -> float:
        """Return the number of tokens taken, plus half of the next sequence's."""
        return self.position.tokens + self._lengths[self.position.row] / 2

    def take(self) -> np.ndarray:
        position = self.position
        sequence = self._sequences[position.row]
        position.tokens += self._lengths[position.row]
        position.row += 1
        if position.row == BLOCK_SEQUENCES:
            position.block = self._reader.state_dict()
            position.passes = self._reader.estimated_epoch
            position.row = 0
            self._read_block()
        return sequence

    def _read_block(self) -> None:
        self._sequences = self._reader.take(BLOCK_SEQUENCES)
        self._lengths: list[int] = (self._sequences != PADDING).sum(1).tolist()


class MixtureReader(SequenceReader):
    """Takes each sequence from the source furthest behind its token fraction, so the fractions hold in any range."""

    def __init__(self, mixture: Mixture, seq_len: int, seed: int, padded: bool) -> None:
        super().__init__(mixture, seq_len, seed, padded)
        self._names, self._token_fractions = list(mixture.token_fractions), list(mixture.token_fractions.values())
        self._readers: list[SequenceReader] = []
        for name, corpus in mixture.sources.items():
            try:
                self._readers.append(corpus.training_rows(seq_len, seed, padded=padded))
            except UserError as error:
                raise UserError(f"--data {name}: {error}") from None
        self._cursors: list[SourceCursor] = []
        positions = [SourcePosition(reader.state_dict()) for reader in self._readers]
        self._record_position(positions, [0.0] * len(positions))

    @property
    def epochs(self) -> dict[str, float]:
        return dict(zip(self._names, self._position["epochs"], strict=True))

    def take(self, count: int) -> np.ndarray:
        sequences = []
        try:
            self._cursors = cursors = self._cursors or self._open_cursors()
            queue = sorted(map(self._get_priority, range(len(cursors))))
            for _ in range(count):
                index = queue[0][1]
                sequences.append(cursors[index].take())
                heapq.heapreplace(queue, self._get_priority(index))
        except BaseException:
            self.close()
            raise
        self._record_position([cursor.position for cursor in cursors], [cursor.estimated_epoch for cursor in cursors])
        return stack_sequences(sequences, self.seq_len)

    def close(self) -> None:
        self._cursors = []
        for reader in self._readers:
            reader.close()

    def _get_priority(self, index: int) -> tuple[float, int]:
        return self._cursors[index].get_next_midpoint() / self._token_fractions[index], index

    def _open_cursors(self) -> list[SourceCursor]:
        # New weights apply from this position, without compensating for tokens already taken.
        changes = {} if self._position["shares"] == self._token_fractions else {"tokens": 0}
        positions = (SourcePosition(**saved | changes) for saved in self._position["sources"])
        return [SourceCursor(reader, position) for reader, position in zip(self._readers, positions, strict=True)]

    def _record_position(self, positions: list[SourcePosition], epochs: list[float]) -> None:
        self._position = {"shares": self._token_fractions, "sources": [*map(asdict, positions)], "epochs": epochs}

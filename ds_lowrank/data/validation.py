"""Validation data: one corpus per source, so that each is scored separately."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from ds_lowrank.data.corpus import SourceCorpus
from ds_lowrank.data.digest import compute_digest
from ds_lowrank.errors import UserError

Batch = tuple[np.ndarray, int]  # token ids [batch_size, seq_len], and the predicted tokens' UTF-8 byte count


@dataclass(frozen=True)
class SourceBatches:
    """Evaluation batches by source name. Iteration chains them."""

    sources: dict[str, Iterator[Batch]]

    def __iter__(self) -> Iterator[Batch]:
        return chain(*self.sources.values())


class ValidationSet:
    def __init__(self, sources: dict[str, SourceCorpus]) -> None:
        self.sources = sources
        self.tokenizer = next(iter(sources.values())).tokenizer
        fingerprints = [corpus.fingerprint for corpus in sources.values()]
        self.fingerprint = fingerprints[0] if len(sources) == 1 else compute_digest(fingerprints)[:32]

    def evaluation_batches(
        self, seq_len: int, rows: int, *, padded: bool = False, max_tokens: int | None = None, masked: bool = False
    ) -> SourceBatches:
        limits = {} if max_tokens is None else self._allocate_tokens(max_tokens)
        batches = {
            name: corpus.evaluation_batches(seq_len, rows, padded=padded, max_tokens=limits.get(name), masked=masked)
            for name, corpus in self.sources.items()
        }
        return SourceBatches(batches)

    def _allocate_tokens(self, max_tokens: int) -> dict[str, int]:
        """Divide `max_tokens` equally among the sources. A small source's unused tokens go to the larger ones."""
        if max_tokens < len(self.sources):
            raise UserError(f"--eval-tokens {max_tokens} is too few to score each of {len(self.sources)} sources.")
        limits: dict[str, int] = {}
        for name, corpus in sorted(self.sources.items(), key=lambda item: item[1].token_count or math.inf):
            limits[name] = min(max_tokens // (len(self.sources) - len(limits)), corpus.token_count or max_tokens)
            max_tokens -= limits[name]
        return limits

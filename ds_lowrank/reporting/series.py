"""Aggregates the metrics of any number of steps in bounded memory."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

MAX_BUCKETS = 512
_FLUSH_ROW_COUNT = 4096
_MERGES = (np.add, np.add, np.fmin, np.fmax)  # count, sum, minimum, maximum
_EMPTY = np.array([0, 0, np.nan, np.nan])[:, None, None]


class Curve(NamedTuple):
    """Arrays of shape (bucket_count,), with NaN where a bucket has only nulls."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @property
    def valid(self) -> np.ndarray:
        return ~np.isnan(self.mean)


class Series:
    """Named columns in buckets of `width` rows, merged in pairs when full. Minima and maxima preserve spikes."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names, self.width, self._row_count = list(names), 1, 0
        self._buckets = np.tile(_EMPTY, (1, MAX_BUCKETS, len(self._names)))
        self._pending: list[list[float | None]] = []

    def add_row(self, row: list[float | None]) -> None:
        self._pending.append(row)
        if len(self._pending) == _FLUSH_ROW_COUNT:
            self._flush_pending()

    def __getitem__(self, name: str) -> Curve:
        self._flush_pending()
        count, total, low, high = self._buckets[:, : -(-self._row_count // self.width), self._names.index(name)]
        return Curve(total / np.where(count, count, np.nan), low, high)

    def _flush_pending(self) -> None:
        if not self._pending:
            return
        rows, self._pending = np.array(self._pending, dtype=float), []
        first, self._row_count = self._row_count, self._row_count + len(rows)
        while self._row_count > MAX_BUCKETS * self.width:
            for merge, part in zip(_MERGES, self._buckets, strict=True):
                part[: MAX_BUCKETS // 2] = merge(part[::2], part[1::2])
            self._buckets[:, MAX_BUCKETS // 2 :] = _EMPTY
            self.width *= 2
        indices, starts = np.unique(np.arange(first, self._row_count) // self.width, return_index=True)
        values = (1.0 - np.isnan(rows), np.nan_to_num(rows), rows, rows)
        for merge, part, new in zip(_MERGES, self._buckets, values, strict=True):
            part[indices] = merge(part[indices], merge.reduceat(new, starts))

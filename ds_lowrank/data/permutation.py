"""Seeded permutations that are computed on demand and never stored."""

import hashlib

import numpy as np


def shuffle_indices(indices: np.ndarray, size: int, *key: object) -> np.ndarray:
    """Map `indices` through the permutation of range(size) that is seeded by `key`.

    A Feistel network permutes the next power of four, and is reapplied to results >= `size` (cycle walking). NumPy's
    generators are unsuitable: they materialize the full array, and may change between releases.
    """
    round_keys = np.frombuffer(hashlib.sha512(repr(key).encode()).digest(), "<u8")
    half_bits = max(3, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half_bits) - 1
    values = indices.astype(np.uint64)
    pending = np.arange(len(values))
    while pending.size:
        left, right = values[pending] >> half_bits, values[pending] & mask
        for round_key in round_keys:
            mixed = (right ^ round_key) * 0xBF58476D1CE4E5B9
            left, right = right, left ^ ((mixed ^ mixed >> 31) * 0x94D049BB133111EB >> 64 - half_bits)
        values[pending] = left << half_bits | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def make_permutation(size: int, *key: object) -> np.ndarray:
    return shuffle_indices(np.arange(size), size, *key)

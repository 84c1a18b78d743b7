"""Content hashes whose cost is bounded for large files."""

import hashlib
import json
from pathlib import Path

BLOCK_BYTES = 1 << 16
SAMPLED_BLOCKS = 1024


def compute_digest(*values: object) -> str:
    """Return the SHA-256 of `values` as JSON. Stored fingerprints and cache keys depend on this encoding."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def sample_blocks(path: Path, file_count: int, start: int = 0) -> list[bytes]:
    """Read up to 64 MiB / `file_count` after byte `start`, in evenly spaced blocks that include the first and last."""
    block_count = -(-(path.stat().st_size - start) // BLOCK_BYTES)
    sample_count = min(block_count, max(4, SAMPLED_BLOCKS // file_count))
    sample = []
    with path.open("rb") as file:
        for index in range(sample_count):
            file.seek(start + index * (block_count - 1) // max(1, sample_count - 1) * BLOCK_BYTES)
            sample.append(file.read(BLOCK_BYTES))
    return sample


def hash_content(path: Path, sample: list[bytes]) -> str:
    return compute_digest(path.stat().st_size, hashlib.sha256(b"".join(sample)).hexdigest())

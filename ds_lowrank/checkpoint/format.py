"""The checkpoint format: a manifest and one safetensors file per rank, with no code. See docs/formats.md."""

import hashlib
import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from ds_lowrank.distributed import process_group
from ds_lowrank.errors import UserError
from ds_lowrank.storage import NewerFormatError, read_record, write_record

FORMAT_VERSION = 1
WEIGHT = "weight"
_MANIFEST = "manifest.json"
_CHUNK_BYTES = 1 << 26
_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.uint8: "U8",
    torch.int64: "I64",
}
log = logging.getLogger(__name__)


def get_checkpoint_directory(root: Path, step: int) -> Path:
    return root / f"step-{step:09}"


def get_checkpoint_step(directory: Path) -> int:
    return int(directory.name.removeprefix("step-"))


def list_checkpoints(root: Path) -> list[Path]:
    """Return the checkpoint directories in `root`, newest first."""
    return sorted((path for path in root.glob("step-*") if re.fullmatch(r"step-\d+", path.name)), reverse=True)


def get_shard_filename(rank: int) -> str:
    return f"rank-{rank:05}.safetensors"


def format_tensor_key(name: str, state: str, start: int) -> str:
    """Return the key of the fragment of `state` that starts at element `start` of the flattened parameter `name`."""
    return f"{name}|{state}|{start}"


def serialize_shard(tensors: Mapping[str, Tensor], *, copy: bool) -> Iterator[bytes | np.ndarray]:
    """Yield `tensors` as the chunks of a safetensors file. Without `copy`, chunks of CPU tensors are views."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)  # keeps every tensor aligned
    entries, offset = {}, 0
    for name, tensor in ordered:
        span = [offset, offset + tensor.nbytes]
        entries[name] = {"dtype": _DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
        offset += tensor.nbytes
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    yield len(header).to_bytes(8, "little") + header
    for _, tensor in ordered:
        for chunk in tensor.detach().view(-1).view(torch.uint8).split(_CHUNK_BYTES):
            yield chunk.numpy().copy() if copy and chunk.is_cpu else chunk.cpu().numpy()


def write_shard(path: Path, chunks: Iterable[Any]) -> str:
    """Write `chunks` to `path`, sync the file and return its SHA-256. safetensors would need a second pass for that."""
    checksum = hashlib.sha256()
    with path.open("wb") as file:
        for chunk in chunks:
            checksum.update(chunk)
            file.write(chunk)
            process_group.record_heartbeat()
        file.flush()
        os.fsync(file.fileno())
    return checksum.hexdigest()


def _compute_checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def write_manifest(directory: Path, content: dict[str, Any]) -> None:
    checksum = _compute_checksum(content)
    write_record(directory / _MANIFEST, "checkpoint", FORMAT_VERSION, content | {"checksum": checksum})


def is_permanent(directory: Path) -> bool:
    """Return whether the checkpoint in `directory` was saved by --keep-every."""
    try:
        return bool(read_record(directory / _MANIFEST, "checkpoint", FORMAT_VERSION).get("kept"))
    except UserError:
        return False


def _verify_local_shards(directory: Path) -> str | None:
    """Return the first error in the manifest of `directory` or in the shards that this rank verifies, or None."""
    try:
        manifest = read_record(directory / _MANIFEST, "checkpoint", FORMAT_VERSION)
    except NewerFormatError:
        raise
    except UserError:
        return f"{_MANIFEST} is missing or unreadable"
    if manifest.pop("checksum", None) != _compute_checksum(manifest):
        return f"{_MANIFEST} fails its checksum"
    checksums = manifest["shards"]
    for rank in range(process_group.get_rank(), len(checksums), process_group.get_world_size()):
        if not (path := directory / get_shard_filename(rank)).is_file():
            return f"{path.name} is missing"
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != checksums[rank]:
                return f"{path.name} fails its checksum"
    return None


def verify_checkpoint(directory: Path) -> str | None:
    """Return why the checkpoint in `directory` is corrupt, or None. Collective: the ranks divide the shards."""
    return next(filter(None, process_group.run_and_all_gather(lambda: _verify_local_shards(directory))), None)


def find_latest_valid_checkpoint(root: Path, max_step: int | None = None) -> Path | None:
    """Return the newest checkpoint in `root`, up to `max_step`, that passes its checksums. Collective.

    Returns None if there is no checkpoint, and raises UserError if every one is corrupt.
    """
    errors: dict[str, str] = {}
    for directory in process_group.run_on_rank_zero(lambda: list_checkpoints(root)):
        if max_step is not None and get_checkpoint_step(directory) > max_step:
            continue
        if error := verify_checkpoint(directory):
            errors[directory.name] = error
            continue
        if process_group.get_rank() == 0:
            for name, error in errors.items():
                log.warning(f"Checkpoint {name} is corrupt ({error}). Falling back to {directory.name}.")
        return directory
    if errors:
        name, error = next(iter(errors.items()))
        raise UserError(f"Every checkpoint in {root} is corrupt; in {name}, {error}.")
    return None


class WeightReader(Protocol):
    def read_into(self, target: Tensor, name: str, state: str = WEIGHT, start: int = 0) -> None:
        """Fill `target` from element `start` on of the flattened parameter `name`, or of its optimizer `state`."""


class CheckpointReader:
    """Reads any range of any tensor of the checkpoint in `directory`, whichever ranks wrote its fragments."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.manifest = read_record(directory / _MANIFEST, "checkpoint", FORMAT_VERSION)
        ranks = range(len(self.manifest["shards"]))
        self.shards = [safe_open(directory / get_shard_filename(rank), "pt") for rank in ranks]
        self._fragments: dict[tuple[str, str], list[tuple[int, Any]]] = defaultdict(list)
        for shard in self.shards:
            for key in filter(lambda key: "|" in key, shard.keys()):
                name, state, start = key.split("|")
                self._fragments[name, state].append((int(start), shard.get_slice(key)))

    def has_tensor(self, name: str, state: str) -> bool:
        return (name, state) in self._fragments

    @torch.no_grad()
    def read_into(self, target: Tensor, name: str, state: str = WEIGHT, start: int = 0) -> None:
        target, filled_count = target.view(-1), 0
        for offset, fragment in self._fragments.get((name, state), ()):
            low, high = max(start, offset), min(start + len(target), offset + fragment.get_shape()[0])
            if low < high:
                target[low - start : high - start] = fragment[low - offset : high - offset]
                filled_count += high - low
        if filled_count != len(target):
            raise UserError(f"{self.directory} does not contain the {state} of {name} in this model's shape.")

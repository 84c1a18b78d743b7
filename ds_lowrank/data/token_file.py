"""Flat files of token ids: raw, .npy, llm.c's or Megatron's."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ds_lowrank.data.cache import get_cached_file, get_file_version
from ds_lowrank.data.digest import compute_digest, hash_content, sample_blocks
from ds_lowrank.data.encoder import Encoder
from ds_lowrank.data.spec import TOKEN_DTYPES, DataSpec
from ds_lowrank.errors import RunError, UserError

LLMC_HEADER_BYTES = 1024
LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}  # by the header's magic number
MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, documents + 1
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
BLOCK_DOCUMENTS = 4096
MAX_PADDING_FRACTION = 0.01  # text may contain the padding token's id by chance


def read_slice(path: Path, dtype: np.dtype, start: int, count: int, header_bytes: int = 0) -> np.ndarray:
    """Read `count` elements at `start`. With mmap, pages would count as RSS, and truncation would raise SIGBUS."""
    try:
        with path.open("rb") as file:
            file.seek(header_bytes + start * dtype.itemsize)
            return np.frombuffer(file.read(count * dtype.itemsize), dtype, count)
    except (OSError, ValueError) as error:
        raise RunError(f"{path} was removed or truncated while it was in use: {error}") from error


@dataclass(frozen=True)
class TokenFile:
    path: Path
    dtype: np.dtype
    token_count: int
    digest: str
    vocab_size: int
    header_bytes: int = 0

    def read(self, start: int, count: int) -> np.ndarray:
        return self.validate_ids(read_slice(self.path, self.dtype, start, count, self.header_bytes))

    def validate_ids(self, ids: np.ndarray) -> np.ndarray:
        if ids.size and (ids.max() >= self.vocab_size or (self.dtype.kind == "i" and ids.min() < 0)):
            raise UserError(
                f"{self.path} has the token id {ids.min() if ids.min() < 0 else ids.max()}, outside the tokenizer's "
                f"vocabulary of {self.vocab_size}. Give the --tokenizer and --token-dtype that it was written with."
            )
        return ids


class TokenFileFormat(NamedTuple):
    dtype: np.dtype
    header_bytes: int = 0
    declared_count: int | None = None  # by a header or an index
    is_multidimensional: bool = False


def find_megatron_index(token_path: Path) -> Path | None:
    index = token_path.with_suffix(".idx")
    return index if token_path.suffix == ".bin" and index.is_file() else None


def resolve_token_path(path: Path) -> Path:
    """Return the .bin file of an .idx `path`, and any other `path` unchanged."""
    return token_path if path.suffix == ".idx" and (token_path := path.with_suffix(".bin")).is_file() else path


@dataclass(frozen=True)
class MegatronIndex:
    """Megatron's .idx file, which records a token file's dtype and document boundaries."""

    path: Path
    dtype: np.dtype
    token_count: int
    offsets: np.ndarray  # of each sequence, in bytes
    first_sequences: np.ndarray  # each document's first sequence index, then the sequence count

    def iter_document_bounds(self) -> Iterator[np.ndarray]:
        """Yield, per block of non-empty documents, their start offsets in tokens and the last one's end offset."""
        for first in range(0, len(self.first_sequences) - 1, BLOCK_DOCUMENTS):
            sequences = self.first_sequences[first : first + BLOCK_DOCUMENTS + 1]
            starts = self.offsets[sequences.clip(0, len(self.offsets) - 1)] // self.dtype.itemsize
            bounds = np.unique(np.where(sequences < len(self.offsets), starts, self.token_count))
            if len(bounds) > 1:
                yield bounds


def _read_megatron_index(path: Path) -> MegatronIndex:
    with path.open("rb") as file:
        header = file.read(MEGATRON_HEADER.size).ljust(MEGATRON_HEADER.size)
    magic, version, dtype_code, sequence_count, bound_count = MEGATRON_HEADER.unpack(header)
    if (magic, version) != (MEGATRON_MAGIC, 1) or dtype_code not in MEGATRON_DTYPES:
        raise ValueError(f"{path} is not Megatron's index of integer tokens, version 1")
    if path.stat().st_size < MEGATRON_HEADER.size + 12 * sequence_count + 8 * bound_count:
        raise ValueError(f"its index {path} is truncated")
    content, dtype = np.memmap(path, mode="r")[MEGATRON_HEADER.size :], np.dtype(MEGATRON_DTYPES[dtype_code])
    lengths = content[: 4 * sequence_count].view("<i4")
    offsets = content[4 * sequence_count : 12 * sequence_count].view("<i8")
    token_count = int(offsets[-1]) // dtype.itemsize + int(lengths[-1]) if sequence_count else 0
    first_sequences = content[12 * sequence_count :][: 8 * bound_count if sequence_count else 0].view("<i8")
    return MegatronIndex(path, dtype, token_count, offsets, first_sequences)


def open_token_file(path: Path, spec: DataSpec, encoder: Encoder, file_count: int) -> TokenFile:
    """Open and validate `path`. The sample that is checked and hashed is divided among `file_count` files."""
    try:
        index_path = find_megatron_index(path) if spec.rules.reads_token_metadata else None
        index = _read_megatron_index(index_path) if index_path else None
        file_format = TokenFileFormat(index.dtype, 0, index.token_count) if index else _read_format(path, spec)
        dtype, header_bytes = file_format.dtype, file_format.header_bytes
        if spec.token_dtype not in (None, dtype.name):
            raise ValueError(f"its header says {dtype.name}, not --token-dtype {spec.token_dtype}")
        sample = sample_blocks(path, file_count, header_bytes)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}.") from error
    count, extra_bytes = divmod(path.stat().st_size - header_bytes, dtype.itemsize)
    if extra_bytes:
        raise UserError(f"{path} ends in a partial {dtype.name} token. It is truncated, or has another dtype.")
    if (declared := file_format.declared_count) not in (None, count):
        raise UserError(f"{path} has {count:,} tokens, but its header or index says {declared:,}. Copy it again.")
    file = TokenFile(path, dtype, count, dtype.str + hash_content(path, sample), encoder.vocab_size, header_bytes)
    ids = file.validate_ids(np.frombuffer(b"".join(sample), dtype))
    # Read as uint16, uint32 ids stay inside the vocabulary, but every second one is a high half.
    is_raw_uint16 = dtype.itemsize == 2 and not (header_bytes or index)
    if is_raw_uint16 and count >= 64 and ids[1::2].max() <= file.vocab_size >> 16 < ids.max():
        raise UserError(f"{path} looks like uint32 tokens: every second uint16 is about 0. Use --token-dtype uint32.")
    if spec.rules.checks_data:
        _check_not_padded(path, ids, encoder, file_format.is_multidimensional)
    return _with_document_ends(file, index, encoder) if index else file


def _read_format(path: Path, spec: DataSpec) -> TokenFileFormat:
    with path.open("rb") as file:
        header = file.read(12)
    if header.startswith(np.lib.format.MAGIC_PREFIX):
        array = np.load(path, mmap_mode="r")
        if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
            raise ValueError(f"its dtype is {array.dtype.name}, but token ids must be integers in C order")
        return TokenFileFormat(array.dtype, array.offset, is_multidimensional=array.ndim > 1)
    magic, _, count = struct.unpack("<3I", header.ljust(12))
    if magic in LLMC_DTYPES and spec.rules.reads_token_metadata:
        return TokenFileFormat(np.dtype(LLMC_DTYPES[magic]), LLMC_HEADER_BYTES, count)
    if spec.token_dtype is None:
        raise ValueError("it has no header with the token dtype. Add --token-dtype uint16 or uint32")
    return TokenFileFormat(np.dtype(TOKEN_DTYPES[spec.token_dtype]))


def _check_not_padded(path: Path, ids: np.ndarray, encoder: Encoder, is_multidimensional: bool) -> None:
    """Reject `ids` that are padded with the pad token, end-of-text or zeros, which would be trained on as text."""
    pad = encoder.tokenizer.pad_token_id
    is_dedicated_pad = pad not in (None, encoder.end_of_text, encoder.tokenizer.unk_token_id)
    repeated = ids[1:][ids[1:] == ids[:-1]]
    for pad_id in {pad, encoder.end_of_text, 0 if is_multidimensional else None} - {None}:
        has_pad_token = is_multidimensional and is_dedicated_pad and pad_id == pad and pad in ids
        if has_pad_token or np.count_nonzero(repeated == pad_id) > MAX_PADDING_FRACTION * len(ids):
            raise UserError(
                f"{path} is padded with the token id {pad_id}, which would be trained on. Save the documents end to "
                "end with one end-of-text after each; --padded then gives one document per sequence."
            )


def _with_document_ends(file: TokenFile, index: MegatronIndex, encoder: Encoder) -> TokenFile:
    """Return `file`, or a cached copy with end-of-text inserted: Megatron writes it only with --append-eod."""
    first_ends = next(index.iter_document_bounds(), np.array([]))[1:65].tolist()
    if all(file.read(end - 1, 1)[0] == encoder.end_of_text for end in first_ends):
        return file

    def iter_terminated_documents() -> Iterator[np.ndarray]:
        for bounds in index.iter_document_bounds():
            ids = file.read(bounds[0], bounds[-1] - bounds[0]).astype(encoder.dtype)
            ends = bounds[1:] - bounds[0]
            is_unterminated: np.ndarray = ids[ends - 1] != encoder.end_of_text
            yield np.insert(ids, ends[is_unterminated], encoder.end_of_text)

    key = compute_digest(encoder.identity, get_file_version(file.path), get_file_version(index.path))
    path, count = get_cached_file(f"megatron-{key[:32]}", iter_terminated_documents, encoder.dtype)
    return TokenFile(path, encoder.dtype, count, hash_content(path, sample_blocks(path, 1)), encoder.vocab_size)

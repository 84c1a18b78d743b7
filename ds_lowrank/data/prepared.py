"""Prepared directories: one flat file of token ids, its tokenizer and a manifest."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ds_lowrank.data.cache import check_once, get_file_version
from ds_lowrank.data.digest import SAMPLED_BLOCKS, compute_digest, hash_content, sample_blocks
from ds_lowrank.data.encoder import Encoder, iter_batches
from ds_lowrank.data.formats import TextFile
from ds_lowrank.data.plain_text import is_document_end
from ds_lowrank.data.prefetch import prefetch_items
from ds_lowrank.data.shards import Shard, iter_first_documents, make_empty_error, read_shard, select_evenly
from ds_lowrank.data.sources import MANIFEST, Part, find_sources, warn_ignored_flags
from ds_lowrank.data.spec import DataSpec, Progress
from ds_lowrank.data.token_file import TokenFile
from ds_lowrank.data.tokenizer import load_tokenizer, train_tokenizer
from ds_lowrank.errors import RunError, UserError
from ds_lowrank.storage import create_directory_atomically, read_record, write_record

KIND, VERSION = "prepared-corpus", 1
TOKENS, SOURCES = "tokens.bin", "sources.sha256"
MAX_ALWAYS_CHECKED_BYTES = 1 << 25
TRAINING_CHARACTERS, TRAINING_SHARDS = 100_000_000, 32


def prepare_corpus(
    spec: DataSpec, output: Path, *, train_tokenizer_size: int | None = None, progress: Progress | None = None
) -> dict[str, int]:
    """Tokenize `spec` into the new directory `output`. Return the counts documents, tokens, bytes and vocab_size."""
    if train_tokenizer_size is not None and spec.tokenizer:
        raise UserError("Give either --tokenizer or --train-tokenizer, not both.")
    sources = find_sources(spec, evaluation=False)
    if tokenized := sources.prepared + sources.token_files:
        raise UserError(f"{tokenized[0]} is already tokenized. Pass it directly to `train --data`.")
    warn_ignored_flags(spec, sources, streaming=False)
    try:
        with create_directory_atomically(Path(output)) as directory:
            if train_tokenizer_size is None:
                tokenizer = load_tokenizer(spec.tokenizer or "bytes")
            else:
                sample = iter_first_documents(select_evenly(sources.shards, TRAINING_SHARDS), TRAINING_CHARACTERS)
                tokenizer = train_tokenizer(sample, train_tokenizer_size)
            summary = write_tokens(directory, sources.shards, Encoder(tokenizer), progress)
            tokenizer.save_pretrained(directory)
            digests = dict.fromkeys(filter(None, map(hash_part, sources.shards)))
            (directory / SOURCES).write_text("".join(f"{digest}\n" for digest in digests), encoding="ascii")
            return summary
    except OSError as error:
        raise RunError(f"Cannot write {output}: {error.strerror or error}.") from error


def hash_part(part: Part) -> str | None:
    """Hash a file's size and four sampled blocks, or another shard's name. Return None for an empty file."""
    if isinstance(part, Path):
        path = part / TOKENS if part.is_dir() else part
    elif isinstance(part, TextFile):
        path = part.path
    else:
        return compute_digest(part.name)
    return hash_content(path, sample_blocks(path, SAMPLED_BLOCKS)) if path.is_file() and path.stat().st_size else None


def read_source_digests(part: Part) -> set[str]:
    """Return the `hash_part` digests of a prepared directory's sources, or an empty set for any other `part`."""
    if isinstance(part, Path) and (part / SOURCES).is_file():
        return set((part / SOURCES).read_text("latin-1").split())
    return set()


def write_tokens(output: Path, shards: Sequence[Shard], encoder: Encoder, progress: Progress | None) -> dict[str, int]:
    """Write the token file and manifest of `shards` into the directory `output`, and return the counts."""
    sizes = [shard.size for shard in shards]
    total = None if None in sizes else sum(filter(None, sizes))
    summary = {"documents": 0, "tokens": 0, "bytes": 0, "vocab_size": encoder.vocab_size}
    checksum, input_bytes = hashlib.sha256(), 0
    empty_shards = dict.fromkeys(shard.name for shard in shards)

    def iter_documents() -> Iterator[str]:
        nonlocal input_bytes
        finished_bytes = 0
        for shard in shards:
            for document in read_shard(shard):
                input_bytes = finished_bytes + shard.bytes_read
                empty_shards.pop(shard.name, None)
                yield document
            finished_bytes += shard.size or 0

    with (output / TOKENS).open("wb") as file:
        for batch in prefetch_items(iter_batches(iter_documents()), 1):
            ids = np.concatenate(encoder.encode(batch))
            file.write(ids.data)
            checksum.update(ids.data)
            summary["documents"] += sum(map(is_document_end, batch))
            summary["tokens"] += len(ids)
            summary["bytes"] += sum(len(document.encode()) for document in batch)
            if progress:
                progress(summary["bytes"] if total is None else input_bytes, total)
    if not summary["documents"]:
        raise make_empty_error(shards)
    if empty_shards:
        logging.getLogger(__name__).warning("There is no text in %s.", ", ".join(empty_shards))
    if progress and total:
        progress(total, total)
    manifest = {**summary, "dtype": encoder.dtype.name, "sha256": checksum.hexdigest(), "tokenizer": encoder.identity}
    if plain := [shard for shard in shards if isinstance(shard, TextFile) and shard.is_plain]:
        manifest["whole_files"] = plain[0].whole_file
    write_record(output / MANIFEST, KIND, VERSION, manifest)
    return summary


def read_manifest(directory: Path) -> dict[str, Any]:
    manifest = read_record(directory / MANIFEST, KIND, VERSION)
    for key, expected_type in {"tokens": int, "sha256": str, "tokenizer": str}.items():
        if not isinstance(manifest.get(key), expected_type):
            raise UserError(f"{directory / MANIFEST} is corrupt: it lacks {key!r}. Prepare the directory again.")
    return manifest


def open_prepared(directory: Path, encoder: Encoder) -> TokenFile:
    """Open the token file in `directory`, after verifying its tokenizer, size and checksum."""
    manifest, path = read_manifest(directory), directory / TOKENS
    if manifest["tokenizer"] != encoder.identity:
        raise UserError(
            f"{directory} was prepared with another tokenizer than {encoder.tokenizer.name_or_path or 'bytes'}. "
            "Omit --tokenizer, or prepare all the data with one tokenizer."
        )
    if not path.is_file() or path.stat().st_size != manifest["tokens"] * encoder.dtype.itemsize:
        raise UserError(f"{path} is missing or has the wrong size. Copy or prepare the directory again.")

    def verify_checksum() -> None:
        if path.stat().st_size > 1 << 30:
            logging.getLogger(__name__).warning(f"Reading all of {path} once, to verify its checksum.")
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != manifest["sha256"]:
                raise UserError(f"{path} does not match its checksum. Copy or prepare the directory again.")

    if path.stat().st_size <= MAX_ALWAYS_CHECKED_BYTES:
        verify_checksum()
    else:
        check_once(f"checksum-{compute_digest(get_file_version(path), manifest['sha256'])[:32]}", verify_checksum)
    return TokenFile(path, encoder.dtype, manifest["tokens"], manifest["sha256"], encoder.vocab_size)

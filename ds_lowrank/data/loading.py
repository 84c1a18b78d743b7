"""Opens and validates the corpus that a DataSpec describes."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from ds_lowrank.data.cache import get_cache_entry, get_file_version
from ds_lowrank.data.contamination import HeldOutFilter, check_contamination, is_overlap_intended
from ds_lowrank.data.corpus import Corpus, SourceCorpus
from ds_lowrank.data.digest import compute_digest, hash_content, sample_blocks
from ds_lowrank.data.encoder import Encoder
from ds_lowrank.data.formats import TextFile
from ds_lowrank.data.mixture import Mixture
from ds_lowrank.data.prepared import VERSION, open_prepared, read_manifest, write_tokens
from ds_lowrank.data.shards import DemoShard, HubShard, Shard, iter_first_documents, make_empty_error, read_shard
from ds_lowrank.data.sources import MANIFEST, Sources, find_each_source, find_sources, merge_sources, warn_ignored_flags
from ds_lowrank.data.spec import DataSpec, Progress
from ds_lowrank.data.stored import StoredCorpus
from ds_lowrank.data.streamed import StreamedCorpus
from ds_lowrank.data.token_file import TokenFile, open_token_file
from ds_lowrank.data.tokenizer import load_tokenizer
from ds_lowrank.data.validation import ValidationSet
from ds_lowrank.errors import UserError

CHECKED_CHARACTERS = 1 << 25


def open_corpus(spec: DataSpec, *, evaluation: bool = False, progress: Progress | None = None) -> Corpus:
    """Open `spec`. `evaluation` makes a held-out split the default; `progress` is called during tokenization."""
    by_name = _find_weighted_sources(spec, evaluation)
    encoder = Encoder(_select_tokenizer(spec, merge_sources(by_name.values()).prepared))
    return _combine_corpora(_open_corpora(by_name, encoder, spec, progress), spec)


def open_validation(spec: DataSpec, progress: Progress | None = None) -> ValidationSet:
    """Open each source of `spec` as a separate corpus for evaluation."""
    by_name = _find_validation_sources(spec)
    encoder = Encoder(_select_tokenizer(spec, merge_sources(by_name.values()).prepared))
    return ValidationSet(_open_corpora(by_name, encoder, spec, progress))


def open_with_validation(
    spec: DataSpec, validation: tuple[str, ...], progress: Progress | None = None
) -> tuple[Corpus, ValidationSet | None]:
    """Open `spec` without the `validation` sources, and those sources with the same tokenizer."""
    held_out = _find_validation_sources(replace(spec, sources=validation, split=None, weights=())) if validation else {}
    training = _find_weighted_sources(spec, evaluation=False)
    all_held_out, all_training = merge_sources(held_out.values()), merge_sources(training.values())
    is_inherited = not spec.whole_files and is_prepared_by_line(spec.sources)
    checked_spec = replace(spec, whole_files=True) if is_inherited else spec
    warn_ignored_flags(checked_spec, merge_sources([all_training, all_held_out]))
    is_intended = is_overlap_intended(spec, all_training, all_held_out)
    if is_intended:
        logging.getLogger(__name__).warning("--eval-data names the training data, so it is not held out.")
    elif held_out:
        held_out_filter = HeldOutFilter(all_held_out, spec)
        training = {name: held_out_filter.filter_sources(sources, name) for name, sources in training.items()}

    encoder = Encoder(_select_tokenizer(spec, merge_sources(training.values()).prepared))
    validation_corpora = _open_corpora(held_out, encoder, spec, progress)  # smaller, so errors come sooner
    training_corpora = _open_corpora(training, encoder, spec, progress)
    if spec.rules.checks_data and not is_intended:
        check_contamination(training_corpora.values(), validation_corpora)
    return _combine_corpora(training_corpora, spec), ValidationSet(validation_corpora) if validation_corpora else None


def is_prepared_by_line(sources: tuple[str, ...]) -> bool:
    """Whether all `sources` are directories prepared from plain text with --no-whole-files."""
    paths = [Path(source).expanduser() for source in sources]
    return all((path / MANIFEST).is_file() and read_manifest(path).get("whole_files") is False for path in paths)


def _find_weighted_sources(spec: DataSpec, evaluation: bool) -> dict[str, Sources]:
    """Return the sources by name. Without `spec.weights`, they are merged into one entry."""
    if not spec.weights:
        return {" ".join(spec.sources): find_sources(spec, evaluation)}
    by_name: dict[str, Sources] = {}
    owners: dict[Path | str, str] = {}
    for name, sources in zip(spec.sources, find_each_source(spec, evaluation), strict=True):
        if shared := min(sources.get_locations() & owners.keys(), key=str, default=None):
            raise UserError(
                f"--data {owners[shared]} and {name} both contain {shared}, so its weight is ambiguous. "
                "Give --weights sources that do not overlap."
            )
        owners |= dict.fromkeys(sources.get_locations(), name)
        by_name[name] = sources.drop_duplicates()
    return by_name


def _combine_corpora(corpora: dict[str, SourceCorpus], spec: DataSpec) -> Corpus:
    return Mixture(corpora, spec.weights) if spec.weights else next(iter(corpora.values()))


def _find_validation_sources(spec: DataSpec) -> dict[str, Sources]:
    """Return the sources by name, without later names for the same files."""
    distinct: dict[frozenset[Path | str], tuple[str, Sources]] = {}
    for name, sources in zip(spec.sources, find_each_source(spec, evaluation=True), strict=True):
        distinct.setdefault(frozenset(sources.get_locations()), (name, sources))
    return dict(distinct.values())


def _open_corpora(
    by_name: dict[str, Sources], encoder: Encoder, spec: DataSpec, progress: Progress | None
) -> dict[str, SourceCorpus]:
    return {name: _open_sources(sources, encoder, spec, progress) for name, sources in by_name.items()}


def _open_sources(sources: Sources, encoder: Encoder, spec: DataSpec, progress: Progress | None) -> SourceCorpus:
    if sources.shards and (spec.stream or any(isinstance(shard, HubShard) for shard in sources.shards)):
        if tokenized := sources.prepared + sources.token_files:
            raise UserError(
                f"{tokenized[0]} is tokenized and cannot be mixed with a stream by size. "
                "Give --weights, or run `prepare` on the text."
            )
        return _open_stream(sources.shards, encoder)
    files = [open_prepared(directory, encoder) for directory in sources.prepared]
    for path in sources.token_files:
        files.append(open_token_file(path, spec, encoder, len(sources.token_files)))
    if sources.shards:
        files.append(_tokenize_shards(sources.shards, encoder, progress))
    return StoredCorpus(files, encoder, is_multi_file=len(sources.list_parts()) > 1 and spec.rules.samples_all_files)


def load_corpus_tokenizer(spec: DataSpec) -> Any:
    """Load the tokenizer that `open_corpus(spec)` would use."""
    return _select_tokenizer(spec, [] if spec.tokenizer else find_sources(spec, evaluation=False).prepared)


def _select_tokenizer(spec: DataSpec, prepared: list[Path]) -> Any:
    for directory in prepared:
        read_manifest(directory)  # reports a newer format version before its tokenizer can fail to load
    return load_tokenizer(spec.tokenizer or str(next(iter(prepared), "bytes")))


def _tokenize_shards(shards: list[Shard], encoder: Encoder, progress: Progress | None) -> TokenFile:
    content = _hash_shards(shards)
    versions = [get_file_version(shard.path) for shard in shards if isinstance(shard, TextFile)]
    return get_cache_entry(
        f"tokens-{compute_digest(VERSION, encoder.identity, encoder.definition, content, versions)[:32]}",
        lambda directory: write_tokens(directory, shards, encoder, progress),
        lambda directory: open_prepared(directory, encoder),
    )


def _open_stream(shards: list[Shard], encoder: Encoder) -> SourceCorpus:
    local = [shard for shard in shards if not isinstance(shard, HubShard)]
    document_count = sum(1 for _ in iter_first_documents(local, CHECKED_CHARACTERS))
    if not document_count and not any(next(read_shard(shard), None) for shard in shards):
        raise make_empty_error(shards)
    return StreamedCorpus(shards, encoder, _hash_shards(shards))


def _hash_shards(shards: list[Shard]) -> list[str]:
    """Return a digest of each shard that is independent of its local path."""

    def hash_shard(shard: Shard) -> str:
        if isinstance(shard, TextFile):
            return compute_digest(hash_content(shard.path, sample_blocks(shard.path, len(shards))), shard.parse_options)
        if isinstance(shard, HubShard):
            return compute_digest(shard.name, shard.column or "text", shard.first_document)
        assert isinstance(shard, DemoShard)
        return compute_digest(shard.texts)

    try:
        return [hash_shard(shard) for shard in shards]
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error

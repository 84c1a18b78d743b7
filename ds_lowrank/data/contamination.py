"""Keeps validation data out of training."""

import logging
from collections.abc import Iterable
from itertools import islice, zip_longest
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ds_lowrank.data.corpus import SourceCorpus
from ds_lowrank.data.digest import compute_digest
from ds_lowrank.data.formats import TextFile
from ds_lowrank.data.permutation import shuffle_indices
from ds_lowrank.data.prepared import hash_part, read_source_digests
from ds_lowrank.data.sources import Part, Sources, get_location, get_part_name, summarize_names
from ds_lowrank.data.spec import DataSpec
from ds_lowrank.errors import UserError

TRAINING_SAMPLE_TOKENS, VALIDATION_SAMPLE_TOKENS = 1 << 28, 1 << 18
MIN_NGRAMS = 2048  # fewer could be common phrases
ERROR_OVERLAP, WARNING_OVERLAP = 0.5, 0.1

log = logging.getLogger(__name__)


def is_overlap_intended(spec: DataSpec, training: Sources, validation: Sources) -> bool:
    """Whether --data and --eval-data name the same files. A directory or dataset in both implies a split instead."""
    source_names = {*spec.sources, *(Path(source).expanduser().resolve() for source in spec.sources)}
    return training.get_locations() <= validation.get_locations() & source_names


class HeldOutFilter:
    """Identifies validation files by location, content digest, parsed text and prepared directories' source digests."""

    def __init__(self, validation: Sources, spec: DataSpec) -> None:
        self._locations, self._by_location_only = validation.get_locations(), not spec.rules.drops_duplicates
        self._names: dict[str, str] = {}
        self._files: dict[str, list[TextFile]] = {}
        for part in validation.list_parts():
            digests = filter(None, (hash_part(part), *read_source_digests(part)))
            self._names |= dict.fromkeys(digests, get_part_name(part))
            if isinstance(part, TextFile) and (digest := _hash_first_documents(part)):
                self._files.setdefault(digest, []).append(part)

    def filter_sources(self, training: Sources, name: str) -> Sources:
        """Return `training`, the parts of the --data entry `name`, without the validation data and its copies."""
        retained: list[Part] = []
        removed: list[Part] = []
        for part in training.list_parts():
            (removed if self._is_held_out(part) else retained).append(part)
        if not retained:
            raise UserError(f"--eval-data contains all of --data {name}, or a copy. Use separate validation data.")
        if removed:
            log.warning(f"Training excludes {summarize_names(map(get_part_name, removed))}, which is in --eval-data.")
        return Sources.from_parts(retained)

    def _is_held_out(self, part: Part) -> bool:
        if get_location(part) in self._locations:
            return True
        if self._by_location_only:
            return False
        source_digests = read_source_digests(part)
        shared = source_digests & self._names.keys()
        if hash_part(part) in self._names or (shared and shared == source_digests):
            return True
        if shared:
            raise UserError(
                f"{part} was prepared from {self._names[min(shared)]} too, which is in --eval-data. "
                "Prepare it again without the validation files."
            )
        if not (self._files and isinstance(part, TextFile)):
            return False
        return any(_has_same_text(part, file) for file in self._files.get(_hash_first_documents(part) or "", ()))


def _hash_first_documents(file: TextFile) -> str | None:
    documents = list(islice(file.iter_documents(), 2))
    return compute_digest(documents) if documents else None


def _has_same_text(left: TextFile, right: TextFile) -> bool:
    return all(a == b for a, b in zip_longest(left.iter_documents(), right.iter_documents()))


def check_contamination(training: Iterable[SourceCorpus], validation: dict[str, SourceCorpus]) -> None:
    """Reject or warn about validation text that is an excerpt of a training file, by matching token n-grams."""
    indices = {name: NgramIndex(corpus) for name, corpus in validation.items()}
    indices = {name: index for name, index in indices.items() if len(index.hashes) >= MIN_NGRAMS}
    for corpus in training if indices else ():
        length = _get_ngram_length(corpus)
        for ids in corpus.sample_tokens(TRAINING_SAMPLE_TOKENS):
            # The indexed n-grams start at every token, so non-overlapping training n-grams suffice.
            hashes = np.sort(_hash_ngrams(ids[: len(ids) - len(ids) % length].reshape(-1, length)))
            for index in indices.values():
                index.mark_matches(hashes)
    for name, index in indices.items():
        overlap = index.compute_overlap()
        message = f"About {overlap:.0%} of --eval-data {name} is also in the training data, verbatim."
        if overlap > ERROR_OVERLAP:
            raise UserError(f"{message} Remove it from --data, or use separate validation data.")
        if overlap > WARNING_OVERLAP:
            log.warning(f"{message} Its validation loss will be too low.")


class NgramIndex:
    """The hashed n-grams of a corpus sample, except repeated ones such as license headers."""

    def __init__(self, corpus: SourceCorpus) -> None:
        self._length = _get_ngram_length(corpus)
        ids = np.concatenate([np.zeros(0, np.int64), *corpus.sample_tokens(VALIDATION_SAMPLE_TOKENS)], dtype=np.int64)
        all_hashes = _hash_ngrams(sliding_window_view(ids, self._length)) if len(ids) >= self._length else ids[:0]
        hashes, starts, counts = np.unique(all_hashes, return_index=True, return_counts=True)
        self.hashes, self._starts = hashes[counts == 1], starts[counts == 1]
        self._is_matched = np.zeros(len(all_hashes), bool)

    def mark_matches(self, hashes: np.ndarray) -> None:
        positions: np.ndarray = np.searchsorted(self.hashes, hashes).clip(max=len(self.hashes) - 1)
        matches: np.ndarray = positions[self.hashes[positions] == hashes]
        starts: np.ndarray = self._starts[matches]  # mypy takes minutes over these as one expression
        self._is_matched[starts] = True

    def compute_overlap(self) -> float:
        """Return the fraction of indexed positions that a matched n-gram covers."""
        covered = np.convolve(self._is_matched, np.ones(self._length, bool))
        return float(covered[self._starts].mean())


def _get_ngram_length(corpus: SourceCorpus) -> int:
    """Return a token count that spans at least ten words, with byte or subword tokens."""
    return 64 if corpus.vocab_size < 4096 else 24


def _hash_ngrams(ngrams: np.ndarray) -> np.ndarray:
    """Hash each row of `ngrams` [count, length] to an int64."""
    multipliers = shuffle_indices(np.arange(ngrams.shape[1]), 1 << 62, "passage") | 1
    return ngrams.astype(np.int64, copy=False) @ multipliers  # modulo 2**64

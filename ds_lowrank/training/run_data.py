"""The training and validation data of a run."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from rich.console import Console

from ds_lowrank.data import Corpus, DataSpec, SequenceReader, ValidationSet, open_validation, open_with_validation
from ds_lowrank.data.corpus import SourceCorpus
from ds_lowrank.data.loading import is_prepared_by_line
from ds_lowrank.data.mixture import Mixture
from ds_lowrank.data.reader_process import open_training_reader
from ds_lowrank.data.sources import DEMOS
from ds_lowrank.errors import UserError
from ds_lowrank.reporting.console import report_byte_progress
from ds_lowrank.settings import DataConfig, JobConfig

# The papers' sequences of 256 tokens discard over half of C4, so the threshold is below that.
MIN_PADDED_FRACTION = 0.25


def with_prepared_settings(job: JobConfig) -> JobConfig:
    """Return `job` with `whole_files` defaulting to the value that its training data was prepared with."""
    if "whole_files" not in job.model_fields_set and is_prepared_by_line(job.data):
        return job.with_overrides(whole_files=False)
    return job


def _check_padded(corpora: Mapping[str, SourceCorpus], settings: DataConfig) -> None:
    """Raise UserError if `settings.padded` conflicts with masking, or discards most tokens of one of `corpora`."""
    if settings.padded and settings.mask_documents:
        raise UserError("--mask-documents is for packing, and --padded gives one document per sequence. Choose one.")
    if not (settings.padded and DataSpec.from_settings(settings).rules.checks_data):
        return
    for name, corpus in corpora.items():
        if name in DEMOS:  # the demo data accepts any flags
            continue
        if (fraction := corpus.measure_padding(settings.seq_len).token_fraction) < MIN_PADDED_FRACTION:
            raise UserError(
                f"--padded keeps the first {settings.seq_len:,} tokens of each document, which is only {fraction:.1%} "
                f"of {name:.200}. Its documents are far longer, or lack end-of-text. Use packing (--no-padded), "
                "raise --seq-len, or use shorter documents."
            )


def open_evaluation_data(overrides: dict[str, Any], stored: dict[str, Any]) -> tuple[ValidationSet, DataConfig]:
    """Return the data for `eval` and its settings: `overrides` where set, else the model's `stored` settings."""

    def open_inheriting(*inherited: str) -> tuple[ValidationSet, DataConfig]:
        values = {name: stored[name] for name in ("seq_len", "padded", "whole_files", *inherited) if name in stored}
        values["mask_documents"] = stored.get("mask_documents", False) and not overrides.get("padded")
        values["data"] = stored.get("eval_data")
        values |= {name: overrides[name] for name in overrides.keys() & DataConfig.model_fields}
        settings = DataConfig.from_values(**values)
        validation = open_validation(DataSpec.from_settings(settings))
        _check_padded(validation.sources, settings)
        return validation, settings

    if "data" not in overrides:
        return open_inheriting("text_column", "token_dtype", "stream", "reading_version")
    try:
        return open_inheriting("text_column", "token_dtype")
    except UserError:
        if stored.get("text_column") or stored.get("token_dtype"):
            with suppress(UserError):
                return open_inheriting()  # other data need not have the run's column or token type
        raise


class CorpusInfo(NamedTuple):
    vocab_size: int
    eos_token_id: int | None
    fingerprint: str
    validation_fingerprint: str | None


class RunData:
    """A run's corpora and training reader. Only rank 0 opens them."""

    corpus: Corpus
    validation: ValidationSet | None = None
    reader: SequenceReader | None = None

    def open_corpora(self, job: JobConfig, console: Console) -> CorpusInfo:
        """Open the data of `job`, and return what the other ranks need to know about it."""
        with report_byte_progress(console, "Tokenizing") as progress:
            corpus, self.validation = open_with_validation(DataSpec.from_settings(job), job.eval_data, progress)
        _check_padded(_get_sources(corpus, job), job)
        _check_padded(self.validation.sources if self.validation else {}, job)
        self.corpus = corpus
        self.reader = open_training_reader(corpus, job.seq_len, job.seed, padded=job.padded)
        size = "streamed" if corpus.token_count is None else f"{corpus.token_count:,} tokens"
        tokenizer = corpus.tokenizer.name_or_path or "bytes"
        console.print(f"{' '.join(job.data):.200}: {size}, tokenizer {tokenizer}", soft_wrap=True)
        validation_id = self.validation.fingerprint if self.validation else None
        return CorpusInfo(corpus.vocab_size, corpus.tokenizer.eos_token_id, corpus.fingerprint, validation_id)

    def print_epochs(self, job: JobConfig, global_batch: int, console: Console) -> None:
        """Print how many epochs of each source `job.steps` steps of `global_batch` sequences consume."""
        sequence_count = job.steps * global_batch
        sources = _get_sources(self.corpus, job)
        if not isinstance(self.corpus, Mixture):
            [corpus] = sources.values()
            epochs = _describe_epochs(corpus, sequence_count, job)
            console.print(f"The run reads {sequence_count:,} sequences: {epochs}.", soft_wrap=True)
            return
        console.print(f"The run reads {sequence_count:,} sequences:")
        for name, fraction in self.corpus.compute_sequence_fractions(job.seq_len, job.padded).items():
            epochs = _describe_epochs(sources[name], sequence_count * fraction, job)
            console.print(f"  {name}: {self.corpus.token_fractions[name]:.1%} of the tokens, {epochs}", soft_wrap=True)


def _get_sources(corpus: Corpus, job: JobConfig) -> dict[str, SourceCorpus]:
    if isinstance(corpus, Mixture):
        return corpus.sources
    assert isinstance(corpus, SourceCorpus)
    return {" ".join(job.data): corpus}


def _describe_epochs(corpus: SourceCorpus, sequence_count: float, job: JobConfig) -> str:
    qualifier = "about " if corpus.token_count is None else ""
    per_epoch = corpus.count_epoch_sequences(job.seq_len, job.padded)
    if per_epoch is None:
        text = "a stream of unknown length"
    else:
        epochs = sequence_count / per_epoch
        text = f"{qualifier}{epochs:{'.3g' if epochs < 100 else ',.0f'}} epochs"
    if job.padded:
        fraction = corpus.measure_padding(job.seq_len).token_fraction
        text += f", of which padding keeps {qualifier}{fraction:.0%} of the tokens"
    return text

"""Initializes a run from its --init-from source: validation, the `started_from` record and the weights."""

import math
import shutil
from contextlib import closing
from pathlib import Path
from typing import Any, Protocol

import torch
from rich.console import Console
from safetensors.torch import save_file
from torch import Tensor

from ds_lowrank.checkpoint import state as checkpoint_state
from ds_lowrank.checkpoint.format import WEIGHT, CheckpointReader
from ds_lowrank.config.model_source import is_hub_name
from ds_lowrank.config.resolve import ResolvedConfig
from ds_lowrank.config.validation import describe_ignored_settings
from ds_lowrank.data import Corpus, SequenceReader
from ds_lowrank.distributed import process_group
from ds_lowrank.errors import RunError, UserError, is_out_of_memory
from ds_lowrank.pretrained.conversion import fit_layers
from ds_lowrank.pretrained.source import PretrainedSource
from ds_lowrank.pretrained.weights import NamedTensors, has_weights, read_tensors
from ds_lowrank.runs.record import RunRecord, StartedFrom
from ds_lowrank.settings import JobConfig

_DATA_ORDER_KEYS = ("corpus", "seq_len", "seed", "padded")


class TrainingData(Protocol):
    """A run's data, which is open on rank 0 only."""

    corpus: Corpus
    reader: SequenceReader | None


def get_random_start_notes(job: JobConfig) -> list[str]:
    """Return warnings for settings of `job` that suggest pretrained weights, in a run with random ones."""
    notes = describe_ignored_settings(job, ["continue_data", "fit_tokens"], "there is no --init-from")
    name = job.model
    path = Path(name).expanduser()
    directory = path.parent if path.is_file() else path
    if is_hub_name(name) or has_weights(directory):
        notes.append(
            f"--model takes only the config of {name}, so the run starts from random weights. "
            f"To start from its weights, give --init-from {directory}."
        )
    return notes


class WeightInitializer:
    """Loads the weights of `source` into an engine. All methods but `prepare_run` and `read_into` are collective."""

    def __init__(self, source: PretrainedSource) -> None:
        self._source, self._name = source, source.name
        self._weights, self._directory, self._fingerprint = source.open_weights()
        self._fitted = NamedTensors({})

    @classmethod
    def from_record(cls, started_from: StartedFrom, output: Path) -> "WeightInitializer":
        """Reopen the source `started_from` of the run in `output`, which has no checkpoint, and verify it."""
        try:
            initializer = cls(PretrainedSource.from_name(started_from["path"]))
            if initializer._fingerprint != started_from["fingerprint"]:
                raise UserError(f"{started_from['path']} now contains different weights.")
        except UserError as error:
            raise UserError(
                f"{output} has no checkpoint to resume from, so it needs its source. {error} "
                "Restore the source, or choose another --output."
            ) from None
        initializer._name = started_from["name"]
        return initializer

    def prepare_run(
        self, resolved_config: ResolvedConfig, record: RunRecord, data: TrainingData, console: Console
    ) -> StartedFrom:
        """Validate and position `data`, print how the run starts and return `started_from`. Rank 0 only."""
        self._check_vocabulary(data.corpus.tokenizer)
        step, mismatch = None, self._describe_optimizer_mismatch(resolved_config, record)
        if isinstance(self._weights, CheckpointReader):
            step = self._weights.manifest["counters"]["global_steps"]
            self._seek_reader(resolved_config.job, record["identity"], self._weights.manifest["data"], data, console)
        optimizer = f"a fresh optimizer: {mismatch}" if mismatch else "its optimizer state"
        origin = self._name if step is None else f"{self._name} at step {step}"
        console.print(f"Starting from {origin}, with {optimizer}.", soft_wrap=True)
        return {
            "name": self._name,
            "path": str(self._directory),
            "fingerprint": self._fingerprint,
            "step": step,
            "projection": self._source.model.projection,
            "optimizer_state": mismatch is None,
        }

    def fit_if_converting(
        self, resolved_config: ResolvedConfig, data: TrainingData, scratch: Path, console: Console
    ) -> None:
        """Fit the factors on rank 0, before the engine fills the device, and share them as files in `scratch`."""
        if self._needs_conversion(resolved_config):
            files = process_group.run_on_rank_zero(lambda: self._fit_factors(resolved_config, data, scratch, console))
            self._fitted = NamedTensors(read_tensors(files))

    def read_into(self, target: Tensor, name: str, state: str = WEIGHT, start: int = 0) -> None:
        reader = self._fitted if name in self._fitted.tensors else self._weights
        reader.read_into(target, name, state, start)

    def load_into(self, engine: Any, with_optimizer: bool, scratch: Path) -> None:
        """Load the weights, and optionally the optimizer state, into `engine`. Close all files and delete `scratch`."""
        checkpoint_state.load_weights(engine, self)
        if with_optimizer and isinstance(self._weights, CheckpointReader):
            checkpoint_state.load_optimizer(engine, self._weights)
        self._weights = self._fitted = NamedTensors({})
        process_group.run_and_all_gather(lambda: None)  # a barrier
        process_group.run_on_rank_zero(lambda: shutil.rmtree(scratch, ignore_errors=True))

    def _needs_conversion(self, resolved_config: ResolvedConfig) -> bool:
        return resolved_config.model.projection != self._source.model.projection

    def _check_vocabulary(self, tokenizer: Any) -> None:
        """Reject a `tokenizer` larger than the vocabulary, unless the excess is special tokens, as in CoLA's T5."""
        vocab_size, unused = self._source.model.vocab_size, set(tokenizer.all_special_ids) - {tokenizer.eos_token_id}
        if not unused.issuperset(range(vocab_size, len(tokenizer))):
            raise UserError(
                f"The tokenizer has {len(tokenizer):,} tokens, and {self._name} has a vocabulary of {vocab_size:,}. "
                "Use the tokenizer that it was trained with."
            )

    def _seek_reader(
        self, job: JobConfig, identity: dict[str, Any], position: dict[str, Any], data: TrainingData, console: Console
    ) -> None:
        """With --continue-data, seek `data` to the source's `position`, which must match this run's `identity`."""
        changed_key = next((name for name in _DATA_ORDER_KEYS if identity[name] != position[name]), None)
        if job.continue_data and changed_key:
            raise UserError(f"--continue-data needs the data order of {self._name}, which had another {changed_key}.")
        if job.continue_data and data.reader:
            data.reader.load_state_dict(position)
        elif not changed_key:
            console.print("The run rereads its source's sequences from the start. --continue-data skips them.")

    def _describe_optimizer_mismatch(self, resolved_config: ResolvedConfig, record: RunRecord) -> str | None:
        """Return why the source's optimizer state cannot be reused, or None if it can."""
        if self._source.run is None:
            return "the source has only weights"
        if self._needs_conversion(resolved_config) or resolved_config.model.learn_beta != self._source.model.learn_beta:
            return "this run trains other parameters"
        stored, requested = self._source.run["identity"]["optimizer"], record["identity"]["optimizer"]
        return None if stored == requested else f"the source's was {stored}, and this run's is {requested}"

    def _fit_factors(
        self, resolved_config: ResolvedConfig, data: TrainingData, scratch: Path, console: Console
    ) -> list[Path]:
        job, files = resolved_config.job, []
        with closing(data.corpus.training_rows(job.seq_len, job.seed)) as reader:
            sequences = reader.take(math.ceil(job.fit_tokens / job.seq_len))
        ids = torch.from_numpy(sequences).to(process_group.get_device(), torch.int64)
        console.print(f"Fitting A and B to the source's layers on {ids.numel():,} tokens.")
        scratch.mkdir(exist_ok=True)
        try:
            for index, layer in enumerate(fit_layers(self._weights, resolved_config.model, ids)):
                files.append(scratch / f"layer-{index}.safetensors")
                save_file(layer, files[-1])
        except RuntimeError as error:
            if not is_out_of_memory(repr(error)):
                raise
            raise RunError(f"{ids.numel():,} tokens do not fit on the device at once. Lower --fit-tokens.") from error
        torch.cuda.empty_cache()
        return files

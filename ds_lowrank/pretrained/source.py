"""Opens a stored model: a run, one of its checkpoints, an export, a CoLA checkpoint or a transformers model.

`PretrainedSource` identifies it from its metadata. `train --init-from` then reads ranges of its weights, and `eval`,
`generate` and `export` load it in full through `open_model`. No code that comes with a model is executed.
"""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights
from transformers.utils.logging import disable_progress_bar

from ds_lowrank.checkpoint.format import CheckpointReader, find_latest_valid_checkpoint, verify_checkpoint
from ds_lowrank.config.model_source import download_model, find_config_file, is_hub_name
from ds_lowrank.data.digest import compute_digest, hash_content, sample_blocks
from ds_lowrank.errors import UserError, format_error
from ds_lowrank.integrations.hf_model import LowRankForCausalLM
from ds_lowrank.model import LowRankConfig
from ds_lowrank.pretrained.cola import load_cola, read_cola_config, read_cola_weights
from ds_lowrank.pretrained.weights import NamedTensors, list_weight_files, read_tensors, validate_weights
from ds_lowrank.runs.migrations import VERSION_1_SETTINGS
from ds_lowrank.runs.record import RUN_FILE, RunRecord, read_run
from ds_lowrank.storage import read_record, read_settings_file

# An export stores the settings by which its run turned text into sequences, so that `eval` scores both alike.
READING, READING_VERSION = "reading.json", 1
_DEFAULT_SEQ_LEN = 2048  # many configs allow far more than they were trained on, or than memory holds


class SourceKind(Enum):
    RUN = auto()  # or one of its checkpoints
    EXPORT = auto()
    COLA = auto()  # saved by the code of CoLA's authors
    TRANSFORMERS = auto()


@dataclass(frozen=True)
class PretrainedSource:
    name: str  # as the user typed it
    directory: Path
    kind: SourceKind
    config_fields: dict[str, Any]
    run_directory: Path | None = None
    run: RunRecord | None = None  # the content of run.json

    @classmethod
    def from_directory(cls, directory: Path, name: str) -> "PretrainedSource | None":
        """Identify the model in `directory`, which messages call `name`, or return None. Reads no weights."""
        if (directory / "config.json").exists():
            fields = read_settings_file(directory / "config.json")
            if fields.get("model_type") == LowRankConfig.model_type:
                return cls(name, directory, SourceKind.EXPORT, fields)
            if "rank" in fields:
                return cls(name, directory, SourceKind.COLA, fields)
            # A full-rank export differs from any other Llama only by its reading.json.
            kind = SourceKind.EXPORT if (directory / READING).exists() else SourceKind.TRANSFORMERS
            return cls(name, directory, kind, fields | {"projection": "full"})
        for run_directory in (directory, directory.resolve().parent.parent):
            if (run_directory / RUN_FILE).exists():
                record = read_run(run_directory)
                return cls(name, directory, SourceKind.RUN, record["model"], run_directory, record)
        return None

    @classmethod
    def from_name(cls, name: str) -> "PretrainedSource":
        """Identify and validate `--init-from name`, a path or a hub name. Downloads at most config.json."""
        directory = find_config_file(name).parent if is_hub_name(name) else Path(name).expanduser()
        if not directory.is_dir():
            problem = "is a file. Pass its directory" if directory.exists() else "does not exist"
            raise UserError(f"--init-from {name} {problem}.")
        if (source := cls.from_directory(directory, name)) is None:
            raise UserError(f"--init-from {name} is not a run, a checkpoint inside its run, or a model directory.")
        try:
            _ = source.model, source.settings
        except UserError as error:
            if source.kind in (SourceKind.RUN, SourceKind.COLA):
                raise
            raise UserError(f"--init-from {name}: {error}") from None
        return source

    @cached_property
    def model(self) -> LowRankConfig:
        """The model's config. Raises UserError for an architecture that only transformers implements."""
        if self.kind is SourceKind.RUN:
            return LowRankConfig.from_fields(**self.config_fields)
        if self.kind is SourceKind.COLA:
            return read_cola_config(self.directory / "config.json")
        return LowRankConfig.from_dict(self.config_fields)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """A run's settings, or those of an export's reading.json. Other models have none."""
        if self.run:
            return self.run["settings"]
        if (self.directory / READING).exists():
            return read_record(self.directory / READING, "reading", READING_VERSION)
        is_legacy_export = (self.directory / "modeling_ds_lowrank.py").exists()
        return {"whole_files": VERSION_1_SETTINGS["whole_files"]} if is_legacy_export else {}

    @property
    def tokenizer_directory(self) -> Path:
        return self.run_directory / "tokenizer" if self.run_directory else self.directory

    def open_checkpoint(self) -> CheckpointReader:
        """Open the checkpoint that the source names, or its run's latest valid one, and verify it. Collective."""
        if self.directory != self.run_directory:
            if error := verify_checkpoint(self.directory):
                raise UserError(f"Checkpoint {self.directory} is corrupt: {error}.")
            return CheckpointReader(self.directory)
        if (latest := find_latest_valid_checkpoint(self.directory / "checkpoints")) is None:
            raise UserError(f"{self.directory} has no checkpoint yet.")
        return CheckpointReader(latest)

    def open_weights(self) -> tuple[CheckpointReader | NamedTensors, Path, str]:
        """Return a reader of the validated weights, their resolved directory and their fingerprint. Collective."""
        if self.kind is SourceKind.RUN:
            checkpoint = self.open_checkpoint()
            return checkpoint, checkpoint.directory.resolve(), compute_digest(checkpoint.manifest["shards"])[:32]
        directory = download_model(self.name) if is_hub_name(self.name) else self.directory
        files = list_weight_files(directory)
        tensors = read_cola_weights(directory) if self.kind is SourceKind.COLA else read_tensors(files)
        reader = validate_weights(tensors, self.model, self.name)
        file_digests = [hash_content(file, sample_blocks(file, len(files))) for file in files]
        return reader, directory.resolve(), compute_digest(file_digests)[:32]


class StoredModel(NamedTuple):
    model: Any
    source: PretrainedSource
    settings: dict[str, Any]  # the source's, with defaults for those that it predates or lacks
    step: int | None = None


def open_model(path: Path, dtype: torch.dtype = torch.float32, *, allow_transformers: bool = False) -> StoredModel:
    """Load the model at `path` on the CPU, in `dtype` and in evaluation mode. A run gives its latest valid checkpoint.

    With `allow_transformers`, `path` may also be any causal model of transformers, by directory or hub name.
    Disables transformers' progress bars for the rest of the process.
    """
    disable_progress_bar()
    if allow_transformers and is_hub_name(str(path)) and not path.parent.is_dir():
        path = download_model(str(path))
    if not path.is_dir():
        raise UserError(f"There is no directory {path}.")
    if (source := PretrainedSource.from_directory(path, str(path))) is None:
        raise UserError(f"{path} is not a run, a run's checkpoint or an export.")
    if source.kind is SourceKind.RUN:
        checkpoint = source.open_checkpoint()
        with no_init_weights():
            model = LowRankForCausalLM(source.model).to(dtype)
        model.tie_weights()
        for name, parameter in model.named_parameters():
            checkpoint.read_into(parameter.data, name)
        step = checkpoint.manifest["counters"]["global_steps"]
        return StoredModel(model.eval(), source, VERSION_1_SETTINGS | source.settings, step)
    if source.kind is SourceKind.COLA:
        return StoredModel(load_cola(path, dtype), source, source.settings)
    if source.kind is SourceKind.EXPORT:
        model = load_with_transformers(LowRankForCausalLM, path, dtype, config=source.model)
        return StoredModel(model, source, source.settings)
    if not allow_transformers:
        model_type = source.config_fields.get("model_type")
        raise UserError(f"{path} holds a {model_type!r} model, not one of ds-lowrank's or CoLA's.")
    model = load_with_transformers(AutoModelForCausalLM, path, dtype, trust_remote_code=False)
    return StoredModel(model, source, {"seq_len": min(_DEFAULT_SEQ_LEN, get_max_seq_len(model))})


def load_with_transformers(
    architecture: Any, path: Path | str, dtype: torch.dtype, *, strict: bool = True, **options: Any
) -> Any:
    """Return `architecture.from_pretrained(path, dtype=dtype, **options)`, with its errors raised as UserError.

    `strict` requires safetensors files, and rejects a missing weight, which transformers would initialize at random.
    """
    try:
        model, loading_info = architecture.from_pretrained(
            path, dtype=dtype, use_safetensors=strict or None, output_loading_info=True, **options
        )
    except Exception as error:  # the hub, safetensors, torch and transformers each have their own
        if strict and isinstance(error, MemoryError):
            raise
        prefix = f"Cannot read the weights in {path}:" if strict else f"Cannot load the model {path!r}."
        raise UserError(f"{prefix} {format_error(error)}") from error
    if strict and loading_info["missing_keys"]:
        raise UserError(f"{path} lacks the weight {min(loading_info['missing_keys'])}.")
    return model


def get_max_seq_len(model: Any) -> int:
    """Return the context length of `model`, or a very large number if its config has none."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 24

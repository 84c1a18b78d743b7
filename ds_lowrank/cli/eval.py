"""Perplexity and bits per byte of a run, an export or a transformers model."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from ds_lowrank.settings import Count, DataSourceConfig, Names, Steps, TableArguments

EXAMPLE = "runs/first --data valid.jsonl"


class Flags(TableArguments, DataSourceConfig):
    path: Path
    """A run, one of its checkpoints, an export, or a transformers model by its directory or hub name"""
    data: Names = ()
    """In any form that `train` takes. Default: the run's validation data"""
    tokenizer: str | None = None
    """For a directory that has none. Otherwise it must give the same ids as the model's own"""
    text_column: str | None = None
    """The column or key that holds the text. Default: the run's, else text"""
    whole_files: bool | None = None  # type: ignore[assignment]
    """Each .txt or .md file is one document, or with --no-whole-files each line. Default: as in training"""
    seq_len: int | None = Field(default=None, ge=2, le=1 << 24)
    """Sequence length, in tokens. Default: as the model was trained, or for another model its longest up to 2,048"""
    micro_batch: Count = 8
    """Sequences per batch"""
    padded: bool | None = None
    """One padded document per sequence, as in the papers. Default: as in training"""
    mask_documents: bool | None = None
    """Score each document of a packed sequence separately. Default: as in training"""
    eval_tokens: Steps | None = None
    """The maximum number of tokens to read, divided among the sources. Default: all"""
    precision: Literal["fp32", "bf16"] = "fp32"
    """The dtype of the weights and the computation"""


def run(flags: Flags, console: Any) -> None:
    from ds_lowrank.config.ds_config import DTYPES
    from ds_lowrank.data.model_tokenizer import resolve_model_tokenizer
    from ds_lowrank.distributed import process_group
    from ds_lowrank.errors import UserError
    from ds_lowrank.inference.baseline import SummedLossAdapter
    from ds_lowrank.inference.evaluate import evaluate_model, format_evaluation_lines
    from ds_lowrank.integrations.hf_model import LowRankForCausalLM
    from ds_lowrank.pretrained.source import get_max_seq_len, open_model
    from ds_lowrank.reporting.console import print_json
    from ds_lowrank.training.run_data import open_evaluation_data

    if process_group.get_world_size() > 1:
        process_group.init_distributed()
    stored = open_model(flags.path.expanduser(), DTYPES[flags.precision], allow_transformers=True)
    model = stored.model.to(process_group.get_device())
    if not flags.data and not stored.settings.get("eval_data"):
        raise UserError(f"{flags.path} has no stored --eval-data. Specify --data.")
    if not isinstance(model, LowRankForCausalLM):
        model = SummedLossAdapter(model, flags.seq_len or stored.settings["seq_len"])
    batches = None

    def open_data() -> int | None:
        nonlocal batches
        overrides = {name: value for name, value in flags.get_explicit_values().items() if value is not None}
        overrides["tokenizer"] = resolve_model_tokenizer(stored.source.tokenizer_directory, flags.tokenizer)
        training_settings = {"seq_len": get_max_seq_len(stored.model)} | stored.settings
        validation, settings = open_evaluation_data(overrides, training_settings)
        batch_size = flags.micro_batch * process_group.get_world_size()
        batches = validation.evaluation_batches(
            settings.seq_len,
            batch_size,
            padded=settings.padded,
            max_tokens=flags.eval_tokens,
            masked=settings.mask_documents,
        )
        return next(iter(validation.sources.values())).encoder.end_of_text if settings.mask_documents else None

    separator = process_group.run_on_rank_zero(open_data)
    metrics = evaluate_model(model, batches, separator)
    if flags.as_json:
        print_json(console, metrics | {"step": stored.step})
    else:
        console.print("\n".join(format_evaluation_lines(metrics)), soft_wrap=True)
    process_group.destroy_distributed()

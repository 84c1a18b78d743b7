"""Write a run's model as a transformers model directory."""

from pathlib import Path
from typing import Any, Literal

from ds_lowrank.settings import Settings

EXAMPLE = "runs/first --output model"


class Flags(Settings):
    path: Path
    """A run, one of its checkpoints, or a checkpoint saved by the CoLA authors' code"""
    output: Path
    """A new directory"""
    tokenizer: str | None = None
    """For a directory that has none. Otherwise it must give the same ids as the model's own"""
    precision: Literal["fp32", "bf16"] = "fp32"
    """The dtype of the saved weights"""


def run(flags: Flags, console: Any) -> None:
    import os

    from ds_lowrank.config.ds_config import DTYPES
    from ds_lowrank.distributed.log_redirect import redirect_stdout_to_file
    from ds_lowrank.pretrained.export import export_model

    source, output = flags.path.expanduser(), flags.output.expanduser()
    with redirect_stdout_to_file(Path(os.devnull)):  # saving makes accelerate import DeepSpeed
        stored = export_model(source, output, DTYPES[flags.precision], flags.tokenizer)
    step = f" at step {stored.step}" if stored.step else ""
    console.print(f"Exported {flags.path}{step} to {flags.output}.", soft_wrap=True)

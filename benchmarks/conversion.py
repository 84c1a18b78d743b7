"""The conversion table of docs/starting.md: python -m benchmarks.conversion DIRECTORY [SOURCE]

A pretrained model, the CR-Net fitted to it, and the same CR-Net from scratch, on the demo text. Repeating the command
resumes it, and prints the table.
"""

import sys
from pathlib import Path

from ds_lowrank.reporting.console import create_console
from ds_lowrank.reporting.formatting import format_millions
from ds_lowrank.runs.record import read_metrics, read_run
from ds_lowrank.settings import TrainArguments
from ds_lowrank.training.entry import run_training

COMMON_SETTINGS = {"steps": 60, "global_batch": 4, "seq_len": 256, "eval_tokens": 8192, "precision": "bf16"}
COMMON_SETTINGS |= {"recompute": "none", "compile": False, "keep": 1}


def main(directory, source="HuggingFaceTB/SmolLM2-135M-Instruct"):
    runs = {
        "source": {"init_from": source, "steps": 1, "lr": 0},
        "fitted": {"init_from": source, "set": ("projection=crnet",)},
        # The presets' scale of initial weights, in place of the source's.
        "scratch": {"model": source, "tokenizer": source, "set": ("initializer_range=0.02",)},
    }
    for name, settings in runs.items():
        flags = TrainArguments.from_values(**COMMON_SETTINGS | settings, output=Path(directory, name))
        run_training(flags, create_console(sys.stderr))
        if len(list(read_metrics(flags.output))) < flags.steps:
            sys.exit("Stopped. Repeat the command to resume.")

    print("| | Parameters | Loss before | Loss after |\n|---|---|---|---|")
    for name in runs:
        record, (*_, last) = read_run(Path(directory, name)), read_metrics(Path(directory, name))
        before = f"{record['started_from']['validation']['loss']:.2f}" if record["started_from"] else ""
        after = f"{last['validation']['loss']:.2f}" if name != "source" else ""
        print(f"| {name} | {format_millions(record['counts']['parameters'])} | {before} | {after} |")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Tokenize a corpus ahead of time."""

from pathlib import Path
from typing import Any

from ds_lowrank.settings import DataSourceConfig, Names, TableArguments

EXAMPLE = "--data 'corpus/*.jsonl.gz' --train-tokenizer 4096 --output tokens"


class Flags(TableArguments, DataSourceConfig):
    hidden_flags = DataSourceConfig.hidden_flags | {"stream"}

    data: Names
    """Files, directories, globs or a hub name"""
    output: Path
    """A new directory, to pass to `train --data`"""
    train_tokenizer: int | None = None
    """First train a byte-level BPE tokenizer with this many entries"""


def run(flags: Flags, console: Any) -> None:
    from ds_lowrank.data import DataSpec, prepare_corpus
    from ds_lowrank.reporting.console import print_json, render_table, report_byte_progress

    with report_byte_progress(console, "Tokenizing") as progress:
        summary = prepare_corpus(
            DataSpec.from_settings(flags),
            flags.output.expanduser(),
            train_tokenizer_size=flags.train_tokenizer,
            progress=None if flags.as_json else progress,
        )
    if flags.as_json:
        print_json(console, summary)
    else:
        row = (flags.output, *(f"{count:,}" for count in summary.values()))
        console.print(render_table(None, ("prepared", *summary), [row]))

"""How low-rank a pretrained model's activations and their cross-layer differences are."""

from pathlib import Path
from typing import Any

from pydantic import Field

from ds_lowrank.settings import Count, DataSourceConfig, TableArguments

EXAMPLE = "--model openai-community/gpt2 --data valid.jsonl --output gpt2.png"


class Flags(TableArguments, DataSourceConfig):
    model: str
    """A causal transformers model, by hub name or directory"""
    tokenizer: str | None = None
    """For a model that has none. Otherwise it must give the same ids as the model's own"""
    rank: Count | None = None
    """Default: a quarter of the hidden size"""
    seq_len: int = Field(default=256, ge=2, le=1 << 15)
    """Sequence length, in tokens"""
    eval_tokens: int = Field(default=4096, ge=2, le=1 << 15)
    """How many tokens to read, in whole sequences; at most 32,768"""
    output: Path = Path("analysis.png")
    """The plot: a new file, or a previous plot to replace"""


def run(flags: Flags, console: Any) -> None:
    import sys

    import torch
    from transformers import AutoModelForCausalLM
    from transformers.utils.logging import disable_progress_bar

    from ds_lowrank.data import PADDING, DataSpec, open_corpus
    from ds_lowrank.data.model_tokenizer import check_same_tokenizer_if_any
    from ds_lowrank.distributed import process_group
    from ds_lowrank.errors import UserError
    from ds_lowrank.inference.analyze import analyze_activations
    from ds_lowrank.pretrained.source import load_with_transformers
    from ds_lowrank.reporting.analysis import build_analysis_table, format_analysis, plot_analysis
    from ds_lowrank.reporting.console import print_json, render_table
    from ds_lowrank.reporting.drawing import render_figure, use_report_style
    from ds_lowrank.reporting.files import check_png
    from ds_lowrank.storage import check_writable, write_bytes

    if not sys.stderr.isatty():
        disable_progress_bar()
    check_png(output := flags.output.expanduser(), "--output")
    check_writable(output.parent)
    name = str(directory) if (directory := Path(flags.model).expanduser()).exists() else flags.model
    model = load_with_transformers(AutoModelForCausalLM, name, torch.float32, strict=False, trust_remote_code=False)
    model.to(process_group.get_device())
    config = model.config.get_text_config()
    if flags.seq_len > (max_seq_len := getattr(config, "max_position_embeddings", flags.seq_len)):
        raise UserError(f"--seq-len {flags.seq_len} exceeds the model's max_position_embeddings, {max_seq_len}.")
    if flags.tokenizer:
        check_same_tokenizer_if_any(flags.tokenizer, name)
    corpus = open_corpus(DataSpec.from_settings(flags, tokenizer=flags.tokenizer or name), evaluation=True)
    sequences, _ = next(corpus.evaluation_batches(flags.seq_len, max(1, flags.eval_tokens // flags.seq_len)))
    rank = flags.rank or max(1, config.hidden_size // 4)
    records = analyze_activations(
        model, sequences, rank, lambda layer: print(f"Measuring layer {layer}", file=sys.stderr)
    )
    analysis = {"model": flags.model, "tokens": int((sequences != PADDING).sum()), "rank": rank, "records": records}
    if flags.as_json:
        print_json(console, analysis)
    else:
        table = render_table(None, *build_analysis_table(analysis))
        console.print(format_analysis(analysis), table, f"The plot is {output}")
    with use_report_style():
        write_bytes(output, render_figure(plot_analysis(analysis), "png"))

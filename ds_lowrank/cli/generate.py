"""Continue a prompt with a run, an export or a transformers model."""

from pathlib import Path
from typing import Any, Literal
from unicodedata import category

from pydantic import Field

from ds_lowrank.settings import Count, Names, Settings

EXAMPLE = 'runs/first --prompt "The state of"'


class Flags(Settings):
    path: Path
    """A run, one of its checkpoints, an export, or a transformers model by its directory or hub name"""
    prompt: Names = ("",)
    """Texts to continue, each in quotes. Default: the model begins a document"""
    max_new_tokens: Count = 100
    """Generation also stops at end-of-text"""
    temperature: float = Field(default=0.8, ge=0, le=100)
    """0 selects greedy decoding"""
    top_p: float = Field(default=0.95, gt=0, le=1)
    """Sample from the most probable tokens, up to this cumulative probability"""
    seed: int = Field(default=0, ge=0, lt=1 << 63)
    """The same seed gives the same text"""
    tokenizer: str | None = None
    """For a directory that has none. Otherwise it must give the same ids as the model's own"""
    precision: Literal["fp32", "bf16"] = "fp32"
    """The dtype of the weights and the computation"""
    as_json: bool = False
    """Print each prompt and its continuation as JSON"""


def run(flags: Flags, console: Any) -> None:
    import torch

    from ds_lowrank.config.ds_config import DTYPES
    from ds_lowrank.data.model_tokenizer import resolve_model_tokenizer
    from ds_lowrank.distributed import process_group
    from ds_lowrank.errors import UserError
    from ds_lowrank.inference.generate import generate_continuations, load_prompt_tokenizer
    from ds_lowrank.pretrained.source import open_model
    from ds_lowrank.reporting.console import print_json

    if flags.temperature == 0 and (ignored := flags.model_fields_set & {"top_p", "seed"}):
        raise UserError(f"--{min(ignored).replace('_', '-')} has no effect at --temperature 0. Leave one of them out.")
    stored = open_model(flags.path.expanduser(), DTYPES[flags.precision], allow_transformers=True)
    model = stored.model.to(process_group.get_device())
    tokenizer_name = resolve_model_tokenizer(stored.source.tokenizer_directory, flags.tokenizer)
    tokenizer = load_prompt_tokenizer(model, tokenizer_name)
    torch.manual_seed(flags.seed)
    sampling = {"temperature": flags.temperature, "top_p": flags.top_p, "top_k": 0} if flags.temperature else {}
    seq_len = stored.settings.get("seq_len")
    texts = generate_continuations(model, tokenizer, flags.prompt, flags.max_new_tokens, sampling, seq_len)
    pairs = list(zip(flags.prompt, texts, strict=True))
    if flags.as_json:
        print_json(console, [{"prompt": prompt, "continuation": text} for prompt, text in pairs])
    else:
        console.out("\n\n".join(_replace_control_characters(prompt + text) for prompt, text in pairs))


def _replace_control_characters(text: str) -> str:
    """Replace control characters except newline and tab, since generated text could hold terminal escape codes."""
    return "".join("\ufffd" if category(char) == "Cc" and char not in "\n\t" else char for char in text)

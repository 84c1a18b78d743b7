"""An export's README.md: what the model is, how it was trained and how to load it."""

from contextlib import suppress
from pathlib import Path

from ds_lowrank.errors import UserError
from ds_lowrank.model.hf_configs import has_hf_equivalent
from ds_lowrank.pretrained.source import StoredModel
from ds_lowrank.runs.record import read_metrics

_METHODS = {
    "full": ("Full-rank", "Its projections are ordinary matrices."),
    "cola": ("CoLA", "Each projection is SiLU(X·A)·B, where A and B have low rank."),
    "crnet": ("CR-Net", "Each projection adds a low-rank term X·A·B to β times its output one layer down."),
}
_MAX_SOURCES = 8
_TEMPLATE = """---
library_name: transformers
pipeline_tag: text-generation
tags: [ds-lowrank, {config.projection}]
---

# {method} language model, {parameters:,} parameters

A base model, trained with ds-lowrank to continue text. {description}

{table}

## Loading

{requirements}

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

name = "path/to/this/directory"
model = AutoModelForCausalLM.from_pretrained(name{trust})
tokenizer = AutoTokenizer.from_pretrained(name{trust})
prompt = tokenizer("The state of", return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=40, do_sample=True)[0]))
```
"""


def render_model_card(stored: StoredModel) -> str:
    config = stored.model.config
    method, description = _METHODS[config.projection]
    ranks = sorted(set(filter(None, config.get_layer_ranks())))
    facts = {
        "Family": config.family,
        "Shape": f"{config.num_hidden_layers} layers, hidden size {config.hidden_size:,}, "
        f"MLP {config.intermediate_size:,}, {config.num_attention_heads} heads",
        "Rank": ", ".join(map(str, ranks)),
        "Vocabulary": f"{config.vocab_size:,}",
        "Context": f"{config.max_position_embeddings:,} tokens",
        **_describe_training(stored),
    }
    is_hf_model = has_hf_equivalent(config)
    requirements = "It needs torch and transformers 5.17 or later."
    if not is_hf_model:
        requirements += " `trust_remote_code` runs the Python files in this directory, which define the model."
    return _TEMPLATE.format(
        config=config,
        method=method,
        description=description,
        parameters=stored.model.num_parameters(),
        table="\n".join(("| | |", "|---|---|", *(f"| {name} | {fact} |" for name, fact in facts.items() if fact))),
        requirements=requirements,
        trust="" if is_hf_model else ", trust_remote_code=True",
    )


def _describe_training(stored: StoredModel) -> dict[str, str]:
    """Return the table rows that describe the run of `stored` up to its step, or none if it has no run."""
    record, run_directory = stored.source.run, stored.source.run_directory
    if record is None or run_directory is None:
        return {}
    settings, optimizer = record["settings"], record["identity"]["optimizer"]
    sources = [_format_inline_code(name) for name in settings["data"][:_MAX_SOURCES]]
    facts = {
        "Started from": _format_inline_code(settings["init_from"]) if settings.get("init_from") else "Random weights",
        "Data": ", ".join(sources) + (", and more" if len(settings["data"]) > _MAX_SOURCES else ""),
        "Training": f"{stored.step:,} of {settings['steps']:,} steps, {optimizer}, {record['precision']}",
    }
    with suppress(UserError, OSError):  # an export does not require the metrics file
        for metrics in read_metrics(run_directory):
            if metrics["step"] == stored.step:
                facts["Tokens"] = f"{metrics['tokens']:,}"
                validation_loss = (metrics.get("validation") or {}).get("loss")
                losses = {"Last training loss": metrics["loss"], "Validation loss": validation_loss}
                facts |= {name: f"{loss:.3f}" for name, loss in losses.items() if loss is not None}
    return facts


def _format_inline_code(name: str) -> str:
    """Return `name` as sanitized Markdown code. Model cards get published, so local directories are removed."""
    if name.startswith(("/", "~", "..")) or "://" in name:
        name = Path(name.partition("?")[0]).name
    return "`" + "".join(char if char.isprintable() and char not in "`|<>" else "?" for char in name[:200]) + "`"

"""Summarizes runs, and checks whether their settings form a controlled comparison."""

from collections.abc import Mapping
from fnmatch import fnmatch
from typing import Any

from ds_lowrank.reporting.formatting import format_bytes, format_millions, format_number
from ds_lowrank.reporting.history import History
from ds_lowrank.reporting.inputs import ReportInput
from ds_lowrank.reporting.tables import TableData
from ds_lowrank.runs.record import flatten_settings, format_value

# In a controlled comparison, only the settings that match _METHOD or _LOSS_NEUTRAL differ.
_METHOD = (
    *("model.projection", "model.rank", "model.outer_silu", "model.full_first_layer", "model.*beta*"),
    *("model.b_init_scale", "settings.model"),
)
_LOSS_NEUTRAL = (
    *("recompute", "world_size", "device", "settings.deepspeed_config", "settings.checkpoints", "settings.budget"),
    *("settings.tile_tokens", "settings.offload_codes", "settings.compile"),
    *("ds_config.zero_*", "ds_config.*micro_batch*"),
    *("ds_config.gradient_accumulation_steps", "ds_config.optimizer.params.torch_adam", "ds_config.steps_per_print"),
    *("ds_config.tensorboard.*", "ds_config.wandb.*", "ds_config.csv_monitor.*", "ds_config.comet.*"),
    *("ds_config.wall_clock_breakdown", "settings.save_every", "settings.keep*", "settings.max_skipped"),
    *("settings.hang_seconds", "settings.eval_every", "model.use_cache", "model.format_version"),
    # These are compared through their effects: a fingerprint, the precision, or the validation token count.
    *("settings.data", "settings.tokenizer", "settings.text_column", "settings.token_dtype", "settings.split"),
    *("settings.stream", "settings.whole_files", "settings.reading_version", "settings.eval_*", "settings.init_from"),
    *("ds_config.bf16.*", "ds_config.fp16.enabled", "ds_config.torch_autocast.*"),
)
# Keys of "uncontrolled" in `report --json`. A setting belongs to the first category that matches.
_CATEGORIES = {
    "data or tokenizer": ("identity.corpus", "identity.padded", "settings.weights", "*.mask_documents", "*token_id"),
    "order": ("identity.seed",),
    "initialisation": ("model.init*", "model.embedding_init_std", "started_from"),
    "optimizer": ("*.optimizer*", "*.gradient_clipping", "settings.decay_embeddings", "model.z_loss", "lr_factor"),
    "precision": ("precision", "ds_config.fp16.*", "ds_config.data_types.*", "model.fp32_attention"),
    "dimensions": ("model.*",),
    "token budget": ("reached.tokens",),
    "schedule": ("*.schedule*", "settings.steps", "settings.decay_steps", "warmup_steps"),
    "batch": ("ds_config.train_batch_size",),
    "sequence": ("identity.seq_len",),
    "evaluation": ("validation_corpus", "reached.validation_tokens"),
    "software": ("versions.*",),
    "changes at a resume": ("changed.*",),
    "other settings": ("*",),
}


def summarize_run(run: ReportInput, history: History) -> dict[str, Any]:
    """Return the run's latest metrics and its counts: one entry of "runs" in `report --json`."""
    validation = history.last_validated.get("validation") or {}
    return {
        "run": run.name,
        **{key: history.last[key] for key in ("step", "tokens", "loss")},
        "skipped": history.skipped,
        "diverged_at": history.divergence.diverged_at,
        "seconds": history.seconds,
        **{f"validation_{key}": validation.get(key) for key in ("loss", "perplexity", "tokens")},
        "validation_sources": validation.get("sources", {}),
        **dict.fromkeys(("parameters", "non_embedding_parameters", "flops_per_token")),
        **run.record.get("counts", {}),
        "tokens_per_second": history.get_median_speed(),
        "peak_bytes": history.last["memory"].get("peak_bytes"),
    }


def build_summary_table(runs: list[dict[str, Any]]) -> TableData:
    columns = ("run", "steps", "skipped", "tokens", "loss", "validation perplexity")
    rows = [
        (
            run["run"],
            *(f"{run[key]:,}" for key in ("step", "skipped", "tokens")),
            format_number(run["loss"], ".4f"),
            format_number(run["validation_perplexity"], ",.2f"),
            *(format_millions(run[key]) for key in ("parameters", "flops_per_token")),
            format_number(run["tokens_per_second"], ",.0f"),
            format_bytes(run["peak_bytes"]),
        )
        for run in runs
    ]
    return TableData((*columns, "parameters", "FLOPs per token", "tokens/s", "peak"), rows)


def build_source_table(runs: list[dict[str, Any]]) -> TableData | None:
    """Validation perplexity by source and run, or None if no run has several sources."""
    run_sources = [run["validation_sources"] for run in runs]
    if all(len(sources) < 2 for sources in run_sources):
        return None
    rows = []
    for name in dict.fromkeys(name for sources in run_sources for name in sources):
        perplexities = (sources.get(name, {}).get("perplexity") for sources in run_sources)
        rows.append((name, *(format_number(value, ",.2f") for value in perplexities)))
    return TableData(("source", *(run["run"] for run in runs)), rows)


def format_divergences(runs: list[dict[str, Any]]) -> list[str]:
    diverged = (run for run in runs if run["diverged_at"])
    return [f"{run['run']} diverged at step {run['diverged_at']:,}, and has not recovered." for run in diverged]


def find_differences(runs: list[ReportInput], summaries: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Map each setting that differs between `runs` to its value in each run."""
    settings = [_collect_settings(run.record, summary) for run, summary in zip(runs, summaries, strict=True)]
    keys = dict.fromkeys(key for run_settings in settings for key in run_settings)
    values_by_key = {key: [run_settings.get(key) for run_settings in settings] for key in keys}
    return {key: values for key, values in values_by_key.items() if any(value != values[0] for value in values)}


def find_uncontrolled(differences: Mapping[str, Any]) -> dict[str, list[str]]:
    """Group by category the keys of `differences` that make the comparison uncontrolled."""
    result: dict[str, list[str]] = {}
    for key in differences:
        if _match_any(key.removeprefix("changed."), _METHOD + _LOSS_NEUTRAL):
            continue
        categories = ["changes at a resume"] if key.startswith("changed.") else _CATEGORIES
        category = next(name for name in categories if _match_any(key, _CATEGORIES[name]))
        result.setdefault(category, []).append(key)
    return result


def format_verdict(uncontrolled: Mapping[str, list[str]]) -> str:
    if not uncontrolled:
        return "A controlled comparison: apart from the method, the runs differ in nothing that should move the loss."
    details = "; ".join(f"{category} ({', '.join(keys)})" for category, keys in uncontrolled.items())
    return f"Not a controlled comparison: the runs differ in {details}."


def _match_any(key: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(key, pattern) for pattern in patterns)


def _collect_settings(record: Mapping[str, Any], summary: Mapping[str, Any]) -> dict[str, Any]:
    settings = flatten_settings(record) | {f"reached.{key}": summary[key] for key in ("tokens", "validation_tokens")}
    if record["settings"].get("lr_factor") is None:  # its default depends on the projection
        settings.pop("lr_factor", None)
    if source := record.get("started_from"):
        settings["started_from"] = source["fingerprint"]
    for change in record.get("changes", ()):
        previous = f"{format_value(change['was'])} up to step {change['step']:,}"
        key = f"changed.{change['setting']}"
        settings[key] = f"{settings[key]}; {previous}" if key in settings else previous
    return settings

"""The report's sections. Each yields its paragraphs, tables and plots in page order."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from ds_lowrank.reporting import comparison, comparison_plots, run_plots, tables, training_plots
from ds_lowrank.reporting.formatting import compute_savings, format_bytes, format_evaluation, format_job, format_savings
from ds_lowrank.reporting.history import History
from ds_lowrank.reporting.inputs import ReportInput
from ds_lowrank.reporting.tables import TableData, format_trial_changes
from ds_lowrank.runs.record import format_change, format_value


class Table(NamedTuple):
    title: str
    rows: TableData
    is_numeric: bool = True


class Plot(NamedTuple):
    name: str
    figure: Figure


Blocks = Iterator[str | Table | Plot]
_PREDICTION_PREFIXES = {"ours": "", "checkpoint": "checkpoint_", "full_rank": "full_rank_checkpoint_"}
_OTHER_MEMORY = {
    "reserved_bytes": "reserved by the allocator",
    "nvml_bytes": "used on the GPU, by NVML",
    "rss_bytes": "the process on the host (RSS)",
}


def build_overview(
    histories: Mapping[str, History], summaries: list[dict[str, Any]], differences: Mapping[str, Any]
) -> Blocks:
    yield Table("", comparison.build_summary_table(summaries))
    yield from comparison.format_divergences(summaries)
    yield Plot("loss", training_plots.plot_loss(histories))
    flops = {run["run"]: run["flops_per_token"] for run in summaries if run["flops_per_token"]}
    yield Plot("cost", training_plots.plot_cost(histories, flops))
    if any(len(run.by_source) > 1 for run in histories.values()):
        sources = list(dict.fromkeys(source for run in histories.values() for source in run.by_source))
        yield Plot("validation", training_plots.plot_sources(histories, sources))
        if len(sources) > training_plots.MAX_SOURCE_PANELS:
            yield f"The figure has the first {training_plots.MAX_SOURCE_PANELS} of {len(sources):,} sources."
    if by_source := comparison.build_source_table(summaries):
        yield Table("The latest validation perplexity, by source", by_source)
    yield Plot("optimizer", training_plots.plot_optimizer(histories))
    yield Plot("speed", training_plots.plot_speed(histories))
    if (width := max(run.steps.width for run in histories.values())) > 1:
        yield f"Each point is the mean of up to {width:,} steps (for memory, the highest), in a band of their range."
    if len(summaries) > 1:
        yield comparison.format_verdict(comparison.find_uncontrolled(differences))
        rows = [(key, *map(format_value, values)) for key, values in differences.items()]
        table = Table("Settings that differ", TableData(("setting", *histories), rows), False)
        yield table if differences else "These runs have the same settings."


def build_run_section(run: ReportInput, history: History) -> Blocks:
    record, memory = run.record, history.last["memory"]
    yield (
        f"{run.path}: {format_value(record['settings'].get('model'))}, "
        f"sequence {format_value(record['identity'].get('seq_len'))}, "
        f"recompute {record['recompute']}, on {record['world_size']} × {record['device']}."
    )
    yield from map(format_change, record.get("changes", ()))
    if validated := history.last_validated:
        metrics = format_evaluation(validated["validation"]).replace("  ", ", ")
        yield f"Validation at step {validated['step']:,}: {metrics}."
    yield Plot(f"run-{run.name}-memory", run_plots.plot_memory(run.name, history))
    yield (
        "Traced values come from tensor shapes: the baselines were not run. A measured value is drawn only at the "
        "steps that measured it. For activations, and for the peak on a CPU, those are the first steps after a start."
    )
    yield Table(f"Memory at step {history.last['step']:,}", _build_memory_table(memory))
    if all(memory.get(f"{p}peak_bytes") for p in ("traced_", "checkpoint_", "full_rank_checkpoint_", "unsharded_")):
        yield format_savings(compute_savings(memory))
    predicted = record.get("prediction") or {}
    named = {
        run_plots.MEMORY_LINES[prefix][0]: predicted[key]
        for key, prefix in _PREDICTION_PREFIXES.items()
        if key in predicted
    }
    yield from _describe_peak_items(run, named)
    if history.last_with_betas:
        yield Plot(f"run-{run.name}-betas", run_plots.plot_betas(run.name, history))
    if history.steps["reconstruction_error"].valid.any():
        yield Plot(f"run-{run.name}-reconstruction", run_plots.plot_reconstruction(run.name, history))


def _build_memory_table(memory: Mapping[str, Any]) -> TableData:
    def format_cells(key: str) -> tuple[str, str]:
        return format_bytes(memory.get(key)), memory.get("how", {}).get(key) or ""

    rows = [
        (label, *format_cells(f"{prefix}peak_bytes"), *format_cells(f"{prefix}activation_bytes"))
        for prefix, (label, _) in run_plots.MEMORY_LINES.items()
    ]
    rows += [(label, *format_cells(key), "", "") for key, label in _OTHER_MEMORY.items() if memory.get(key)]
    return TableData(("", "memory", "how", "activations", "how"), rows)


def _describe_peak_items(source: ReportInput, predictions: Mapping[str, Any]) -> Blocks:
    if not predictions:
        return
    yield Plot(f"{source.kind}-{source.name}-items", comparison_plots.plot_peak_items(source.name, predictions))
    columns = predictions.values()
    items = comparison_plots.list_peak_items(predictions)
    rows = [(item, *(format_bytes(column["items"].get(item, 0)) for column in columns)) for item in items]
    rows.append(("peak per device", *(format_bytes(column["peak_bytes"]) for column in columns)))
    rows.append(("peak is in", *(column["phase"] for column in columns)))
    if any(column.get("host_bytes") for column in columns):
        rows.append(("peak on the host, per rank", *(format_bytes(column.get("host_bytes")) for column in columns)))
    yield Table("The traced peak, itemized", TableData(("", *predictions), rows))


def build_profile_section(source: ReportInput) -> Blocks:
    profile = source.record
    yield Plot(f"profile-{source.name}", comparison_plots.plot_profile(profile))
    yield Table(tables.format_profile(profile), tables.build_profile_table(profile))
    yield from (f"{row['variant']} {row['status']}: {row['error']}" for row in profile["rows"] if "error" in row)
    predictions = {row["variant"]: row["traced"] for row in profile["rows"] if row.get("traced")}
    yield from _describe_peak_items(source, predictions)
    if "command" in profile:
        yield f"Made with: {profile['command']}"


def build_sweep_section(source: ReportInput) -> Blocks:
    sweep, trials = source.record, {row["number"]: row for row in source.record["trials"]}
    counts = ", ".join(f"{n:,} {status}" for status, n in Counter(row["status"] for row in trials.values()).items())
    jobs = {format_job(row["settings"]) for row in trials.values() if "settings" in row}
    conditions = [*(jobs if len(jobs) == 1 else ()), sweep["hardware"], counts]  # unless an axis varies the job
    yield f"{source.path}: {'; '.join(filter(None, conditions))}."
    if figure := comparison_plots.plot_sweep(source.name, sweep):
        yield Plot(f"sweep-{source.name}", figure)
    winners = []
    for best in sweep["best"]:
        row = trials.get(best["number"])
        cells = (row["number"], format_trial_changes(row), best["ds_config"]) if row else ("", "nothing fits", "")
        winners.append((format_bytes(best["budget_bytes"]), *cells))
    yield Table("Best within each budget", TableData(("budget", "trial", "settings", "ds_config"), winners), False)
    yield Table("Trials, fastest first", tables.build_sweep_table(sweep))
    # One cause can reject thousands of combinations, so each is shown once, with its first trial.
    first = {(row["status"], row["error"]): row for row in reversed(trials.values()) if "error" in row}
    failures = sorted((row["number"], *cause, row.get("stderr", "")) for cause, row in first.items())
    yield Table("Failures", TableData(("first in trial", "result", "cause", "log"), failures), False)

"""Plans, profiles and sweeps as tables."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console

from ds_lowrank.reporting import formatting
from ds_lowrank.reporting.console import render_table
from ds_lowrank.reporting.formatting import format_bytes, format_job, format_layout, format_millions, format_number


class TableData(NamedTuple):
    columns: tuple[str, ...]
    cells: list[tuple[Any, ...]]


_COST_COLUMNS = {
    "flops_per_token": "GFLOP per token",
    "bytes_per_token": "MB per token",
    "launches": "launches",
    "predicted_tokens_per_second": "tokens/s per device",
}


def _format_cost(row: Mapping[str, Any], name: str) -> str:
    unit = {"flops_per_token": 1e9, "bytes_per_token": 1e6}.get(name)
    if unit and row[name]:
        return format_number(row[name] / unit, "#.3g").rstrip(".")
    return format_number(row[name], ",.0f")


def print_plan(console: Console, plan: Mapping[str, Any]) -> None:
    columns = (plan, *plan["baselines"].values())
    rows = [(item, *(format_bytes(column["items"][item]) for column in columns)) for item in plan["items"]]
    rows += [
        ("PEAK per device", *(format_bytes(column["peak_bytes"]) for column in columns)),
        ("peak is in", *(column["phase"] for column in columns)),
        ("activation peak", *(format_bytes(column["activation_bytes"]) for column in columns)),
    ]
    if host_items := [item for item in plan["items"] if any(column["host_items"][item] for column in columns)]:
        for item in host_items:
            rows.append((f"host: {item}", *(format_bytes(column["host_items"][item]) for column in columns)))
        rows.append(("PEAK on the host, per rank", *(format_bytes(column["host_bytes"]) for column in columns)))
    rows += [(label, *(_format_cost(column, name) for column in columns)) for name, label in _COST_COLUMNS.items()]
    savings = formatting.format_savings(plan["savings"])
    if plan["budget_bytes"] is not None:
        rows.append(("layout", *(format_layout(column["settings"]) for column in columns)))
        savings += " These are all in this job's layout."
    chosen = f"{format_millions(plan['parameters'])} parameters, {formatting.format_settings(plan['settings'])}"
    console.print(*plan["notes"], format_job(plan["settings"]), chosen, sep="\n")
    console.print(render_table(None, ("Predicted", "this job", "checkpointed", "full-rank,\ncheckpointed"), rows))
    console.print(savings)
    console.print(
        f"Speed is predicted for {plan['rates']}: {plan['steps']:,} steps would take "
        f"{formatting.format_duration(plan['predicted_run_seconds'])}."
    )
    is_cuda = plan["settings"]["device"] == "cuda"
    allowance = "prediction error, fragmentation and the CUDA context" if is_cuda else "prediction error"
    console.print(f"A device needs {format_bytes(plan['needed_bytes'])}, allowing for {allowance}.")
    if plan["fits"]:
        console.print(f"This fits {format_bytes(plan['budget_bytes'])}.")
    elif gpu := plan["card"]:
        verdict = "fits" if gpu["fits"] else "does not fit"
        console.print(f"This {verdict} the {gpu['name']}'s {format_bytes(gpu['memory_bytes'])}.")
    if "ds_config_path" in plan:
        console.print(f"Train with --deepspeed_config {plan['ds_config_path']}", soft_wrap=True)


def _format_ratio(profile: Mapping[str, Any], row: Mapping[str, Any], name: str) -> str:
    """Format `row[name]` as a ratio to the transformers baseline, or as "" if either value is missing."""
    baseline: Mapping[str, Any] = next((row for row in profile["rows"] if row["variant"] == "transformers"), {})
    return f" ({row[name] / baseline[name]:.2f}x)" if row[name] and baseline.get(name) else ""


def build_cost_table(profile: Mapping[str, Any]) -> TableData:
    """The counted cost of each variant's forward and backward pass over one micro-batch."""
    rows = [
        (row["variant"], *(_format_cost(row, name) + _format_ratio(profile, row, name) for name in _COST_COLUMNS))
        for row in profile["rows"]
        if row.get("launches")
    ]
    return TableData(("", *_COST_COLUMNS.values()), rows)


def build_profile_table(profile: Mapping[str, Any]) -> TableData:
    rows = []
    for row in profile["rows"]:
        peak = format_bytes(row["peak_bytes"]) + _format_ratio(profile, row, "peak_bytes")
        speed = format_number(row["tokens_per_second"], ",.0f") + _format_ratio(profile, row, "tokens_per_second")
        error = format_number(row["gradient_error"], ".1e")
        origin = row["how"].removesuffix(" by shapes") + (f" ({row['status']})" if "error" in row else "")
        rows.append((row["variant"], peak, format_bytes(row["activation_bytes"]), speed, error, origin))
    return TableData(("", "peak", "activations", "tokens/s", "gradient error", "how"), rows)


def format_profile(profile: Mapping[str, Any]) -> str:
    settings = profile["settings"]
    return f"{format_job(settings)}, {format_layout(settings)}"


def print_profile(console: Console, profile: Mapping[str, Any]) -> None:
    console.print(format_profile(profile), *filter(None, [profile["hardware"]]), sep="; ")
    console.print(render_table(None, *build_profile_table(profile)))
    console.print(f"Counted in one micro-batch, with speed predicted for {profile['rates']}:")
    console.print(render_table(None, *build_cost_table(profile)))
    for row in profile["rows"]:
        if "error" in row:
            console.print(f"{row['variant']} {row['status']}: {row['error']}")


def format_trial_changes(row: Mapping[str, Any]) -> str:
    changes = {key: value for key, value in row["changes"].items() if not (key.endswith(".device") and value == "none")}
    return " ".join(f"{key.removeprefix('zero_optimization.')}={value}" for key, value in changes.items())


def format_trial(row: Mapping[str, Any]) -> str:
    outcome = row.get("error") or f"{row['tokens_per_second']:,.0f} tok/s in {format_bytes(row['needed_bytes'])}"
    return f"trial {row['number']} ({format_trial_changes(row)}): {row['status']}, {outcome}"


def build_sweep_table(sweep: Mapping[str, Any]) -> TableData:
    """The trials that ran, fastest first."""
    trials, rows = [row for row in sweep["trials"] if "stderr" in row], []
    for row in sorted(trials, key=lambda row: -row.get("tokens_per_second", 0)):
        memory, speed = format_bytes(row.get("needed_bytes")), format_number(row.get("tokens_per_second"), ",.0f")
        on_front = "yes" if row["number"] in sweep["front"] else ""
        rows.append((format_trial_changes(row), row["number"], row["status"], memory, speed, on_front))
    return TableData(("settings", "trial", "result", "memory", "tokens/s", "front"), rows)


def print_sweep(console: Console, sweep: Mapping[str, Any], directory: Path) -> None:
    counts = Counter(row["status"] for row in sweep["trials"])
    caption = ", ".join(f"{count} {status}" for status, count in counts.items())
    console.print(render_table(None, *build_sweep_table(sweep), caption=caption))
    for error in dict.fromkeys(row["error"] for row in sweep["trials"] if row["status"] == "refused"):
        console.print(f"Refused: {error}")
    for best in sweep["best"]:
        winner = f"trial {best['number']}, {directory / best['ds_config']}" if best["number"] else "nothing fits"
        console.print(f"Best within {format_bytes(best['budget_bytes'])}: {winner}", soft_wrap=True)

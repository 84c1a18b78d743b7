"""Plots that compare memory predictions, profile variants and sweep trials."""

import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ds_lowrank.reporting import drawing
from ds_lowrank.reporting.drawing import ALERT_COLOR, LOWRANK_COLOR, MUTED_COLOR, create_figure, format_label
from ds_lowrank.reporting.formatting import format_bytes
from ds_lowrank.reporting.tables import build_profile_table, format_profile

_HIGHLIGHTED = "lowrank"
_ITEM_COLORS = [colormaps["tab20"](index) for index in (*range(0, 20, 2), *range(1, 20, 2))]


def _draw_bar_text(axes: Axes, end: float, index: int, text: str, **style: Any) -> None:
    axes.annotate(text, (end, index), (6, 0), textcoords="offset points", va="center", **style)


def _set_bar_labels(axes: Axes, names: list[str], x_max: float) -> None:
    axes.set_yticks(range(len(names)), [format_label(name) for name in names])
    axes.set(xlim=(0, x_max or 1), ylim=(len(names) - 0.5, -0.5))
    axes.tick_params(axis="y", length=0)
    axes.grid(False, axis="y")


def list_peak_items(predictions: Mapping[str, Any]) -> list[str]:
    """Return the memory items that are nonzero at the peak of any prediction."""
    names = dict.fromkeys(item for prediction in predictions.values() for item in prediction["items"])
    return [item for item in names if any(prediction["items"].get(item) for prediction in predictions.values())]


def plot_peak_items(name: str, predictions: Mapping[str, Any]) -> Figure:
    title = f"{format_label(name, 60)}: what the peak holds (traced)"
    figure, (axes,) = create_figure(title, height=1.8 + 0.42 * len(predictions))
    unit, scale = drawing.select_byte_unit(prediction["peak_bytes"] for prediction in predictions.values())
    ends = np.zeros(len(predictions))
    for index, item in enumerate(list_peak_items(predictions)):
        widths = np.array([prediction["items"].get(item) or 0 for prediction in predictions.values()]) / scale
        color = _ITEM_COLORS[index % len(_ITEM_COLORS)]
        axes.barh(range(len(ends)), widths, 0.65, ends, color=color, label=format_label(item, 30))
        ends = ends + widths
    for index, prediction in enumerate(predictions.values()):
        _draw_bar_text(axes, ends[index], index, format_bytes(prediction["peak_bytes"]))
    _set_bar_labels(axes, list(predictions), ends.max() * 1.15)
    axes.set_xlabel(unit)
    drawing.add_legend(figure, 5)
    return figure


def plot_profile(profile: Mapping[str, Any]) -> Figure:
    rows, table = profile["rows"], build_profile_table(profile)
    panels = [("peak_bytes", "peak", "Peak memory per device (lower is better)")]
    if any(row["tokens_per_second"] for row in rows):
        panels.append(("tokens_per_second", "tokens/s", "Tokens per second (higher is better)"))
    traced = [row["how"].startswith("traced") for row in rows]
    caption = "Traced by shapes" if all(traced) else f"Measured on {profile['hardware'] or 'unknown hardware'}"
    is_mixed = any(traced) and not all(traced)
    if is_mixed:
        caption += "; hatched bars are traced by shapes"
    if any(row["variant"] == "transformers" for row in rows):
        caption += ". Ratios are to transformers: the full-rank model, checkpointed"
    caption = textwrap.fill(f"{format_label(caption, 250)}.", 140)
    figure, all_axes = create_figure(format_profile(profile), len(panels), 1.5 + 0.42 * len(rows), sharey=True)
    figure.supxlabel(caption, x=0.01, ha="left", fontsize=9, color=drawing.FULL_RANK_COLOR)
    for axes, (key, column, title) in zip(all_axes, panels, strict=True):
        for index, (row, cells) in enumerate(zip(rows, table.cells, strict=True)):
            is_lowrank, value = row["variant"] == _HIGHLIGHTED, row[key] or 0
            color = LOWRANK_COLOR if is_lowrank else MUTED_COLOR
            hatch = "///" if is_mixed and traced[index] else None
            axes.barh(index, value, 0.65, color=color, hatch=hatch, edgecolor="white", linewidth=0)
            missing = row["status"] if "error" in row else "not measured"
            text = cells[table.columns.index(column)] if value else format_label(missing)
            _draw_bar_text(axes, value, index, text, weight="bold" if is_lowrank else "normal")
        _set_bar_labels(axes, [row["variant"] for row in rows], max(row[key] or 0 for row in rows) * 1.6)
        axes.set(title=title, xticks=[])
        axes.spines["bottom"].set_visible(False)
    for tick in all_axes[0].get_yticklabels():
        if tick.get_text() == _HIGHLIGHTED:
            tick.set(color=LOWRANK_COLOR, weight="bold")
    return figure


def plot_sweep(name: str, sweep: Mapping[str, Any]) -> Figure | None:
    """Plot the trials' speed against their memory, with the Pareto front. None if no trial was timed."""
    timed = [row for row in sweep["trials"] if "needed_bytes" in row and "tokens_per_second" in row]
    if not timed:
        return None
    figure, (axes,) = create_figure(f"{format_label(name)}: memory against speed, by trial number", height=4.4)
    budgets = [best["budget_bytes"] for best in sweep["best"]]
    unit, scale = drawing.select_byte_unit(sizes := budgets + [row["needed_bytes"] for row in timed])
    points = {row["number"]: (row["needed_bytes"] / scale, row["tokens_per_second"]) for row in timed}
    if front := sorted(point for number, point in points.items() if number in sweep["front"]):
        label = "front: nothing smaller is faster"
        axes.step(*zip(*front, strict=True), "o-", where="post", color=LOWRANK_COLOR, label=label)
    if others := [point for number, point in points.items() if number not in sweep["front"]]:
        axes.plot(*zip(*others, strict=True), "o", color=MUTED_COLOR, zorder=1, label="other trials")
    for number, point in points.items():
        axes.annotate(str(number), point, (-5, 6), textcoords="offset points", ha="right", fontsize=9)
    for best in sweep["best"]:
        budget = best["budget_bytes"] / scale
        axes.axvline(budget, color=ALERT_COLOR, linestyle="--", linewidth=1, label="budget")
        style: dict[str, Any] = {"rotation": 90, "ha": "right", "va": "bottom", "color": ALERT_COLOR, "fontsize": 9}
        axes.annotate(format_bytes(best["budget_bytes"]), (budget, 0), (-3, 5), textcoords="offset points", **style)
        if best["number"] in points:
            axes.plot(*points[best["number"]], "o", ms=13, mfc="none", color=ALERT_COLOR, label="best within a budget")
    axes.set(xlabel=f"memory per device, {unit}", xlim=(0, max(sizes) / scale * 1.05 or 1))
    axes.set(ylabel="tokens/s", ylim=(0, max(speed for _, speed in points.values()) * 1.12 or 1))
    drawing.add_legend(figure)
    return figure

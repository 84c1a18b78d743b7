"""Plots of all runs together: loss, validation loss, learning rate, gradient norm and speed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from ds_lowrank.reporting import drawing
from ds_lowrank.reporting.drawing import FULL_RANK_COLOR, create_figure, format_label, plot_series, set_count_axis
from ds_lowrank.reporting.history import History
from ds_lowrank.reporting.series import Series

Runs = Mapping[str, History]
MAX_SOURCE_PANELS = 12
_VALIDATION_STYLE: dict[str, Any] = {"marker": "D", "linestyle": "", "markerfacecolor": "white", "zorder": 3}
_COLOR_COUNT = 10
_TIME_UNITS = {"seconds": 1, "minutes": 60, "hours": 3600}


class _Line(NamedTuple):
    series: Series
    style: dict[str, Any]
    x_scale: float = 1


def _assign_styles(runs: Runs) -> dict[str, dict[str, Any]]:
    styles = {}
    for index, name in enumerate(runs):
        linestyle = ("-", "--", ":")[index // _COLOR_COUNT % 3]
        styles[name] = {"color": f"C{index % _COLOR_COUNT}", "linestyle": linestyle, "label": format_label(name)}
    return styles


def _add_run_legend(figure: Figure, runs: Runs) -> Figure:
    drawing.add_legend(figure, 3 if max(map(len, runs)) > 20 else 5)
    return figure


def _mark_edge(axes: Axes, x_values: np.ndarray, height: float, marker: str, color: str) -> None:
    axes.plot(x_values, np.full(len(x_values), height), marker, color=color, transform=axes.get_xaxis_transform())


def _plot_lines(axes: Axes, lines: list[_Line], x: str, y: str, *, compared: bool) -> None:
    """Plot `lines`. If `compared`, limit the y axis to the healthy values, so that a diverged run flattens no other."""
    for series, style, x_scale in lines:
        plot_series(axes, series, x, y, x_scale=x_scale, **style)
    lowest = axes.dataLim.minposy if axes.get_yscale() == "log" else axes.dataLim.y0
    highest = np.fmax.reduce(np.concatenate([line.series[f"healthy_{y}"].high for line in lines]), initial=-np.inf)
    if not (compared and lowest <= highest):
        return
    scale = axes.yaxis.get_transform()
    ends = scale.transform(np.array([lowest, highest]))
    bottom, top = scale.inverted().transform(ends + np.array([-1, 1]) * (0.08 * np.ptp(ends) or 1))
    if top < axes.dataLim.y1:
        axes.set_ylim(bottom, top)
        for series, style, x_scale in lines:
            _mark_edge(axes, series[x].mean[series[y].high > top] * x_scale, 0.98, "^", style["color"])
        axes.plot([], [], "^", color=FULL_RANK_COLOR, label="diverged, above the axis")


def _plot_losses(axes: Axes, runs: Runs, x: str, x_scales: Mapping[str, float]) -> None:
    """Plot training and validation loss of the runs in `x_scales`, against column `x` times the run's scale."""
    lines, styles = [], _assign_styles(runs)
    for name, x_scale in x_scales.items():
        run, style = runs[name], styles[name]
        # Many large markers would hide the curve.
        size = 6 if len(run.validations["loss"].mean) <= drawing.MAX_MARKED_POINTS else 3
        marker_style = {"color": style["color"], "markersize": size, **_VALIDATION_STYLE}
        lines += [_Line(run.steps, style, x_scale), _Line(run.validations, marker_style, x_scale)]
    _plot_lines(axes, lines, x, "loss", compared=len(runs) > 1)
    if any(run.last_validated for run in runs.values()):
        axes.plot([], [], color=FULL_RANK_COLOR, label="validation", **_VALIDATION_STYLE)
    axes.set_ylabel("nats per token")


def plot_loss(runs: Runs) -> Figure:
    figure, (axes,) = create_figure("Loss", height=4 + len(runs) / 16)
    _plot_losses(axes, runs, "tokens", dict.fromkeys(runs, 1))
    for run, style in zip(runs.values(), _assign_styles(runs).values(), strict=True):
        # A skipped step may have no loss, so its marker is on the x axis.
        _mark_edge(axes, run.steps["tokens"].mean[run.steps["skipped"].high > 0], 0.025, "x", style["color"])
    if any(run.skipped for run in runs.values()):
        axes.plot([], [], "x", color=FULL_RANK_COLOR, label="skipped step")
    set_count_axis(axes, "tokens")
    return _add_run_legend(figure, runs)


def plot_cost(runs: Runs, flops_per_token: Mapping[str, int]) -> Figure:
    """Plot loss against FLOPs and against time. The FLOPs panel omits runs that are not in `flops_per_token`."""
    figure, panels = create_figure("Loss against its cost", 2 if flops_per_token else 1, 4 + len(runs) / 16)
    if flops_per_token:
        _plot_losses(panels[0], runs, "tokens", flops_per_token)
        set_count_axis(panels[0], "FLOPs, without recomputation")
    max_seconds = max(run.seconds for run in runs.values())
    unit = next((name for name, seconds in reversed(_TIME_UNITS.items()) if max_seconds >= 3 * seconds), "seconds")
    _plot_losses(panels[-1], runs, "seconds", dict.fromkeys(runs, 1 / _TIME_UNITS[unit]))
    panels[-1].set_xlabel(f"{unit} in training steps")
    return _add_run_legend(figure, runs)


def plot_sources(runs: Runs, sources: list[str]) -> Figure:
    sources = sources[:MAX_SOURCE_PANELS]
    column_count = 2 if len(sources) in (2, 4) else min(3, len(sources))
    row_count, styles = -(-len(sources) // column_count), _assign_styles(runs)
    figure, panels = create_figure(
        "Validation loss by source", column_count, 0.8 + 2.6 * row_count + len(runs) / 16, row_count
    )
    for axes, source in zip(panels, sources, strict=False):
        lines = [_Line(run.by_source[source], styles[name]) for name, run in runs.items() if source in run.by_source]
        _plot_lines(axes, lines, "tokens", "loss", compared=len(runs) > 1)
        axes.set(title=format_label(source, 36), ylabel="nats per token")
        set_count_axis(axes, "tokens")
    for axes in panels[len(sources) :]:
        axes.remove()
    return _add_run_legend(figure, runs)


def _needs_log_scale(values: np.ndarray) -> bool:
    """Whether the largest of `values` would flatten the others on a linear axis."""
    positive = values[values > 0]
    return len(positive) > 0 and positive.max() > 20 * positive.min()


def _set_log_scale(axes: Axes) -> None:
    axes.set_yscale("log", nonpositive="mask")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())


def plot_optimizer(runs: Runs) -> Figure:
    figure, (lr_axes, norm_axes) = create_figure("The optimizer", 2, 3.2 + len(runs) / 16)
    lines = [_Line(runs[name].steps, style) for name, style in _assign_styles(runs).items()]
    if _needs_log_scale(np.array([np.fmax.reduce(line.series["lr"].high) for line in lines])):
        _set_log_scale(lr_axes)
    for line in lines:
        plot_series(lr_axes, line.series, "step", "lr", **line.style)
    norm_key = "healthy_grad_norm" if len(runs) > 1 else "grad_norm"
    if _needs_log_scale(np.concatenate([values for line in lines for values in line.series[norm_key]])):
        _set_log_scale(norm_axes)
    _plot_lines(norm_axes, lines, "step", "grad_norm", compared=len(runs) > 1)
    for axes, title in ((lr_axes, "Learning rate"), (norm_axes, "Gradient norm, before clipping")):
        axes.set_title(title)
        set_count_axis(axes, "step")
    return _add_run_legend(figure, runs)


def plot_speed(runs: Runs) -> Figure:
    figure, (axes,) = create_figure("Speed", height=3 + len(runs) / 16)
    for run, style in zip(runs.values(), _assign_styles(runs).values(), strict=True):
        plot_series(axes, run.steps, "step", "tokens_per_second", **style)
    axes.set_ylabel("tokens/s")
    drawing.set_ylim_from_zero(axes)
    set_count_axis(axes, "step")
    return _add_run_legend(figure, runs)

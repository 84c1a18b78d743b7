"""Plots of one run: memory, β and reconstruction error."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter

from ds_lowrank.reporting import drawing
from ds_lowrank.reporting.drawing import LOWRANK_COLOR, create_figure, format_label, plot_series
from ds_lowrank.reporting.formatting import format_number
from ds_lowrank.reporting.history import History
from ds_lowrank.runs.schemas import SITES

MEMORY_LINES: dict[str, tuple[str, dict[str, Any]]] = {
    "": ("this run", {"color": LOWRANK_COLOR, "zorder": 3}),
    "traced_": ("this run", {"color": LOWRANK_COLOR, "linestyle": ":"}),
    "checkpoint_": ("same model, checkpointed", {"color": drawing.CHECKPOINT_COLOR, "linestyle": "--"}),
    "full_rank_checkpoint_": ("full-rank model, checkpointed", {"color": drawing.FULL_RANK_COLOR, "linestyle": "-."}),
}
_MAX_ANNOTATED_LAYERS = 16
_FIRST_LAYER = 2  # counted from 1; layer 1 has no β


def plot_memory(name: str, run: History) -> Figure:
    figure, panels = create_figure(f"{format_label(name)}: memory per device", 2, sharex=True)
    for axes, title, key in zip(panels, ("Peak", "Activations"), ("peak_bytes", "activation_bytes"), strict=True):
        unit, scale = drawing.select_byte_unit(run.last["memory"].get(prefix + key) for prefix in MEMORY_LINES)
        for prefix, (label, style) in MEMORY_LINES.items():
            origin = "traced" if prefix else "measured"
            plot_series(axes, run.steps, "step", prefix + key, scale, label=f"{label} ({origin})", **style)
        if key == "peak_bytes":
            plot_series(axes, run.steps, "step", "reserved_bytes", scale, color="C2", label="reserved (measured)")
        axes.set(title=title, ylabel=unit)
        drawing.set_ylim_from_zero(axes)
        drawing.set_count_axis(axes, "step")
    drawing.add_legend(figure, 3 if run.last["memory"].get("reserved_bytes") else 2)
    return figure


def plot_betas(name: str, run: History) -> Figure:
    betas = np.array(run.last_with_betas["betas"], dtype=float)
    figure, (grid, mean_axes) = create_figure(f"{format_label(name)}: β by layer and site", 2, 4.2)
    limit = np.abs(np.nan_to_num(betas)).max() or 1
    # β stays near its initial value, so a scale from 0 would hide the differences. Negative β needs 0 marked.
    signed = (betas < 0).any()
    scale: dict[str, Any] = {"cmap": "RdBu", "vmin": -limit, "vmax": limit} if signed else {"cmap": "Blues"}
    edges = np.arange(len(SITES) + 1) - 0.5, np.arange(len(betas) + 1) + _FIRST_LAYER - 0.5
    cells = grid.pcolormesh(*edges, betas, **scale)
    figure.colorbar(cells, ax=grid)
    if len(betas) <= _MAX_ANNOTATED_LAYERS:
        for (layer, site), beta in np.ndenumerate(betas):
            color = "white" if not np.isnan(beta) and sum(cells.to_rgba(beta)[:3]) < 1.6 else "black"
            text = format_number(None if np.isnan(beta) else float(beta), ".3f" if limit < 10 else ".0e")
            grid.text(site, layer + _FIRST_LAYER, text, ha="center", va="center", fontsize=8, color=color)
    grid.set(title=f"At step {run.last_with_betas['step']:,}", ylabel="layer")
    grid.set_xticks(range(len(SITES)), SITES)
    grid.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    grid.invert_yaxis()
    grid.grid(False)
    for index, site_name in enumerate(SITES):
        plot_series(mean_axes, run.mean_betas, "step", site_name, color=f"C{index}", label=site_name)
    mean_axes.set_title("Mean over layers")
    drawing.set_count_axis(mean_axes, "step")
    drawing.add_legend(figure, len(SITES))
    return figure


def plot_reconstruction(name: str, run: History) -> Figure:
    title = f"{format_label(name)}: reconstruction in backward"
    figure, (errors, refreshes) = create_figure(title, 2, 3.2, sharex=True)
    plot_series(errors, run.steps, "step", "reconstruction_error", color=drawing.ALERT_COLOR)
    if (run.steps["reconstruction_error"].high > 0).any():
        errors.set_yscale("log", nonpositive="mask")
        low, high = np.log10([errors.dataLim.minposy, errors.dataLim.y1])
        errors.set_ylim(10 ** np.floor(low - 0.05), 10 ** np.ceil(high + 0.05))
        errors.yaxis.set_major_formatter("{x:.0e}")
        errors.yaxis.set_minor_formatter(NullFormatter())
    else:
        drawing.set_ylim_from_zero(errors)
    plot_series(refreshes, run.steps, "step", "refreshes", color=LOWRANK_COLOR, drawstyle="steps-mid", clip_on=False)
    drawing.set_ylim_from_zero(refreshes)
    refreshes.yaxis.set_major_locator(MaxNLocator(integer=True))
    for axes, title in ((errors, "Largest error"), (refreshes, "Refreshes")):
        axes.set_title(title)
        drawing.set_count_axis(axes, "step")
    return figure

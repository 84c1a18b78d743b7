"""The result of `analyze`, as a table and a figure."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure

from ds_lowrank.reporting import drawing
from ds_lowrank.reporting.drawing import CHECKPOINT_COLOR, FULL_RANK_COLOR, LOWRANK_COLOR, create_figure
from ds_lowrank.reporting.formatting import format_number
from ds_lowrank.reporting.tables import TableData

_COLUMNS = {
    "width": ("width", ",.0f"),
    "effective_rank": ("effective rank", ",.0f"),
    "error": ("error of Y", ".3f"),
    "cross_layer_error": ("of Y − β·below", ".3f"),
    "beta": ("β", ".2f"),
    "difference_error": ("of Y − below", ".3f"),
}
_CURVE_COLORS = {"error": FULL_RANK_COLOR, "cross_layer_error": LOWRANK_COLOR, "difference_error": CHECKPOINT_COLOR}


def format_analysis(analysis: Mapping[str, Any]) -> str:
    return f"{analysis['model']} on {analysis['tokens']:,} tokens: relative error at rank {analysis['rank']}"


def _group_by_site(analysis: Mapping[str, Any]) -> dict[str, list[dict[str, Any]]]:
    sites: dict[str, list[dict[str, Any]]] = {}
    for record in analysis["records"]:
        sites.setdefault(record["site"], []).append(record)
    return sites


def build_analysis_table(analysis: Mapping[str, Any]) -> TableData:
    """One row per layer and site, then each site's mean over the layers that have a preceding layer."""
    cells = [
        (record["layer"], record["site"], *(format_number(record[key], spec) for key, (_, spec) in _COLUMNS.items()))
        for record in analysis["records"]
    ]
    for site, records in _group_by_site(analysis).items():
        if compared := [record for record in records if record["beta"] is not None]:
            means = (format(fmean(record[key] for record in compared), spec) for key, (_, spec) in _COLUMNS.items())
            cells.append(("mean", site, *means))
    return TableData(("layer", "site", *(name for name, _ in _COLUMNS.values())), cells)


def plot_analysis(analysis: Mapping[str, Any]) -> Figure:
    sites = _group_by_site(analysis)
    figure, panels = create_figure(format_analysis(analysis), len(sites), 5, row_count=2, sharex=True, sharey="row")
    errors, ranks = panels[: len(sites)], panels[len(sites) :]
    for (site, records), error_axes, rank_axes in zip(sites.items(), errors, ranks, strict=True):
        layers = [record["layer"] for record in records]
        for key, color in _CURVE_COLORS.items():
            style = "--" if key == "cross_layer_error" else "-"  # it often overlaps the "error" curve
            error_axes.plot(layers, [record[key] for record in records], style, color=color, label=_COLUMNS[key][0])
        error_axes.set_title(drawing.format_label(site, 16))
        rank_axes.plot(
            layers, [record["effective_rank"] / record["width"] for record in records], color=FULL_RANK_COLOR
        )
        drawing.set_count_axis(rank_axes, "layer")
    errors[0].set(ylabel="relative error", ylim=(0, None))
    ranks[0].set(ylabel="effective rank / width", ylim=(0, 1))
    drawing.add_legend(figure)
    return figure

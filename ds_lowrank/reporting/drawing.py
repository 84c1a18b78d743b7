"""Plotting helpers: the style, labels, axes, units and curves that all figures share."""

import io
import textwrap
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from ds_lowrank.reporting.files import GENERATOR
from ds_lowrank.reporting.series import Series

LOWRANK_COLOR, CHECKPOINT_COLOR, FULL_RANK_COLOR = "#1667c9", "#e08a1e", "#59626e"
MUTED_COLOR, ALERT_COLOR = "#b3bac4", "#c9302c"
MAX_MARKED_POINTS = 12  # a curve with more points has no markers
_MIN_LINE_DENSITY = 0.5  # the fraction of buckets with a value
_WIDTH = 10  # inches
_STYLE = {
    "text.parse_math": False,
    "svg.fonttype": "none",  # the browser has glyphs that matplotlib's font lacks
    "svg.hashsalt": GENERATOR,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "figure.constrained_layout.h_pad": 0.08,
    "figure.constrained_layout.w_pad": 0.08,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": MUTED_COLOR,
    "axes.titlesize": 10.5,
    "axes.titlelocation": "left",
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#eceef1",
    "legend.frameon": False,
    "legend.fontsize": 9,
}


@contextmanager
def use_report_style() -> Iterator[None]:
    """Override the user's matplotlibrc. Build and render figures inside this context."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def format_label(text: str, max_length: int = 40) -> str:
    """Replace unprintable characters, and shorten `text` to `max_length` by eliding its middle."""
    text = "".join(char if char.isprintable() else " " for char in text)
    text = text if len(text) <= max_length else f"{text[: max_length // 2]}…{text[1 - max_length // 2 :]}"
    return f"\N{ZERO WIDTH SPACE}{text}" if text.startswith("_") else text  # legends omit labels that begin with _


def create_figure(
    title: str, column_count: int = 1, height: float = 3.8, row_count: int = 1, **options: Any
) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(_WIDTH, height), layout="constrained")
    figure.suptitle(textwrap.fill(format_label(title, 200), 100), x=0.01, ha="left", fontsize=11, weight="bold")
    return figure, list(figure.subplots(row_count, column_count, squeeze=False, **options).flat)


def add_legend(figure: Figure, column_count: int = 4) -> None:
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries.update(zip(labels, handles, strict=True))
    if entries:
        figure.legend(entries.values(), entries, loc="outside lower center", ncols=column_count)


def set_count_axis(axes: Axes, name: str) -> None:
    """Label the x axis `name`, and give it integer ticks with SI suffixes."""
    axes.set_xlabel(name)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def plot_series(
    axes: Axes, series: Series, x: str, y: str, byte_scale: int = 0, x_scale: float = 1, **style: Any
) -> None:
    """Plot column `y` against column `x` times `x_scale`: each bucket's mean as a line, and its range as a band.

    With `byte_scale`, the bytes per axis unit, the line is the maximum, since that is what must fit in memory.
    """
    curve = series[y]
    if not (valid := curve.valid).any():
        return
    x_values = series[x].mean[valid] * x_scale
    mean, low, high = (values[valid] / (byte_scale or 1) for values in curve)
    marker = "o" if len(x_values) <= MAX_MARKED_POINTS else ""
    default_style: dict[str, Any] = {"marker": marker, "markersize": 4, "linewidth": 1.4}
    if valid.mean() < _MIN_LINE_DENSITY:  # a line would imply values at the steps in between
        default_style |= {"marker": "o", "linestyle": ""}
    (line,) = axes.plot(x_values, high if byte_scale else mean, **default_style | style)
    if (low < high).any():
        axes.vlines(x_values, low, high, color=line.get_color(), alpha=0.35, linewidth=1.4)


def set_ylim_from_zero(axes: Axes) -> None:
    axes.set_ylim(0, max(axes.dataLim.y1, 0) * 1.08 or 1)


def select_byte_unit(byte_counts: Iterable[float | None]) -> tuple[str, int]:
    """Return the name and the size in bytes of the unit for the largest of `byte_counts`."""
    return ("GiB", 2**30) if any(count and count >= 2**30 for count in byte_counts) else ("MiB", 2**20)


def render_figure(figure: Figure, image_format: str) -> bytes:
    metadata = {"Software": GENERATOR} if image_format == "png" else {"Creator": GENERATOR, "Date": None}
    figure.savefig(content := io.BytesIO(), format=image_format, dpi=160, metadata=metadata)
    return content.getvalue()

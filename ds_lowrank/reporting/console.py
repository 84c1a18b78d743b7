"""Console output: a live display on a terminal, and plain lines on a pipe."""

import json
import logging
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ds_lowrank.reporting import formatting
from ds_lowrank.reporting.formatting import format_bytes, format_duration, format_number, format_speed, format_step

_PIPED_WIDTH = 120
_RECENT_STEPS = 50


def create_console(file: IO[str] | None = None, quiet: bool = False) -> Console:
    """Create a console without markup, so that brackets in paths and names are printed literally."""
    console = Console(file=file, quiet=quiet, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    return console


class ConsoleHandler(logging.Handler):
    """Prints to the current `sys.stderr`, which a live display replaces in order to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a closed pipe or terminal
            print(f"ds-lowrank: {record.getMessage()}", file=sys.stderr)


class BrokenPipeTolerantWriter:
    """Wraps `file` and sets `is_broken` instead of raising OSError, as when a pipe or terminal has closed."""

    def __init__(self, file: IO[str]) -> None:
        self._file, self.is_broken = file, False

    def write(self, text: str) -> int:
        try:
            self._file.write(text)
            self._file.flush()
        except OSError:
            self.is_broken = True
        return len(text)

    def flush(self) -> None:
        """Do nothing, since `write` flushes."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


@contextmanager
def handle_broken_pipe(console: Console) -> Iterator[BrokenPipeTolerantWriter]:
    """Route the output of `console` through a BrokenPipeTolerantWriter for the duration of the block."""
    file, output = console.file, BrokenPipeTolerantWriter(console.file)
    console.file = output  # type: ignore[assignment]
    try:
        yield output
    finally:
        console.file = file


def print_json(console: Console, content: Any) -> None:
    console.out(json.dumps(content, indent=1))


def render_table(
    title: str | None, columns: Iterable[str], rows: Iterable[Iterable[Any]], caption: str | None = None
) -> Table:
    table = Table(title=title, caption=caption, box=box.SIMPLE_HEAD, title_justify="left", caption_justify="left")
    for index, name in enumerate(columns):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    return table


def render_memory_table(memory: Mapping[str, Any], mode: str) -> Table:
    rows = []
    for name, prefix, origin in (
        (f"this run ({mode})", "", "measured"),
        (f"this run ({mode})", "traced_", "traced"),
        ("same model, checkpointed", "checkpoint_", "traced"),
        ("full-rank, checkpointed", "full_rank_checkpoint_", "traced"),
    ):
        peak = memory[f"{prefix}peak_bytes"]
        ratio = f"{peak / memory['traced_peak_bytes']:.2f}x" if peak else "n/a"
        rows.append((name, origin, format_bytes(peak), format_bytes(memory[f"{prefix}activation_bytes"]), ratio))
    return render_table(None, ("Memory per device", "", "peak", "activations", "peak ratio"), rows)


@contextmanager
def report_byte_progress(console: Console, label: str) -> Iterator[Callable[[int, int | None], None]]:
    """Yield a callback that takes the completed and the total bytes. On a pipe it prints at most every 5 seconds."""
    columns = TextColumn(label), BarColumn(), DownloadColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task, print_time = progress.add_task(label, visible=False), time.monotonic()

        def update_progress(completed: int, total: int | None) -> None:
            nonlocal print_time
            progress.update(task, completed=completed, total=total, visible=True)
            if not console.is_terminal and time.monotonic() - print_time > 5:
                print_time = time.monotonic()
                console.print(f"{label} {format_bytes(completed)} of {format_bytes(total)}")

        yield update_progress


class TrainingDisplay:
    """Shows the progress of `steps` steps under the recompute mode `mode`, and prints the memory table on exit."""

    def __init__(self, console: Console, steps: int, mode: str, print_every: int = 1) -> None:
        self._console, self._steps, self._mode, self._print_every = console, steps, mode, print_every
        self._durations: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._record: Mapping[str, Any] | None = None
        self._live = Live(
            console=console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            get_renderable=self._render_all,
        )

    def __enter__(self) -> "TrainingDisplay":
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_error: object) -> None:
        self._live.stop()
        if self._record and self._console.is_terminal:
            self._console.print(self._render_metrics(self._record))
        if self._record and "traced_peak_bytes" in self._record["memory"]:
            self._console.print(render_memory_table(self._record["memory"], self._mode))
            self._console.print(formatting.format_savings(formatting.compute_savings(self._record["memory"])))

    def report_step(self, record: Mapping[str, Any], seconds: float) -> None:
        self._durations.append(seconds)
        self._record = record
        is_due = record["step"] % self._print_every == 0 or record["step"] in (1, self._steps)
        if record["skipped"] or (is_due and not self._console.is_terminal):
            self._console.print(format_step(record, self._steps, self._estimate_eta(record)), soft_wrap=True)

    def _estimate_eta(self, record: Mapping[str, Any]) -> float | None:
        """Extrapolate the median step time. The first step is excluded, since it also traces the baselines."""
        durations = list(self._durations)[1:]
        return (self._steps - record["step"]) * statistics.median_low(durations) if durations else None

    def _render_metrics(self, record: Mapping[str, Any]) -> Text:
        return Text(
            f"step {record['step']}/{self._steps}  loss {format_number(record['loss'], '.4f')}  grad "
            f"{format_number(record['grad_norm'], '.2f')}  lr {record['lr']:.1e}  {format_speed(record)}"
        )

    def _render_all(self) -> Group:
        if (record := self._record) is None:
            return Group(Text("Taking the first step"))
        bar = Table.grid(padding=(0, 1))
        text = f"{record['step'] / self._steps:4.0%}  {format_duration(self._estimate_eta(record))} left"
        bar.add_row(ProgressBar(self._steps, record["step"], width=50), text)
        return Group(bar, self._render_metrics(record), render_memory_table(record["memory"], self._mode))

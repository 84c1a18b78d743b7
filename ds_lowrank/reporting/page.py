"""Writes the report as one HTML file, and optionally its figures as PNG files."""

import base64
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ds_lowrank.reporting import comparison, sections
from ds_lowrank.reporting.drawing import render_figure, use_report_style
from ds_lowrank.reporting.files import GENERATOR, check_page, check_png, iter_numbered_paths
from ds_lowrank.reporting.history import History
from ds_lowrank.reporting.inputs import ReportInput, read_inputs
from ds_lowrank.storage import check_writable, write_bytes

_MAX_NAME_BYTES = 200


def write_report(paths: Iterable[Path], output: Path, png_directory: Path | None = None) -> dict[str, Any]:
    """Write the report of `paths`. Returns the written files, each run's summary and the uncontrolled settings."""
    check_page(output, "--output")
    inputs = read_inputs(paths)
    runs = [item for item in inputs if item.kind == "run"]
    histories = {run.name: History(run.path, run.record.get("changes", ())) for run in runs}
    summaries = [comparison.summarize_run(run, histories[run.name]) for run in runs]
    differences = comparison.find_differences(runs, summaries)
    overview = [("Training", sections.build_overview(histories, summaries, differences))] if runs else []
    images: dict[Path, bytes] = {}

    def render_block(block: str | sections.Table | sections.Plot) -> dict[str, Any]:
        if not isinstance(block, sections.Plot):
            return {"text": block} if isinstance(block, str) else block._asdict()
        if png_directory:
            images[_make_png_path(png_directory, block.name, [output, *images])] = render_figure(block.figure, "png")
        svg = base64.b64encode(render_figure(block.figure, "svg")).decode()
        return {"svg": svg, "title": block.figure.get_suptitle()}

    with use_report_style():
        titled = itertools.chain(overview, _iter_sections(inputs, histories))
        parts = [(title, [render_block(block) for block in blocks]) for title, blocks in titled]
    environment = Environment(
        loader=PackageLoader("ds_lowrank.reporting", ""), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    page = environment.get_template("report.html").render(generator=GENERATOR, sections=parts)
    for path in images:
        check_png(path, "--png")
    for directory in {path.parent for path in (output, *images)}:
        check_writable(directory)
    for path, content in images.items():
        write_bytes(path, content)
    write_bytes(output, page.encode(errors="replace"))  # a file's name need not be valid Unicode
    files = [str(path) for path in (*images, output)]
    return {"files": files, "runs": summaries, "uncontrolled": comparison.find_uncontrolled(differences)}


def _iter_sections(inputs: list[ReportInput], histories: dict[str, History]) -> Iterator[tuple[str, sections.Blocks]]:
    runs = (item for item in inputs if item.kind == "run")
    yield from ((f"Run {run.name}", sections.build_run_section(run, histories[run.name])) for run in runs)
    for kind, build_section in (("profile", sections.build_profile_section), ("sweep", sections.build_sweep_section)):
        yield from ((f"{kind.title()} {item.name}", build_section(item)) for item in inputs if item.kind == kind)


def _make_png_path(directory: Path, name: str, used_paths: list[Path]) -> Path:
    stem = re.sub(r"[^\w.-]+", "_", name).encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
    return next(path for path in iter_numbered_paths(directory / f"{stem}.png") if path not in used_paths)

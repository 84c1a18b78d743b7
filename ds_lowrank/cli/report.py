"""Make one offline HTML page of runs, profiles and sweeps."""

from pathlib import Path
from typing import Any

from ds_lowrank.settings import TableArguments

EXAMPLE = "runs/first runs/second memory_profiles --output report.html"


class Flags(TableArguments):
    paths: tuple[Path, ...]
    """Runs, sweeps, profiles, or directories of profiles"""
    output: Path = Path("report.html")
    """A new file, or a previous report to replace"""
    png: Path | None = None
    """Also write each figure to this directory as a PNG"""


def run(flags: Flags, console: Any) -> None:
    from ds_lowrank.reporting import comparison
    from ds_lowrank.reporting.console import print_json, render_table
    from ds_lowrank.reporting.page import write_report

    paths = [path.expanduser() for path in flags.paths]
    result = write_report(paths, flags.output.expanduser(), flags.png and flags.png.expanduser())
    if flags.as_json:
        print_json(console, result)
        return
    if len(result["runs"]) > 1:
        console.print(render_table(None, *comparison.build_summary_table(result["runs"])))
        if by_source := comparison.build_source_table(result["runs"]):
            console.print(render_table("Validation perplexity", *by_source))
        console.print(comparison.format_verdict(result["uncontrolled"]))
    for line in comparison.format_divergences(result["runs"]):
        console.print(line, soft_wrap=True)
    for path in result["files"]:
        console.print(f"Wrote {path}", soft_wrap=True)

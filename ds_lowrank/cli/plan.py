"""Predict a job's memory and speed, or find the fastest settings or the largest model that fit a budget."""

from pathlib import Path
from typing import Any

from ds_lowrank.settings import PlanArguments

EXAMPLE = "--model crnet-7b --card a100-40gb --world-size 8 --seq-len 4096 --global-batch 64 --budget 40GiB"


class Flags(PlanArguments):
    largest: bool = False
    """With --budget or --card: plan the largest model that fits, of --model's projection and family"""
    output: Path | None = None
    """A new file for the ds_config. Default, with --budget: ds_config.planned.json, numbered if that exists"""


def run(flags: Flags, console: Any) -> None:
    import json
    from dataclasses import replace

    from ds_lowrank.errors import RunError, UserError
    from ds_lowrank.planning.candidates import SearchContext
    from ds_lowrank.planning.plan import find_largest_model, plan_job
    from ds_lowrank.reporting.console import print_json
    from ds_lowrank.reporting.files import iter_numbered_paths
    from ds_lowrank.reporting.tables import print_plan
    from ds_lowrank.storage import check_writable, write_text

    context = SearchContext.from_flags(flags)
    if flags.largest and context.gpu and not context.job.budget:
        context = replace(context, job=context.job.with_overrides(budget=f"{context.gpu.memory_bytes}B"))
    result = plan_job(find_largest_model(context) if flags.largest else context)
    if result["fits"] or (flags.output and result["fits"] is None):
        text = json.dumps(result["ds_config"], indent=2) + "\n"
        paths = [flags.output.expanduser()] if flags.output else iter_numbered_paths(Path("ds_config.planned.json"))
        path = next((p for p in paths if not p.exists() or (p.is_file() and p.read_bytes() == text.encode())), None)
        if path is None:
            raise UserError(f"{flags.output} already exists. Choose another --output, or remove it.")
        check_writable(path.parent)
        write_text(path, text)
        result["ds_config_path"] = str(path)
    if flags.as_json:
        print_json(console, result)
    else:
        print_plan(console, result)
    if result["advice"]:
        raise RunError(result["advice"])

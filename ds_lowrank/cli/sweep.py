"""Try settings under one or more memory budgets, and write the best ds_config for each."""

from pathlib import Path
from typing import Any

from ds_lowrank.settings import Count, Names, Size, TrialArguments

EXAMPLE = (
    "--model crnet-350m --budget 16GiB 24GiB --axis micro-batch=8,16,32 zero_optimization.stage=1,2 --output sweep"
)


class Flags(TrialArguments):
    budget: tuple[Size, ...]  # type: ignore[assignment]
    """One or more sizes of memory per device, such as 24GiB"""
    output: Path
    """The sweep's directory. Repeating the command resumes the sweep"""
    axis: Names = ()
    """KEY=A,B,C, for a flag of `train` or a ds_config key with dots. Default: all that `plan --budget` chooses from"""
    max_trials: Count | None = None
    """Stop once this many trials fit. Default: a quarter of the combinations, and at least 4"""


def run(flags: Flags, console: Any) -> None:
    import sys

    from ds_lowrank.distributed.signals import install_interrupt_handlers
    from ds_lowrank.errors import RunError, UserError
    from ds_lowrank.planning.candidates import SearchContext
    from ds_lowrank.reporting.console import print_json
    from ds_lowrank.reporting.tables import format_trial, print_sweep
    from ds_lowrank.tuning.profile import get_available_bytes
    from ds_lowrank.tuning.sweep import Sweep

    explicit, names = flags.get_explicit_values(), TrialArguments.model_fields.keys() - {"budget"}
    trials = TrialArguments.from_values(**{name: value for name, value in explicit.items() if name in names})
    context, directory = SearchContext.from_flags(trials), flags.output.expanduser()
    if get_available_bytes(context.world_size, context.device) <= 0:
        raise UserError(
            f"This machine cannot run {context.world_size} rank(s) on {context.device}. `plan` needs no devices."
        )
    install_interrupt_handlers()
    sweep = Sweep(context, trials, flags.axis, list(flags.budget), directory)
    record = sweep.run(flags.max_trials, lambda row: print(format_trial(row), file=sys.stderr))
    if flags.as_json:
        print_json(console, record)
    else:
        print_sweep(console, record, directory)
    if not any(best["number"] for best in record["best"]):
        raise RunError("No trial fits any of the budgets. `plan --budget` says what would have to change.")

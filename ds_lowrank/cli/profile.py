"""Measure memory, speed and gradient error of the modes and baselines, side by side."""

from pathlib import Path
from typing import Any

from ds_lowrank.settings import Names, TrialArguments

EXAMPLE = "--model crnet-350m --micro-batch 4 --seq-len 256"


class Flags(TrialArguments):
    variants: Names = ()
    """Some of: lowrank checkpoint none published full-rank-checkpoint full-rank-none transformers transformers-tiled
    transformers-compiled transformers-liger"""
    trace: bool = False
    """Trace every variant by shapes, even if this machine could run it"""
    output: Path = Path("memory_profiles")
    """The directory for the result, or a .json file"""


def run(flags: Flags, console: Any) -> None:
    import hashlib
    import re
    import shlex
    import sys

    from ds_lowrank.distributed.signals import install_interrupt_handlers
    from ds_lowrank.planning.candidates import SearchContext
    from ds_lowrank.planning.search import select_gpu_defaults
    from ds_lowrank.reporting.console import print_json
    from ds_lowrank.reporting.tables import print_profile
    from ds_lowrank.runs.record import PROFILE_VERSION
    from ds_lowrank.storage import check_writable, read_record, write_record
    from ds_lowrank.tuning.profile import profile_variants

    context, path = SearchContext.from_flags(flags), flags.output.expanduser()
    config = context.resolve_config(select_gpu_defaults(context))
    if path.suffix.lower() != ".json":
        zero_config, explicit = config.zero_config, flags.get_explicit_values()
        name = f"{Path(config.job.model).stem}-{config.micro_batch}x{config.job.seq_len}-{zero_config.precision}"
        name += f"-zero{zero_config.stage}-{zero_config.world_size}{zero_config.device}"
        # The other flags enter the file name as a hash, so that a different profile does not replace this one.
        named = ("model", "micro_batch", "seq_len", "precision", "zero_stage", "world_size", "device")
        others = sorted((key, str(explicit[key])) for key in explicit.keys() - {*named, "output", "as_json"})
        suffix = f"-{hashlib.sha256(str(others).encode()).hexdigest()[:6]}" if others else ""
        path /= re.sub(r"[^\w.-]", "_", name) + suffix + ".json"
    if path.exists():
        read_record(path, "profile", PROFILE_VERSION)  # raises unless the file to be replaced is a profile
    check_writable(path.parent)
    install_interrupt_handlers()
    result = profile_variants(context, flags, flags.variants, flags.trace, lambda text: print(text, file=sys.stderr))
    result = {"command": shlex.join(["ds-lowrank", *sys.argv[1:]]), **result}
    write_record(path, "profile", PROFILE_VERSION, result)
    if flags.as_json:
        print_json(console, result)
    else:
        print_profile(console, result)
        console.print(f"Saved as {path}", soft_wrap=True)

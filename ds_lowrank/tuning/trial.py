"""Runs one trial under the launcher, with its own processes, port and timeout."""

import json
import signal
from pathlib import Path
from typing import Any

from ds_lowrank.config.resolve import ResolvedConfig
from ds_lowrank.distributed.launcher import LocalLauncher
from ds_lowrank.errors import is_out_of_memory
from ds_lowrank.planning.candidates import to_ds_config
from ds_lowrank.planning.variants import AS_CONFIGURED
from ds_lowrank.settings import TrialArguments
from ds_lowrank.storage import write_text

JOB_FILE, RESULT_FILE, STDERR_FILE = "job.json", "result.json", "stderr.log"
GRADIENTS = "gradients"
MEASURED, OUT_OF_MEMORY, CRASHED, TIMED_OUT = "measured", "out of memory", "crashed", "timed out"
WORKER = "ds_lowrank.tuning.trial_worker"
_KILLED = 256 - signal.SIGKILL  # the launcher's exit code after the OOM killer has killed a rank


def is_progress_message(message: str) -> bool:
    """Compilation progress is logged as a warning so that it is visible by default, but it is not a fallback."""
    return message.startswith(("Compiling", "Compiled"))


def run_trial(
    resolved_config: ResolvedConfig,
    flags: TrialArguments,
    directory: Path,
    variant: str = AS_CONFIGURED,
    **extra_fields: Any,
) -> dict[str, Any]:
    """Run `variant` in `directory`. Return its "status", with its metrics or else the last "error" line."""
    spec: dict[str, Any] = {"variant": variant, "ds_config": to_ds_config(resolved_config), "betas": flags.betas}
    spec |= {"model": resolved_config.model.to_diff_dict(), "steps": flags.timed_steps, **extra_fields}
    write_text(directory / JOB_FILE, json.dumps(spec, indent=1))
    (directory / RESULT_FILE).unlink(missing_ok=True)
    world_size, device = resolved_config.zero_config.world_size, resolved_config.zero_config.device
    with (
        (directory / "stdout.log").open("wb") as stdout,
        (directory / STDERR_FILE).open("wb") as stderr,
        LocalLauncher(WORKER, [str(directory)], world_size, device, stdout=stdout, stderr=stderr) as launcher,
    ):
        exit_code = launcher.wait(flags.trial_seconds)
    if (directory / RESULT_FILE).exists():
        return {"status": MEASURED, **json.loads((directory / RESULT_FILE).read_bytes())}
    if exit_code is None:
        return {"status": TIMED_OUT, "error": f"over {flags.trial_seconds} s"}
    text = (directory / STDERR_FILE).read_text(errors="replace")
    lines = text.strip().splitlines() or [f"exit code {exit_code}"]
    cause = next((line for line in reversed(lines) if "Error" in line), lines[-1])
    status = OUT_OF_MEMORY if exit_code == _KILLED or is_out_of_memory(text) else CRASHED
    return {"status": status, "error": cause[:300]}

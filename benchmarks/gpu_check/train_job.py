"""`train` under the launcher, killed after a save and resumed, beside the same run with --no-cuda-graphs."""

import json
import re
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.protocol import FAILED, PASSED, Client, find_error_line, format_flags, run_job
from ds_lowrank.checkpoint.format import get_checkpoint_step, list_checkpoints
from ds_lowrank.distributed.launcher import LocalLauncher
from ds_lowrank.tuning.trial import is_progress_message

# Of the mean loss. Two runs in bf16 drift apart even on the same path, since a GPU's attention backward is not
# deterministic.
_MAX_MEAN_DIFFERENCE = 0.03
_FIRST_STEP_COUNT = 10  # before that drift is amplified
_REPEATED_STEP_COUNT = 5  # between the checkpoint and the kill, at least
_POLL_SECONDS = 0.01
_STDERR_FILE = "stderr.log"


def read_metrics(run_directory: Path) -> list[dict[str, Any]]:
    """Without a last line that the kill has truncated."""
    return [json.loads(line) for line in (run_directory / "metrics.jsonl").read_text().split("\n")[:-1]]


def launch_training(run_directory: Path, settings: dict[str, Any], device: str) -> LocalLauncher:
    arguments = format_flags(settings | {"output": run_directory, "print_every": 50})
    with (run_directory.parent / _STDERR_FILE).open("ab") as stderr:
        return LocalLauncher("ds_lowrank", ["train", *arguments], 1, device, stderr=stderr)


def read_warnings(stderr_path: Path) -> list[str]:
    messages = re.findall(r"^ds-lowrank: (.*)", stderr_path.read_text(errors="replace"), re.MULTILINE)
    return [message for message in dict.fromkeys(messages) if not is_progress_message(message)]


def describe_exit(run_directory: Path, exit_code: int) -> str:
    cause = find_error_line((run_directory.parent / _STDERR_FILE).read_text(errors="replace"))
    return f"The {run_directory.name} run exited early, with code {exit_code}: {cause}"


def wait_for_success(launcher: LocalLauncher, run_directory: Path) -> None:
    if exit_code := launcher.wait():
        raise RuntimeError(describe_exit(run_directory, exit_code))


def train_until_checkpoint(run_directory: Path, settings: dict[str, Any], device: str) -> int:
    """Returns the step of the last checkpoint. Leaving a `LocalLauncher` sends SIGKILL to the launcher and its rank."""
    with launch_training(run_directory, settings, device) as launcher:
        kill_step = settings["save_every"] + _REPEATED_STEP_COUNT
        while not (list_checkpoints(run_directory / "checkpoints") and len(read_metrics(run_directory)) >= kill_step):
            if (exit_code := launcher.wait(_POLL_SECONDS)) is not None:
                raise RuntimeError(describe_exit(run_directory, exit_code))
    return get_checkpoint_step(list_checkpoints(run_directory / "checkpoints")[0])


def get_loss_differences(actual: list[dict[str, Any]], expected: list[dict[str, Any]]) -> list[float]:
    """For the steps that both runs have. A non-finite loss is stored as None."""
    pairs = [(first["loss"], second["loss"]) for first, second in zip(actual, expected, strict=False)]
    return [float("inf") if None in pair else abs(pair[0] - pair[1]) for pair in pairs]


def compare_runs(client: Client, device: str, settings: dict[str, Any]) -> None:
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        stderr_path = Path(scratch, _STDERR_FILE)
        stack.callback(lambda: print(stderr_path.read_text(errors="replace")))
        graph_directory, eager_directory = Path(scratch, "graphs"), Path(scratch, "eager")
        with launch_training(eager_directory, settings | {"cuda_graphs": False}, device) as eager_launcher:
            checkpoint_step = train_until_checkpoint(graph_directory, settings, device)
            killed = read_metrics(graph_directory)
            with launch_training(graph_directory, {}, device) as resumed_launcher:
                wait_for_success(resumed_launcher, graph_directory)
            wait_for_success(eager_launcher, eager_directory)
        resumed, eager = read_metrics(graph_directory), read_metrics(eager_directory)
        warnings = read_warnings(stderr_path)

    differences = get_loss_differences(resumed, eager)
    skipped_steps = sum(record["skipped"] for record in resumed + eager)
    captures = [records[-1].get("graph_captures") or 0 for records in (killed, resumed, eager)]
    step_numbers = list(range(1, settings["steps"] + 1))
    mean_loss = statistics.fmean(record["loss"] or 0 for record in eager)
    conditions = {
        "the run finished before the kill": checkpoint_step < settings["steps"],
        "metrics.jsonl lacks or repeats a step": all(
            [record["step"] for record in records] == step_numbers for records in (resumed, eager)
        ),
        "steps were skipped": not skipped_steps,
        "no graph was captured": all(captures[:2]),
        "--no-cuda-graphs captured a graph": not captures[2],
        "the loss did not decrease": (resumed[-1]["loss"] or float("inf")) < resumed[0]["loss"],
        f"the mean loss difference exceeds {_MAX_MEAN_DIFFERENCE:.0%}": statistics.fmean(differences)
        <= _MAX_MEAN_DIFFERENCE * mean_loss,
    }
    errors = [message for message, holds in conditions.items() if not holds]
    client.send_result(
        ({"status": FAILED, "error": "; ".join(errors)} if errors else {"status": PASSED})
        | {
            "warnings": warnings,
            "killed_at_step": len(killed),
            "resumed_from_step": checkpoint_step,
            "skipped_steps": skipped_steps,
            "captures_before_kill": captures[0],
            "captures_at_end": captures[1],
            "first_steps_loss_difference": max(differences[:_FIRST_STEP_COUNT]),
            "largest_loss_difference": max(differences),
            "final_loss_difference": differences[-1],
            "repeated_steps_loss_difference": max(get_loss_differences(resumed, killed)),
            "losses": [record["loss"] for record in resumed],
            "eager_losses": [record["loss"] for record in eager],
        }
    )


if __name__ == "__main__":
    run_job(compare_runs)

"""The command line of `./run.sh gpu-check`. This process does not import torch, so the jobs start at once."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from getpass import getuser
from pathlib import Path

import psutil

from benchmarks import gpu_check
from benchmarks.gpu_check.catalog import PARTS, select_jobs
from benchmarks.gpu_check.protocol import GIB, PASSED, SKIPPED
from benchmarks.gpu_check.results import LOG_FILE, PROFILES_FILE, RESULTS_FILE, SUMMARY_FILE, ResultStore
from benchmarks.gpu_check.scheduler import Limits, Scheduler
from benchmarks.gpu_check.summary import format_summary
from ds_lowrank.cli.host_memory import configure_malloc
from ds_lowrank.distributed.free_memory import get_free_host_bytes

_REPOSITORY = Path(__file__).parents[2]
_SLOTS_PER_CORE = 1.5  # some jobs are always blocked in a request
_SLOT_HOST_BYTES = 4 * GIB
_SLOT_GPU_BYTES = 3 * GIB  # so that idle CUDA contexts hold at most a third of the GPU memory
_REHEARSAL_GPU_BYTES = 80 * GIB
_JOB_TIMEOUT_FRACTION, _EXCLUSIVE_TIMEOUT_FRACTION = 0.75, 0.2  # of --timeout


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="./run.sh gpu-check", description=gpu_check.__doc__)
    parser.add_argument(
        "--parts",
        nargs="+",
        default=PARTS,
        metavar="NAME",
        help=f"parts ({', '.join(PARTS)}), profiles such as crnet-1b-8x256, or jobs such as crnet-1b-8x256/lowrank",
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=Path(time.strftime("runs/gpu-check-%Y%m%d-%H%M%S")),
        help=f"the directory for {RESULTS_FILE}, {LOG_FILE}, {PROFILES_FILE} and {SUMMARY_FILE}",
    )
    parser.add_argument("--timeout", type=float, default=460, help="seconds until all jobs are killed; default: 460")
    parser.add_argument("--data", nargs="+", default=[], help="the text for `train`; default: the built-in text")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses on tiny models")
    return parser


def query_free_gpu_bytes() -> int:
    """Of the first visible GPU, which all jobs use."""
    index = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    command = ["nvidia-smi", f"--id={index}", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    return int(subprocess.run(command, check=True, capture_output=True, text=True).stdout) << 20


def configure_job_environment(device: str, scratch_directory: Path) -> None:
    configure_malloc()  # as `ds-lowrank profile` does for its trials
    os.environ.update(
        DS_ACCELERATOR=device,
        PYTHONPATH=os.pathsep.join(filter(None, [str(_REPOSITORY), os.environ.get("PYTHONPATH")])),
        PYTHONUNBUFFERED="1",
        CUDA_DEVICE_ORDER=os.environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID"),  # nvidia-smi's order
        # The jobs fill the cores already. A pool of compiler processes in each would only exhaust the host memory.
        TORCHINDUCTOR_COMPILE_THREADS="1",
        OMP_NUM_THREADS="1",
    )
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    # The compile caches stay where they are, and a killed job's temporary files are removed with the scratch directory.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(Path(tempfile.gettempdir(), f"torchinductor_{getuser()}")))
    os.environ["TMPDIR"] = str(scratch_directory)


def main() -> int:
    parser = create_parser()
    arguments = parser.parse_args()
    if (arguments.output / RESULTS_FILE).exists():
        parser.error(f"--output {arguments.output} holds the results of another check")
    try:
        gpu_bytes = query_free_gpu_bytes() if arguments.device == "cuda" else _REHEARSAL_GPU_BYTES
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        parser.error(f"nvidia-smi found no usable GPU ({error}). --device cpu rehearses the check without one")
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count()
    slot_counts = (
        int(_SLOTS_PER_CORE * core_count),
        get_free_host_bytes() // _SLOT_HOST_BYTES,
        gpu_bytes // _SLOT_GPU_BYTES,
    )
    timeout = arguments.timeout
    limits = Limits(
        gpu_bytes, min(slot_counts), timeout, _JOB_TIMEOUT_FRACTION * timeout, _EXCLUSIVE_TIMEOUT_FRACTION * timeout
    )
    try:
        jobs = select_jobs(arguments.parts, arguments.device, arguments.data, limits.slot_count)
        arguments.output.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))

    for number in (signal.SIGTERM, signal.SIGHUP):  # or suspended jobs would outlive this process
        signal.signal(number, signal.default_int_handler)
    print(f"{len(jobs)} jobs, {limits.slot_count} processes at once, in {gpu_bytes / GIB:.1f} GiB", flush=True)
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as scratch:
        configure_job_environment(arguments.device, Path(scratch))
        store = ResultStore(arguments.output, Path(scratch), [job.name for job in jobs])
        with suppress(KeyboardInterrupt):
            Scheduler(jobs, limits, Path(scratch), store.add_result, store.add_log).run_jobs()
    summary = format_summary(store.results)
    (arguments.output / SUMMARY_FILE).write_text(summary + "\n", encoding="utf-8")
    print(f"\n{summary}\nSaved in {arguments.output}")
    return int(any(result["status"] not in (PASSED, SKIPPED) for result in store.results))


if __name__ == "__main__":
    sys.exit(main())

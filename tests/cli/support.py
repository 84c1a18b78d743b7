import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import patch

import psutil

from ds_lowrank.cli import main
from ds_lowrank.distributed import process_group

BIN = Path(sys.executable).parent
SMALL_RUN = ["--set", "hidden_size=32", "intermediate_size=48", "num_hidden_layers=3", "rank=8", "beta_init=0.1"]
SMALL_RUN += ["--seq-len", "16", "--global-batch", "4", "--eval-tokens", "200"]


def run_command(*argv, timeout=300, **options):
    return subprocess.run(
        [str(argument) for argument in argv], capture_output=True, text=True, timeout=timeout, **options
    )


def run_main_in_rank(argv, directory="."):
    """Call `main` in `directory`, and keep the process group for the next test."""
    with contextlib.chdir(directory), patch.object(process_group, "destroy_distributed"):
        return main(argv)


def read_step_records(run):
    path = run / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        time.sleep(0.02)


def find_processes(path):
    processes = psutil.process_iter(["cmdline", "status"])
    return [
        p
        for p in processes
        if p.info["status"] != "zombie" and any(str(path) in argument for argument in p.info["cmdline"] or ())
    ]

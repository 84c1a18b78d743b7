"""What the jobs share: their entry point, and their connection to the scheduler."""

import faulthandler
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from ds_lowrank.errors import is_out_of_memory

DESCRIPTOR_VARIABLE = "GPU_CHECK_DESCRIPTOR"
PASSED, FAILED, TIMED_OUT, SKIPPED = "passed", "failed", "timed out", "skipped"
OUT_OF_MEMORY_EXIT_CODE = os.EX_TEMPFAIL  # the scheduler retries the job once, with larger reservations
GIB = 1 << 30


class Request(NamedTuple):
    gpu_bytes: int  # replaces the job's current reservation
    exclusive: bool = False


class Client:
    def __init__(self) -> None:
        self._connection = Connection(int(os.environ.pop(DESCRIPTOR_VARIABLE)))

    def reserve_memory(self, gpu_bytes: int, exclusive: bool = False) -> None:
        """Blocks until the job may hold `gpu_bytes` in total."""
        self._connection.send(Request(gpu_bytes, exclusive))
        self._connection.recv()

    @contextmanager
    def run_exclusively(self, gpu_bytes: int) -> Iterator[None]:
        """Every other job is suspended during this block."""
        self.reserve_memory(gpu_bytes, exclusive=True)
        yield
        self.reserve_memory(gpu_bytes)

    def send_result(self, result: dict[str, Any]) -> None:
        """`result` has a "status", and a "name" if that is not the job's."""
        self._connection.send(result)


def run_job(function: Callable[..., None]) -> None:
    """Calls `function(client, **options)`, where the options are the JSON object on the command line."""
    faulthandler.enable()
    exit_code = 0
    try:
        function(Client(), **json.loads(sys.argv[1]))
    except Exception as error:
        traceback.print_exc()
        exit_code = OUT_OF_MEMORY_EXIT_CODE if is_out_of_memory(repr(error)) else 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(exit_code)  # finalizing the interpreter would hold the GPU memory for seconds longer


def format_flags(settings: dict[str, Any]) -> list[str]:
    """The arguments that give these settings to `ds-lowrank`."""
    arguments = []
    for name, value in settings.items():
        arguments.append(f"--{'no-' if value is False else ''}{name.replace('_', '-')}")
        if not isinstance(value, bool):
            arguments += map(str, value if isinstance(value, list) else [value])
    return arguments


def find_error_line(output: str) -> str:
    """The last line that names an exception or an error of ds-lowrank, or else the last line."""
    lines = output.strip().splitlines() or [""]
    return next((line for line in reversed(lines) if "Error" in line or "error:" in line), lines[-1])[:300]

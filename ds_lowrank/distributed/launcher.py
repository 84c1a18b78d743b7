"""Runs a module under DeepSpeed's launcher on this machine, and cleans up its processes."""

import os
import signal
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil

from ds_lowrank.distributed.signals import get_stop_signals, is_alive
from ds_lowrank.errors import UserError
from ds_lowrank.integrations.deepspeed.startup import build_node_launcher_command

_POLL_SECONDS = 0.1
_EXIT_TIMEOUT_SECONDS = 30


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _select_devices(world_size: int, device: str) -> list[str]:
    """Return the entries of CUDA_VISIBLE_DEVICES for the ranks, one for each rank."""
    if device == "cpu":
        return ["-1"] * world_size
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    devices = visible.split(",") if visible else [str(index) for index in range(world_size)]
    if len(devices) < world_size:
        raise UserError(f"{world_size} ranks need {world_size} GPUs, and CUDA_VISIBLE_DEVICES lists {len(devices)}.")
    return devices[:world_size]


def _has_live_threads(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return is_alive(process) or process.num_threads() > 1
    return False


class LocalLauncher:
    """Runs `python -m module arguments` on `world_size` ranks. Exiting the context kills any remaining process.

    `device` is "cpu" or "cuda". `options` are passed to `Popen`.
    """

    def __init__(self, module: str, arguments: Sequence[str], world_size: int, device: str, **options: Any) -> None:
        self.port = find_free_port()
        devices = _select_devices(world_size, device)
        command = [*build_node_launcher_command(devices, self.port), "--module", module, *arguments]
        environment = {**options.pop("env", os.environ), "DS_ACCELERATOR": device}
        self._process = psutil.Popen(command, env=environment, start_new_session=True, **options)

    def __enter__(self) -> "LocalLauncher":
        return self

    def __exit__(self, *_error: object) -> None:
        ranks = self.get_ranks()
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        # A killed rank holds its memory and its run's lock until its last thread exits.
        deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
        while any(map(_has_live_threads, ranks)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def get_ranks(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            return self._process.children()
        return []

    def request_stop(self, *_signal: object) -> None:
        """Send SIGTERM directly to all ranks, because the launcher would stop them one at a time."""
        for process in self.get_ranks() or [self._process]:
            with suppress(psutil.Error):
                process.terminate()

    def wait(self, timeout: float | None = None) -> int | None:
        """Return the launcher's exit code, or None if it is still running after `timeout` seconds."""
        deadline = time.monotonic() + (timeout or float("inf"))
        while is_alive(self._process):
            if time.monotonic() > deadline:
                return None
            time.sleep(_POLL_SECONDS)
        return int(self._process.wait())


def launch_subcommand(arguments: Sequence[str], world_size: int, device: str) -> int:
    """Run `ds-lowrank arguments` on `world_size` ranks, forward stop signals to them, and return the exit code."""
    with LocalLauncher("ds_lowrank", arguments, world_size, device) as launcher:
        for signal_number in get_stop_signals():
            signal.signal(signal_number, launcher.request_stop)
        return launcher.wait() or 0

"""Detects a request to save and stop: a stop signal, or the exit of the launcher."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ds_lowrank.integrations.deepspeed.startup import NODE_LAUNCHER

# A closed terminal sends HUP. Schedulers warn of their time limits with USR1, USR2 or XCPU.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
_TOP_LAUNCHERS = ("deepspeed", "ds", "deepspeed.launcher.runner")
_TORCH_LAUNCHERS = ("torchrun", "torch.distributed.run")
_resume_pipes: list[int] = []  # a launcher stays suspended while one of these descriptors is open


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def get_stop_signals() -> list[signal.Signals]:
    """Return STOP_SIGNALS, without SIGHUP if it is ignored, as under nohup."""
    return [signum for signum in STOP_SIGNALS if signum != signal.SIGHUP or signal.getsignal(signum) != signal.SIG_IGN]


def _is_program(process: psutil.Process, programs: tuple[str, ...]) -> bool:
    return any(Path(argument).name in programs for argument in process.cmdline()[:4])


def _find_launchers() -> tuple[list[psutil.Process], list[psutil.Process]]:
    """Return this rank's ancestor launchers, nearest first, and the ranks of this node."""
    with suppress(psutil.Error):
        parent = psutil.Process().parent()
        if parent and _is_program(parent, (NODE_LAUNCHER, *_TORCH_LAUNCHERS)):
            # The `deepspeed` command exits on a signal without forwarding it, and would leave its ranks running.
            grandparent = parent.parent()
            launchers = [parent, grandparent] if grandparent and _is_program(grandparent, _TOP_LAUNCHERS) else [parent]
            return launchers, parent.children()
    return [], []


def _suspend_launcher(launcher: psutil.Process) -> None:
    """Suspend `launcher`, which would kill its ranks 30 seconds after a signal, too soon to save a large checkpoint.

    A shell resumes the launcher when its input pipe closes: in `resume_launcher`, or when this process exits.
    """
    launcher.suspend()
    try:
        read_end, write_end = os.pipe()
        _resume_pipes.append(write_end)
        script = f"trap '' INT TERM HUP; read line; kill -CONT {launcher.pid} 2>/dev/null"
        actions = [(os.POSIX_SPAWN_DUP2, read_end, 0)]
        os.posix_spawn("/bin/sh", ["sh", "-c", script], {}, file_actions=actions, setpgroup=0)
        os.close(read_end)
    except OSError:
        launcher.resume()


def resume_launcher() -> None:
    while _resume_pipes:
        os.close(_resume_pipes.pop())


class StopRequest:
    """A context in which stop signals only set a flag. The first signal calls `on_request`.

    The object is true once a signal has arrived or a launcher has exited.
    """

    def __init__(self, on_request: Callable[[], None] = lambda: None) -> None:
        self._is_signaled, self._on_request = False, on_request
        self._launchers, self._local_ranks = _find_launchers()

    def __enter__(self) -> "StopRequest":
        self._handlers = {signum: signal.signal(signum, self._handle_signal) for signum in get_stop_signals()}
        return self

    def __exit__(self, *_error: object) -> None:
        for signum, handler in self._handlers.items():
            signal.signal(signum, handler)

    def _handle_signal(self, *_signal: Any) -> None:
        if self._is_signaled:  # launchers repeat the signal, and a repetition must not interrupt the save
            return
        self._is_signaled = True
        self._on_request()
        # If a rank has exited, no checkpoint can be saved, so the launcher may kill the others.
        if self._launchers and all(map(is_alive, self._local_ranks)):
            with suppress(psutil.Error):
                _suspend_launcher(self._launchers[0])

    def __bool__(self) -> bool:
        return self._is_signaled or not all(map(is_alive, self._launchers))


def install_interrupt_handlers() -> None:
    """Make SIGTERM and SIGHUP raise KeyboardInterrupt, so that context managers terminate the child processes."""
    for signum in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signum) != signal.SIG_IGN:
            signal.signal(signum, signal.default_int_handler)

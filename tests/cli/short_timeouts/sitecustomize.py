"""Loaded by every process of a job: shortens the launchers' kill timeout to 1 second, and can delay a save."""

import os
import time

import psutil

_fsync, _wait_procs = os.fsync, psutil.wait_procs


def _call_fsync_slowly(descriptor):
    if os.path.realpath(f"/proc/self/fd/{descriptor}").endswith(".safetensors"):
        time.sleep(float(os.environ.pop("SECONDS_TO_SAVE", "0")))
    _fsync(descriptor)


os.fsync = _call_fsync_slowly
psutil.wait_procs = lambda processes, timeout: _wait_procs(processes, 1)

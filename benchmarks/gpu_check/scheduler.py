"""Runs jobs as subprocesses, within limits on process count, GPU memory and time."""

import os
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any

import psutil

from benchmarks.gpu_check.protocol import (
    DESCRIPTOR_VARIABLE,
    FAILED,
    GIB,
    OUT_OF_MEMORY_EXIT_CODE,
    SKIPPED,
    TIMED_OUT,
    Request,
    find_error_line,
)
from ds_lowrank.distributed.signals import is_alive

_POLL_SECONDS = 0.2
_DRAIN_SECONDS = 0.2  # for the kernels that the suspended jobs have queued
_KILL_SECONDS = 10  # until killed processes have released their GPU memory
_MAX_RETRY_FRACTION = 0.75  # of the GPU memory; the remainder is for the other jobs' CUDA contexts


@dataclass(frozen=True)
class Job:
    name: str
    command: Sequence[str]
    gpu_bytes: int = 0  # reserved from its start
    slot_count: int = 1  # how many processes it runs concurrently
    is_retry: bool = False


@dataclass(frozen=True)
class Limits:
    gpu_bytes: int
    slot_count: int
    total_seconds: float
    job_seconds: float  # not counting the time that the job is suspended or blocked in a request
    exclusive_seconds: float


class _Process:
    """A started job, with all its descendants."""

    def __init__(self, job: Job, log_path: Path) -> None:
        self.job, self.log_path, self.gpu_bytes = job, log_path, job.gpu_bytes
        self.request: Request | None = None
        self.running_seconds = self.exclusive_seconds = 0.0
        self.has_result = False
        self.connection, child_connection = Pipe()
        with child_connection, log_path.open("wb") as log:
            self.root = psutil.Popen(
                job.command,
                env=os.environ | {DESCRIPTOR_VARIABLE: str(child_connection.fileno())},
                pass_fds=[child_connection.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._tree: set[psutil.Process] = {self.root}

    def update_tree(self) -> bool:
        """Whether there are new descendants. They are tracked because a launcher has its own process group."""
        count = len(self._tree)
        with suppress(psutil.Error):
            self._tree.update(self.root.children(recursive=True))
        return len(self._tree) > count

    def _call_on_tree(self, method: Callable[[psutil.Process], None]) -> None:
        for process in self._tree:
            with suppress(psutil.Error):
                method(process)

    def suspend(self) -> None:
        self._call_on_tree(psutil.Process.suspend)
        while self.update_tree():
            self._call_on_tree(psutil.Process.suspend)

    def resume(self) -> None:
        self._call_on_tree(psutil.Process.resume)

    def kill(self) -> None:
        self.suspend()  # so that it starts no further process
        self._call_on_tree(psutil.Process.kill)
        self.connection.close()

    def wait_for_exit(self) -> None:
        deadline = time.monotonic() + _KILL_SECONDS
        while any(map(is_alive, self._tree)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 10)
        self.root.poll()


class Scheduler:
    """`jobs` are in order of priority. `on_result` gets at least one result for each, and `on_log` its output."""

    def __init__(
        self,
        jobs: Sequence[Job],
        limits: Limits,
        log_directory: Path,
        on_result: Callable[[dict[str, Any]], None],
        on_log: Callable[[str, str], None],
    ) -> None:
        self._queue, self._limits, self._log_directory = list(jobs), limits, log_directory
        self._on_result, self._on_log = on_result, on_log
        self._processes: list[_Process] = []
        self._exclusive: _Process | None = None
        self._start_time = time.monotonic()

    def run_jobs(self) -> None:
        reason = "interrupted"
        try:
            while (self._queue or self._processes) and self._get_elapsed_seconds() < self._limits.total_seconds:
                self._grant_requests()
                if not self._exclusive:
                    self._start_jobs()
                    self._break_deadlock()
                self._poll_processes()
            reason = f"the timeout of {self._limits.total_seconds:.0f} s expired"
        finally:
            for process in self._processes:
                process.kill()
            for process in list(self._processes):
                self._end_process(process, TIMED_OUT, reason)
            for job in self._queue:
                self._report_result(job, {"status": TIMED_OUT, "error": f"not started: {reason}"})

    def _get_elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    def _get_free_bytes(self) -> int:
        return self._limits.gpu_bytes - sum(process.gpu_bytes for process in self._processes)

    def _report_result(self, job: Job, result: dict[str, Any]) -> None:
        self._on_result({"name": job.name, **result, "end_seconds": round(self._get_elapsed_seconds(), 1)})

    def _describe_shortage(self, gpu_bytes: int) -> str:
        return f"needs {gpu_bytes / GIB:.1f} GiB of GPU memory, and {self._limits.gpu_bytes / GIB:.1f} GiB are free"

    def _start_jobs(self) -> None:
        for job in list(self._queue):
            slot_count = job.slot_count + sum(process.job.slot_count for process in self._processes)
            has_slots = slot_count <= self._limits.slot_count or not self._processes
            if job.gpu_bytes > self._limits.gpu_bytes:
                self._queue.remove(job)
                self._report_result(job, {"status": SKIPPED, "error": self._describe_shortage(job.gpu_bytes)})
            elif has_slots and job.gpu_bytes <= self._get_free_bytes():
                self._queue.remove(job)
                self._processes.append(_Process(job, self._log_directory / f"{job.name.replace('/', '-')}.log"))

    def _grant_requests(self) -> None:
        for process in list(self._processes):
            if self._exclusive or not process.request:
                continue
            gpu_bytes = process.request.gpu_bytes
            if process.job.is_retry:
                gpu_bytes = max(gpu_bytes, min(2 * gpu_bytes, int(_MAX_RETRY_FRACTION * self._limits.gpu_bytes)))
            if gpu_bytes > self._limits.gpu_bytes:
                self._end_process(process, SKIPPED, self._describe_shortage(gpu_bytes))
            elif gpu_bytes - process.gpu_bytes <= self._get_free_bytes():
                if process.request.exclusive:
                    self._begin_exclusive(process)
                process.gpu_bytes, process.request = gpu_bytes, None
                with suppress(OSError):  # it has exited, which the next poll reports
                    process.connection.send(None)

    def _break_deadlock(self) -> None:
        """If each job waits for memory that the others hold, the one that started last is skipped."""
        self._grant_requests()  # a skipped job may have released enough
        if self._processes and all(process.request for process in self._processes):
            last = self._processes[-1]
            assert last.request
            self._end_process(last, SKIPPED, f"{self._describe_shortage(last.request.gpu_bytes)} for all jobs")

    def _begin_exclusive(self, owner: _Process) -> None:
        self._exclusive = owner
        for process in self._processes:
            if process is not owner:
                process.suspend()
        time.sleep(_DRAIN_SECONDS)

    def _end_exclusive(self, owner: _Process) -> None:
        if self._exclusive is owner:
            self._exclusive = None
            for process in self._processes:
                process.resume()

    def _poll_processes(self) -> None:
        active = [self._exclusive] if self._exclusive else list(self._processes)
        start_time = time.monotonic()
        wait([process.connection for process in active if not process.connection.closed], _POLL_SECONDS)
        if not self._exclusive:
            for process in active:
                process.update_tree()
        seconds = time.monotonic() - start_time
        for process in active:
            process.running_seconds += 0 if process.request else seconds
            process.exclusive_seconds += seconds if process is self._exclusive else 0
            exit_code = process.root.poll()  # before receiving, so that no last message is lost
            self._receive_messages(process)
            if exit_code == OUT_OF_MEMORY_EXIT_CODE and not (process.job.is_retry or process.has_result):
                self._queue.insert(0, replace(process.job, is_retry=True))
                self._remove_process(process)
            elif exit_code == 0 and process.has_result:
                self._remove_process(process)
            elif exit_code is not None:
                self._end_process(process, FAILED, f"exit code {exit_code}")
            elif process.exclusive_seconds > self._limits.exclusive_seconds:
                self._end_process(process, TIMED_OUT, f"its timing took over {self._limits.exclusive_seconds:.0f} s")
            elif process.running_seconds > self._limits.job_seconds:
                self._end_process(process, TIMED_OUT, f"it ran for over {self._limits.job_seconds:.0f} s")

    def _receive_messages(self, process: _Process) -> None:
        while not process.connection.closed and process.connection.poll():
            try:
                message = process.connection.recv()
            except (EOFError, OSError):
                process.connection.close()
                return
            if isinstance(message, Request):
                process.request = message
                self._end_exclusive(process)
            else:
                process.has_result = True
                durations = {"running_seconds": process.running_seconds, "exclusive_seconds": process.exclusive_seconds}
                self._report_result(process.job, message | {key: round(value, 1) for key, value in durations.items()})

    def _remove_process(self, process: _Process) -> str:
        """Returns its output."""
        process.kill()
        process.wait_for_exit()
        self._processes.remove(process)
        self._end_exclusive(process)
        output = process.log_path.read_text(errors="replace")
        self._on_log(process.job.name, output)
        return output

    def _end_process(self, process: _Process, status: str, reason: str) -> None:
        cause = find_error_line(self._remove_process(process))
        if status != SKIPPED and cause:
            reason += f": {cause}"
        self._report_result(process.job, {"status": status, "error": reason})

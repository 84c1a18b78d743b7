"""Terminates a job in which a rank hangs, and reports which rank it is.

A thread in each rank polls the heartbeat count. On a timeout it writes a report to the log directory, and the other
ranks respond with their reports. Reports are files, because files work whichever rank is unresponsive.
"""

import json
import os
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from socket import gethostname
from typing import Any, TypedDict

from torch.distributed import distributed_c10d

from ds_lowrank.distributed import process_group

_MAX_TICK_SECONDS = 5.0
_RESPONSE_TICKS = 4
_SHUTDOWN_TIMEOUT_SECONDS = 60
_MAX_LISTED_RANKS = 8


class HangReport(TypedDict):
    idle_seconds: float
    collectives: int
    stack: list[str]


class Watchdog:
    """A context, entered by all ranks, that terminates the job after `timeout_seconds` without a heartbeat.

    It counts ticks instead of wall-clock time, so suspending the entire job does not cause a timeout.
    """

    def __init__(self, log_directory: Path, timeout_seconds: float) -> None:
        self._log_directory, self._timeout_seconds = log_directory, timeout_seconds
        self._tick_seconds = min(_MAX_TICK_SECONDS, timeout_seconds / 5)
        self._exited = threading.Event()
        self._max_stall_seconds = 0.0
        self._is_suspended = self._is_stopping = self._is_saving = False

    def __enter__(self) -> "Watchdog":
        self._rank = process_group.get_rank()
        self._prefix = f"hang-{process_group.run_on_rank_zero(lambda: uuid.uuid4().hex[:8])}-rank-"
        label = f"rank {self._rank} (process {os.getpid()} on {gethostname()})"
        self._rank_labels = process_group.run_and_all_gather(lambda: label)
        threading.Thread(target=self._poll_heartbeats, name="ds-lowrank-watchdog", daemon=True).start()
        return self

    def __exit__(self, *_error: object) -> None:
        self._exited.set()

    @contextmanager
    def suspend(self) -> Iterator[None]:
        """Disable the timeout for work of unbounded duration, such as tokenizing a corpus."""
        self._is_suspended = True
        try:
            yield
        finally:
            self._is_suspended = False

    def use_shutdown_timeout(self) -> None:
        """Shorten the timeout once a stop has been requested."""
        self._is_stopping = True

    @contextmanager
    def use_full_timeout(self) -> Iterator[None]:
        """Use the full timeout while a checkpoint is saved, even after `use_shutdown_timeout`."""
        self._is_saving = True
        try:
            yield
        finally:
            self._is_saving = False

    def extend_collective_timeouts(self) -> None:
        """Set collective timeouts above the watchdog's, or DeepSpeed's 10 minutes would expire and name no rank."""
        if len(self._rank_labels) > 1:
            for group in _get_all_groups() - {process_group.get_group("main"), process_group.get_group("saving")}:
                distributed_c10d._set_pg_timeout(timedelta(seconds=self._timeout_seconds + 300), group)

    def _get_timeout(self) -> float:
        if self._is_stopping and not self._is_saving:
            return min(self._timeout_seconds, max(_SHUTDOWN_TIMEOUT_SECONDS, 10 * self._max_stall_seconds))
        return self._timeout_seconds

    def _poll_heartbeats(self) -> None:
        last_count, stall_seconds = process_group.get_heartbeat_count(), 0.0
        while not self._exited.wait(self._tick_seconds):
            if process_group.get_heartbeat_count() != last_count or self._is_suspended:
                self._max_stall_seconds = max(self._max_stall_seconds, stall_seconds)
                last_count, stall_seconds = process_group.get_heartbeat_count(), 0.0
            else:
                stall_seconds += self._tick_seconds
            if stall_seconds >= self._get_timeout() or self._list_reports():
                self._terminate_job(stall_seconds)

    def _list_reports(self) -> list[Path]:
        return list(self._log_directory.glob(f"{self._prefix}*.json"))

    def _terminate_job(self, stall_seconds: float) -> None:
        # Exit even if the file system hangs.
        threading.Timer(4 * _RESPONSE_TICKS * _MAX_TICK_SECONDS, os._exit, [1]).start()
        local_report = HangReport(
            idle_seconds=stall_seconds,
            collectives=sum(group._get_sequence_number_for_group() for group in _get_all_groups()),
            stack=traceback.format_stack(sys._current_frames()[threading.main_thread().ident or 0]),
        )
        reports = {self._rank: local_report}
        with suppress(OSError, ValueError):
            self._log_directory.mkdir(parents=True, exist_ok=True)
            (self._log_directory / f"{self._prefix}{self._rank}.json").write_text(json.dumps(local_report, indent=1))
            time.sleep(_RESPONSE_TICKS * self._tick_seconds if len(self._rank_labels) > 1 else 0)
            for path in self._list_reports():
                reports[int(path.stem.removeprefix(self._prefix))] = json.loads(path.read_bytes())
        if self._rank == min(reports):
            with suppress(OSError):
                os.write(2, f"ds-lowrank: error: {self._format_error(reports)}\n".encode(errors="replace"))
        else:  # exiting now would make the launcher kill the rank that prints the error
            time.sleep(_RESPONSE_TICKS * self._tick_seconds)
        os._exit(1)

    def _format_error(self, reports: dict[int, HangReport]) -> str:
        labels = [self._rank_labels[rank] for rank in find_hung_ranks(reports, len(self._rank_labels))]
        if len(labels) > _MAX_LISTED_RANKS:
            labels[_MAX_LISTED_RANKS:] = [f"{len(labels) - _MAX_LISTED_RANKS} more"]
        return (
            f"No progress for {max(report['idle_seconds'] for report in reports.values()):.0f} s, because of "
            f"{', '.join(labels)}. {self._log_directory / self._prefix}*.json contain the stack traces. "
            "The same command resumes from the last checkpoint; increase --hang-seconds if the job is only slow."
        )


def find_hung_ranks(reports: dict[int, HangReport], world_size: int) -> list[int]:
    """Return the ranks without a report, or else the longest stalled of those that entered the fewest collectives."""
    if unresponsive := [rank for rank in range(world_size) if rank not in reports]:
        return unresponsive
    min_collectives = min(report["collectives"] for report in reports.values())
    lagging = {rank: report for rank, report in reports.items() if report["collectives"] == min_collectives}
    max_seconds = max(report["idle_seconds"] for report in lagging.values())
    return sorted(rank for rank, report in lagging.items() if report["idle_seconds"] >= max_seconds / 2)


def _get_all_groups() -> set[Any]:
    return set(distributed_c10d._world.pg_map)

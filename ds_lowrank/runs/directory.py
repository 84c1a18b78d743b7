"""A run's directory: its lock, its record, its metrics, and the checkpoint from which it resumes."""

import fnmatch
import itertools
import json
import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from ds_lowrank.checkpoint.format import find_latest_valid_checkpoint, get_checkpoint_step, list_checkpoints
from ds_lowrank.distributed import process_group
from ds_lowrank.errors import UserError
from ds_lowrank.runs.divergence import DivergenceMonitor
from ds_lowrank.runs.record import METRICS_FILE, RUN_FILE, RUN_VERSION, RunRecord, find_changes, read_metrics, read_run
from ds_lowrank.storage import check_writable, write_record

_STARTUP_FILES = ("run.lock", "logs", f".{RUN_FILE}.partial")
# A resume that changes one of these in an unstable run rolls back to the last healthy checkpoint.
_STABILITY_SETTINGS = (
    *("ds_config.optimizer.*", "ds_config.gradient_clipping", "ds_config.train_batch_size", "ds_config.fp16.*"),
    *("ds_config.scheduler.*lr", "ds_config.scheduler.*warmup*", "ds_config.scheduler.type", "settings.schedule"),
    *("precision", "warmup_steps", "lr_factor", "recompute"),
)


class ResumePoint(NamedTuple):
    """The state from which a run starts. With `is_rollback`, later checkpoints are discarded as diverged."""

    checkpoint: Path | None = None
    divergence_monitor: DivergenceMonitor | None = None  # as it was at that step
    is_rollback: bool = False

    @property
    def step(self) -> int:
        return get_checkpoint_step(self.checkpoint) if self.checkpoint else 0


class RunDirectory:
    """The files of the run at `path`. Only rank 0 reads and writes through this class."""

    def __init__(self, path: Path) -> None:
        self.path, self.checkpoints, self.logs = path, path / "checkpoints", path / "logs"
        self.tokenizer, self.fitted = path / "tokenizer", path / ".fitted.partial"
        self._lock, self._metrics = FileLock(path / "run.lock", timeout=0), path / METRICS_FILE

    def read_previous_record(self) -> RunRecord | None:
        """Return the stored record, or None for a new run. Raise UserError if the directory holds other files."""
        if (self.path / RUN_FILE).exists():
            return read_run(self.path)
        is_unused = self.path.is_dir() and all(child.name in _STARTUP_FILES for child in self.path.iterdir())
        if self.path.exists() and not is_unused:
            raise UserError(f"{self.path} exists and is not a run. Choose a new or empty directory for --output.")
        return None

    def acquire_lock(self) -> None:
        check_writable(self.path)
        try:
            self._lock.acquire()
        except Timeout:
            raise UserError(f"Another run is using {self.path}. Stop it, or choose another --output.") from None

    def release_lock(self) -> None:
        self._lock.release(force=True)

    def has_progress(self) -> bool:
        """Return whether the run has a checkpoint or the metrics of any step."""
        return bool(list_checkpoints(self.checkpoints) or (self._metrics.exists() and self._metrics.stat().st_size))

    def check_checkpoints_exist(self, previous: RunRecord) -> None:
        """Raise UserError if `previous` has saved checkpoints and none remains, rather than restart from step 0."""
        if self.has_progress() and previous["has_saved"] and not list_checkpoints(self.checkpoints):
            raise UserError(
                f"{self.path} has taken steps, but there is no checkpoint in {self.checkpoints}. "
                f"Restore the checkpoints to resume. To start again from step 0, delete {self._metrics}."
            )

    def load_divergence_monitor(self, up_to_step: float = float("inf")) -> DivergenceMonitor:
        """Return a monitor that has replayed the stored metrics through `up_to_step`."""
        monitor = DivergenceMonitor(read_run(self.path)["changes"])
        with suppress(OSError, UserError, KeyError, TypeError):  # corrupt metrics must not prevent a resume
            for record in read_metrics(self.path):
                if record["step"] > up_to_step:
                    break
                monitor.add_step(record["step"], record["loss"], record["skipped"])
        return monitor

    def rename_checkpoints_after(self, point: ResumePoint) -> None:
        """Rename the checkpoints after `point`, which are corrupt or diverged, so that nothing loads or prunes them."""
        prefix = "diverged" if point.is_rollback else "damaged"
        for checkpoint in list_checkpoints(self.checkpoints):
            if get_checkpoint_step(checkpoint) > point.step:
                checkpoint.rename(_find_unused_path(checkpoint.with_name(f"{prefix}-{checkpoint.name}")))
        if point.is_rollback:
            self.logs.mkdir(exist_ok=True)
            shutil.copyfile(self._metrics, _find_unused_path(self.logs / f"diverged-{METRICS_FILE}"))

    def start_run(self, record: RunRecord, metrics_bytes: int) -> None:
        """Write `record`, and truncate the metrics to `metrics_bytes`, their size at the checkpoint to resume."""
        self._record = record
        write_record(self.path / RUN_FILE, "run", RUN_VERSION, record)
        with self._metrics.open("a+b") as file:
            file.seek(max(0, metrics_bytes - 1))
            if metrics_bytes and file.read(1) != b"\n":
                logging.getLogger(__name__).warning(f"{self._metrics} is truncated, so it lacks some steps.")
                file.seek(0)
                metrics_bytes = file.read(metrics_bytes).rfind(b"\n") + 1
            file.truncate(metrics_bytes)

    def mark_saved(self) -> None:
        if not self._record["has_saved"]:
            self._record["has_saved"] = True
            write_record(self.path / RUN_FILE, "run", RUN_VERSION, self._record)

    def record_initial_validation(self, metrics: dict[str, Any]) -> None:
        assert self._record["started_from"]
        self._record["started_from"]["validation"] = metrics
        write_record(self.path / RUN_FILE, "run", RUN_VERSION, self._record)

    def append_metrics(self, record: dict[str, Any]) -> None:
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record, allow_nan=False) + "\n")

    def flush_metrics(self) -> int:
        """Flush the metrics file to disk, and return its size in bytes."""
        with self._metrics.open("ab") as file:
            os.fsync(file.fileno())
            return file.tell()


def find_resume_point(directory: RunDirectory, previous: RunRecord, record: RunRecord) -> ResumePoint:
    """Choose the checkpoint in `directory` from which the run `previous` resumes as `record`. All ranks call this.

    It is the newest valid one, so that a run stopped during a loss spike resumes exactly. It is the last healthy one
    if the run is failing and `record` changes a setting that affects stability.
    """
    monitor = process_group.run_on_rank_zero(directory.load_divergence_monitor)
    is_failing = monitor.is_unstable or monitor.consecutive_skips >= previous["settings"]["max_skipped"]
    changed = [change["setting"] for change in find_changes(previous, record, 0)]
    is_rollback = is_failing and any(fnmatch.filter(changed, pattern) for pattern in _STABILITY_SETTINGS)
    max_step = max(0, monitor.last_healthy_step) if is_rollback else None
    checkpoint = find_latest_valid_checkpoint(directory.checkpoints, max_step)
    step = ResumePoint(checkpoint).step
    if monitor.last_step != step:
        monitor = process_group.run_on_rank_zero(lambda: directory.load_divergence_monitor(step))
    return ResumePoint(checkpoint, monitor, is_rollback)


def _find_unused_path(path: Path) -> Path:
    """Return `path` or, if that exists, the first unused path with the suffix -2, -3 and so on."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(candidate for candidate in itertools.chain([path], numbered) if not candidate.exists())

"""A run's metrics, read in one pass."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ds_lowrank.errors import UserError
from ds_lowrank.reporting.series import Series
from ds_lowrank.runs.divergence import DivergenceMonitor
from ds_lowrank.runs.record import METRICS_FILE, Change, read_metrics
from ds_lowrank.runs.schemas import SITES, Memory, Step, validate_record

_STEP_KEYS = (
    *("step", "tokens", "loss", "lr", "grad_norm", "tokens_per_second", "skipped"),
    *("reconstruction_error", "refreshes"),
)
_MEMORY_KEYS = tuple(name for name in Memory.__annotations__ if name != "how")
_STALE_PREFIX = "measured at step"
# A "healthy_" column is null at the steps at which the run had diverged.
_VALIDATION_KEYS = ("tokens", "seconds", "loss", "healthy_loss")


class History:
    """The metrics of the run in `directory`, in bounded memory. `changes` are its settings changed at a resume."""

    def __init__(self, directory: Path, changes: Iterable[Change] = ()) -> None:
        self.steps = Series((*_STEP_KEYS, *_MEMORY_KEYS, "seconds", "healthy_loss", "healthy_grad_norm"))
        self.validations = Series(_VALIDATION_KEYS)
        self.by_source: dict[str, Series] = defaultdict(lambda: Series(_VALIDATION_KEYS))
        self.mean_betas = Series(("step", *SITES))
        self.divergence = DivergenceMonitor(changes)
        self.skipped = 0
        self.seconds = 0.0  # in training steps, excluding validation, saves and pauses
        self.last: dict[str, Any] = {}
        self.last_validated: dict[str, Any] = {}
        self.last_with_betas: dict[str, Any] = {}
        path = directory / METRICS_FILE
        try:
            for number, record in enumerate(read_metrics(directory), 1):
                self._add_record(validate_record(Step, record, f"{path}, record {number},"), path)
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from error
        if not self.last:
            raise UserError(f"{path} contains no completed step.")

    def get_median_speed(self) -> float | None:
        """Return the median tokens per second, or None if no step recorded it."""
        speeds = self.steps["tokens_per_second"]
        return float(np.median(speeds.mean[speeds.valid])) if speeds.valid.any() else None

    def _add_record(self, record: dict[str, Any], path: Path) -> None:
        if self.last and record["step"] <= self.last["step"]:
            raise UserError(f"{path} is corrupt: step {record['step']} follows step {self.last['step']}.")
        if speed := record.get("tokens_per_second"):
            self.seconds += (record["tokens"] - self.last.get("tokens", 0)) / speed
        self.last, memory = record, dict(record["memory"])
        for name in ("peak_bytes", "activation_bytes"):
            # A reading repeated from a previous step must not be plotted at this step.
            if (memory.get("how", {}).get(name) or "").startswith(_STALE_PREFIX):
                memory[name] = None
        self.divergence.add_step(record["step"], record["loss"], record.get("skipped", False))
        healthy = (self._mask_unhealthy(record.get(name)) for name in ("loss", "grad_norm"))
        self.steps.add_row([*map(record.get, _STEP_KEYS), *map(memory.get, _MEMORY_KEYS), self.seconds, *healthy])
        self.skipped += record.get("skipped", False)
        if validation := record.get("validation"):
            self.last_validated = record
            self._add_validation(self.validations, validation["loss"])
            for name, metrics in validation.get("sources", {}).items():
                self._add_validation(self.by_source[name], metrics["loss"])
        if record.get("betas"):
            self.last_with_betas = record
            self.mean_betas.add_row([record["step"], *np.array(record["betas"], dtype=float).mean(axis=0)])

    def _add_validation(self, series: Series, loss: float | None) -> None:
        series.add_row([self.last["tokens"], self.seconds, loss, self._mask_unhealthy(loss)])

    def _mask_unhealthy(self, value: float | None) -> float | None:
        """Return `value`, or None if the training loss had diverged at the latest step."""
        return value if self.divergence.last_healthy_step == self.last["step"] - 1 else None

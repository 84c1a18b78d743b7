"""Detects divergence from a run's step records alone, so that `train` and `report` agree."""

import math
import statistics
from collections import deque
from collections.abc import Iterable

from ds_lowrank.runs.record import Change

_WINDOW_STEPS = 20  # the window of the running median of the loss
_CONSECUTIVE_STEPS = 5  # high or normal losses that begin or end a divergence
_UNSTABLE_SKIP_COUNT = 3


class DivergenceMonitor:
    """Tracks the loss and the skipped steps. `changes` are the settings that resumes changed."""

    def __init__(self, changes: Iterable[Change] = ()) -> None:
        self.best_loss = math.inf  # the minimum of the running median
        self.diverged_at: int | None = None
        self.last_step = self.consecutive_skips = 0
        # The loss and gradient of step N measure the weights after step N - 1.
        self.last_healthy_step = -1
        self._recent_losses: deque[float] = deque(maxlen=_WINDOW_STEPS)
        self._high_count = self._normal_count = 0  # consecutive steps
        self.set_changes(changes)

    def set_changes(self, changes: Iterable[Change]) -> None:
        """Record the steps after which the data mixture changed: that shifts the loss without any divergence."""
        self._mixture_change_steps = {change["step"] for change in changes if change["setting"] == "settings.weights"}

    @property
    def loss_limit(self) -> float:
        """The loss above which a step counts as high. The margin is well above the noise between batches."""
        return self.best_loss + max(1.0, self.best_loss / 2)

    @property
    def is_unstable(self) -> bool:
        return self.diverged_at is not None or self.consecutive_skips >= _UNSTABLE_SKIP_COUNT

    def add_step(self, step: int, loss: float | None, skipped: bool) -> None:
        """Record the optimizer step `step`. `loss` is None if it was not finite."""
        if self.last_step in self._mixture_change_steps and self.diverged_at is None:
            self.best_loss = math.inf
            self._recent_losses.clear()
        self.last_step = step
        self.consecutive_skips = self.consecutive_skips + 1 if skipped else 0
        if loss is None:
            return
        is_high = loss > self.loss_limit
        self._high_count = self._high_count + 1 if is_high else 0
        self._normal_count = 0 if is_high else self._normal_count + 1
        if self.diverged_at is None and (self._high_count >= _CONSECUTIVE_STEPS or loss > 2 * self.loss_limit):
            self.diverged_at = step - self._high_count + 1
        elif self._normal_count >= _CONSECUTIVE_STEPS:
            self.diverged_at = None
        if not (is_high or skipped or self.diverged_at):
            self.last_healthy_step = step - 1
        self._recent_losses.append(loss)
        self.best_loss = min(self.best_loss, statistics.median_high(self._recent_losses))

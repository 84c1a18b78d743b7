"""Patches that let `StepMetricsCollector` observe an engine and share its monitors."""

from collections.abc import Callable
from typing import Any

Event = tuple[str, float, int]
_SAMPLES_PREFIX, _STEPS_PREFIX = "Train/Samples/", "Train/Steps/"
_PRE_STEP_EVENT = f"{_SAMPLES_PREFIX}train_loss"


def wrap_engine_step(engine: Any, wrapper: Callable[..., None]) -> Callable[..., None]:
    """Replace `engine.step` by `wrapper` and return the original. DeepSpeed has no hook after an optimizer step."""
    original_step, engine.step = engine.step, wrapper
    return original_step


def use_step_axis_in_monitors(engine: Any) -> None:
    """Patch `engine.monitor` to log DeepSpeed's per-sample events by optimizer step.

    W&B has a single, monotonic axis, so it would drop every event indexed by step after one indexed by sample count.
    """
    write_events = engine.monitor.write_events

    def convert_event(name: str, value: float, index: int) -> Event:
        if not name.startswith(_SAMPLES_PREFIX):
            return name, value, index
        step = engine.global_steps + 1 if name == _PRE_STEP_EVENT else engine.global_steps
        return name.replace(_SAMPLES_PREFIX, _STEPS_PREFIX), value, step

    engine.monitor.write_events = lambda events: write_events([convert_event(*event) for event in events])

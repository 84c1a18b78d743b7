"""The scalar state of a DeepSpeed engine. Its API exposes this state only through its own checkpoint format."""

from typing import Any

import torch
from torch import Tensor

_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def get_scalar_state(engine: Any) -> dict[str, Any]:
    """Return the "counters" and "loss_scale" entries of a checkpoint manifest for `engine`."""
    scaler = _get_dynamic_loss_scaler(engine)
    return {
        "counters": {name: getattr(engine, name) for name in _COUNTERS},
        "loss_scale": {name: getattr(scaler, name) for name in _SCALER_FIELDS} if scaler else {},
    }


def set_scalar_state(engine: Any, manifest: dict[str, Any]) -> None:
    """Set the counters of `engine` from `manifest`, and the loss scale if it is dynamic in both."""
    for name in _COUNTERS:
        setattr(engine, name, manifest["counters"][name])
    if manifest["loss_scale"] and engine.fp16_enabled() and engine.dynamic_loss_scale():
        for name in _SCALER_FIELDS:
            setattr(engine.optimizer.loss_scaler, name, manifest["loss_scale"][name])


def can_reduce_loss_scale(engine: Any) -> bool:
    """Return whether `engine` has a dynamic loss scale above its minimum, so that an overflow is expected."""
    scaler = _get_dynamic_loss_scaler(engine)
    return scaler is not None and scaler.cur_scale > scaler.min_scale


def convert_optimizer_scalar(optimizer: Any, value: float, device: torch.device) -> int | Tensor:
    """Return `value`, such as a step count, in the type that `optimizer` stores for a parameter on `device`."""
    if type(optimizer).__module__.startswith("deepspeed"):
        return int(value)
    return torch.tensor(value, device=device if optimizer.defaults.get("fused") else "cpu")


def _get_dynamic_loss_scaler(engine: Any) -> Any:
    """Return the loss scaler of `engine` if it is dynamic, else None."""
    scaler = getattr(engine.optimizer, "loss_scaler", None)
    return scaler if getattr(scaler, "dynamic", False) else None

"""Learning-rate schedulers that preserve each parameter group's lr_factor."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ds_lowrank.distributed.process_group import load_deepspeed
from ds_lowrank.errors import UserError, format_suggestion
from ds_lowrank.settings.config_tree import ConfigView

SchedulerFactory = Callable[[torch.optim.Optimizer], Any]
_FINAL_LR_FRACTION = 0.1


class WarmupDecayScheduler:
    """Linear warm-up for `warmup` steps, a constant phase, then decay over the last `decay` of `steps` steps.

    With `cosine`, the decay is the papers' cosine to 10% of the peak; otherwise it is linear to 0. Unlike in
    DeepSpeed's schedulers, no step has a learning rate of 0. `optimizer` must have exactly one parameter group.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, warmup: int, decay: int, steps: int, cosine: bool) -> None:
        (self._group,) = optimizer.param_groups
        self._peak_lr = self._group["lr"]
        self._warmup, self._decay, self._steps, self._cosine = warmup, decay, steps, cosine
        self.step(0)

    def step(self, last_batch_iteration: int | None = None) -> None:
        step_count: int = self.last_batch_iteration + 1 if last_batch_iteration is None else last_batch_iteration
        self.last_batch_iteration: int = step_count
        self._group["lr"] = self._peak_lr * self._get_lr_fraction(step_count)

    def _get_lr_fraction(self, step_count: int) -> float:
        if step_count < self._warmup:
            return (step_count + 1) / self._warmup
        if self._cosine:
            progress = min(1.0, (step_count - self._warmup) / max(1, self._decay - 1))
            return _FINAL_LR_FRACTION + (1 - _FINAL_LR_FRACTION) * (1 + math.cos(math.pi * progress)) / 2
        return min(1.0, max(0, self._steps - step_count) / self._decay) if self._decay else 1.0


def get_scheduler_factory(config: ConfigView) -> SchedulerFactory | None:
    """Return a factory for the torch or DeepSpeed scheduler in the "scheduler" block, or None if there is no type."""
    if (name := config.get("scheduler.type")) is None:
        return None
    modules = (torch.optim.lr_scheduler, load_deepspeed().runtime.lr_schedules)
    classes = {key: value for module in modules for key, value in vars(module).items() if hasattr(value, "get_last_lr")}
    if not isinstance(name, str) or name not in classes:
        raise UserError(f"ds_config: there is no scheduler.type {name!r}.{format_suggestion(str(name), classes)}")
    return lambda optimizer: classes[name](optimizer, **config.get("scheduler.params", {}))


class GroupLRScheduler:
    """Sets each group's learning rate to its "lr_factor" times that of the scheduler that `make` builds.

    That scheduler runs on a single-group proxy optimizer, because DeepSpeed's give all groups the same learning rate.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, make: SchedulerFactory) -> None:
        self.optimizer, self._factory = optimizer, make
        for group in optimizer.param_groups:  # preserves the ratios between user-defined groups
            group.setdefault("lr_factor", group["lr"] / optimizer.defaults["lr"] if optimizer.defaults["lr"] else 1.0)
        self.load_state_dict({"applied": 0})

    def state_dict(self) -> dict[str, int]:
        return {"applied": self._step_count}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Rebuild the scheduler and advance it by `state["applied"]` steps."""
        defaults = self.optimizer.defaults
        beta1, beta2 = defaults.get("betas", (0.9, 0.999))
        proxy = torch.optim.Adam([torch.zeros(1)], defaults["lr"], (float(beta1), float(beta2)))
        proxy._opt_called = True  # type: ignore[attr-defined]  # or torch warns that it never steps
        self._scheduler, self._proxy_group = self._factory(proxy), proxy.param_groups[0]
        self._step_count = state["applied"]
        if self._step_count and hasattr(self._scheduler, "last_batch_iteration"):
            self._scheduler.step(self._scheduler.last_batch_iteration + self._step_count)
        else:
            for _ in range(self._step_count):
                self._scheduler.step()
        self._update_groups()

    def step(self, *arguments: Any, **options: Any) -> None:
        self._scheduler.step(*arguments, **options)
        self._step_count += 1
        self._update_groups()

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def _update_groups(self) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = self._proxy_group["lr"] * group["lr_factor"]
            if "betas" in group and tuple(self._proxy_group["betas"]) != tuple(self.optimizer.defaults["betas"]):
                group["betas"] = self._proxy_group["betas"]  # OneCycle cycles momentum too

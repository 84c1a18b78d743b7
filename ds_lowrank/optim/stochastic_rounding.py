"""Optimizer updates for bf16 master weights and states.

They compute in fp32 and round stochastically, so that updates far below the bf16 spacing accumulate. Rounding to
nearest would leave β and the norm weights at their initial values, and prevent Adam's second moment from decaying. The
step count seeds the noise, so a resumed run rounds identically. On a GPU, `lean_kernel` replaces the plain updates.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ds_lowrank.optim.lean_dispatch import dispatcher
from ds_lowrank.settings.zero_config import LEAN_CHUNK


def _create_generator(device: torch.device, seed: int | None) -> torch.Generator | None:
    return None if seed is None else torch.Generator(device).manual_seed(seed)


def _round_stochastically(value: Tensor, scratch: Tensor, generator: torch.Generator | None) -> Tensor:
    """Round the fp32 `value` to bf16 precision, overwriting `value` and `scratch`.

    bf16 is the upper half of fp32, so adding 16 random low bits carries with the unbiased probability.
    """
    if generator is None:  # the exact result, against which the kernel is checked
        return value
    noise = scratch.view(torch.int32).random_(1 << 16, generator=generator)
    return value.view(torch.int32).add_(noise).bitwise_and_(-(1 << 16)).view(torch.float32)


def _apply_plain_descent(tensors: Sequence[Tensor], scalars: Sequence[float], seed: int | None) -> None:
    decay_factor, step_size = scalars
    generator = _create_generator(tensors[0].device, seed)
    for stored in zip(*(tensor.view(-1).split(LEAN_CHUNK) for tensor in tensors), strict=True):
        weight, update = (tensor.to(torch.float32, copy=True) for tensor in stored)
        weight.mul_(decay_factor).add_(update, alpha=-step_size)
        stored[0].copy_(_round_stochastically(weight, update, generator))
        del weight, update


def _apply_plain_adamw(tensors: Sequence[Tensor], scalars: Sequence[float], seed: int | None) -> None:
    decay_factor, step_size, mean_weight, square_weight, square_correction, eps = scalars
    generator = _create_generator(tensors[0].device, seed)
    for stored in zip(*(tensor.view(-1).split(LEAN_CHUNK) for tensor in tensors), strict=True):
        weight, gradient, mean, square = (tensor.to(torch.float32, copy=True) for tensor in stored)
        stored[2].copy_(mean.lerp_(gradient, mean_weight))
        square.lerp_(gradient.square_(), square_weight)
        denominator = torch.div(square, square_correction, out=gradient).sqrt_().add_(eps)
        weight.mul_(decay_factor).addcdiv_(mean, denominator, value=-step_size)
        stored[0].copy_(_round_stochastically(weight, denominator, generator))
        stored[3].copy_(_round_stochastically(square, denominator, generator))
        del weight, gradient, mean, square, denominator


def apply_stochastic_update(parameter: Tensor, update: Tensor, lr: float, decay_factor: float, seed: int) -> None:
    """Set the bf16 `parameter` to decay_factor · parameter − lr · update, rounded stochastically from `seed`."""
    dispatcher.run_update(_apply_plain_descent, (parameter, update), (decay_factor, lr), seed)


def apply_stochastic_adamw(parameter: Any, state: dict[str, Any], group: dict[str, Any]) -> None:
    """Apply one AdamW step to the bf16 `parameter`, with the optimizer's `state` for it and the options of `group`."""
    if not state:
        state["step"] = torch.zeros((), dtype=torch.float32)
        state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
    step = int(state["step"].add_(1))
    (beta1, beta2), lr = group["betas"], group["lr"]
    tensors = parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"]
    scalars = 1 - lr * group["weight_decay"], lr / (1 - beta1**step), 1 - beta1, 1 - beta2, 1 - beta2**step
    dispatcher.run_update(_apply_plain_adamw, tensors, (*scalars, group["eps"]), step)


class LeanAdamW(torch.optim.Optimizer):
    """AdamW with bf16 weights and moments."""

    def __init__(
        self, params: Iterable[Any], lr: float, betas: tuple[float, float], eps: float, weight_decay: float
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    apply_stochastic_adamw(parameter, self.state[parameter], group)

"""Muon for the layers' matrices and AdamW for the other parameters, on full tensors or on ZeRO's flat buffers."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from ds_lowrank.optim import newton_schulz, stochastic_rounding
from ds_lowrank.optim.newton_schulz import NS_STEPS, Round, ShardedMatrix

_ADAMW_RMS = 0.2  # of a typical AdamW update
_MAX_NS_STEPS = 99


def _wrap_unsharded(parameter: Tensor) -> ShardedMatrix:
    if parameter.ndim != 2:
        raise RuntimeError(f"Muon needs a matrix, not shape {tuple(parameter.shape)}. Use ds_lowrank.initialize.")
    return ShardedMatrix(parameter.shape, (range(parameter.numel()),), parameter)


class Muon(torch.optim.Optimizer):
    """A group with `"muon": True` gets the update of `torch.optim.Muon(adjust_lr_fn="match_rms_adamw")`.

    The step overwrites those gradients with the update, so that it needs little other memory.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = NS_STEPS,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        if len(betas) != 2 or not all(0 <= decay < 1 for decay in (momentum, *betas)):
            raise ValueError(f"momentum and both betas must be at least 0 and below 1, not {momentum} and {betas}.")
        if type(ns_steps) is not int or not 1 <= ns_steps <= _MAX_NS_STEPS:
            raise ValueError(f"ns_steps must be an integer from 1 to {_MAX_NS_STEPS}, not {ns_steps!r}.")
        if type(nesterov) is not bool:
            raise ValueError(f"nesterov must be true or false, not {nesterov!r}.")
        if not eps >= 0:
            raise ValueError(f"eps must be at least 0, not {eps}.")
        defaults = {"lr": lr, "weight_decay": weight_decay, "muon": False, "betas": betas, "eps": eps}
        super().__init__(params, defaults | {"momentum": momentum, "nesterov": nesterov, "ns_steps": ns_steps})
        self.set_shard_layout([])

    def set_shard_layout(
        self, matrices: Iterable[ShardedMatrix], rank: int = 0, world_size: int = 1, device: torch.device | None = None
    ) -> None:
        """Register the location of each matrix in the optimizer's flat buffers.

        `matrices` must have the same order on every rank. `device` runs Newton-Schulz, and defaults to the buffers'.
        """
        self._matrices: dict[Tensor, list[ShardedMatrix]] = defaultdict(list)
        for matrix in matrices:
            self._matrices[matrix.flat_buffer].append(matrix)
        self._rank, self._device, self._loads = rank, device, [0] * world_size
        self._rounds: dict[tuple[int, ...], list[Round]] = {}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            apply_update = self._apply_muon if group["muon"] else self._apply_adamw
            if buffers := [buffer for buffer in group["params"] if buffer.grad is not None]:
                apply_update(buffers, group)

    def get_update_scale(self, matrix: ShardedMatrix) -> float:
        """Return the factor that gives the update AdamW's RMS for any shape, so that both use one learning rate."""
        return _ADAMW_RMS * math.sqrt(max(matrix.shape))

    def _apply_muon(self, buffers: list[Any], group: dict[str, Any]) -> None:
        matrices = [matrix for buffer in buffers for matrix in self._matrices.get(buffer) or [_wrap_unsharded(buffer)]]
        gradients = [buffer.grad for buffer in buffers]
        momenta = self._get_states(buffers, "momentum_buffer")
        torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
        torch._foreach_lerp_(gradients, momenta, group["momentum"] if group["nesterov"] else 1.0)

        if (key := tuple(map(id, buffers))) not in self._rounds:
            self._rounds[key] = newton_schulz.assign_matrices_to_ranks(matrices, self._loads)
        for by_owner in self._rounds[key]:
            newton_schulz.orthogonalize_shards(
                by_owner, self._rank, self._device or buffers[0].device, group["ns_steps"]
            )
        shards = [matrix.get_shard(self._rank) for matrix in matrices]
        torch._foreach_mul_(shards, list(map(self.get_update_scale, matrices)))

        lr, decay_factor = group["lr"], 1 - group["lr"] * group["weight_decay"]
        steps = self._get_step_counts(buffers, "cpu")
        torch._foreach_add_(steps, 1)
        if buffers[0].dtype == torch.bfloat16:
            for buffer, step in zip(buffers, steps, strict=True):
                stochastic_rounding.apply_stochastic_update(buffer, buffer.grad, lr, decay_factor, seed=int(step))
        else:
            torch._foreach_mul_(buffers, decay_factor)
            torch._foreach_add_(buffers, gradients, alpha=-lr)

    def _apply_adamw(self, buffers: list[Any], group: dict[str, Any]) -> None:
        if buffers[0].dtype == torch.bfloat16:
            for buffer in buffers:
                stochastic_rounding.apply_stochastic_adamw(buffer, self.state[buffer], group)
            return
        adamw(
            buffers,
            [buffer.grad for buffer in buffers],
            self._get_states(buffers, "exp_avg"),
            self._get_states(buffers, "exp_avg_sq"),
            [],
            self._get_step_counts(buffers, buffers[0].device),
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )

    def _get_states(self, buffers: list[Tensor], name: str) -> list[Tensor]:
        for buffer in buffers:
            if name not in self.state[buffer]:
                self.state[buffer][name] = torch.zeros_like(buffer)
        return [self.state[buffer][name] for buffer in buffers]

    def _get_step_counts(self, buffers: list[Tensor], device: torch.device | str) -> list[Tensor]:
        """Return the step count of each buffer on `device`. A checkpoint may have loaded it onto another device."""
        states = [self.state[buffer] for buffer in buffers]
        for state in states:
            state["step"] = torch.as_tensor(state.get("step", 0), dtype=torch.float32, device=device)
        return [state["step"] for state in states]

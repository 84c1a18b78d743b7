"""Checks that a user's optimizer computes the correct update on ZeRO's flat shards."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ds_lowrank.errors import UserError, format_error
from ds_lowrank.optim.muon import Muon
from ds_lowrank.optim.stochastic_rounding import LeanAdamW
from ds_lowrank.settings.zero_config import ZeroConfig

# The probe cannot run these: they round stochastically, or keep their state in compiled code.
_KNOWN_MODULES = ("ds_lowrank.", "deepspeed.ops.adam.", "deepspeed.ops.lion.", "deepspeed.ops.adagrad.")
_SHAPE, _SPLIT_INDEX, _STEPS = (8, 12), 30, 3


def check_zero_compatibility(optimizer: torch.optim.Optimizer, zero_config: ZeroConfig) -> None:
    """Raise UserError if `optimizer` would update incorrectly under `zero_config`.

    This replaces DeepSpeed's check, which knows only a few optimizers and which configs often disable.
    """
    name = type(optimizer).__name__
    if zero_config.lean and not isinstance(optimizer, LeanAdamW | Muon):
        raise UserError(
            f"{name} would round away small updates to bf16 master weights, and β would never move. "
            "Set the optimizer in the ds_config, or keep the master weights in fp32."
        )
    if zero_config.stage == 0 or type(optimizer).__module__.startswith(_KNOWN_MODULES):
        return
    try:
        expected = _compute_probe_update(optimizer, zero_config.device, is_sharded=False)
        actual = _compute_probe_update(optimizer, zero_config.device, is_sharded=True)
        reason = None if (expected - actual).norm() <= 1e-3 * expected.norm() else "its update differs on shards"
    except Exception as error:  # user code may raise anything on a flat shard
        reason = f"a test on shards failed with {type(error).__name__}: {format_error(error)}"
    if reason:
        raise UserError(
            f"{name} cannot train under ZeRO stage {zero_config.stage}, which gives an optimizer flat shards of the "
            f"parameters: {reason}. Use stage 0 (without fp16), or an elementwise optimizer."
        )


def _compute_probe_update(optimizer: Any, device: str, is_sharded: bool) -> Tensor:
    """Return the update of a stateless copy of `optimizer` to a small matrix, in two shards if `is_sharded`."""
    generator = torch.Generator().manual_seed(0)
    scales = torch.logspace(-1, 1, _SHAPE[0])[:, None]
    initial, *gradients = ((scales * torch.randn(_SHAPE, generator=generator)).to(device) for _ in range(1 + _STEPS))

    def split_matrix(matrix: Tensor) -> list[Tensor]:
        return [shard.clone() for shard in (matrix.flatten().tensor_split([_SPLIT_INDEX]) if is_sharded else [matrix])]

    weights = [torch.nn.Parameter(shard) for shard in split_matrix(initial)]
    clone = object.__new__(type(optimizer))
    vars(clone).update(vars(optimizer), state=defaultdict(dict))
    options = optimizer.param_groups[0]
    groups = [options | {"lr": None if options["lr"] is None else 0.1} for _ in weights]
    for gradient in gradients:
        for weight, group, shard in zip(weights, groups, split_matrix(gradient), strict=True):
            weight.grad, group["params"], clone.param_groups = shard, [weight], [group]
            type(optimizer).step(clone)
    return torch.cat([weight.detach().flatten() for weight in weights]) - initial.flatten()

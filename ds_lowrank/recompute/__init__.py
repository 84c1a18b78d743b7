"""The three recompute modes, which are applied to a model after it is built."""

from torch import nn

from ds_lowrank.errors import UserError
from ds_lowrank.model import LowRankModel
from ds_lowrank.recompute.settings import (
    RecomputeConfig,
    ReconstructionResult,
    get_memory_saving_mode,
    validate_recompute_config,
)

__all__ = [
    "RecomputeConfig",
    "ReconstructionResult",
    "find_base_model",
    "get_memory_saving_mode",
    "set_recompute",
    "validate_recompute_config",
]


def find_base_model(model: nn.Module) -> LowRankModel:
    """Return the LowRankModel inside `model`, which may be a causal LM or an engine."""
    for module in model.modules():
        if isinstance(module, LowRankModel):
            return module
    raise UserError(f"{type(model).__name__} is not a ds-lowrank model. Build one with LowRankForCausalLM(config).")


def set_recompute(
    model: nn.Module,
    mode: str,
    *,
    checkpoints: int | None = None,
    carry_fp32: bool = True,
    tile_tokens: int | None = None,
    offload: bool = False,
    compile: bool | None = None,
) -> None:
    """Choose what `model` saves for backward. The loss, the parameters and the saved model are unchanged.

    mode: "none", "checkpoint" or "lowrank".
    checkpoints: number of layers whose outputs `lowrank` saves, to shorten replay. The default depends on the depth.
    carry_fp32: False lets `none` and `checkpoint` hold Y and the residual in the compute precision, as the papers do.
    tile_tokens: maximum number of tokens that `lowrank` processes at once. The default depends on the hidden size.
    offload: whether `lowrank` stores Z in host memory.
    compile: whether to fuse the pointwise operations with torch.compile. By default, only large runs are compiled.
    """
    base_model = find_base_model(model)
    observer = base_model.recompute and base_model.recompute.observer
    recompute_config = RecomputeConfig(mode, checkpoints, carry_fp32, tile_tokens, offload, compile, observer=observer)
    base_model.recompute = validate_recompute_config(base_model.config, recompute_config)

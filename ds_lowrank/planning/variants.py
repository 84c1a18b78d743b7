"""The variants that `profile` compares: the recompute modes, the full-rank model and the Hugging Face baselines."""

from dataclasses import replace
from importlib.util import find_spec

import torch

from ds_lowrank.config.resolve import ResolvedConfig
from ds_lowrank.errors import UserError, format_suggestion

AS_CONFIGURED = "as set up"
HF_DEFAULT, TILED, COMPILED, LIGER = "transformers", "transformers-tiled", "transformers-compiled", "transformers-liger"
HF_BASELINES = (HF_DEFAULT, TILED, COMPILED, LIGER)
UNTRACEABLE = (COMPILED, LIGER)  # their kernels do not run on fake tensors
_FULL_RANK = {"full-rank-checkpoint": "checkpoint", "full-rank-none": "none"}


def list_modes(resolved_config: ResolvedConfig) -> list[str]:
    kind = resolved_config.model.kind
    is_supported = {"lowrank": kind.factored, "checkpoint": True, "none": True, "published": kind.cross_layer}
    return [mode for mode in is_supported if is_supported[mode]]


def select_variants(resolved_config: ResolvedConfig, requested: tuple[str, ...]) -> list[str]:
    """Validate the `requested` variants and return them in display order. If it is empty, return the defaults."""
    full_rank = list(_FULL_RANK) if resolved_config.model.kind.factored else []
    available = [*list_modes(resolved_config), *full_rank, HF_DEFAULT, TILED, COMPILED]
    if resolved_config.zero_config.device == "cuda" and torch.cuda.is_available() and find_spec("liger_kernel"):
        available.append(LIGER)
    for name in requested:
        if name not in available:
            advice = f"{format_suggestion(name, available)} Use: {', '.join(available)}."
            raise UserError(f"--variants {name} is not available for this model and device.{advice}")
    defaults = [name for name in available if name != COMPILED or resolved_config.compiles]
    return [name for name in available if name in (requested or defaults)]


def apply_variant(variant: str, resolved_config: ResolvedConfig) -> ResolvedConfig:
    """Apply the mode and model of `variant`. Baseline modes keep Y in the compute precision, which favors them."""
    if variant in (AS_CONFIGURED, *HF_BASELINES):
        return resolved_config
    mode, compiles = _FULL_RANK.get(variant, variant), resolved_config.compiles
    recompute = replace(resolved_config.recompute, mode=mode, carry_fp32=mode == "lowrank", compile=compiles)
    model = resolved_config.model.to_full_rank() if variant in _FULL_RANK else resolved_config.model
    return replace(resolved_config, recompute=recompute, model=model)

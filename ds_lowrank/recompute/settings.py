"""A model's recompute configuration, which creates the ForwardPass for each call."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ds_lowrank.errors import UserError, format_suggestion
from ds_lowrank.model import LowRankConfig, LowRankModel
from ds_lowrank.model.blocks import DecoderLayer
from ds_lowrank.model.context import Context, ForwardPass
from ds_lowrank.recompute import cpu_attention, fusion
from ds_lowrank.recompute.lowrank import LowRankPass, PublishedPass, ReconstructionResult
from ds_lowrank.recompute.tape import TapeConfig

MODES = ("none", "checkpoint", "lowrank")
INVERTING_PASSES: dict[str, type[LowRankPass]] = {"lowrank": LowRankPass, "published": PublishedPass}
_TILE_ELEMENTS = {"cuda": 1 << 24, "cpu": 1 << 21}  # tokens × hidden size: limits launches, or fits a CPU's cache
_MIN_TILE_TOKENS = {"cuda": 4096, "cpu": 1024}


class CheckpointPass(ForwardPass):
    """Mode `checkpoint`: standard gradient checkpointing, with one checkpoint per layer."""

    def __call__(self, layer: DecoderLayer, *state: Tensor) -> tuple[Tensor, ...]:
        return checkpoint(layer.compute_outputs, self.context, *state, use_reentrant=False, preserve_rng_state=False)


def get_memory_saving_mode(config: LowRankConfig) -> str:
    """Return the mode that saves the most activation memory on this model."""
    return "lowrank" if config.kind.factored else "checkpoint"


@dataclass(frozen=True)
class RecomputeConfig:
    """The value of a base model's `recompute` attribute. `set_recompute` documents the fields."""

    mode: str = "none"
    checkpoints: int | None = None
    carry_fp32: bool = True
    tile_tokens: int | None = None
    offload: bool = False
    compile: bool | None = None
    micro_batch_count: int | None = None  # of the full run, if known
    observer: Callable[[ReconstructionResult], None] | None = None

    def get_checkpoint_count(self, config: LowRankConfig, dtype: torch.dtype) -> int:
        """Return `checkpoints`, or a default that bounds the replay length and takes much less memory than Z."""
        if self.checkpoints is not None:
            return self.checkpoints
        interval = 16 if dtype.itemsize > 2 else 48  # the guard refreshes more often in fp32
        return config.num_hidden_layers // interval if self.mode == "lowrank" and config.kind.cross_layer else 0

    def get_tile_tokens(self, config: LowRankConfig, device: str) -> int:
        device_type = "cpu" if device == "cpu" else "cuda"
        return self.tile_tokens or max(_MIN_TILE_TOKENS[device_type], _TILE_ELEMENTS[device_type] // config.hidden_size)

    def should_compile(self, config: LowRankConfig, token_count: int, device: str) -> bool:
        if self.compile is not None:
            return self.compile
        return fusion.should_compile(config, token_count, device, self.micro_batch_count)

    def __call__(self, base_model: LowRankModel, embeddings: Tensor, context: Context) -> ForwardPass:
        config, device = base_model.config, fusion.get_device_type(embeddings)
        if not self.carry_fp32:
            context = replace(context, residual_dtype=embeddings.dtype, stream_dtype=context.dtype)
        if self.should_compile(config, embeddings.shape[:-1].numel(), device):
            attention = cpu_attention.select_attention(device, embeddings.shape[1], context.dtype)
            context = replace(context, fuse=fusion.run_fused, causal_attention=attention)
        if self.mode not in INVERTING_PASSES:
            return CheckpointPass(context) if self.mode == "checkpoint" else ForwardPass(context)
        pass_class = self.get_pass_class()
        checkpoint_count = self.get_checkpoint_count(config, context.dtype)
        checkpoints = pass_class.select_checkpoint_layers(config.num_hidden_layers, checkpoint_count)
        tape_config = TapeConfig(checkpoints, self.get_tile_tokens(config, device), self.offload)
        return pass_class(base_model, embeddings, context, tape_config, self.observer)

    def get_pass_class(self) -> type[LowRankPass]:
        return INVERTING_PASSES[self.mode]


def validate_recompute_config(config: LowRankConfig, settings: RecomputeConfig) -> RecomputeConfig:
    mode, layer_count = settings.mode, config.num_hidden_layers
    if mode not in MODES:
        raise UserError(f"Unknown recompute mode {mode!r}.{format_suggestion(str(mode), MODES)} Use one of {MODES}.")
    if mode == "lowrank" and not config.kind.factored:
        raise UserError("Mode 'lowrank' needs a cola or crnet model. Use 'checkpoint' for a full-rank one.")
    if mode == "lowrank" and not settings.carry_fp32:
        raise UserError("Mode 'lowrank' inverts Y and the residual, so carry_fp32 must be True, not False.")
    if not 0 <= (settings.checkpoints or 0) < layer_count:
        raise UserError(f"checkpoints must be 0 to {layer_count - 1} for this model, not {settings.checkpoints}.")
    if settings.tile_tokens is not None and settings.tile_tokens < 1:
        raise UserError(f"tile_tokens must be at least 1, not {settings.tile_tokens}.")
    return settings

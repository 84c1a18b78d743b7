"""The state that one forward call in mode `lowrank` saves for backward.

Sublayers are numbered through the model: 2·l is layer l's attention, and 2·l + 1 its MLP.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ds_lowrank.model import SITES, LowRankModel
from ds_lowrank.model.blocks import Sublayer
from ds_lowrank.model.context import Context
from ds_lowrank.model.formulas import call_unfused, get_accum_dtype
from ds_lowrank.model.loss import split_into_tiles
from ds_lowrank.model.projections import Projection
from ds_lowrank.recompute import fusion, kernel_choice
from ds_lowrank.recompute.activation_store import ActivationStore, HostActivationStore
from ds_lowrank.recompute.guard import SUBLAYER_SITES, NormRecorder
from ds_lowrank.recompute.planes import Planes
from ds_lowrank.recompute.reconstruction_check import ReconstructionChecker
from ds_lowrank.recompute.stream_passes import WRITER_SITES, LowRankUpdate, Passes, PlainPasses, count_blocks

# Matmuls read G without a cast if it has the compute precision. But it is rounded once per layer, and with β near 1
# the errors add up: in bf16 they raise the median gradient error by a tenth at this depth, and by 40% at 64 layers.
_MAX_NARROW_GRADIENT_LAYERS = 24


def get_gradient_dtype(layer_count: int, context: Context) -> torch.dtype:
    return context.stream_dtype if layer_count > _MAX_NARROW_GRADIENT_LAYERS else context.dtype


class TapeConfig(NamedTuple):
    checkpoints: set[int]  # the layers whose outputs are saved
    tile_tokens: int
    offload: bool


class SavedActivations(NamedTuple):
    """One sublayer on the tape."""

    sublayer: Sublayer
    z_buffers: list[Tensor]  # the readers' Z concatenated by column, and the writer's Z
    factors: list[Tensor] | list[None]  # each projection's c; 0 in CR-Net's first layer

    def get_projection(self, site_index: int) -> Projection:
        return self.sublayer.block.get_projections()[site_index]

    def get_buffer_index(self, site_index: int) -> int:
        """Return the index in `z_buffers` of the projection at `site_index`."""
        return 1 if site_index + 1 == len(self.factors) else 0

    def slice_z(self, site_index: int, z_tile: Tensor) -> Tensor:
        """Return the projection's columns of `z_tile`, a token slice of its buffer."""
        rank = self.get_projection(site_index).rank
        if self.get_buffer_index(site_index) == 1 or not rank:
            return z_tile
        return z_tile[:, site_index * rank : (site_index + 1) * rank]

    def make_update(self, site_index: int, z_tile: Tensor, b: Tensor | None) -> LowRankUpdate:
        """`z_tile` must already have passed through CoLA's SiLU."""
        return LowRankUpdate(self.slice_z(site_index, z_tile), b, self.factors[site_index])


@dataclass
class Stream:
    """One CR-Net projection through all layers: its running output Y, and Y's gradient G."""

    planes: Planes
    dtype: torch.dtype  # of G
    checkpoints: dict[int, list[Tensor]] = field(default_factory=dict)

    @cached_property
    def gradient(self) -> Tensor:
        return torch.zeros_like(self.planes.value, dtype=self.dtype)

    def save_checkpoint(self, layer: int) -> None:
        self.checkpoints[layer] = [plane.clone() for plane in self.planes.list_tensors()]

    def restore_checkpoint(self, layer: int) -> bool:
        """Load the checkpoint of `layer` if there is one, and return whether there was."""
        for plane, saved in zip(self.planes.list_tensors(), self.checkpoints.get(layer, ()), strict=False):
            plane.copy_(saved)
        return layer in self.checkpoints


class Tape:
    residual: Tensor  # X [tokens, hidden]; backward inverts it, starting from the last layer's output

    def __init__(self, base_model: LowRankModel, embeddings: Tensor, context: Context, tape_config: TapeConfig) -> None:
        config, device = base_model.config, embeddings.device
        batch_size, seq_len, _ = embeddings.shape
        self.token_count = token_count = batch_size * seq_len
        self.context, self.checkpoints, self.shards = context, tape_config.checkpoints, base_model.shards
        # Attention's tiles hold full sequences. Tiles stay fixed, because a matmul's rounding may depend on its shape.
        attention_tiles = split_into_tiles(token_count, tape_config.tile_tokens, seq_len)
        self.tiles = attention_tiles, split_into_tiles(token_count, tape_config.tile_tokens)
        self._angles = [table.flatten(0, 1) for table in (context.positions.cos, context.positions.sin)]
        self._sliding_angles = [table.flatten(0, 1) for table in context.positions.sliding_angles] or self._angles
        self.store = HostActivationStore(device) if tape_config.offload else ActivationStore()
        self.saved: list[SavedActivations] = []
        self.saved_residuals: dict[int, Tensor] = {}
        # Operations on small tensors gain from compiling only on a GPU, where launch overhead dominates.
        self.fuse_small = context.fuse if fusion.get_device_type(embeddings) == "cuda" else call_unfused
        self.checker = ReconstructionChecker(token_count, 2 * config.num_hidden_layers, device, self.fuse_small)
        self.norms = NormRecorder(config, token_count, device)
        self.uses_kernel = kernel_choice.should_use_kernel(embeddings, context)

        def allocate_stream(site: str) -> Stream:
            allocate = partial(embeddings.new_empty, token_count, config.get_site_shape(site)[1])
            # The residual reads o and down unrounded, so planes would not save a cast there.
            if self.uses_kernel and context.dtype == torch.bfloat16 and site not in WRITER_SITES:
                planes = Planes(allocate(dtype=torch.bfloat16), allocate(dtype=torch.int16))
            else:
                planes = Planes(allocate(dtype=context.stream_dtype))
            return Stream(planes, get_gradient_dtype(config.num_hidden_layers, context))

        self.streams = {site: allocate_stream(site) for site in SITES} if config.kind.cross_layer else {}

    def get_streams(self, index: int) -> list[Stream]:
        """Return the streams of sublayer `index`. CoLA has none, since its outputs depend only on Z."""
        return [self.streams[site] for site in SUBLAYER_SITES[index % 2]] if self.streams else []

    def get_angles(self, sliding: bool, token_slice: slice) -> list[Tensor]:
        return [table[token_slice] for table in (self._sliding_angles if sliding else self._angles)]

    def slice_context(self, token_slice: slice) -> Context:
        return replace(self.context, positions=self.context.positions.slice_tokens(token_slice))

    def select_passes(self, projection: Projection, update: LowRankUpdate) -> Passes:
        # A full-rank matmul is compute-bound, so it gains nothing from the kernel.
        if self.uses_kernel and projection.rank:
            return kernel_choice.select_passes(self.streams[projection.site].planes, update, self.context.fuse)
        return PlainPasses(self.context.fuse)

    def allocate_sums(self, streams: list[Stream]) -> Tensor:
        """Return zeros [streams, blocks, tokens] for the partial sums of the passes over `streams`."""
        values = [stream.planes.value for stream in streams]
        block_count = count_blocks(max(value.shape[1] for value in values)) if self.uses_kernel else 1
        dtype = get_accum_dtype(self.context.dtype)
        return values[0].new_zeros(len(values), block_count, self.token_count, dtype=dtype)

    def release_sublayer(self, index: int) -> None:
        """Free the saved tensors of sublayer `index`, whose backward has finished."""
        del self.saved[index:]
        self.saved_residuals.pop(index, None)
        for stream in self.get_streams(index):
            stream.checkpoints.pop(index // 2 - 1, None)

"""Traces a proxy model with one layer of each kind, and expands the result to the model's full depth."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ds_lowrank.model import SITES, LowRankConfig
from ds_lowrank.model.blocks import DecoderLayer
from ds_lowrank.model.causal_lm import LowRankForCausalLM
from ds_lowrank.planning.ledger import CHECKPOINTS, LOW_RANK_ACTIVATIONS, STREAMS
from ds_lowrank.planning.trace import Segment, Tracer, trace_model
from ds_lowrank.recompute import RecomputeConfig, fusion
from ds_lowrank.recompute.activation_store import HostActivationStore
from ds_lowrank.recompute.guard import ReplaySchedule
from ds_lowrank.recompute.lowrank import LowRankPass
from ds_lowrank.recompute.replay import replay_residual, replay_stream
from ds_lowrank.recompute.settings import INVERTING_PASSES
from ds_lowrank.recompute.tape import get_gradient_dtype

HOST_ACTIVATIONS = "Z on the host"
REPLAY = "replay"  # a segment's phase


class ReplayPlan(NamedTuple):
    """The replays that the guard would schedule in the full-depth model."""

    streams: tuple[tuple[str, int, int], ...]  # (site, first layer, last layer)
    residuals: tuple[tuple[int, int], ...]  # (checkpointed sublayer, target sublayer)


class _SampledTiles(list[slice]):
    """Yields only the first two tiles, and scales the second one's kernels by the number of remaining tiles."""

    def __iter__(self) -> Iterator[slice]:
        tracer: Any = fusion.get_observer()
        yield self[0]
        if len(self) > 1:
            tracer.repeats = len(self) - 1
            yield self[1]
            tracer.repeats = 1


class _TracedPass(LowRankPass):
    """Labels its tensors for the ledger. The guard needs values and is skipped; replay does not change the peak."""

    proxy_layers: tuple[int, ...]  # for each layer of the full model, the index of its proxy layer
    replays: ReplayPlan | None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        tracer = fusion.get_observer()
        assert isinstance(tracer, Tracer)
        self._tracer, self._label, norms = tracer, tracer.label_tensors, self.tape.norms
        self.tape.tiles = _SampledTiles(self.tape.tiles[0]), _SampledTiles(self.tape.tiles[1])
        self._label(STREAMS, (norms.outputs, norms.residuals, norms.added), len(self.proxy_layers) / len(norms.outputs))
        for stream in self.tape.streams.values():
            stream.dtype = get_gradient_dtype(len(self.proxy_layers), self.context)
        if isinstance(store := self.tape.store, HostActivationStore):
            cast(Any, store).allocate_host_buffer = self._allocate_host_buffer

    def _allocate_host_buffer(self, z: Tensor) -> Tensor:
        buffer = torch.empty_like(z)
        self._label(LOW_RANK_ACTIVATIONS, [z])
        self._label(HOST_ACTIVATIONS, [buffer])
        return buffer

    def plan_replays(self) -> ReplaySchedule:
        if self.replays:
            self._count_replays(self.replays)
        return ReplaySchedule({}, {0})

    def _count_replays(self, replays: ReplayPlan) -> None:
        """Record the kernels of `replays`, on the tape expanded to the full depth."""
        tape, saved, residuals = self.tape, self.tape.saved, self.tape.saved_residuals
        tape.saved = [saved[2 * layer + half] for layer in self.proxy_layers for half in (0, 1)]
        with self._tracer.record_separately(REPLAY):
            for site, first, last in replays.streams:
                replay_stream(tape, site, first, last)
            for start, end in replays.residuals:
                tape.saved_residuals = {start: residuals[0]}
                replay_residual(tape, end)
        tape.saved, tape.saved_residuals = saved, residuals

    def run_layer_forward(self, layer: DecoderLayer, layer_input: Tensor) -> Tensor:
        output = super().run_layer_forward(layer, layer_input)
        z_buffers = [z for saved in self.tape.saved[-2:] for z in saved.z_buffers]
        self._label(LOW_RANK_ACTIVATIONS if layer.mlp.up_proj.rank else CHECKPOINTS, z_buffers)
        self._label(CHECKPOINTS, self.tape.saved_residuals.values())
        return output

    def run_layer_backward(self, layer: DecoderLayer, grad_output: Tensor) -> tuple[Tensor, dict[Tensor, Tensor]]:
        tape = self.tape  # layer 0 deletes the attribute
        grad_input, gradients = super().run_layer_backward(layer, grad_output)
        for stream in tape.streams.values():
            self._label(STREAMS, [*stream.planes.list_tensors(), stream.gradient])
        self._label(STREAMS, [tape.residual, grad_input, grad_output])
        return grad_input, gradients


@dataclass(frozen=True)
class _TracedConfig(RecomputeConfig):
    proxy_layers: tuple[int, ...] = ()
    replays: ReplayPlan | None = None

    def get_pass_class(self) -> type[LowRankPass]:
        pass_class = super().get_pass_class()
        bases = (_TracedPass,) if pass_class is LowRankPass else (_TracedPass, pass_class)
        return type("Traced", bases, {"proxy_layers": self.proxy_layers, "replays": self.replays})


def trace_activations(
    config: LowRankConfig,
    recompute: RecomputeConfig,
    batch_size: int,
    seq_len: int,
    dtype: torch.dtype,
    autocast: bool,
    device: str,
    replays: ReplayPlan | None = None,
    mask_documents: bool = False,
) -> list[Segment]:
    """Return the segments of one micro-batch in execution order, followed by the segment of `replays`.

    `dtype` is that of the weights, and `device` is the device type whose code paths are traced.
    """
    kinds, token_count = _list_layer_kinds(config, seq_len), batch_size * seq_len
    distinct = tuple(dict.fromkeys(kinds))
    proxy_layers = tuple(map(distinct.index, kinds))
    ranks = [rank or 1 for _, rank, _ in distinct] if config.kind.factored else None
    fields = json.dumps(config.to_dict() | {"num_hidden_layers": len(distinct), "rank": ranks})
    traced = _TracedConfig(
        *(recompute.mode, 0, recompute.carry_fp32, recompute.get_tile_tokens(config, device), recompute.offload),
        compile=recompute.should_compile(config, token_count, device),
        proxy_layers=proxy_layers,
        replays=replays,
    )
    proxy = _trace_proxy_model(fields, distinct, traced, batch_size, seq_len, dtype, autocast, device, mask_documents)

    by_module = {(segment.phase, segment.module): segment for segment in proxy}
    compute_dtype = torch.bfloat16 if autocast else dtype
    checkpoints = select_checkpoint_layers(config, recompute, compute_dtype)
    checkpoint_bytes = token_count * _count_checkpoint_bytes(config, recompute.mode, compute_dtype)
    modules: list[int | str] = ["embedding", *range(len(kinds)), "head"]
    order = [("forward", module) for module in modules] + [("backward", module) for module in reversed(modules)]
    segments = []
    for phase, module in order:
        _, _, changes, kernels = by_module[phase, proxy_layers[module] if isinstance(module, int) else module]
        if phase == "forward" and module in checkpoints:
            changes = [*changes, (CHECKPOINTS, checkpoint_bytes, False)]
        elif phase == "backward" and module in {layer + 1 for layer in checkpoints}:
            changes = [*changes, (CHECKPOINTS, -checkpoint_bytes, False)]
        segments.append(Segment(phase, module, changes, kernels))
    return segments + [segment for segment in proxy if segment.phase == REPLAY]


def select_checkpoint_layers(config: LowRankConfig, recompute: RecomputeConfig, dtype: torch.dtype) -> set[int]:
    """Return the indices of the layers whose streams are saved as checkpoints."""
    pass_class, count = INVERTING_PASSES.get(recompute.mode), recompute.get_checkpoint_count(config, dtype)
    return pass_class.select_checkpoint_layers(config.num_hidden_layers, count) if pass_class else set()


def _list_layer_kinds(config: LowRankConfig, seq_len: int) -> list[tuple[int, int | None, bool]]:
    """Return each layer's (position, rank, is_sliding). Layers 0, 1 and the last allocate unlike the others."""
    ranks, exceeds_window = config.get_layer_ranks(), seq_len > (config.sliding_window or 0)
    positions = [min(layer, 2) for layer in range(len(ranks) - 1)] + [-1]
    layer_types = getattr(config, "layer_types", None) or [""] * len(ranks)
    sliding = [name == "sliding_attention" and exceeds_window for name in layer_types]
    return list(zip(positions, ranks, sliding, strict=False))


def _count_checkpoint_bytes(config: LowRankConfig, mode: str, dtype: torch.dtype) -> int:
    """Return the bytes per token of one checkpoint. The proxy model is too shallow to have any."""
    outputs = sum(config.get_site_shape(site)[1] for site in SITES) if config.kind.cross_layer else 0
    return 4 * (outputs + config.hidden_size) if mode == "lowrank" else dtype.itemsize * outputs


@lru_cache(maxsize=256)
def _trace_proxy_model(
    fields: str,
    kinds: tuple[Any, ...],
    recompute: _TracedConfig,
    batch_size: int,
    seq_len: int,
    dtype: torch.dtype,
    autocast: bool,
    device: str,
    mask_documents: bool,
) -> list[Segment]:
    """Trace the model whose config is the JSON `fields`, with one layer for each of `kinds`."""

    def build_proxy_model() -> LowRankForCausalLM:
        model = LowRankForCausalLM(LowRankConfig(**json.loads(fields)))
        for layer, (*_, sliding) in zip(model.model.layers, kinds, strict=True):
            layer.self_attn.sliding = sliding
        model.model.recompute = replace(recompute, observer=lambda _result: None)
        return model

    # The worst-case sequence: two short documents, which need a mask, and one long document.
    lengths = [length for length in (1, 1, seq_len - 2) if length]
    inputs = {"document_lengths": [lengths] * batch_size} if mask_documents else {}
    checkpointed = recompute.mode == "checkpoint"
    return trace_model(build_proxy_model, batch_size, seq_len, dtype, autocast, device, checkpointed, **inputs)

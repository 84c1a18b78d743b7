"""Mode `lowrank`: saves only the low-rank activations Z = X·A, and reconstructs everything else in backward.

    forward     Y_l = c_l·Y_(l−1) + Z_l·B_l         X ← X + added(Y)
    backward    Y_(l−1) = (Y_l − Z_l·B_l) / c_l     X ← X − added(Y)

Where the guard finds that inverting would lose too many bits, the value is replayed from an earlier layer instead.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_lowrank.model import SITES, LowRankModel
from ds_lowrank.model.blocks import DecoderLayer
from ds_lowrank.model.context import Context, ForwardPass
from ds_lowrank.model.formulas import add_beta_margin, get_accum_dtype
from ds_lowrank.recompute.guard import FP32_ROUNDING, ReplaySchedule, get_amplification_limit, make_schedule
from ds_lowrank.recompute.layer_validation import require_same_residual, require_unmodified
from ds_lowrank.recompute.replay import rewind_tape
from ds_lowrank.recompute.stream_passes import compute_row_dots
from ds_lowrank.recompute.sublayers import SublayerBackward, SublayerForward
from ds_lowrank.recompute.tape import SavedActivations, Tape, TapeConfig

_TOLERANCE_FACTOR = 8  # the guard only estimates the error; a measurement this far above its limit indicates a bug
_PUBLISHED_INTERVAL = 8  # layers between the checkpoints of PublishedPass
_SECOND_BACKWARD = "A second backward through the same forward is not supported in mode 'lowrank'. Run forward again."


class ReconstructionResult(NamedTuple):
    """The accuracy and the replay cost of one backward."""

    error: Tensor  # the largest relative error of a sampled token, as a scalar on the device
    tolerance: float
    refresh_count: int
    replayed_layers: int  # summed over the seven streams

    def report_to(self, observer: "Callable[[ReconstructionResult], None] | None") -> None:
        """Call `observer`. If it is None, read `error` from the device and raise if it exceeds `tolerance`."""
        if observer is not None:
            observer(self)
        elif (error := self.error.item()) > self.tolerance:
            raise RuntimeError(
                f"The reconstruction error {error:.1e} exceeds the tolerance {self.tolerance:.1e}, so these "
                "gradients are invalid. Were weights changed between forward and backward?"
            )


class _LayerFunction(torch.autograd.Function):
    """A layer as one autograd node with its parameters as inputs, which every ZeRO stage reduces correctly."""

    @staticmethod
    def forward(
        ctx: Any, lowrank_pass: "LowRankPass", layer: DecoderLayer, residual: Tensor, *parameters: Tensor
    ) -> Tensor:
        ctx.lowrank_pass, ctx.layer, ctx.parameters = lowrank_pass, layer, parameters
        ctx.save_for_backward(*parameters, residual if layer.index == 0 else None)
        return lowrank_pass.run_layer_forward(layer, residual)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        lowrank_pass = ctx.lowrank_pass
        ctx.lowrank_pass = None
        if lowrank_pass is None:
            raise RuntimeError(_SECOND_BACKWARD)
        if torch.is_grad_enabled():
            raise RuntimeError("create_graph is not supported in mode 'lowrank'.")
        _ = ctx.saved_tensors  # raises if one has changed since forward
        with torch.autocast(grad_output.device.type, enabled=False):
            grad_input, gradients = lowrank_pass.run_layer_backward(ctx.layer, grad_output)
        return None, None, grad_input, *(gradients.pop(parameter, None) for parameter in ctx.parameters)


def _compute_aligned_factors(*betas: Tensor) -> Tensor:
    """Return [sites, 4] with one c per row, because compiled GPU kernels copy arguments that are not aligned."""
    return add_beta_margin(torch.cat(betas))[:, None].repeat(1, 4)


class LowRankPass(ForwardPass):
    """One forward call in mode `lowrank`, and the backward through it."""

    def __init__(
        self,
        base_model: LowRankModel,
        embeddings: Tensor,
        context: Context,
        tape_config: TapeConfig,
        observer: Callable[[ReconstructionResult], None] | None,
    ) -> None:
        super().__init__(context)
        self.config, self.observer = base_model.config, observer
        self.limit = get_amplification_limit(context.dtype)
        self.tape = Tape(base_model, embeddings, context, tape_config)
        checkpoints, is_fp32 = tape_config.checkpoints, context.dtype.itemsize > 2
        self.make_schedule = partial(make_schedule, checkpoints=checkpoints, limit=self.limit, limit_by_logits=is_fp32)
        self.schedule: ReplaySchedule | None = None  # a CUDA graph sets it, so that backward needs no sync
        self._checker = self.tape.checker
        self._last_output: tuple[Tensor, int] | None = None
        self._first_trainable_layer: int | None = None
        self._backward_task_id: int | None = None

    def __call__(self, layer: DecoderLayer, *state: Tensor) -> tuple[Tensor, ...]:
        require_unmodified(layer)
        if self._last_output:
            require_same_residual(state[0], *self._last_output, layer.index)
        parameters = list(layer.parameters())
        if self._first_trainable_layer is None and any(parameter.requires_grad for parameter in parameters):
            self._first_trainable_layer = layer.index
        output = _LayerFunction.apply(self, layer, state[0], *parameters)
        is_last = layer.index + 1 == self.config.num_hidden_layers
        self._last_output = None if is_last else (output.detach(), output._version)
        return (output,)

    @staticmethod
    def select_checkpoint_layers(layer_count: int, count: int) -> set[int]:
        """Return `count` evenly spaced layer indices."""
        return {layer_count * part // (count + 1) - 1 for part in range(1, count + 1)}

    def is_residual_checkpoint(self, index: int) -> bool:
        """Return whether the input residual of sublayer `index` is saved."""
        return index % 2 == 0 and index // 2 - 1 in self.tape.checkpoints

    def plan_replays(self) -> ReplaySchedule:
        """Make the schedule for this batch, with one all-reduce and one device sync."""
        tape = self.tape
        parameter = next(tape.saved[0].sublayer.block.parameters())
        tables = tape.norms.compute_tables(len(tape.saved) // 2)
        tape.shards.all_reduce_max(tables.values, parameter)
        return self.make_schedule(tables.read_statistics())

    def run_layer_forward(self, layer: DecoderLayer, layer_input: Tensor) -> Tensor:
        """Return the output of `layer` for `layer_input` [batch, seq_len, hidden], and save its Z on the tape."""
        tape = self.tape
        residual = layer_input.detach().flatten(0, 1)
        if layer.index == 0:
            tape.saved_residuals[0] = residual
            residual = residual.to(self.context.residual_dtype).contiguous()
            tape.norms.residuals[0] = tape.fuse_small(compute_row_dots, residual, residual)
        factors = self._compute_factors(layer, residual)
        for half, sublayer in enumerate(layer.get_sublayers()):
            index, count = 2 * layer.index + half, len(sublayer.block.get_projections())
            if self.is_residual_checkpoint(index):
                tape.saved_residuals[index] = residual.clone()
            residual = SublayerForward(tape, index, SavedActivations(sublayer, [], factors[:count])).run(residual)
            del factors[:count]
        if layer.index + 1 == self.config.num_hidden_layers:
            tape.residual = residual.clone()
        return residual.view(layer_input.shape).detach()

    def _compute_factors(self, layer: DecoderLayer, residual: Tensor) -> list[Any]:
        """Return each projection's c [1], or None for CoLA, and record the guard's inputs."""
        tape = self.tape
        if not tape.streams:
            return [None] * len(SITES)
        tape.norms.record_qk_weights(layer.self_attn)
        if layer.index == 0:
            return [residual.new_zeros(1, dtype=get_accum_dtype(residual.dtype))] * len(SITES)
        betas = [projection.beta for projection in layer.get_projections()]
        aligned = tape.fuse_small(_compute_aligned_factors, *betas)
        tape.norms.factors.append(aligned[:, 0])
        return list(aligned[:, :1].unbind())

    def run_layer_backward(self, layer: DecoderLayer, grad_output: Tensor) -> tuple[Tensor, dict[Tensor, Tensor]]:
        """Return the gradient of the input of `layer`, and a gradient for each of its trainable parameters."""
        if self._backward_task_id is None:
            self._start_backward(layer)
        elif self._backward_task_id != torch._C._current_graph_task_id():
            raise RuntimeError(_SECOND_BACKWARD)
        assert self.schedule is not None
        grad_residual = grad_output.contiguous().flatten(0, 1)
        gradients: dict[Tensor, Tensor] = {}
        for half in (1, 0):
            index = 2 * layer.index + half
            sublayer_backward = SublayerBackward(self.tape, index, self.schedule, self._next_factors[half])
            self._next_factors[half] = self.tape.saved[index].factors
            grad_residual, sublayer_gradients = sublayer_backward.run(grad_residual)
            del sublayer_backward  # frees its matrices before the next sublayer casts its own
            gradients |= sublayer_gradients
        if layer.index in (0, self._first_trainable_layer):
            # A non-finite gradient makes DeepSpeed skip the step on every rank, without a device sync here.
            nan_if_invalid = torch.where(self._checker.compute_error() > self._tolerance, torch.nan, 0)
            for target in (grad_residual, *list(gradients.values())[:1]):
                target.view(-1)[0] += nan_if_invalid
        if layer.index == 0:
            del self.tape
        return grad_residual.view(grad_output.shape), gradients

    def _start_backward(self, layer: DecoderLayer) -> None:
        self._backward_task_id = torch._C._current_graph_task_id()
        if layer.index + 1 < self.config.num_hidden_layers:
            rewind_tape(self.tape, layer.index)
        self.schedule = self.schedule or self.plan_replays()
        self._next_factors = [saved.factors for saved in self.tape.saved[-2:]]  # arbitrary, since G starts at zero
        torch.autograd.Variable._execution_engine.queue_callback(self._report_reconstruction)

    @property
    def _tolerance(self) -> float:
        return _TOLERANCE_FACTOR * self.limit * FP32_ROUNDING

    def _report_reconstruction(self) -> None:
        """Called by autograd at the end of backward, even if that stops before layer 0."""
        assert self.schedule is not None
        result = ReconstructionResult(self._checker.compute_error(), self._tolerance, *self.schedule.count_replays())
        result.report_to(self.observer)


class PublishedPass(LowRankPass):
    """CR-Net's published recomputation, for comparison in `profile` only: its gradients are wrong unless β is near 1.

    It saves every residual, and Y at every eighth layer, and inverts in the compute precision with no guard.
    """

    def __init__(self, base_model: LowRankModel, embeddings: Tensor, context: Context, *arguments: Any) -> None:
        context = replace(context, residual_dtype=embeddings.dtype, stream_dtype=context.dtype)
        super().__init__(base_model, embeddings, context, *arguments)
        self.limit = math.inf

    @staticmethod
    def select_checkpoint_layers(layer_count: int, count: int) -> set[int]:
        return set(range(_PUBLISHED_INTERVAL - 1, layer_count - 1, _PUBLISHED_INTERVAL))

    def is_residual_checkpoint(self, index: int) -> bool:
        return index > 0

    def plan_replays(self) -> ReplaySchedule:
        starts = {0: 0} | {layer: layer + 1 for layer in self.tape.checkpoints}
        replay_starts = {(site, layer): start for site in SITES for layer, start in starts.items()}
        return ReplaySchedule(replay_starts, set(self.tape.saved_residuals))

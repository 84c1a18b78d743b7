"""One micro-batch as two graphs: forward with the loss and the guard's tables, and backward under one schedule."""

import copy
import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ds_lowrank.graphs.coverage import GraphInputs
from ds_lowrank.graphs.cuda import CudaRecorder
from ds_lowrank.graphs.emulator import EmulatedRecorder
from ds_lowrank.graphs.gradient_sums import GradientSums
from ds_lowrank.model.context import ForwardPass
from ds_lowrank.model.local_attention import PackedDocuments
from ds_lowrank.recompute.guard import GRAPH_MARGIN, NormTables, ReplaySchedule
from ds_lowrank.recompute.layer_validation import HOOK_ATTRIBUTES
from ds_lowrank.recompute.lowrank import LowRankPass, ReconstructionResult

_DOCUMENT_MARGIN = 1.5  # the capacity for documents, as a multiple of the captured batch's count
_SAMPLED_ELEMENTS = 4096  # of each gradient, for the comparison with the eager one
# Attention's backward adds in no fixed order, so equal runs differ by roundings. A stale address gives errors near 1.
_GRADIENT_TOLERANCE, _LOSS_TOLERANCE = 0.1, 2e-3


class GraphMismatchError(RuntimeError):
    """A replay's result differs from that of the eager run of the same batch."""


def _alias_module(module: nn.Module, aliases: dict[Any, Any]) -> Any:
    """Return a shallow copy of `module` without hooks, whose parameters are the `aliases` of the original's."""
    alias = copy.copy(module)
    alias._parameters = {name: aliases.get(parameter) for name, parameter in module._parameters.items()}
    alias._modules = {name: child and _alias_module(child, aliases) for name, child in module._modules.items()}
    vars(alias).update({name: OrderedDict() for name in HOOK_ATTRIBUTES})
    return alias


def _sample_gradient(gradient: Tensor) -> Tensor:
    stride = (gradient.numel() // _SAMPLED_ELEMENTS) | 1
    return gradient.flatten()[::stride].to(torch.float32, copy=True).nan_to_num_(0, 0, 0)


class _Trace:
    """The results of one forward and backward of the model. After a capture, they are the graphs' static outputs."""

    def __init__(self, model: Any, keywords: dict[str, Any], receive: Callable[[Tensor, Tensor], Tensor]) -> None:
        """`receive(parameter, gradient)` consumes each gradient, and returns the tensor to store in `gradients`."""
        self.gradients: dict[Tensor, Tensor] = {}
        self.reconstructions: list[ReconstructionResult] = []
        self.tables: NormTables | None = None
        self._model, self._keywords, self._receive = model, keywords, receive
        self._pass: ForwardPass | None = None

    def run_forward(self) -> None:
        # The parameters' own autograd nodes carry DeepSpeed's hooks and belong to the default stream.
        self._aliases = {p: nn.Parameter(p.data, p.requires_grad) for p in self._model.parameters()}
        model = _alias_module(self._model, self._aliases)
        recompute = replace(model.model.recompute, observer=self.reconstructions.append)

        def start_pass(*arguments: Any) -> ForwardPass:
            self._pass = recompute(*arguments)
            return self._pass

        model.model.recompute = start_pass
        self.loss: Tensor = type(model).forward(model, **self._keywords).loss
        if type(self._pass) is LowRankPass:
            self.tables = self._pass.tape.norms.compute_tables(len(model.model.layers))
            self.make_schedule = self._pass.make_schedule

    def run_backward(self, grad_loss: Tensor, schedule: ReplaySchedule | None) -> None:
        def receive_gradient(parameter: Tensor, alias: Tensor) -> None:
            assert alias.grad is not None
            self.gradients[parameter] = self._receive(parameter, alias.grad)
            alias.grad = None

        if type(self._pass) is LowRankPass:
            self._pass.schedule = schedule
        self._pass = None
        hooks = [
            alias.register_post_accumulate_grad_hook(partial(receive_gradient, parameter))
            for parameter, alias in self._aliases.items()
            if alias.requires_grad
        ]
        with torch.autocast(grad_loss.device.type, enabled=False):
            self.loss.backward(grad_loss)
        self.loss = self.loss.detach()
        for hook in hooks:
            hook.remove()


class GraphedMicroBatch:
    """A forward and a backward graph with their static inputs, for one batch shape and one replay schedule."""

    def __init__(self, model: Any, inputs: GraphInputs, sums: GradientSums, schedule: ReplaySchedule | None) -> None:
        """Run `inputs` eagerly, which compiles and checks every kernel, then capture and verify the graphs.

        The backward graph uses `schedule` if that is safe for `inputs`, and otherwise a new one. `sums` is unchanged.
        """
        device = inputs.input_ids.device
        recorder = CudaRecorder(device) if device.type == "cuda" else EmulatedRecorder()
        self._sums, self.schedule = sums, schedule
        self._allocate_inputs(inputs)
        self._load_inputs(inputs)

        reference = _Trace(model, self._keywords, lambda _parameter, gradient: _sample_gradient(gradient))
        with recorder.use_capture_stream():
            reference.run_forward()
            if reference.tables is None:
                self.schedule = None
            else:
                statistics = reference.tables.read_statistics()
                if schedule is None or reference.make_schedule(statistics, base=schedule) != schedule:
                    self.schedule = reference.make_schedule(statistics, margin=GRAPH_MARGIN)
            reference.run_backward(self._grad_loss, self.schedule)

        self._keywords["input_ids"].zero_()  # so that verification fails if the graph reads a stale copy of the input
        self._trace = _Trace(model, self._keywords, partial(_add_to_buffer, sums.buffers))
        self._replay_forward = recorder.capture_graph(self._trace.run_forward)
        self._replay_backward = recorder.capture_graph(
            partial(self._trace.run_backward, self._grad_loss, self.schedule)
        )
        self._verify_replay(inputs, reference)
        del reference
        self.pool_usage = recorder.measure_pool()

    def _allocate_inputs(self, inputs: GraphInputs) -> None:
        input_ids = torch.empty_like(inputs.input_ids, memory_format=torch.contiguous_format)
        self._grad_loss = input_ids.new_ones((), dtype=torch.float32)
        self._keywords: dict[str, Any] = {"input_ids": input_ids, "labels": input_ids.to(torch.int64, copy=True)}
        if inputs.token_count is not None:
            self._keywords["num_items_in_batch"] = torch.empty_like(self._grad_loss)
        self.document_capacity = 0
        if inputs.position_ids is not None:
            self.document_capacity = min(input_ids.numel(), int(_DOCUMENT_MARGIN * inputs.document_count) + 16)
            position_ids = torch.empty_like(inputs.position_ids, device=input_ids.device)
            self._keywords["document_lengths"] = PackedDocuments(position_ids, self.document_capacity)

    def _load_inputs(self, inputs: GraphInputs) -> None:
        self._keywords["input_ids"].copy_(inputs.input_ids)
        self._keywords["labels"].copy_(inputs.labels)
        if inputs.token_count is not None:
            self._keywords["num_items_in_batch"].fill_(inputs.token_count)
        if inputs.position_ids is not None:
            self._keywords["document_lengths"].position_ids.copy_(inputs.position_ids, non_blocking=True)

    def _verify_replay(self, inputs: GraphInputs, reference: _Trace) -> None:
        loss, expected_loss = self.replay_forward(inputs).item(), reference.loss.item()
        if math.isfinite(expected_loss) and not math.isclose(loss, expected_loss, rel_tol=_LOSS_TOLERANCE):
            raise GraphMismatchError(f"the replayed loss is {loss:.5f}, and the eager one {expected_loss:.5f}")
        if not self._sums.is_empty:
            return  # the backward graph would add to a step's sums; a model's first capture has empty sums
        self._replay_backward()
        samples = [(_sample_gradient(self._trace.gradients[p]), sample) for p, sample in reference.gradients.items()]
        self._sums.clear_sums()
        pairs = [torch.stack(((actual - expected).norm(), expected.norm())) for actual, expected in samples]
        norms = torch.stack(pairs).cpu()
        # A single β's gradient is a sum that may cancel, so all β count as one vector.
        is_scalar = torch.tensor([len(expected) == 1 for _, expected in samples])
        errors, sizes = torch.cat((norms[~is_scalar], norms[is_scalar].norm(dim=0, keepdim=True))).T
        if (errors > _GRADIENT_TOLERANCE * sizes).any():
            max_error = (errors / sizes).nan_to_num(0).max()
            raise GraphMismatchError(f"a replayed gradient differs from the eager one by {max_error:.0%}")

    def replay_forward(self, inputs: GraphInputs) -> Tensor:
        """Return the loss, in a static tensor that the next replay overwrites."""
        self._load_inputs(inputs)
        self._replay_forward()
        return self._trace.loss

    def is_schedule_safe(self) -> bool:
        """Whether the captured schedule is safe for the batch of the last forward replay. Synchronizes the device."""
        if (tables := self._trace.tables) is None:
            return True
        return self._trace.make_schedule(tables.read_statistics(), base=self.schedule) == self.schedule

    def make_new_schedule(self) -> ReplaySchedule | None:
        """Return the schedule that a capture would make for the batch of the last forward replay."""
        tables = self._trace.tables
        return None if tables is None else self._trace.make_schedule(tables.read_statistics(), margin=GRAPH_MARGIN)

    def replay_backward(self, grad_loss: Tensor) -> list[ReconstructionResult]:
        """Add the gradients of the last forward replay, scaled by `grad_loss`, to the sums."""
        self._grad_loss.copy_(grad_loss)
        self._replay_backward()
        self._sums.add_replayed_gradients(self._trace.gradients)
        return [result._replace(error=result.error.clone()) for result in self._trace.reconstructions]


def _add_to_buffer(buffers: dict[Tensor, Tensor], parameter: Tensor, gradient: Tensor) -> Tensor:
    return buffers[parameter].add_(gradient) if buffers else gradient

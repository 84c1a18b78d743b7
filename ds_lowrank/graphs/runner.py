"""Chooses, for each call of a model, between replaying its graphs, capturing them, and running eagerly."""

import logging
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from ds_lowrank.errors import format_error
from ds_lowrank.graphs.coverage import GraphInputs, compute_graph_key, parse_inputs
from ds_lowrank.graphs.cuda import PoolUsage
from ds_lowrank.graphs.gradient_sums import GradientSums
from ds_lowrank.graphs.micro_batch import GraphedMicroBatch
from ds_lowrank.recompute.guard import ReplaySchedule

_logger = logging.getLogger(__name__)
_BREAK_EVEN_REPLAYS = 16  # graphs that are released sooner have cost more time than they saved
_REVIEW_INTERVAL = 100  # optimizer steps between the checks for a cheaper schedule
_MIN_SAVED_FRACTION, _MIN_SAVED_LAYERS = 0.25, 16  # the saving in replayed stream layers that justifies a capture


class _ReplayNode(torch.autograd.Function):
    """The loss of a forward replay. Its backward replays the backward graph, which adds to the gradient sums."""

    @staticmethod
    def forward(ctx: Any, _anchor: Tensor, loss: Tensor, replay_backward: Callable[[Tensor], None]) -> Tensor:
        ctx.replay_backward = replay_backward
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[None, ...]:
        replay_backward, ctx.replay_backward = ctx.replay_backward, None
        if replay_backward is None or torch.is_grad_enabled():
            raise RuntimeError("Neither create_graph nor a second backward through one forward is supported.")
        replay_backward(grad_loss)
        return None, None, None


class GraphRunner:
    """Owns the graphs of `model`, whose backward replays add to `sums`."""

    def __init__(self, model: Any, sums: GradientSums) -> None:
        self.capture_count = self.replay_count = 0
        # Retained when the graphs are released, so that results do not depend on releases.
        self.schedule: ReplaySchedule | None = None
        self.on_replay: Callable[[torch.Size, bool], None] = lambda _shape, _masked: None
        self._model, self._sums = model, sums
        self._graphs: GraphedMicroBatch | None = None
        self._key: Hashable | None = None  # of the latest call
        self._node: Callable[[], Any] = lambda: None
        self._anchor = torch.zeros((), requires_grad=True)  # makes autograd record the node
        self._has_failed = False
        self._repeat_count = self._required_repeats = self._replays_since_release = 0

    @property
    def pool_usage(self) -> PoolUsage:
        return self._graphs.pool_usage if self._graphs else PoolUsage()

    @property
    def awaits_backward(self) -> bool:
        """Whether a replayed loss is alive whose backward has not run."""
        return getattr(self._node(), "replay_backward", None) is not None

    def release_graphs(self) -> None:
        """Free the memory pool. The next covered call captures again."""
        self._graphs, self._replays_since_release = None, 0

    def reset_state(self) -> None:
        """Release the graphs and drop the schedule, as in a run that resumes from a DeepSpeed checkpoint."""
        self.release_graphs()
        self.schedule, self._required_repeats = None, 0

    def replay_forward(self, arguments: tuple[Any, ...], keywords: dict[str, Any], step: int) -> Any:
        """Return the model's output for this call at optimizer step `step`, or None if the call must run eagerly."""
        if self._has_failed or self.awaits_backward or not (self._sums.buffers or self._sums.is_empty):
            return None  # the pool still holds activations or gradients
        is_training = torch.is_grad_enabled() and self._model.training
        if not is_training and self._graphs is None:
            return None
        inputs = parse_inputs(self._model, arguments, keywords) if is_training else None
        if not self._should_use_graphs(inputs and compute_graph_key(self._model, inputs)):
            return None
        assert inputs is not None
        try:
            loss = self._replay_with_safe_schedule(inputs, step)
        except RuntimeError as error:
            self._has_failed, self._graphs = True, None
            _logger.warning(f"CUDA graphs do not work here, so training runs eagerly and slower: {format_error(error)}")
            return None
        if loss is None:
            return None
        self.on_replay(inputs.input_ids.shape, inputs.position_ids is not None)
        self._replays_since_release += 1
        loss = _ReplayNode.apply(self._anchor, loss, self._bind_backward())
        self._node = weakref.ref(loss.grad_fn)
        return CausalLMOutputWithPast(loss=loss)

    def _should_use_graphs(self, key: Hashable | None) -> bool:
        """A new `key` releases the graphs. If keys change often, exponential backoff delays the next capture."""
        if key != self._key:
            if self._graphs:
                was_wasted = self._replays_since_release < _BREAK_EVEN_REPLAYS
                self._required_repeats = max(2, 4 * self._required_repeats) if was_wasted else 0
            self.release_graphs()
            self._key, self._repeat_count = key, 0
        else:
            self._repeat_count += 1
        if key is None or self._repeat_count < self._required_repeats:
            return False
        return self._replays_since_release > 0 or self._sums.is_empty  # a first capture is verified on empty sums

    def _replay_with_safe_schedule(self, inputs: GraphInputs, step: int) -> Tensor | None:
        if self._graphs is None or inputs.document_count > self._graphs.document_capacity:
            self._capture_graphs(inputs)
        loss = self._get_graphs().replay_forward(inputs)
        if step and step % _REVIEW_INTERVAL == 0 and self._sums.is_empty and self._has_cheaper_schedule():
            self.schedule = None
        elif self._get_graphs().is_schedule_safe():
            return loss
        del loss
        self._capture_graphs(inputs)
        loss = self._get_graphs().replay_forward(inputs)
        return loss if self._get_graphs().is_schedule_safe() else None

    def _get_graphs(self) -> GraphedMicroBatch:
        assert self._graphs is not None
        return self._graphs

    def _capture_graphs(self, inputs: GraphInputs) -> None:
        self._graphs = None  # so that two pools never exist at once
        self._graphs = GraphedMicroBatch(self._model, inputs, self._sums, self.schedule)
        self.schedule = self._graphs.schedule
        self.capture_count += 1

    def _has_cheaper_schedule(self) -> bool:
        new_schedule = self._get_graphs().make_new_schedule()
        if new_schedule is None or self.schedule is None:
            return False
        layers, new_layers = self.schedule.count_replays()[1], new_schedule.count_replays()[1]
        return layers - new_layers >= max(_MIN_SAVED_LAYERS, _MIN_SAVED_FRACTION * layers)

    def _bind_backward(self) -> Callable[[Tensor], None]:
        graphs, observer = self._get_graphs(), self._model.model.recompute.observer
        versions = [parameter._version for parameter in self._sums.parameters]

        def replay_backward(grad_loss: Tensor) -> None:
            if versions != [parameter._version for parameter in self._sums.parameters]:
                raise RuntimeError("A parameter was modified between forward and backward. Run forward again.")
            self.replay_count += 1
            for result in graphs.replay_backward(grad_loss):
                result.report_to(observer)

        return replay_backward

"""Patches an engine's `forward`, `backward` and `step` to replay CUDA graphs.

A replay runs none of DeepSpeed's gradient hooks. Every gradient, replayed or eager, is therefore accumulated in
`GradientSums`, and the sums are flushed to DeepSpeed once in each optimizer step.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from ds_lowrank.graphs.gradient_sums import GradientSums
from ds_lowrank.graphs.runner import GraphRunner
from ds_lowrank.settings.zero_config import ZeroConfig


def install_graphs(engine: Any, zero_config: ZeroConfig) -> None:
    """Patch `engine` and set `engine.graphs` to its GraphRunner, if the model has a language-model head."""
    if hasattr(engine.module, "lm_head"):
        _GraphAdapter(engine, zero_config)


def _call_before(owner: Any, name: str, action: Callable[[], None]) -> None:
    method = getattr(owner, name)

    @wraps(method)
    def call_both(*arguments: Any, **keywords: Any) -> Any:
        action()
        return method(*arguments, **keywords)

    setattr(owner, name, call_both)


class _GraphAdapter:
    def __init__(self, engine: Any, zero_config: ZeroConfig) -> None:
        self._engine = engine
        self._sums = GradientSums(engine.module.parameters(), zero_config.gradient_dtype, zero_config.accumulating)
        self._runner = engine.graphs = GraphRunner(engine.module, self._sums)
        self._is_flushed = False  # between the flush and the update, DeepSpeed handles any further gradient
        for parameter in self._sums.parameters:
            parameter.register_post_accumulate_grad_hook(self._accumulate_gradient)

        self._forward, engine.forward = engine.forward, self._run_forward
        self._update, engine._take_model_step = engine._take_model_step, self._run_update
        self._reduce = engine.allreduce_gradients if engine.enable_backward_allreduce else lambda: None
        engine.allreduce_gradients, engine.enable_backward_allreduce = self._finish_backward, True
        self._group_indices: dict[Tensor, int] = {}
        if zero_config.stage:
            optimizer = engine.optimizer
            self._group_indices = {p: index for index, group in enumerate(optimizer.bit16_groups) for p in group}
            self._process, optimizer.process_gradients = optimizer.process_gradients, self._process_if_flushed
        if zero_config.stage < 2:  # zero_grad clears accumulated gradients, except at stage 2
            for owner in (engine, engine.optimizer):
                _call_before(owner, "zero_grad", self._clear_sums)
        for name in ("save_checkpoint", "load_checkpoint"):  # DeepSpeed's checkpoints omit the replay schedule
            _call_before(engine, name, self._runner.reset_state)

    def _run_forward(self, *arguments: Any, **keywords: Any) -> Any:
        """Replace the model's `forward` for this call only, so that copies and direct calls are unaffected."""
        model = self._engine.module
        if self._is_flushed or "forward" in vars(model) or model._compiled_call_impl or torch.compiler.is_compiling():
            return self._forward(*arguments, **keywords)
        model.forward = self._replay_or_run_model
        try:
            return self._forward(*arguments, **keywords)
        finally:
            vars(model).pop("forward", None)

    def _replay_or_run_model(self, *arguments: Any, **keywords: Any) -> Any:
        model = self._engine.module
        del model.forward
        output = self._runner.replay_forward(arguments, keywords, self._engine.global_steps)
        return model.forward(*arguments, **keywords) if output is None else output

    def _accumulate_gradient(self, parameter: Tensor) -> None:
        if not self._is_flushed and parameter.grad is not None:
            self._sums.add_gradient(parameter, parameter.grad)
            parameter.grad = None

    def _process_if_flushed(self, parameter: Tensor, group_index: int) -> None:
        """Replaces ZeRO's `process_gradients`, which would consume a gradient before it is added to the sums."""
        if self._is_flushed:
            self._process(parameter, group_index)

    def _finish_backward(self) -> None:
        """Replaces `allreduce_gradients`, to defer the reduction until the sums are flushed."""
        if self._is_flushed:
            self._reduce()
        elif self._engine.is_gradient_accumulation_boundary() and not self._runner.awaits_backward:
            self._flush_sums()

    def _flush_sums(self) -> None:
        self._is_flushed = True
        for parameter, total in self._sums.pop_sums():
            parameter.grad = total
            if parameter in self._group_indices:
                self._process(parameter, self._group_indices[parameter])
        self._reduce()

    def _clear_sums(self) -> None:
        if not self._is_flushed and not self._sums.is_empty:
            self._sums.clear_sums()

    def _run_update(self, *arguments: Any) -> None:
        """Replaces `_take_model_step`, to flush any remaining sums before the update and clear them after it."""
        if not self._is_flushed:
            self._flush_sums()
        self._update(*arguments)
        self._sums.clear_sums()
        self._is_flushed = False

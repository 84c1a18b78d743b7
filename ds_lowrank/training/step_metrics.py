"""Collects each optimizer step's metrics in `engine.step_report`."""

import math
import time
from dataclasses import replace
from functools import cache, partial
from inspect import signature
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ds_lowrank.distributed import process_group
from ds_lowrank.integrations.deepspeed.monitors import use_step_axis_in_monitors, wrap_engine_step
from ds_lowrank.model.counts import count_parameters_and_flops
from ds_lowrank.planning.gpu_specs import get_peak_flops
from ds_lowrank.planning.memory_model import Workload, compare_memory
from ds_lowrank.recompute import ReconstructionResult, find_base_model
from ds_lowrank.reporting.formatting import format_memory
from ds_lowrank.settings.zero_config import ZeroConfig
from ds_lowrank.training.memory_monitor import MemoryMonitor

_MAX_OVERHEAD_FRACTION = 0.01  # of the run's time, for tracing and measuring new batch shapes
_INITIAL_LOGGED_STEPS = 2  # the optimizer allocates its state during the first


def to_finite(value: Any) -> float | None:
    """Return `value` as a float, or None if it is NaN or infinite, which JSON cannot represent."""
    return float(value) if value is not None and math.isfinite(value) else None


class StepMetricsCollector:
    """Hooks into the forward and `step` of `engine`, and prints memory every `print_every` steps (0: never).

    With `trace_memory`, the metrics include the memory predicted for this model and its baselines.
    """

    def __init__(
        self, engine: Any, zero_config: ZeroConfig, print_every: int = 0, *, trace_memory: bool = True
    ) -> None:
        self._trace_memory = trace_memory
        self._engine, self._zero_config, self._print_every = engine, zero_config, print_every
        self._base_model = find_base_model(engine.module)
        self._base_model.recompute = replace(self._base_model.recompute, observer=_ReconstructionObserver())
        self._signature = signature(self._base_model.forward)
        self._memory_monitor = MemoryMonitor(engine, self._base_model.layers[0], engine.device)
        self._peak_flops = get_peak_flops(engine.device, zero_config.compute_dtype)
        self._count_flops = cache(partial(count_parameters_and_flops, self._base_model.config))
        self._shapes: list[tuple[int, int]] = []  # (batch_size, seq_len) of this step's micro-batches
        self._trace: tuple[tuple[int, int], dict[str, int]] | None = None  # the last traced shape and its metrics
        self._step_count, self._overhead_seconds, self._creation_time = 0, 0.0, time.perf_counter()
        self._base_model.register_forward_pre_hook(self._on_forward, with_kwargs=True, prepend=True)
        if engine.graphs:
            engine.graphs.on_replay = self._start_micro_batch
        use_step_axis_in_monitors(engine)
        self._engine_step = wrap_engine_step(engine, self._run_step)
        engine.step_report = None

    def _on_forward(self, module: Any, inputs: tuple[Any, ...], options: dict[str, Any]) -> None:
        if not (torch.is_grad_enabled() and module.training):
            return
        arguments = self._signature.bind(*inputs, **options).arguments
        batch = arguments["inputs_embeds"] if arguments.get("input_ids") is None else arguments["input_ids"]
        self._start_micro_batch(batch.shape, arguments.get("document_lengths") is not None)

    def _start_micro_batch(self, shape: torch.Size, masked: bool) -> None:
        self._shapes.append((shape[0], shape[1]))
        if len(self._shapes) > 1:
            return
        self._step_start_time, self._masked = time.perf_counter(), masked
        is_rank_zero = process_group.get_rank() == 0
        is_affordable = self._overhead_seconds <= _MAX_OVERHEAD_FRACTION * (self._step_start_time - self._creation_time)
        is_trace_due = self._trace is None or (self._trace[0] != self._shapes[0] and is_affordable)
        self._needs_trace = is_rank_zero and is_trace_due
        self._memory_monitor.start_step(is_rank_zero and (is_trace_due or self._step_count < _INITIAL_LOGGED_STEPS))
        self._overhead_seconds += time.perf_counter() - self._step_start_time

    def _run_step(self, *arguments: Any, **options: Any) -> None:
        engine = self._engine
        group, steps = engine.basic_optimizer.param_groups[0], engine.global_steps
        lr = None if group["lr"] is None else float(group["lr"]) / (group.get("lr_factor") or 1.0)
        self._engine_step(*arguments, **options)
        if engine.global_steps == steps or not self._shapes:
            return
        error, refresh_count = self._reduce_reconstruction()
        norm = engine.get_global_grad_norm()
        if norm is None:
            norm = getattr(engine.optimizer, "unclipped_norm", None)
        skipped = not engine.was_step_applied()
        end_time = time.perf_counter()
        seconds = end_time - self._step_start_time
        token_count = process_group.get_world_size() * sum(map(math.prod, self._shapes))
        flops = sum(math.prod(shape) * self._count_flops(shape[1])["flops_per_token"] for shape in self._shapes)
        self._step_count += 1
        engine.step_report = report = {
            "step": engine.global_steps,
            "lr": lr,
            "grad_norm": None if skipped else to_finite(norm),
            "tokens_per_second": token_count / seconds,
            "mfu": flops / seconds / self._peak_flops,
            "skipped": skipped,
            "reconstruction_error": error,
            "refreshes": refresh_count,
            "graph_captures": engine.graphs.capture_count if engine.graphs else None,
            "memory": self._collect_memory_metrics(engine.global_steps),
        }
        self._shapes.clear()
        self.send_to_monitors(report | report["memory"])
        is_print_due = self._print_every and (self._step_count == 1 or report["step"] % self._print_every == 0)
        if is_print_due and process_group.get_rank() == 0:
            print(f"ds-lowrank step {report['step']}  {format_memory(report['memory'])}", flush=True)
        if self._needs_trace:
            self._overhead_seconds += time.perf_counter() - end_time

    def send_to_monitors(self, values: dict[str, Any]) -> None:
        """Write the numeric entries of `values` to DeepSpeed's monitors, on rank 0."""
        if not self._engine.monitor.enabled or process_group.get_rank():
            return
        step = self._engine.global_steps
        numbers = {name: float(value) for name, value in values.items() if isinstance(value, int | float)}
        self._engine.monitor.write_events([(f"lowrank/{name}", value, step) for name, value in numbers.items()])

    def _reduce_reconstruction(self) -> tuple[float | None, int | None]:
        """Return the maximum reconstruction error and refresh count over micro-batches and ranks."""
        results = self._base_model.recompute.observer
        if not isinstance(results, _ReconstructionObserver) or not results:
            return None, None
        error: Tensor = torch.stack([result.error for result in results]).max()
        maxima = torch.stack((error, torch.full_like(error, max(result.refresh_count for result in results))))
        results.clear()
        if process_group.get_world_size() > 1:
            # Any group but DeepSpeed's would create a second NCCL communicator when memory is already full.
            dist.all_reduce(maxima, dist.ReduceOp.MAX, self._engine.data_parallel_group)
        max_error, refresh_count = maxima.tolist()
        return min(max_error, torch.finfo(torch.float32).max), int(refresh_count)

    def _collect_memory_metrics(self, step: int) -> dict[str, Any]:
        """Return the measured and traced bytes of `step` and, under "how", the method behind each value."""
        metrics, methods = {}, {}
        for name, measurement in self._memory_monitor.finish_step(step).items():
            metrics[name] = measurement.bytes
            methods[name] = "measured this step" if measurement.step == step else f"measured at step {measurement.step}"
        if self._needs_trace:
            model, shape = self._base_model, self._shapes[0]
            workload = Workload(model.config, model.recompute, *shape, self._zero_config, self._masked)
            self._trace = shape, compare_memory(workload).get_metrics() if self._trace_memory else {}
        if self._trace:
            shape, traced = self._trace
            suffix = "" if shape == self._shapes[0] else f", for a batch of {shape[0]} × {shape[1]}"
            metrics |= traced
            methods |= dict.fromkeys(traced, f"traced by shapes{suffix}")
        return metrics | {"how": {name: None if metrics[name] is None else methods[name] for name in metrics}}


class _ReconstructionObserver(list[ReconstructionResult]):
    """Collects each backward's result. It copies as None, so a copied model raises on a failed reconstruction."""

    __call__ = list.append

    def __reduce_ex__(self, _protocol: Any) -> Any:
        return type(None), ()

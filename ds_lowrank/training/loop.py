"""The training loop: optimizer steps, validation, checkpoints and shutdown."""

import logging
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from rich.console import Console

from ds_lowrank.checkpoint.manager import CheckpointManager
from ds_lowrank.config.resolve import ResolvedConfig
from ds_lowrank.distributed import process_group
from ds_lowrank.distributed.process_group import run_and_all_gather, run_on_rank_zero
from ds_lowrank.distributed.signals import StopRequest
from ds_lowrank.distributed.watchdog import Watchdog
from ds_lowrank.errors import RunError
from ds_lowrank.inference.evaluate import evaluate_model, format_evaluation_lines
from ds_lowrank.integrations.deepspeed.engine_state import can_reduce_loss_scale
from ds_lowrank.reporting.console import TrainingDisplay, handle_broken_pipe
from ds_lowrank.reporting.formatting import format_number
from ds_lowrank.runs.directory import RunDirectory
from ds_lowrank.runs.divergence import DivergenceMonitor
from ds_lowrank.training.batches import Batch, DistributedBatchLoader
from ds_lowrank.training.run_data import RunData
from ds_lowrank.training.step import accumulate_gradients
from ds_lowrank.training.step_metrics import StepMetricsCollector, to_finite

_BETA_RECORD_COUNT = 100  # the number of steps in a run whose record includes β
_ERROR_BARRIER_SECONDS = 30  # how long a failed rank waits for the others, since saving is collective
_ADVICE = "Run it again with a lower --lr or --clip, and it rolls back to its last healthy checkpoint."
log = logging.getLogger(__name__)


def describe_instability(divergence: DivergenceMonitor) -> str:
    """Return the message for a run whose `divergence.is_unstable` is true."""
    if step := divergence.diverged_at:
        return f"The loss diverged at step {step}, from {divergence.best_loss:.3f}, and has not recovered. {_ADVICE}"
    return f"The last {divergence.consecutive_skips} steps had a non-finite gradient and were skipped. {_ADVICE}"


@dataclass
class TrainingLoop:
    """Trains `engine` from its current step to `job.steps`. Every rank runs it; `data` is open on rank 0 only."""

    engine: Any
    resolved_config: ResolvedConfig
    directory: RunDirectory
    data: RunData
    console: Console
    watchdog: Watchdog
    divergence: DivergenceMonitor
    token_count: int

    def run(self, print_every: int, trace_memory: bool) -> None:
        """Train until the last step, a stop signal or an error, and then save. Print every `print_every` steps."""
        config, engine, directory, reader = self.resolved_config, self.engine, self.directory, self.data.reader
        job = config.job
        self._collector = StepMetricsCollector(engine, config.zero_config, trace_memory=trace_memory)
        self._checkpoints = CheckpointManager(
            engine, directory.checkpoints, job.keep, job.keep_every, directory.mark_saved
        )
        self._checkpoints.set_last_healthy_step(self.divergence.last_healthy_step)
        self._reader_state = reader.state_dict() if reader else None
        self._consecutive_failures, self._can_save = 0, False
        self._separator = run_on_rank_zero(lambda: self.data.corpus.encoder.end_of_text) if job.mask_documents else None
        remaining_steps = job.steps - engine.global_steps
        batches = DistributedBatchLoader(reader, config.global_batch, job.seq_len, remaining_steps, self._separator)
        with (
            closing(batches),
            StopRequest(self.watchdog.use_shutdown_timeout) as stop,
            handle_broken_pipe(self.console) as output,
        ):
            try:
                if job.init_from and job.eval_data and not engine.global_steps:
                    metrics = self._run_validation(0)
                    run_on_rank_zero(lambda: directory.record_initial_validation(metrics))
                with TrainingDisplay(self.console, job.steps, config.recompute.mode, print_every) as display:
                    self._run_steps(batches, display, lambda: bool(stop) or output.is_broken)
            except Exception:
                self._save_on_error()
                raise
            if not self.divergence.is_unstable:
                self._checkpoints.set_last_healthy_step(engine.global_steps)  # no later step can confirm it
            if engine.global_steps < job.steps:
                self.console.print(f"Saving step {engine.global_steps}. The save continues even if the launcher exits.")
            self._save_checkpoint()
            self._report_outcome()

    def _run_steps(
        self, batches: DistributedBatchLoader, display: TrainingDisplay, should_stop: Callable[[], bool]
    ) -> None:
        """Run optimizer steps until `job.steps`, or until `should_stop()` is true on any rank."""
        job, stopping = self.resolved_config.job, False
        while self.engine.global_steps < job.steps and not stopping:
            start_time = time.perf_counter()
            if (batch := batches.get_next_batch(should_stop)) is None:
                return
            loss, stopping, save_failed = self._train_on_batch(batch, should_stop)
            seconds = time.perf_counter() - start_time

            record = self._build_step_record(batch, loss, seconds)
            step = record["step"]
            try:
                if job.eval_data and (step % job.eval_every == 0 or step == job.steps):
                    record["validation"] = self._run_validation(step)
            except Exception:
                if process_group.get_rank() == 0:  # the step itself succeeded
                    self.directory.append_metrics(record)
                raise
            run_on_rank_zero(partial(self.directory.append_metrics, record))
            if process_group.get_rank() == 0:
                display.report_step(record, seconds)
            self._check_divergence(record)

            if save_failed:
                self._checkpoints.wait_for_save()  # raises the background save's error
            is_save_due = any(interval and step % interval == 0 for interval in (job.save_every, job.keep_every))
            is_save_due |= step == 1 and job.init_from is not None  # the run then no longer needs its source
            if is_save_due and not (stopping or step == job.steps or self._consecutive_failures):
                self._save_checkpoint(background=True)

    def _train_on_batch(self, batch: Batch, should_stop: Callable[[], bool]) -> tuple[float, bool, bool]:
        """Run one optimizer step. Return its mean loss, whether any rank should stop, and whether any save failed."""
        local_loss = accumulate_gradients(self.engine, batch.sequences, batch.target_count, self._separator)
        self._can_save = False  # until the weights, optimizer state and counters are consistent again
        self.engine.step()
        results = run_and_all_gather(lambda: (local_loss.item(), should_stop(), self._checkpoints.has_failed()))
        local_losses, stop_requests, failed_saves = zip(*results, strict=True)
        self.token_count += batch.token_count
        self._reader_state = batch.reader_state
        self._can_save = True
        return sum(local_losses), any(stop_requests), any(failed_saves)

    def _build_step_record(self, batch: Batch, loss: float, seconds: float) -> dict[str, Any]:
        """Return the metrics.jsonl record of the step that trained on `batch`, and send its loss to the monitors."""
        report, job = self.engine.step_report, self.resolved_config.job
        loop_metrics = {"tokens": self.token_count, "loss": to_finite(loss), **batch.epochs}
        self._collector.send_to_monitors(loop_metrics)
        record = {"step": report["step"], **loop_metrics, **report, "tokens_per_second": batch.token_count / seconds}
        if self.engine.fp16_enabled():
            record["loss_scale"] = self.engine.optimizer.loss_scale
        records_betas = report["step"] % max(1, job.steps // _BETA_RECORD_COUNT) == 0 or report["step"] == job.steps
        if self.resolved_config.model.projection == "crnet" and records_betas:
            betas = self.engine.module.get_betas().tolist()
            record["betas"] = [[to_finite(round(beta, 4)) for beta in layer] for layer in betas]
        return record

    def _run_validation(self, step: int) -> dict[str, Any]:
        """Evaluate on the validation data, print the metrics for `step` and return them. Collective."""
        job, batch_size = self.resolved_config.job, self.resolved_config.micro_batch * process_group.get_world_size()
        batches = None
        if validation := self.data.validation:
            batches = validation.evaluation_batches(
                job.seq_len, batch_size, padded=job.padded, max_tokens=job.eval_tokens, masked=job.mask_documents
            )
        if self.engine.graphs:
            self.engine.graphs.release_graphs()  # validation needs their memory
        metrics = evaluate_model(self.engine, batches, self._separator)
        monitored = {f"validation_{name}": value for name, value in metrics.items()}
        for source, source_metrics in metrics.get("sources", {}).items():
            monitored[f"validation_loss/{source}"] = source_metrics["loss"]
        self._collector.send_to_monitors(monitored)
        for line in format_evaluation_lines(metrics):
            self.console.print(f"step {step}  validation {line}", soft_wrap=True)
        return metrics

    def _check_divergence(self, record: dict[str, Any]) -> None:
        """Warn when the loss diverges or recovers. Raise RunError after `job.max_skipped` consecutive failed steps."""
        divergence, step, loss = self.divergence, record["step"], record["loss"]
        had_diverged = divergence.diverged_at
        divergence.add_step(step, loss, record["skipped"])
        self._checkpoints.set_last_healthy_step(divergence.last_healthy_step)
        if divergence.diverged_at and not had_diverged and process_group.get_rank() == 0:
            log.warning(
                f"The loss has diverged: {loss:.3f} at step {step}, after {divergence.best_loss:.3f}. "
                "Training continues, and the last healthy checkpoint is kept."
            )
        elif had_diverged and not divergence.diverged_at and process_group.get_rank() == 0:
            log.warning(f"The loss has recovered: {loss:.3f} at step {step}.")

        if not record["skipped"]:
            self._consecutive_failures = 0
        elif loss is None or not can_reduce_loss_scale(self.engine):  # otherwise a lower fp16 loss scale may fix it
            self._consecutive_failures += 1
        if self._consecutive_failures >= self.resolved_config.job.max_skipped:
            self._can_save = False  # `eval` and `export` would load these weights as the latest checkpoint
            error = format_number(record["reconstruction_error"], ".1e")
            raise RunError(
                f"{self._consecutive_failures} steps in a row had a non-finite gradient and were skipped, "
                f"up to step {step} (loss {format_number(loss, '.4g')}, reconstruction error {error}). {_ADVICE}"
            )

    def _save_checkpoint(self, *, background: bool = False) -> None:
        def get_progress() -> dict[str, Any]:
            return {
                "tokens": self.token_count,
                "global_batch": self.resolved_config.global_batch,
                "data": self._reader_state,
                "metrics_bytes": self.directory.flush_metrics(),
            }

        with self.watchdog.use_full_timeout():
            self._checkpoints.wait_for_save()
            self._checkpoints.save_checkpoint(run_on_rank_zero(get_progress, "saving"), background=background)

    def _save_on_error(self) -> None:
        """Save the last complete step after an exception, if every rank failed there and none was in an update."""
        with self.watchdog.use_full_timeout(), suppress(RunError):
            self._checkpoints.wait_for_save()
        if not process_group.try_barrier(_ERROR_BARRIER_SECONDS, "saving"):
            return
        step = self.engine.global_steps if self._can_save else 0
        if len(set(run_and_all_gather(lambda: step, "saving"))) > 1 or not step:
            return
        try:
            self._save_checkpoint()
            self.console.print(f"Saved step {step} in {self.directory.path}.", soft_wrap=True)
        except (RunError, OSError) as error:
            self.console.print(f"Step {step} is not saved. {error}", soft_wrap=True)

    def _report_outcome(self) -> None:
        """Print the final step, or raise RunError if the run finished in an unstable state."""
        step = self.engine.global_steps
        finished = step >= self.resolved_config.job.steps
        location = f"at step {step}, saved in {self.directory.path}."
        if finished and self.divergence.is_unstable:
            raise RunError(f"The run ended {location} {describe_instability(self.divergence)}")
        warning = f" {describe_instability(self.divergence)}" if self.divergence.is_unstable else ""
        self.console.print(f"{'Finished' if finished else 'Stopped'} {location}{warning}", soft_wrap=True)

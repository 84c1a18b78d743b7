"""The ranks of one trial: `python -m ds_lowrank.tuning.trial_worker DIRECTORY` reads job.json, writes result.json."""

import json
import logging
import math
import statistics
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ds_lowrank.config.merge import merge_config
from ds_lowrank.config.resolve import ResolvedConfig, resolve_config
from ds_lowrank.distributed import process_group
from ds_lowrank.errors import RunError
from ds_lowrank.integrations.hf_model import LowRankForCausalLM
from ds_lowrank.model import LowRankConfig
from ds_lowrank.planning.cost_model import sample_betas
from ds_lowrank.planning.variants import HF_BASELINES, apply_variant
from ds_lowrank.settings import JobConfig
from ds_lowrank.storage import write_text
from ds_lowrank.training.initialize import start_engine
from ds_lowrank.training.memory_monitor import MemoryMonitor
from ds_lowrank.training.model_factory import instantiate_model
from ds_lowrank.training.step import run_step
from ds_lowrank.tuning.hf_baselines import build_hf_baseline
from ds_lowrank.tuning.trial import GRADIENTS, JOB_FILE, RESULT_FILE, is_progress_message

_MIN_SECONDS, _MAX_STEPS = 2.0, 200  # fast steps are repeated for a stable median
_MAX_SKIPPED_STEPS = 40
_GRADIENT_TOKENS = 1024
_SEPARATOR = 0
# Document lengths are log-normal, roughly as in web text.
_MEDIAN_DOCUMENT_TOKENS, _DOCUMENT_LOG_DEVIATION = 350, 1.1


class WarningRecorder(logging.StreamHandler):
    """From its creation, prints and records the package's warnings, such as a fallback to a slower path."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: list[str] = []
        logging.getLogger("ds_lowrank").addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        super().emit(record)
        message = record.getMessage()
        if record.levelno >= logging.WARNING and not is_progress_message(message) and message not in self.messages:
            self.messages.append(message)


def _set_random_betas(model: Any, betas: tuple[float, float]) -> None:
    if model.config.kind.cross_layer:
        model.set_betas(sample_betas(len(model.model.layers), betas))


def draw_batch(
    generator: np.random.Generator, resolved_config: ResolvedConfig, sequence_count: int
) -> tuple[np.ndarray, int | None]:
    """Return random token ids (sequence_count, seq_len), and the separator's id if `mask_documents` is set."""
    job, vocab_size = resolved_config.job, resolved_config.model.vocab_size
    tokens = generator.integers(_SEPARATOR + 1, vocab_size, size=sequence_count * job.seq_len)
    if job.mask_documents:
        lengths = generator.lognormal(np.log(_MEDIAN_DOCUMENT_TOKENS), _DOCUMENT_LOG_DEVIATION, tokens.size)
        ends = np.ceil(lengths).astype(np.int64).cumsum()
        tokens[ends[ends < tokens.size]] = _SEPARATOR
    return tokens.reshape(sequence_count, -1), _SEPARATOR if job.mask_documents else None


def build_variant(
    variant: str, resolved_config: ResolvedConfig, betas: tuple[float, float]
) -> tuple[Any, ResolvedConfig]:
    """Return the model of `variant`, with β in the range `betas`, and the configuration for its engine."""
    if variant in HF_BASELINES:
        model = instantiate_model(*build_hf_baseline(variant, resolved_config.model), resolved_config)
        return model.train(), resolved_config
    resolved_config = apply_variant(variant, resolved_config)
    model = instantiate_model(LowRankForCausalLM, resolved_config.model, resolved_config)
    _set_random_betas(model, betas)
    # With an observer, as in `train`, backward does not wait for the device to check the reconstruction.
    recompute = replace(resolved_config.recompute, observer=lambda _result: None)
    return model, replace(resolved_config, recompute=recompute)


class Trial:
    """Optimizer steps on random tokens. Call `run_warmup`, then `measure_steps`."""

    def __init__(self, variant: str, resolved_config: ResolvedConfig, betas: tuple[float, float]) -> None:
        model, self._resolved_config = build_variant(variant, resolved_config, betas)
        self._engine = start_engine(model, self._resolved_config)
        self._monitor = MemoryMonitor(self._engine, model.model.layers[0], self._engine.device)
        self._generator = np.random.default_rng(0)

    def time_step(self, log_allocations: bool = False) -> float:
        """Return the seconds of the next applied step. Skipped steps, as in fp16's scale search, are cheaper."""
        while self._engine.skipped_steps <= _MAX_SKIPPED_STEPS:
            batch = draw_batch(self._generator, self._resolved_config, self._resolved_config.global_batch)
            self._monitor.start_step(log_allocations)
            start_time = time.perf_counter()
            run_step(self._engine, *batch)
            seconds = time.perf_counter() - start_time
            self._measurements = self._monitor.finish_step(self._engine.global_steps)
            if self._engine.was_step_applied():
                return seconds
        raise RunError(f"The trial skipped more than {_MAX_SKIPPED_STEPS} steps for non-finite gradients.")

    def run_warmup(self) -> None:
        """The first step compiles and creates the optimizer state. The second measures the activations."""
        self.time_step()
        self.time_step(log_allocations=True)

    def measure_steps(self, min_steps: int) -> dict[str, Any]:
        """Time at least `min_steps` steps, and return the throughput and the maximum memory over all ranks."""
        durations: list[float] = []

        def has_enough_steps() -> bool:
            return len(durations) >= min_steps and (sum(durations) >= _MIN_SECONDS or len(durations) >= _MAX_STEPS)

        graphs = self._engine.graphs
        replays_before = graphs.replay_count if graphs else 0
        while not process_group.run_on_rank_zero(has_enough_steps):
            durations.append(self.time_step())
        replay_count = graphs.replay_count - replays_before if graphs else 0
        local_bytes = {name: measurement.bytes or 0 for name, measurement in self._measurements.items()}
        by_rank = process_group.run_and_all_gather(lambda: local_bytes)
        memory = {name: max(rank_bytes[name] for rank_bytes in by_rank) or None for name in local_bytes}
        step_tokens = self._resolved_config.global_batch * self._resolved_config.job.seq_len
        return memory | {
            "tokens_per_second": step_tokens / statistics.median(durations),
            "timed_steps": len(durations),
            "slowest_step_ratio": max(durations) / statistics.median(durations),
            "graph_captures": graphs.capture_count if graphs else 0,
            "graph_replay_fraction": replay_count / (len(durations) * self._resolved_config.accumulation),
        }


def measure_variant(resolved_config: ResolvedConfig, spec: dict[str, Any]) -> dict[str, Any]:
    warnings = WarningRecorder()
    trial = Trial(spec["variant"], resolved_config, spec["betas"])
    trial.run_warmup()
    return trial.measure_steps(spec["steps"]) | {"warnings": warnings.messages}


def measure_gradient_errors(resolved_config: ResolvedConfig, spec: dict[str, Any]) -> dict[str, float]:
    """Return each mode's largest relative error over the matrices, against autograd with Y in the same precision."""
    unsharded = replace(resolved_config, zero_config=replace(resolved_config.zero_config, stage=0))
    model = instantiate_model(LowRankForCausalLM, resolved_config.model, unsharded)
    _set_random_betas(model, spec["betas"])
    seq_len = min(resolved_config.job.seq_len, _GRADIENT_TOKENS)
    shape = math.ceil(_GRADIENT_TOKENS / seq_len), seq_len
    token_ids = torch.randint(resolved_config.model.vocab_size, shape, device=process_group.get_device())

    def compute_gradients(recompute: Any) -> list[torch.Tensor]:
        model.zero_grad()
        model.model.recompute = recompute
        with torch.autocast(token_ids.device.type, torch.bfloat16, enabled=resolved_config.zero_config.autocast):
            loss = model(input_ids=token_ids, labels=token_ids).loss
        loss.backward()
        return [parameter.grad for parameter in model.parameters() if parameter.ndim == 2]

    max_errors = {}
    for variant in spec["modes"]:
        recompute = apply_variant(variant, resolved_config).recompute
        reference = compute_gradients(replace(recompute, mode="none", compile=False))
        pairs = zip(compute_gradients(recompute), reference, strict=True)
        errors = [(actual.float() - expected).norm() / expected.float().norm() for actual, expected in pairs]
        max_errors[variant] = torch.stack(errors).max().nan_to_num(torch.finfo(torch.float32).max).item()
    return max_errors


def main(directory: Path) -> None:
    spec = json.loads((directory / JOB_FILE).read_bytes())
    process_group.init_distributed()
    merged, model = merge_config(JobConfig(), spec["ds_config"]), LowRankConfig(**spec["model"])
    resolved_config = resolve_config(merged, model, process_group.get_world_size(), process_group.get_device_type())
    torch.manual_seed(resolved_config.job.seed)
    measure = measure_gradient_errors if spec["variant"] == GRADIENTS else measure_variant
    result = measure(resolved_config, spec)
    process_group.run_on_rank_zero(lambda: write_text(directory / RESULT_FILE, json.dumps(result)))
    process_group.destroy_distributed()


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""The cost model, compared with optimizer steps measured on an H100 in bf16 with AdamW."""

from functools import cache

import pytest
import torch

from ds_lowrank.planning import activation_trace
from ds_lowrank.planning.cost_model import DEFAULT_BETAS
from ds_lowrank.planning.gpu_specs import GpuSpec, get_nominal_throughput
from ds_lowrank.recompute import kernel_choice
from ds_lowrank.tuning.profile import resolve_variant, trace_variant
from tests.planning.support import create_context

THROUGHPUT = get_nominal_throughput("cuda", GpuSpec.from_name("h100"), torch.bfloat16)
# Tokens per second without CUDA graphs, and with the stream kernel on tiles of 64 × 64.
EAGER_MEASUREMENTS = {
    ("crnet-1b", "transformers", 16, 1024): 32_500,
    ("crnet-1b", "full-rank-checkpoint", 16, 1024): 49_000,
    ("crnet-1b", "lowrank", 16, 1024): 51_400,
    ("cola-1b", "lowrank", 16, 1024): 69_300,
    ("crnet-1b", "transformers", 8, 256): 11_700,
    ("crnet-1b", "full-rank-checkpoint", 8, 256): 12_400,
    ("crnet-1b", "lowrank", 8, 256): 9_300,
    ("cola-1b", "lowrank", 8, 256): 12_200,
}


@cache
def predict_step(model, variant, micro_batch, seq_len, **flags):
    """Return tokens per second and peak bytes."""
    flags |= {"micro_batch": micro_batch, "seq_len": seq_len, "card": "h100", "optimizer": "adamw"}
    resolved_config = resolve_variant(variant, create_context(model=model, **flags), {})
    result = trace_variant(variant, resolved_config, DEFAULT_BETAS, THROUGHPUT)
    return resolved_config.global_batch * seq_len / result["predicted_step_seconds"], result["peak_bytes"]


def test_model_reproduces_eager_measurements(monkeypatch):
    monkeypatch.setattr(kernel_choice, "TRACED_TILE", 64)  # which the shared trace cache must not see
    monkeypatch.setattr(activation_trace, "_trace_proxy_model", cache(activation_trace._trace_proxy_model.__wrapped__))
    predicted = {job: predict_step(*job, cuda_graphs=False)[0] for job in EAGER_MEASUREMENTS}
    assert predicted == pytest.approx(EAGER_MEASUREMENTS, rel=0.15)


@pytest.mark.parametrize(("model", "speedup"), [("crnet-1b", 2.0), ("cola-1b", 2.5)])
def test_model_predicts_targets_at_1b(model, speedup):
    speed, peak = predict_step(model, "lowrank", 16, 1024)
    baseline_speed, baseline_peak = predict_step("crnet-1b", "transformers", 16, 1024, cuda_graphs=False)
    assert speed >= speedup * baseline_speed
    assert peak <= 0.55 * baseline_peak
    assert speed >= 1.3 * predict_step("crnet-1b", "full-rank-checkpoint", 16, 1024)[0]


def test_model_predicts_targets_at_small_sizes():
    small_batch = predict_step("crnet-1b", "lowrank", 8, 256)[0]
    assert small_batch >= 1.3 * predict_step("crnet-1b", "transformers", 8, 256, cuda_graphs=False)[0]
    speeds = [predict_step("crnet-60m", name, 128, 256, global_batch=512)[0] for name in ("lowrank", "transformers")]
    assert speeds[0] >= 1.3 * speeds[1]

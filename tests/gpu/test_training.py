"""Gradients, training and memory on a GPU: `pytest -m gpu tests/gpu`. They need no `datasets` and no network.

Under `--dist loadgroup`, the cases that share compiled kernels or a reference run stay in one process.
"""

import json
from functools import cache

import pytest
import torch

from ds_lowrank.recompute import fusion
from ds_lowrank.recompute.kernel_choice import get_checked_kernel
from tests.planning.support import measure_and_predict, sample_job
from tests.ranks import RankPool
from tests.support import assert_gradient_accuracy, make_tiny_model, make_token_ids
from tests.training.support import SMALL_MODEL, load_deterministic_metrics, load_metrics, run_train, stop_after_step

pytestmark = pytest.mark.gpu
WIDE = {"hidden_size": 256, "intermediate_size": 688, "rank": 64, "num_hidden_layers": 24, "num_key_value_heads": 2}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("width", "rank"), [(512, 96), (1376, 96), (2048, 448), (5472, 448), (5461, 448)])
def test_stream_kernel_passes_self_check(dtype, width, rank):
    assert get_checked_kernel(torch.device("cuda", 0), dtype, width, rank, dtype == torch.bfloat16)


@pytest.fixture(scope="module")
def get_reference_run(rank_pool, tmp_path_factory):
    """Returns the directory of a run under plain autograd and ZeRO stage 0, trained once for all its comparisons."""

    @cache
    def train_reference(world_size, **settings):
        directory = tmp_path_factory.mktemp("reference")
        rank_pool(world_size, "cuda").run(run_train, directory, deepspeed_config="zero0", recompute="none", **settings)
        return directory

    return train_reference


@pytest.mark.parametrize("betas", [1.0, (0.2, 1.0), 0.05, 0.0, (-1.2, 1.2), None], ids=str)
@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        pytest.param(family, dtype, id=f"{family}-{name}", marks=pytest.mark.xdist_group(f"{family}-{name}"))
        for name, dtype in (("bf16", torch.bfloat16), ("fp32", torch.float32))
        for family in ("llama", "olmo", "qwen3")
    ],
)
def test_fused_gradients_match_plain_autograd(betas, family, dtype):
    projection = "cola" if betas is None else "crnet"
    model = make_tiny_model(betas, projection=projection, family=family, **WIDE).to("cuda", dtype)
    ids = make_token_ids(16, 256).cuda()
    for settings in ({}, {"tile_tokens": 1024, "checkpoints": 2}, {"offload": True}):
        assert_gradient_accuracy(model, ids, compile=True, **settings)
    assert not fusion.get_fallbacks()


@pytest.mark.xdist_group("stages")
@pytest.mark.parametrize("config", ["zero0", "zero1", "zero2", "zero3", "zero2-offload", "zero3-offload"])
def test_resumed_zero_stage_matches_reference(rank_pool, get_reference_run, tmp_path, config):
    pool, settings = rank_pool(1, "cuda"), {"precision": "fp32", "micro_batch": 2}
    reference = get_reference_run(1, **settings)
    pool.run(stop_after_step, 3, tmp_path / "run", deepspeed_config=config, **settings)
    assert "Finished" in str(pool.run(run_train, tmp_path / "run", deepspeed_config=config, **settings))
    for actual, expected in zip(*map(load_deterministic_metrics, (tmp_path / "run", reference)), strict=True):
        assert actual[:5] == pytest.approx(expected[:5], rel=1e-3)


def require_gpus(count):
    return pytest.param(count, marks=pytest.mark.skipif(torch.cuda.device_count() < count, reason="too few GPUs"))


def run_fused_training(output, **settings):
    """Train, and return whether the run used both the compiled operations and the Triton kernel."""
    before = get_checked_kernel.cache_info()
    assert "Finished" in str(run_train(output, **settings))
    return not fusion.get_fallbacks() and get_checked_kernel.cache_info() != before


@pytest.mark.xdist_group("fused-zero")
@pytest.mark.parametrize("world_size", [require_gpus(1), require_gpus(2)])
@pytest.mark.parametrize("config", ["zero1", "zero2", "zero3"])
def test_fused_training_matches_plain_autograd(rank_pool, get_reference_run, tmp_path, config, world_size):
    fields = (*(f"{name}={value}" for name, value in WIDE.items()), "beta_init=0.3")
    pool = rank_pool(world_size, "cuda")
    settings = {"set": fields, "seq_len": 256, "global_batch": 8, "precision": "bf16"}
    reference = get_reference_run(world_size, compile=False, **settings)
    assert pool.run(
        run_fused_training, tmp_path / "run", deepspeed_config=config, compile=True, micro_batch=2, **settings
    )
    for actual, expected in zip(load_metrics(tmp_path / "run"), load_metrics(reference), strict=True):
        assert actual["refreshes"] and not actual["skipped"]
        assert actual["loss"] == pytest.approx(expected["loss"], rel=0.01)
        assert actual["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.1)


@pytest.mark.parametrize("world_size", [require_gpus(1), require_gpus(2)])
def test_default_settings_use_large_micro_batch_and_reduce_loss(rank_pool, tmp_path, world_size):
    settings = {"model": "crnet-60m", "set": (), "seq_len": 256, "global_batch": 256, "steps": 30, "compile": True}
    assert rank_pool(world_size, "cuda").run(run_fused_training, tmp_path, **settings)
    first, *_, last = load_metrics(tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["ds_config"]["train_micro_batch_size_per_gpu"]["value"] > 8
    assert last["loss"] < first["loss"] - 1
    assert 0 < last["mfu"] < 1


@pytest.mark.xdist_group("precisions")
@pytest.mark.parametrize("precision", ["bf16", "bf16-lean", "autocast", "fp16"])
def test_low_precision_reduces_loss_and_reports_memory(rank_pool, tmp_path, precision):
    rank_pool(1, "cuda").run(run_train, tmp_path, precision=precision, steps=40, set=(*SMALL_MODEL, "hidden_size=64"))
    first, *_, last = load_metrics(tmp_path)
    assert last["loss"] < first["loss"] - 1
    memory = last["memory"]
    assert 0 < memory["activation_bytes"] < memory["peak_bytes"] <= memory["reserved_bytes"] < memory["nvml_bytes"]
    assert memory["how"]["peak_bytes"] == "measured this step"


@pytest.mark.parametrize("seed", range(3))
def test_predicted_peak_matches_allocator(seed):
    large = {"model": "crnet-350m", "set": [], "recompute": "lowrank", "tile_tokens": None, "compile": True}
    job = sample_job(seed)[1] | large | {"seq_len": 1024, "micro_batch": 8, "global_batch": 8}
    pool = RankPool(1, "cuda")  # a new process, because the allocator counts previous engines' tensors
    try:
        peak, _, predicted = pool.run(measure_and_predict, job)
    finally:
        pool.close()
    assert peak == pytest.approx(predicted.peak_bytes, rel=0.1)

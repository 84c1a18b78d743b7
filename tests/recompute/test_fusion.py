"""The compiled path matches plain autograd, and falls back to plain torch without a compiler."""

import pytest
import torch
import torch.nn.functional as F

from ds_lowrank import LowRankConfig
from ds_lowrank.recompute import RecomputeConfig, fusion
from ds_lowrank.recompute.cpu_attention import compute_blocked_attention
from tests.support import (
    assert_gradient_accuracy,
    assert_within,
    compute_errors,
    compute_gradients,
    make_tiny_model,
    make_token_ids,
)
from tests.training.test_updates import STAGES, check_update

pytestmark = pytest.mark.untraced
IDS = make_token_ids(8, 136)
ONE_WIDTH = {"intermediate_size": 64}  # each distinct width needs another compilation


def count_compilations():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.fixture
def uncompiled(monkeypatch):
    """Run the fused path without the compiler, which is too slow to run on every family."""
    monkeypatch.setattr(fusion, "_compile_function", lambda function: function)


@pytest.mark.parametrize("projection", ["crnet", "cola", "full"])
@pytest.mark.parametrize("family", ["llama", "olmo", "qwen3"])
def test_fused_calls_match_autograd_in_every_mode(projection, family, uncompiled):
    model = make_tiny_model((0.05, 1.0), projection=projection, family=family, num_key_value_heads=2)
    loss, expected = compute_gradients(model, "none", IDS[:2], compile=False)
    for mode in ("none", "checkpoint") if projection == "full" else ("none", "checkpoint", "lowrank"):
        actual = compute_gradients(model, mode, IDS[:2], compile=True)
        assert actual[0].item() == pytest.approx(loss.item(), rel=1e-6)
        assert_within(actual[1], expected, 1e-4)


def test_compiled_bf16_is_accurate_and_reuses_graphs_across_depth_and_batch():
    def check_depth(layer_count, ids):
        model = make_tiny_model((0.05, 1.0), num_hidden_layers=layer_count, **ONE_WIDTH)
        assert_gradient_accuracy(model.bfloat16(), ids, compile=True)

    before = count_compilations()
    check_depth(10, IDS)
    first = count_compilations()
    check_depth(16, make_token_ids(11, 100))
    assert before < first == count_compilations()
    assert not fusion.get_fallbacks()


def check_compiled_update(zero, **settings):
    # The update of a q norm's weight is so small that one rounding of the weight is 3e-4 of it.
    check_update(zero, ONE_WIDTH | {"family": "olmo", "z_loss": 0.0}, bound=1e-3, compile=True, **settings)
    return count_compilations() and not fusion.get_fallbacks()


@pytest.mark.parametrize(("stage", "mode"), [("2", "lowrank"), ("3-prefetch", "lowrank"), ("3", "checkpoint")])
def test_compiled_fp32_update_matches_reference_under_zero(rank_pool, stage, mode):
    assert rank_pool(2).run(check_compiled_update, STAGES[stage], recompute=mode)


def test_missing_compiler_falls_back_with_one_warning(monkeypatch, caplog):
    def raise_compiler_error(*_arguments, **_options):
        raise torch._inductor.exc.InvalidCxxCompiler

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", raise_compiler_error)
    monkeypatch.setattr(fusion, "_compiler", fusion._Compiler())
    model = make_tiny_model(0.3, hidden_size=48)
    actual = compute_gradients(model, "lowrank", IDS, compile=True)[1]
    assert_within(actual, compute_gradients(model, "none", IDS, compile=False)[1], 1e-4)
    assert caplog.text.count("unfused") == 1


@pytest.mark.parametrize(
    ("preset", "token_count", "device", "micro_batch_count", "expected"),
    [
        ("crnet-tiny", 1024, "cpu", 300, False),
        ("crnet-350m", 1024, "cpu", None, True),
        ("crnet-350m", 1024, "cpu", 5, False),
        ("crnet-350m", 1024, "cpu", 102, False),
        ("crnet-350m", 1024, "cpu", 103, True),
        ("crnet-350m", 100_000, "cuda", 143, False),
        ("crnet-350m", 100_000, "cuda", 144, True),
        ("crnet-60m", 2048, "cuda", None, True),
        ("crnet-1b", 16384, "cuda", 10, False),
    ],
)
def test_should_compile_selects_large_runs(preset, token_count, device, micro_batch_count, expected):
    settings = RecomputeConfig("lowrank", micro_batch_count=micro_batch_count)
    assert settings.should_compile(LowRankConfig.from_preset(preset), token_count, device) == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("seq_len", "sharpness"), [(2, 1), (200, 1), (333, 5)])
def test_blocked_attention_is_as_accurate_as_sdpa(dtype, seq_len, sharpness):
    generator = torch.Generator().manual_seed(seq_len)
    q, k, v, grad = (torch.randn(2, 3, seq_len, 32, generator=generator).to(dtype) for _ in range(4))

    def compute_results(attend, dtype):
        inputs = [values.to(dtype, copy=True).requires_grad_() for values in (q * sharpness, k, v)]
        output = attend(*inputs)
        return dict(zip("oqkv", (output, *torch.autograd.grad(output, inputs, grad.to(dtype))), strict=True))

    def call_sdpa(*inputs):
        return F.scaled_dot_product_attention(*inputs, is_causal=True)

    expected = compute_results(call_sdpa, torch.float64)
    actual = max(compute_errors(compute_results(compute_blocked_attention, dtype), expected).values())
    baseline = max(compute_errors(compute_results(call_sdpa, dtype), expected).values())
    assert actual <= 2 * baseline + 1e-6

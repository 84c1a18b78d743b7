"""The Triton kernel, and the two planes in which it holds a stream."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from ds_lowrank.model.formulas import call_unfused
from ds_lowrank.recompute import kernel_choice
from ds_lowrank.recompute.planes import join_planes, store_planes
from ds_lowrank.recompute.stream_passes import PlainPasses
from tests.support import assert_gradient_accuracy, make_tiny_model, make_token_ids


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize(("check", "interpreted"), [("check_in_interpreter", "1"), ("compile_for_gpus", "0")])
def test_stream_kernel_passes_cpu_checks(check, interpreted, tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", "tests.recompute.triton_cpu_checks", check],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": interpreted, "TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_missing_triton_falls_back_with_one_warning(caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "ds_lowrank.recompute.kernel_forms", None)
    kernel_choice._import_kernel_forms.cache_clear()
    for width in (64, 160):
        assert kernel_choice.get_checked_kernel(torch.device("cpu"), torch.bfloat16, width, 16, True) is None
    assert caplog.text.count("unfused") == 1


def test_planes_are_lossless_and_upper_plane_is_nearest_bf16():
    bits = torch.randint(-(2**31), 2**31, (100_000,), generator=torch.Generator().manual_seed(0)).int()
    special = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, 1 + 2.0**-8])
    expected = torch.cat((bits.view(torch.float32), special, torch.tensor([-1, 2**31 - 1]).int().view(torch.float32)))
    value, remainder = torch.empty_like(expected, dtype=torch.bfloat16), torch.empty_like(expected, dtype=torch.int16)
    store_planes(value, remainder, expected)
    torch.testing.assert_close(join_planes(value, remainder), expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(value.isnan(), expected.isnan())
    finite = expected.isfinite()
    assert torch.equal((value - expected)[finite].abs(), (expected.bfloat16() - expected)[finite].abs())


@pytest.fixture
def gpu_arithmetic(monkeypatch, fast_bf16_matmul):
    """Streams as planes, and the input norms' weight gradients derived from A's, both in plain torch."""
    monkeypatch.setattr(kernel_choice, "should_use_kernel", lambda *_arguments: True)
    monkeypatch.setattr(kernel_choice, "select_passes", lambda *_arguments: PlainPasses(call_unfused))


@pytest.mark.parametrize("family", ["llama", "olmo"])
@pytest.mark.parametrize("betas", [1.0, (0.02, 1.0)], ids=str)
def test_gradients_are_accurate_with_planes(family, betas, gpu_arithmetic):
    model = make_tiny_model(betas, family=family, num_hidden_layers=12).bfloat16()
    assert_gradient_accuracy(model, make_token_ids(16, 64), checkpoints=1, tile_tokens=400)


@pytest.mark.parametrize(("projection", "tile_tokens"), [("crnet", None), ("cola", 64)])
def test_derived_norm_gradients_are_accurate_for_any_weight(projection, tile_tokens, gpu_arithmetic):
    model = make_tiny_model(0.5, projection=projection)
    for name, parameter in model.named_parameters():
        if "layernorm" in name:
            parameter.data.normal_()[::4] = 0
    assert_gradient_accuracy(model.bfloat16(), make_token_ids(8, 64), tile_tokens=tile_tokens)

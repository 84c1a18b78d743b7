"""The lean update's Triton kernel on a GPU."""

import pytest
import torch

from ds_lowrank.optim import stochastic_rounding
from ds_lowrank.optim.lean_dispatch import Dispatcher
from tests.optim.lean_kernel_checks import CHECKS, OPTIONS

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def reject_fallback(monkeypatch):
    monkeypatch.delenv("DS_LOWRANK_FUSED", raising=False)
    monkeypatch.setattr(stochastic_rounding, "dispatcher", Dispatcher())
    yield
    assert stochastic_rounding.dispatcher.fallback is None


@pytest.mark.parametrize("check", CHECKS)
def test_lean_kernel_passes_check(check):
    check("cuda")
    assert stochastic_rounding.dispatcher.checked_variants


def test_lean_step_allocates_no_temporaries():
    weight = torch.ones(1 << 24, dtype=torch.bfloat16, device="cuda")
    weight.grad = torch.ones_like(weight)
    optimizer = stochastic_rounding.LeanAdamW([weight], **OPTIONS)
    optimizer.step()
    torch.cuda.reset_peak_memory_stats()
    allocated = torch.cuda.memory_allocated()
    optimizer.step()
    assert torch.cuda.max_memory_allocated() == allocated


def test_lean_kernel_supports_offsets_beyond_int32():
    if torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("needs 10 GiB of free GPU memory")
    weight, update = (torch.ones((1 << 31) + 1500, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    stochastic_rounding.apply_stochastic_update(weight, update, 0.5, 1.0, 1)
    assert weight[:4096].eq(0.5).all() and weight[-4096:].eq(0.5).all()
    del weight, update
    torch.cuda.empty_cache()

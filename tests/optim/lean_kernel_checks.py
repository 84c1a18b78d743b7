"""Checks of the bf16-lean kernel. The CPU checks run in a subprocess, because Triton reads its mode on import."""

import copy
import sys
from unittest.mock import Mock

import pytest
import torch

from ds_lowrank.optim import stochastic_rounding
from ds_lowrank.optim.lean_dispatch import Dispatcher

OPTIONS = {"lr": 1e-2, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}


def check_adamw_matches_torch_and_resumes(device):
    generator = torch.Generator().manual_seed(0)
    expected = torch.randn(5001, generator=generator).bfloat16().float() / 16
    weight, initial = expected.to(device, torch.bfloat16), expected.clone()
    reference, optimizer = torch.optim.AdamW([expected], **OPTIONS), stochastic_rounding.LeanAdamW([weight], **OPTIONS)
    for step in range(8):
        if step == 4:
            resumed_weight = weight.clone()
            resumed = stochastic_rounding.LeanAdamW([resumed_weight], **OPTIONS)
            resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        weight.grad = (1 + torch.randn(len(expected), generator=generator)).to(device, torch.bfloat16)
        expected.grad = weight.grad.float().cpu()
        reference.step()
        optimizer.step()
        if step >= 4:
            resumed_weight.grad = weight.grad
            resumed.step()
    assert torch.equal(resumed_weight, weight)
    assert (weight.cpu() - expected).norm() < 0.02 * (expected - initial).norm()


def check_small_updates_accumulate(device):
    """Each update is an eighth of the bf16 spacing. The slice is misaligned, as a ZeRO shard can be."""
    buffer = torch.ones(4003, dtype=torch.bfloat16, device=device)
    for step in range(1, 17):
        stochastic_rounding.apply_stochastic_update(buffer[1:-1], torch.ones_like(buffer[1:-1]), 2.0**-11, 1, step)
    assert (1 - buffer[1:-1].float()).mean().item() == pytest.approx(2.0**-7, rel=0.04)
    # The binomial's standard deviation, so the noise is independent between steps.
    assert buffer[1:-1].float().std().item() == pytest.approx((16 / 8 * 7 / 8) ** 0.5 * 2.0**-8, rel=0.1)
    assert buffer[0] == buffer[-1] == 1


def check_non_finite_passthrough(device):
    weight = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, 1], dtype=torch.bfloat16, device=device)
    expected = weight.clone()
    weight.view(torch.int16)[0] = 0x7FFF
    stochastic_rounding.apply_stochastic_update(weight, torch.zeros_like(weight), 0.1, 1.0, 1)
    torch.testing.assert_close(weight, expected, rtol=0, atol=0, equal_nan=True)
    stochastic_rounding.apply_stochastic_update(weight[:0], weight[:0], 0.1, 1.0, 1)


CHECKS = check_adamw_matches_torch_and_resumes, check_small_updates_accumulate, check_non_finite_passthrough


def run_in_interpreter():
    from ds_lowrank.optim import lean_kernel

    lean_kernel._BLOCK_SIZE *= 4  # the interpreter's time is proportional to the number of blocks
    stochastic_rounding.dispatcher = Dispatcher("cpu")
    for check in CHECKS:
        check("cpu")
    assert stochastic_rounding.dispatcher.fallback is None and len(stochastic_rounding.dispatcher.checked_variants) == 3


def compile_for_gpus():
    """Compile the kernel through Triton's own argument binding, with a mock driver."""
    import triton
    from triton.backends.compiler import GPUTarget

    from ds_lowrank.optim import lean_kernel

    kernel, compiled = lean_kernel.update_elements, []
    compile_and_run = kernel.run
    kernel.run = lambda *arguments, grid, warmup: compiled.append(compile_and_run(*arguments, grid=grid, warmup=True))
    for capability in (80, 90):
        driver = Mock()
        driver.get_current_device.return_value = capability
        driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
        triton.runtime.driver.set_active(driver)
        for tensor_count, scalar_count in ((2, 2), (4, 6)):
            for size, scalar, seed in ((4096, 1, 1), (1001, 0.5, 16)):
                tensors = [torch.empty(size, dtype=torch.bfloat16) for _ in range(tensor_count)]
                lean_kernel.launch_update(tensors, [scalar] * scalar_count, seed)
            assert compiled[-1] is compiled[-2], "another size, learning rate or step compiled again"
            ptx = compiled[-1].asm["ptx"]
            assert f"sm_{capability}" in ptx
            assert (ptx.count("ld.global.v4.b32"), ptx.count("st.global.v4.b32")) == (tensor_count, tensor_count - 1)


if __name__ == "__main__":
    globals()[sys.argv[1]]()

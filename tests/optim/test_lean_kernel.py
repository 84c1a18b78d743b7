"""The lean update's Triton kernel without a GPU, and its check at first use."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ds_lowrank.optim import stochastic_rounding
from ds_lowrank.optim.lean_dispatch import Dispatcher
from tests.optim.lean_kernel_checks import OPTIONS

KERNEL_MODULE = "ds_lowrank.optim.lean_kernel"


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize("check", ["run_in_interpreter", "compile_for_gpus"])
def test_kernel_passes_cpu_checks(check, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    if check == "run_in_interpreter":  # without this variable, the subprocess can fork from the preloaded server
        environment["TRITON_INTERPRET"] = "1"
    result = subprocess.run(
        [sys.executable, "-m", "tests.optim.lean_kernel_checks", check],
        cwd=Path(__file__).parents[2],
        env=environment | {"TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def round_to_nearest(tensors, scalars, _seed):
    stochastic_rounding._apply_plain_adamw(tensors, scalars, None)


def drop_eps(tensors, scalars, seed):
    stochastic_rounding._apply_plain_adamw(tensors, (*scalars[:-1], 0.0), seed)


def use_constant_seed(tensors, scalars, _seed):
    stochastic_rounding._apply_plain_adamw(tensors, scalars, 0)


def skip_second_moment(tensors, scalars, seed):
    stochastic_rounding._apply_plain_adamw((*tensors[:3], tensors[3].clone()), scalars, seed)


def write_out_of_bounds(tensors, scalars, seed):
    extended = [tensor.as_strided((len(tensor) + 4,), (1,)) for tensor in tensors]
    stochastic_rounding._apply_plain_adamw(extended, scalars, seed)


def train_weight():
    weight = torch.linspace(-1, 1, 1000).bfloat16()
    optimizer = stochastic_rounding.LeanAdamW([weight], **OPTIONS)
    for _ in range(3):
        weight.grad = weight.cos()
        optimizer.step()
    return weight


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (round_to_nearest, "weight is biased"),
        (drop_eps, "weight is off"),
        (use_constant_seed, "seed"),
        (skip_second_moment, "exp_avg_sq is off"),
        (write_out_of_bounds, "weight is off"),
        (None, "lean_kernel"),  # the import fails, as it does without Triton
    ],
)
def test_incorrect_kernel_falls_back_with_one_warning(monkeypatch, caplog, kernel, cause):
    expected = train_weight()
    monkeypatch.setitem(sys.modules, KERNEL_MODULE, kernel and SimpleNamespace(launch_update=kernel))
    monkeypatch.setattr(stochastic_rounding, "dispatcher", Dispatcher("cpu"))
    assert torch.equal(train_weight(), expected)
    assert caplog.text.count("unfused") == 1 and cause in stochastic_rounding.dispatcher.fallback


@pytest.mark.parametrize(("fused", "expected_seeds"), [("1", [1, 1, 2, 1, 2, 3]), ("0", [])])
def test_correct_kernel_is_checked_once_and_can_be_disabled(monkeypatch, fused, expected_seeds):
    seeds = []

    def record_seed(tensors, scalars, seed):
        seeds.append(seed)
        stochastic_rounding._apply_plain_adamw(tensors, scalars, seed)

    monkeypatch.setenv("DS_LOWRANK_FUSED", fused)
    monkeypatch.setitem(sys.modules, KERNEL_MODULE, SimpleNamespace(launch_update=record_seed))
    monkeypatch.setattr(stochastic_rounding, "dispatcher", Dispatcher("cpu"))
    train_weight()
    assert seeds == expected_seeds and stochastic_rounding.dispatcher.fallback is None

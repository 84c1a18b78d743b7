"""Kernel counts, compared with manual counts, torch's FLOP counter and a real run."""

import json
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from ds_lowrank import LowRankForCausalLM
from ds_lowrank.cli import main
from ds_lowrank.errors import UserError
from ds_lowrank.model.formulas import apply_swiglu
from ds_lowrank.planning import activation_trace, cost_model, trace
from ds_lowrank.planning.cost_model import estimate_seconds, sample_betas, trace_kernels
from ds_lowrank.planning.gpu_specs import DeviceThroughput, GpuSpec, get_peak_flops
from ds_lowrank.planning.kernel_counter import Kernel, KernelCounter
from ds_lowrank.planning.memory_model import Workload
from ds_lowrank.recompute import fusion
from tests.planning.support import create_context
from tests.support import make_token_ids


def sum_kernels(kernels):
    return [sum(column) for column in list(zip(*kernels, strict=True))[1:]]


def test_kernel_counter_matches_manual_counts():
    x, weight = torch.ones(8, 16), torch.ones(32, 16)
    with KernelCounter("cpu") as counter:
        gate, up = (x @ weight.T).chunk(2, 1)
        (gate * up).sigmoid()
        fusion.run_fused(apply_swiglu, gate, x, True, torch.float32)
    assert counter.kernels == [
        Kernel("matmul", 2 * 8 * 16 * 32, 4 * (8 * 16 + 32 * 16 + 8 * 32)),
        Kernel("pointwise", 0, 3 * x.nbytes),
        Kernel("pointwise", 0, 2 * x.nbytes),
        Kernel("pointwise", 0, 3 * x.nbytes, compiled_calls=1),
    ]


def test_launches_overlap_kernels_only_on_gpu():
    kernels = [
        Kernel("matmul", 8, 1),
        Kernel("attention", 1, 1),
        Kernel("pointwise", 0, 3, 1 / cost_model.LAUNCH_SECONDS - 2, 1 / cost_model.COMPILED_CALL_SECONDS),
    ]
    gaps = cost_model.KERNEL_GAP_SECONDS / cost_model.LAUNCH_SECONDS
    assert estimate_seconds(kernels, DeviceThroughput(2, 0.5, 1, overlaps=True)) == pytest.approx(4 + 2 + 3 + gaps)
    assert estimate_seconds(kernels, DeviceThroughput(2, 0.5, 1, overlaps=False)) == pytest.approx(5 + 3 + 3 + 2)
    assert estimate_seconds(kernels, DeviceThroughput(200, 50, 100, overlaps=True)) == pytest.approx(2)
    graphed = estimate_seconds(kernels, DeviceThroughput(200, 50, 100, overlaps=True), graphs=True)
    assert graphed == pytest.approx(0.09 + gaps + cost_model.GRAPH_SECONDS)


@pytest.mark.parametrize(("model", "mode"), [("crnet-tiny", "lowrank"), ("cola-olmo-tiny", "checkpoint")])
def test_proxy_trace_matches_full_depth_run(model, mode):
    flags = {"set": ["num_hidden_layers=12"], "micro_batch": 6, "seq_len": 32, "tile_tokens": 64, "device": "cpu"}
    resolved_config, betas = create_context(model=model, recompute=mode, **flags).resolve_config(), (0.2, 0.5)
    torch.manual_seed(0)
    full_model, ids = LowRankForCausalLM(resolved_config.model).train(), make_token_ids(6, 32)
    full_model.model.recompute = resolved_config.recompute
    if resolved_config.model.kind.cross_layer:
        full_model.set_betas(sample_betas(12, betas))
    with FlopCounterMode(display=False) as flop_counter:
        full_model(input_ids=ids, labels=ids).loss.backward()
    full_model.zero_grad()
    with KernelCounter("cpu") as counter:
        full_model(input_ids=ids, labels=ids).loss.backward()
    traced = trace_kernels(Workload.from_config(resolved_config), betas)
    matmul_flops = sum(kernel.flops for kernel in counter.kernels if kernel.kind == "matmul")
    assert sum_kernels(traced) == pytest.approx(sum_kernels(counter.kernels), rel=0.05)
    torch_flops = sum(n for name, n in flop_counter.get_flop_counts()["Global"].items() if "attention" not in str(name))
    assert matmul_flops >= torch_flops > 0.7 * matmul_flops  # torch's counter skips in-place matmuls


@pytest.mark.parametrize(("model", "precision"), [("crnet-tiny", "bf16"), ("cola-olmo-tiny", "autocast")])
def test_fast_tracing_matches_plain_fake_tensors(monkeypatch, model, precision):
    context = create_context(model=model, precision=precision, compile=True, tile_tokens=128, device="cuda")
    workload = Workload.from_config(context.resolve_config())
    actual = workload.trace_segments()
    monkeypatch.setattr(activation_trace, "_trace_proxy_model", activation_trace._trace_proxy_model.__wrapped__)
    monkeypatch.setattr(trace, "_FastViewMode", FakeTensorMode)
    monkeypatch.setattr(trace.Tracer, "run_fused_call", KernelCounter.run_fused_call)
    assert actual == workload.trace_segments()


def trace_profile(capfd, tmp_path, model, batch_size, seq_len, *variants):
    job = ["--model", model, "--micro-batch", str(batch_size), "--seq-len", str(seq_len), "--variants", *variants]
    assert main(["profile", "--json", "--trace", "--card", "h100", "--output", str(tmp_path), *job]) == 0
    return json.loads(capfd.readouterr().out)["rows"]


def test_1b_models_reach_traffic_and_launch_targets(capfd, tmp_path):
    """These are counts, so they do not depend on the machine."""
    ours, baseline = trace_profile(capfd, tmp_path, "crnet-1b", 16, 1024, "lowrank", "transformers")
    (short,) = trace_profile(capfd, tmp_path, "crnet-1b", 8, 256, "lowrank")
    (cola,) = trace_profile(capfd, tmp_path, "cola-1b", 16, 1024, "lowrank")
    assert ours["bytes_per_token"] <= 28e6
    assert short["launches"] <= ours["launches"] <= 1.25 * baseline["launches"]
    assert cola["bytes_per_token"] <= 20e6
    (eager,) = trace_profile(capfd, tmp_path, "crnet-1b", 16, 1024, "lowrank", "--no-cuda-graphs")
    assert max(eager["flops_per_token"], cola["flops_per_token"]) <= 0.43 * baseline["flops_per_token"]
    assert ours["flops_per_token"] <= 1.03 * eager["flops_per_token"]  # a graph's schedule replays more


@pytest.mark.parametrize(
    ("device_name", "gibibytes", "name"),
    [
        ("NVIDIA H100 80GB HBM3", 79.1, "h100"),
        ("NVIDIA H100 PCIe", 79.1, "h100-pcie"),
        ("NVIDIA A100-SXM4-40GB", 39.4, "a100-40gb"),
        ("NVIDIA A100 80GB PCIe", 79.2, "a100"),
        ("NVIDIA GeForce RTX 4090", 23.6, "rtx4090"),
        ("NVIDIA RTX A6000", 47.5, "a6000"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 15.7, None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 9.8, None),
        ("Tesla T4", 14.6, None),
    ],
)
def test_local_gpu_is_identified_by_name_and_memory(monkeypatch, device_name, gibibytes, name):
    properties = SimpleNamespace(name=device_name, total_memory=int(gibibytes * 2**30))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _device: properties)
    assert GpuSpec.from_device(torch.device("cuda")) == (name or device_name, properties.total_memory)
    if name == "h100":
        assert get_peak_flops(torch.device("cuda"), torch.bfloat16) == 989e12


def test_card_flag_implies_cuda_and_is_validated():
    context = create_context(card="RTX 4090")
    assert (context.device, context.resolve_config().zero_config.precision) == ("cuda", "bf16")
    with pytest.raises(UserError, match="Did you mean 'h100'"):
        create_context(card="h101")
    with pytest.raises(UserError, match="--device cpu"):
        create_context(card="h100", device="cpu")

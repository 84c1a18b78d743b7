import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest
import torch

from ds_lowrank import set_recompute
from ds_lowrank.training.allocation_log import AllocationLog, count_reachable_bytes
from ds_lowrank.training.memory_monitor import MemoryMonitor, NvmlMonitor
from tests.support import make_tiny_model, make_token_ids

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


def test_allocation_log_separates_activations_from_persistent_tensors():
    log = AllocationLog(CPU)
    persistent = torch.empty(1000, dtype=torch.uint8)
    torch.empty(5000, dtype=torch.uint8)
    log.mark_backward_end()
    torch.empty(7000, dtype=torch.uint8)
    assert log.close() == (8000, 5000)
    assert count_reachable_bytes({"views": [persistent, persistent[3:]], "other": (torch.zeros(4),)}) == 1016


def test_process_exit_with_open_log_does_not_crash():
    script = "import torch; from ds_lowrank.training.allocation_log import *; log = AllocationLog(torch.device('cpu'))"
    assert subprocess.run([sys.executable, "-c", f"{script}; torch.ones(9); raise SystemExit(3)"]).returncode == 3


def measure_step(mode, betas=1.0, **settings):
    model, ids = make_tiny_model(betas, num_hidden_layers=24), make_token_ids(16, 64)
    set_recompute(model, mode, **settings)
    monitor = MemoryMonitor(model, model.model.layers[0], CPU)
    monitor.start_step(log_allocations=True)
    model(input_ids=ids, labels=ids).loss.backward()
    return {name: measurement.bytes for name, measurement in monitor.finish_step(1).items()}


def test_memory_does_not_depend_on_beta():
    results = [measure_step("lowrank", betas) for betas in (1.0, (0.2, 1.0), 0.05, 0.0, -0.5)]
    for actual in results:  # a replayed site makes β's four-byte gradient a moment later
        assert actual["peak_bytes"] == pytest.approx(results[0]["peak_bytes"], abs=28)
        assert actual["activation_bytes"] == pytest.approx(results[0]["activation_bytes"], abs=28)


def test_recompute_modes_reduce_activations_and_cpu_has_no_gpu_metrics():
    none, checkpoint, lowrank = (
        measure_step(mode, carry_fp32=mode == "lowrank") for mode in ("none", "checkpoint", "lowrank")
    )
    assert none["activation_bytes"] > 1.5 * checkpoint["activation_bytes"] > 3 * lowrank["activation_bytes"]
    assert (lowrank["reserved_bytes"], lowrank["nvml_bytes"]) == (None, None)
    assert lowrank["rss_bytes"] > lowrank["peak_bytes"]


def test_monitor_leaves_user_profiler_running():
    with torch.profiler.profile() as profile:
        assert measure_step("none")["peak_bytes"] is None
    assert any("mm" in event.key for event in profile.key_averages())


@pytest.fixture
def mock_nvml(monkeypatch):
    """Three GPUs and a MIG instance whose parent denies queries. CUDA's device 0 is whichever `uuid` names."""
    used = {"GPU-a": 1 << 30, "GPU-b": 2 << 30, "GPU-c": 3 << 30, "MIG-m": 4 << 30, "GPU-parent": None}
    state = SimpleNamespace(uuid="a")

    def get_handle(uuid):
        if uuid not in used:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return uuid

    def get_memory(uuid, version=None):
        if used[uuid] is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return SimpleNamespace(used=used[uuid] + (0 if version == pynvml.nvmlMemory_v2 else 500 << 20))

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", get_handle)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", get_memory)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: state)
    return state


@pytest.mark.parametrize(
    ("visible", "uuid", "used"),
    [("2,0", "c", 3 << 30), ("GPU-b", "b", 2 << 30), ("MIG-m", "m", 4 << 30), ("MIG-x", "parent", None)],
)
def test_nvml_reads_gpu_that_cuda_uses(mock_nvml, monkeypatch, visible, uuid, used):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    mock_nvml.uuid = uuid
    assert NvmlMonitor(CUDA).get_used_bytes() == used


def test_nvml_returns_none_without_driver_or_library(mock_nvml, monkeypatch):
    def raise_missing_driver():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", raise_missing_driver)
    assert NvmlMonitor(CUDA).get_used_bytes() is None
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert NvmlMonitor(CUDA).get_used_bytes() is None


def test_gpu_log_ends_after_first_micro_batch(mock_nvml, monkeypatch):
    for name in ("reset_peak_memory_stats", "max_memory_allocated", "max_memory_reserved"):
        monkeypatch.setattr(torch.cuda, name, lambda device: 1)
    layer, logging = torch.nn.Linear(2, 2), []
    monitor = MemoryMonitor(None, layer, CUDA)
    monitor.start_step(log_allocations=True)
    for _ in range(3):
        layer(torch.ones(2, requires_grad=True)).sum().backward()
        logging.append(not AllocationLog.is_available())
    assert logging == [True, False, False]
    assert monitor.finish_step(7)["activation_bytes"].step == 7


def test_gpu_peaks_reset_each_step_and_differ_from_nvml(mock_nvml, monkeypatch):
    allocated = []
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: allocated.clear())
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: max(allocated))
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda device: max(allocated) + 50)
    monitor = MemoryMonitor(None, torch.nn.Identity(), CUDA)
    for step, peak in ((1, 900), (2, 300)):
        monitor.start_step(log_allocations=False)
        allocated += [peak, 10]
        measurements = monitor.finish_step(step)
        actual = [measurements[name] for name in ("peak_bytes", "reserved_bytes", "nvml_bytes")]
        assert actual == [(peak, step), (peak + 50, step), (1 << 30, step)]

"""The memory and throughput of devices: tabulated for the GPUs that `--card` accepts, and otherwise measured."""

import time
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ds_lowrank.errors import UserError, format_suggestion

_ATTENTION_EFFICIENCY = 0.55  # flash attention's FLOP/s, relative to large matmuls
_FP32_EFFICIENCY = 0.75  # sustained fp32 FLOP/s, relative to the datasheet
_MIN_TIMING_SECONDS = 0.01
_TIMING_COUNT = 3
_MAX_MATRIX_SIZE = {"cpu": 1024, "cuda": 8192}
_STREAMED_ELEMENTS = 1 << 24  # larger than the caches


class DeviceThroughput(NamedTuple):
    matmul: float  # FLOP/s
    attention: float  # FLOP/s
    memory: float  # bytes/s
    overlaps: bool  # compute, memory traffic and launches run concurrently, as on a GPU


class _Datasheet(NamedTuple):
    """The first three fields are the vendor's. The sustained values are assumed, and validated only on an H100."""

    mebibytes: int
    teraflops: float  # dense, bf16 with fp32 accumulation
    fp32_teraflops: float
    sustained_teraflops: float
    sustained_terabytes: float


_DATASHEETS = {
    "b200": _Datasheet(183_359, 2250, 75, 1400, 6.5),
    "h200": _Datasheet(143_771, 989, 67, 650, 4.0),
    "h100": _Datasheet(81_559, 989, 67, 650, 2.8),
    "h100-pcie": _Datasheet(81_559, 756, 51, 450, 1.7),
    "a100": _Datasheet(81_920, 312, 19.5, 240, 1.7),
    "a100-40gb": _Datasheet(40_960, 312, 19.5, 240, 1.3),
    "l40s": _Datasheet(46_068, 362, 91.6, 220, 0.73),
    "l4": _Datasheet(23_034, 121, 30.3, 60, 0.25),
    "a6000": _Datasheet(49_140, 155, 38.7, 120, 0.65),
    "rtx5090": _Datasheet(32_607, 209, 104.8, 190, 1.55),
    "rtx4090": _Datasheet(24_564, 165, 82.6, 150, 0.9),
    "rtx3090": _Datasheet(24_576, 71, 35.6, 65, 0.83),
}
DEFAULT_GPU = "h100"
# Two server cores, by itemsize. Candidates are sorted at fixed throughput, so that all ranks and runs agree.
_DEFAULT_CPU = {4: DeviceThroughput(2e11, 7e10, 6e10, False), 2: DeviceThroughput(8e11, 7e10, 4e10, False)}


class GpuSpec(NamedTuple):
    name: str
    memory_bytes: int

    @classmethod
    def from_name(cls, name: str) -> "GpuSpec":
        key, known = name.lower().replace(" ", ""), ", ".join(_DATASHEETS)
        if key not in _DATASHEETS:
            raise UserError(f"There is no --card {name!r}.{format_suggestion(key, _DATASHEETS)} Use: {known}.")
        return cls(key, _DATASHEETS[key].mebibytes << 20)

    @classmethod
    def from_device(cls, device: torch.device) -> "GpuSpec":
        properties = torch.cuda.get_device_properties(device)
        name = _find_datasheet_name(properties.name, properties.total_memory)
        return cls(name or properties.name, properties.total_memory)


def _find_datasheet_name(device_name: str, memory_bytes: int) -> str | None:
    """Return the matching key of `_DATASHEETS`. A MIG slice or a laptop GPU has less memory, and does not match."""
    words = device_name.lower().replace("rtx ", "rtx").replace("rtxa", "a").replace("-", " ").split()
    for name in sorted(_DATASHEETS, key=len, reverse=True):
        if set(name.split("-")) <= set(words) and abs(memory_bytes / (_DATASHEETS[name].mebibytes << 20) - 1) < 0.1:
            return name
    return None


def get_nominal_throughput(device: str, gpu: GpuSpec | None, dtype: torch.dtype) -> DeviceThroughput:
    """Return the tabulated throughput of `gpu`, or that of `DEFAULT_GPU` if it is None or unlisted."""
    if device == "cpu":
        return _DEFAULT_CPU[min(4, dtype.itemsize)]
    spec = _DATASHEETS.get(gpu.name if gpu else DEFAULT_GPU, _DATASHEETS[DEFAULT_GPU])
    matmul = 1e12 * (spec.sustained_teraflops if dtype.itemsize == 2 else _FP32_EFFICIENCY * spec.fp32_teraflops)
    return DeviceThroughput(matmul, _ATTENTION_EFFICIENCY * matmul, 1e12 * spec.sustained_terabytes, overlaps=True)


def estimate_throughput(device: str, gpu: GpuSpec | None, dtype: torch.dtype) -> DeviceThroughput:
    """Return the tabulated throughput, or measure it for the CPU and for an unlisted local GPU."""
    if _is_measured(device, gpu):
        return _measure_throughput(torch.device(device), dtype)
    return get_nominal_throughput(device, gpu, dtype)


def describe_throughput(device: str, gpu: GpuSpec | None) -> str:
    """Describe the source of `estimate_throughput`'s result."""
    name = gpu.name if gpu else "this CPU" if device == "cpu" else DEFAULT_GPU
    return f"{name}, at {'measured' if _is_measured(device, gpu) else 'assumed'} rates"


def _is_measured(device: str, gpu: GpuSpec | None) -> bool:
    return device == "cpu" or (gpu is not None and gpu.name not in _DATASHEETS)


def get_peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the FLOP/s that MFU is relative to: the datasheet's, or else the measured matmul throughput."""
    if device.type == "cuda" and (datasheet := _DATASHEETS.get(GpuSpec.from_device(device).name)):
        return 1e12 * (datasheet.teraflops if dtype.itemsize == 2 else datasheet.fp32_teraflops)
    return _measure_matmul_throughput(device, dtype)


def _measure_seconds(function: Callable[[], object], device: torch.device) -> float:
    timings = []
    for _ in range(1 + _TIMING_COUNT):
        start = time.perf_counter()
        function()
        torch.get_device_module(device).synchronize()
        timings.append(time.perf_counter() - start)
    return min(timings[1:])


def _create_random_tensor(device: torch.device, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    """Use a separate generator, so that a measurement does not advance the run's random state."""
    return torch.rand(shape, generator=torch.Generator(device), device=device).to(dtype)


@cache
def _measure_matmul_throughput(device: torch.device, dtype: torch.dtype) -> float:
    """Return FLOP/s. The matrices grow gradually, because an emulated `dtype` can be a hundred times slower."""
    size = 128
    while True:
        matrix = _create_random_tensor(device, dtype, size, size)
        seconds = _measure_seconds(lambda: matrix @ matrix, device)  # noqa: B023 (called at once)
        if seconds > _MIN_TIMING_SECONDS or size >= _MAX_MATRIX_SIZE[device.type]:
            return 2 * size**3 / seconds
        size *= 2


@cache
def _measure_throughput(device: torch.device, dtype: torch.dtype) -> DeviceThroughput:
    on_gpu = device.type == "cuda"
    head_count, seq_len, head_dim = (256, 1024, 64) if on_gpu else (8, 256, 64)
    q = _create_random_tensor(device, dtype, 1, head_count, seq_len, head_dim).requires_grad_()

    @torch.enable_grad()
    def run_attention() -> None:
        torch.autograd.grad(F.scaled_dot_product_attention(q, q, q, is_causal=True), q, q.detach())

    attention = 7 * q.numel() * seq_len / _measure_seconds(run_attention, device)
    # SwiGLU, unfused, since on a CPU a typical pointwise operator is slower than a plain copy.
    element_count = _STREAMED_ELEMENTS * (8 if on_gpu else 1)
    gate, up, output = (_create_random_tensor(device, dtype, element_count) for _ in range(3))
    memory = 5 * gate.nbytes / _measure_seconds(lambda: torch.ops.aten.silu.out(gate, out=output).mul_(up), device)
    return DeviceThroughput(_measure_matmul_throughput(device, dtype), attention, memory, on_gpu)

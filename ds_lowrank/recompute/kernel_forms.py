"""Times the forms of the stream kernel on this GPU. Only bit-identical forms are eligible, so runs are reproducible."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources
from triton.testing import do_bench

from ds_lowrank.recompute import triton_kernel
from ds_lowrank.recompute.planes import Planes
from ds_lowrank.recompute.stream_passes import count_blocks
from ds_lowrank.recompute.triton_kernel import KernelForm

_TIMED_ELEMENT_COUNT = 1 << 24  # of the stream: enough tiles to fill a large GPU several times
_COMPARED_TOKEN_COUNT = 200
REPLAYED_LAYERS = 4


class StreamShape(NamedTuple):
    device: torch.device
    dtype: torch.dtype  # of Z and B
    width: int
    rank: int
    has_planes: bool


class PassArguments:
    """Seeded random arguments for every pass over a stream of `token_count` tokens."""

    def __init__(self, shape: StreamShape, token_count: int) -> None:
        device, dtype, width, rank, has_planes = shape
        generator = torch.Generator(device).manual_seed(0)
        draw = partial(torch.randn, generator=generator, device=device, dtype=dtype)
        self.stream = Planes(draw(token_count, width, dtype=torch.bfloat16 if has_planes else torch.float32))
        if has_planes:
            self.stream = Planes(self.stream.value, torch.zeros_like(self.stream.value, dtype=torch.int16))
        self.z, self.bs = draw(REPLAYED_LAYERS, token_count, rank), draw(REPLAYED_LAYERS, width, rank) / rank**0.5
        self.factors = torch.full((REPLAYED_LAYERS,), 0.999, device=device, dtype=torch.float32)
        self.gradient = draw(token_count, width)
        self.sums = self.factors.new_zeros(count_blocks(width), token_count)

    def run_pass(self, form: KernelForm, name: str) -> None:
        """Launch `form` for the pass `name`, which is "update", "inverse" or "replay"."""
        layers = slice(None if name == "replay" else 1)
        operands = self.z[layers], self.bs[layers], self.factors[layers]
        gradient = self.gradient if name == "inverse" else None
        triton_kernel.launch_kernel(form, form, *self.stream, *operands, gradient, self.sums, name == "replay")


def _compute_results(shape: StreamShape, form: KernelForm, pass_names: tuple[str, ...]) -> list[Tensor]:
    arguments, results = PassArguments(shape, _COMPARED_TOKEN_COUNT), []
    for name in pass_names:
        arguments.run_pass(form, name)
        results += [tensor.clone() for tensor in (*arguments.stream.list_tensors(), arguments.sums)]
    return results


def list_equivalent_forms(
    shape: StreamShape, forms: tuple[KernelForm, ...], pass_names: tuple[str, ...]
) -> list[KernelForm]:
    """Return `forms[0]`, and the forms that run on this device and are bit-identical to it in `pass_names`."""
    expected, equivalent = _compute_results(shape, forms[0], pass_names), [forms[0]]
    for form in forms[1:]:
        if triton_kernel.supports_form(form, shape.device, shape.rank):
            try:
                actual = _compute_results(shape, form, pass_names)
            except OutOfResources:
                continue
            if all(map(torch.equal, actual, expected)):
                equivalent.append(form)
    return equivalent


def require_same_matmuls(shape: StreamShape, single_layer_form: KernelForm, replay_form: KernelForm) -> None:
    """Raise unless a multi-layer replay is bit-identical to one update per layer."""
    replayed, updated = PassArguments(shape, _COMPARED_TOKEN_COUNT), PassArguments(shape, _COMPARED_TOKEN_COUNT)
    replayed.run_pass(replay_form, "replay")
    for layer in range(REPLAYED_LAYERS):
        z, bs, factors = (tensor[layer : layer + 1] for tensor in (updated.z, updated.bs, updated.factors))
        forms = single_layer_form, replay_form
        triton_kernel.launch_kernel(*forms, *updated.stream, z, bs, factors, None, updated.sums, layer == 0)
    if not all(map(torch.equal, replayed.stream.list_tensors(), updated.stream.list_tensors())):
        raise RuntimeError("the stream kernel's replay rounds Z·B differently from its update")


def time_pass(arguments: PassArguments, form: KernelForm, name: str) -> float:
    """Return the minimum duration in seconds, because another process on the GPU can only add time."""
    return do_bench(partial(arguments.run_pass, form, name), warmup=1, rep=10, return_mode="min") / 1e3


def _select_fastest_form(shape: StreamShape, forms: tuple[KernelForm, ...], pass_names: tuple[str, ...]) -> KernelForm:
    candidates = list_equivalent_forms(shape, forms, pass_names)
    if shape.device.type != "cuda":  # Triton's interpreter
        return candidates[0]
    arguments = PassArguments(shape, min(16_384, _TIMED_ELEMENT_COUNT // shape.width))
    return min(candidates, key=lambda form: sum(time_pass(arguments, form, name) for name in pass_names))


def select_forms(shape: StreamShape) -> tuple[KernelForm, KernelForm]:
    """Return the fastest form for a single layer, and the fastest for a replay."""
    single_layer_form = _select_fastest_form(shape, triton_kernel.SINGLE_LAYER_FORMS, ("update", "inverse"))
    replay_form = _select_fastest_form(shape, triton_kernel.REPLAY_FORMS, ("replay",))
    require_same_matmuls(shape, single_layer_form, replay_form)
    return single_layer_form, replay_form


def bind_fastest_forms(shape: StreamShape) -> Callable[..., None]:
    return partial(triton_kernel.launch_kernel, *select_forms(shape))

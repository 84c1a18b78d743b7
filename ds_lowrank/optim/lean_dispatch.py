"""Selects the Triton kernel or the plain PyTorch update for bf16-lean."""

import logging
from collections.abc import Callable, Sequence
from importlib import import_module

import torch
from torch import Tensor

from ds_lowrank.errors import format_error, is_out_of_memory
from ds_lowrank.recompute import fusion
from ds_lowrank.recompute.self_check import SelfCheckError

# update(tensors, scalars, seed). A plain update also takes fp32 tensors with seed None, and then does not round.
Update = Callable[..., None]

_logger = logging.getLogger(__name__)
_TENSOR_NAMES = ("weight", "gradient", "exp_avg", "exp_avg_sq")
_SAMPLE_SCALARS = (0.9, 0.3, 0.2, 0.1, 0.4, 0.25)  # each large enough that ignoring it shows in bf16
_SAMPLE_SIZE = (1 << 16) + 77
_PADDING = 8  # elements around a sample, which must not change
_MIN_SPACING = 2.0**-17  # a result that cancels to nearly 0 keeps the fp32 error of its terms
_MAX_BIAS = 0.015  # in bf16 spacings: over 7 standard deviations. Rounding to nearest gives 0.25


class Dispatcher:
    """Uses the kernel on `device_type` once it has matched the plain update, and falls back permanently otherwise."""

    def __init__(self, device_type: str = "cuda") -> None:
        self.fallback: str | None = None  # the warning, once the kernel has failed
        self.checked_variants: set[tuple[torch.device, tuple[bool, ...]]] = set()
        self._device_type = device_type

    def run_update(self, plain_update: Update, tensors: Sequence[Tensor], scalars: Sequence[float], seed: int) -> None:
        update = self._get_kernel(plain_update, tensors, len(scalars)) or plain_update
        update(tensors, scalars, seed)

    def _get_kernel(self, plain_update: Update, tensors: Sequence[Tensor], scalar_count: int) -> Update | None:
        weight = tensors[0]
        if self.fallback or weight.device.type != self._device_type or fusion.is_fusion_disabled():
            return None
        if any((t.device, t.dtype, t.numel()) != (weight.device, torch.bfloat16, weight.numel()) for t in tensors):
            return None
        misaligned = tuple(tensor.data_ptr() % 16 != 0 for tensor in tensors)  # Triton specializes on alignment
        try:
            kernel = import_module("ds_lowrank.optim.lean_kernel").launch_update
            if (weight.device, misaligned) not in self.checked_variants:
                check_kernel(kernel, plain_update, weight.device, misaligned, _SAMPLE_SCALARS[:scalar_count])
                self.checked_variants.add((weight.device, misaligned))
        except Exception as error:  # no Triton, no C compiler for its launcher, or an incorrect result
            if is_out_of_memory(repr(error)):
                raise
            self.fallback = f"The bf16-lean update runs unfused and slower: {format_error(error)}"
            _logger.warning(self.fallback)
            return None
        return kernel


def check_kernel(
    kernel: Update, plain_update: Update, device: torch.device, misaligned: Sequence[bool], scalars: Sequence[float]
) -> None:
    """Raise SelfCheckError unless `kernel` gives an unbiased rounding of the unrounded `plain_update`.

    `misaligned` has one entry for each tensor of the update: whether its address is not a multiple of 16 bytes.
    """
    generator = torch.Generator().manual_seed(0)
    samples = torch.randn(len(misaligned), _SAMPLE_SIZE + 2 * _PADDING, generator=generator, device="cpu").bfloat16()
    samples[3:].abs_()

    def apply_update(update: Update, device: torch.device, dtype: torch.dtype, seed: int | None) -> Tensor:
        buffers = [sample.to(device, dtype, copy=True) for sample in samples]
        views = [buffer[_PADDING + offset :][:_SAMPLE_SIZE] for buffer, offset in zip(buffers, misaligned, strict=True)]
        update(views, scalars, seed)
        return torch.stack([buffer.cpu().float() for buffer in buffers])

    expected = apply_update(plain_update, torch.device("cpu"), torch.float32, None)
    actual, repeated, reseeded = (apply_update(kernel, device, torch.bfloat16, seed) for seed in (1, 1, 2))
    spacing = torch.exp2(expected.abs().log2().floor() - 7) + _MIN_SPACING
    for name, errors, reference in zip(_TENSOR_NAMES, (actual - expected) / spacing, expected, strict=False):
        if not errors.abs().max() <= 1:
            raise SelfCheckError(f"the kernel's {name} is off by {errors.abs().max():.3g} bf16 spacings")
        directions = [torch.ones_like(reference), reference.sign()]
        if name != "exp_avg":  # the only tensor that is rounded to nearest
            directions.append((reference.bfloat16() - reference).sign())
        if (bias := max(abs((errors * direction).mean().item()) for direction in directions)) > _MAX_BIAS:
            raise SelfCheckError(f"the kernel's {name} is biased by {bias:.3g} bf16 spacings")
    if not torch.equal(actual, repeated) or torch.equal(actual[0], reseeded[0]):
        raise SelfCheckError("the kernel's rounding is not determined by its seed")


dispatcher = Dispatcher()

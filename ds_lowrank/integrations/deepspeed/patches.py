"""Patches of an initialized engine, where DeepSpeed would otherwise train incorrectly or slowly."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ds_lowrank.distributed import process_group
from ds_lowrank.integrations.deepspeed.graphs import install_graphs
from ds_lowrank.integrations.deepspeed.shards import get_flat_buffers, get_master_shards
from ds_lowrank.integrations.deepspeed.zero3 import get_full_shape
from ds_lowrank.model.causal_lm import LowRankPreTrainedModel
from ds_lowrank.optim.muon import Muon
from ds_lowrank.optim.newton_schulz import ShardedMatrix
from ds_lowrank.settings.zero_config import NORM_CHUNK, ZeroConfig


def patch_engine(engine: Any, zero_config: ZeroConfig) -> None:
    """Apply to `engine`, in place, every patch that `zero_config` requires."""
    optimizer = engine.optimizer
    if zero_config.stage == 0:
        _patch_stage0(engine, zero_config)
    elif optimizer.dynamic_loss_scale:
        # DeepSpeed would raise at the minimum loss scale. The training loop counts skipped steps and reports the cause.
        _patch_attribute(optimizer.loss_scaler, "raise_error_at_min_scale", False)
    if zero_config.stage in (1, 2) and not zero_config.offload_optimizer:
        _fuse_norm_and_overflow_check(optimizer, engine.seq_data_parallel_group)
        if zero_config.gradient_dtype_in_zero != torch.float32 and not zero_config.lean:
            _use_shared_fp32_buffer(optimizer)
        if zero_config.uses_autograd_gradients:
            # DeepSpeed would record a CUDA event for each gradient and copy it twice, to reduce over a single rank.
            _patch_attribute(optimizer, "reduce_independent_p_g_buckets_and_remove_grads", lambda *_arguments: None)
    engine.graphs = None
    if zero_config.graphs and isinstance(engine.module, LowRankPreTrainedModel):
        install_graphs(engine, zero_config)
    elif zero_config.sums_in_fp32:
        _Fp32Accumulator(engine)
    if isinstance(engine.basic_optimizer, Muon):
        _set_muon_shard_layout(engine)


def _set_muon_shard_layout(engine: Any) -> None:
    """Give Muon every rank's span of each matrix, because ZeRO passes only flat buffers to an optimizer."""
    shards, buffers = get_master_shards(engine), get_flat_buffers(engine)
    local_spans = {name: range(shard.start, shard.start + shard.length) for name, shard in shards.items()}
    spans = process_group.run_and_all_gather(lambda: local_spans)
    matrices = [
        ShardedMatrix(
            tuple(get_full_shape(parameter)),
            tuple(rank_spans.get(name, range(0)) for rank_spans in spans),
            buffers[parameter],
            shards[name].offset if name in shards else 0,
        )
        for name, parameter in engine.module.named_parameters()
        if parameter in buffers and len(get_full_shape(parameter)) == 2
    ]
    engine.basic_optimizer.set_shard_layout(matrices, process_group.get_rank(), len(spans), engine.device)


def _patch_attribute(owner: Any, name: str, value: Any) -> None:
    """Replace the attribute `name` of `owner`. Raise if this DeepSpeed version lacks it, as the patch would be lost."""
    if not hasattr(owner, name):
        version = process_group.load_deepspeed().__version__
        raise RuntimeError(f"ds-lowrank does not support DeepSpeed {version}: {type(owner).__name__} has no {name}.")
    setattr(owner, name, value)


def _patch_stage0(engine: Any, zero_config: ZeroConfig) -> None:
    optimizer = engine.optimizer
    if zero_config.world_size == 1:  # DeepSpeed would copy every gradient for an all-reduce over a single rank
        _patch_attribute(engine, "enable_backward_allreduce", False)
    # DeepSpeed's hook on the model's output divides by the accumulation steps even with scale_wrt_gas=False.
    backward = engine.backward
    engine.backward = lambda loss, *arguments, **options: backward(loss.clone(), *arguments, **options)
    if zero_config.dtype == torch.float32:
        if engine.torch_autocast_z0_gradscaler is None:
            optimizer.register_step_pre_hook(_skip_non_finite)
    elif not hasattr(optimizer, "fp32_groups_flat"):  # only the wrapper of DeepSpeed's compiled Adam has it
        _reset_initial_step(optimizer, resumed=engine.global_steps > 0)
        # DeepSpeed's check synchronizes once for each parameter. The subsequent norm also detects an overflow.
        _patch_attribute(optimizer.overflow_checker, "check", lambda: False)


def _skip_non_finite(optimizer: Any, *_call: Any) -> None:
    """Skip a step with non-finite gradients, which stage 0 in fp32 would write into the weights.

    The gradients are already reduced, so all ranks make the same decision.
    """
    parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    optimizer.unclipped_norm = norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters])
    optimizer.overflow = not norm.isfinite()
    if optimizer.overflow:
        optimizer.zero_grad()


@torch.no_grad()
def _reset_initial_step(wrapper: Any, resumed: bool) -> None:
    """Undo the step on zero gradients that DeepSpeed's 16-bit `wrapper` takes at stage 0 when it is constructed.

    That step decays the weights and offsets Adam's step count. If `resumed`, the loaded state is retained.
    """
    for masters, parameters in zip(wrapper.fp32_groups, wrapper.fp16_groups, strict=True):
        for master, parameter in zip(masters, parameters, strict=True):
            # The other stages link each parameter to its master themselves.
            parameter.master_copy = master if resumed else master.copy_(parameter)
    if not resumed:
        wrapper.optimizer.state.clear()


def _fuse_norm_and_overflow_check(optimizer: Any, group: Any) -> None:
    """Compute the gradient norm over `group` and detect an overflow in one pass.

    Unpatched, stages 1 and 2 scan all gradients for an overflow, then copy each to fp64 for its norm.
    """

    def compute_global_norm() -> Tensor:
        squares = _sum_squares(part for parts in optimizer.averaged_gradients.values() for part in parts)
        torch.distributed.all_reduce(squares, group=group)
        return squares.sqrt()

    _patch_attribute(optimizer, "scaled_global_norm", compute_global_norm)  # a non-finite norm skips the step
    _patch_attribute(optimizer, "has_overflow", lambda *_arguments: False)


def _use_shared_fp32_buffer(optimizer: Any) -> None:
    """Copy each group's 16-bit gradients directly into one fp32 buffer that the groups of a step share.

    Unpatched, stages 1 and 2 concatenate them and then cast them to fp32, with two allocations for each group.
    """
    shared: list[Tensor] = []

    def get_fp32_partition(index: int) -> Tensor:
        parts, sizes = optimizer.averaged_gradients[index], [int(size) for size in optimizer.partition_size]
        if not shared:
            shared.append(parts[0].new_empty(max(sizes), dtype=torch.float32))
        flat = (shared.pop() if index == len(sizes) - 1 else shared[0])[: sizes[index]]
        targets = flat.split([part.numel() for part in parts])
        torch._foreach_copy_(targets, [part.detach().reshape(-1) for part in parts])
        return flat

    _patch_attribute(optimizer, "_get_preflattened_grad_partition", get_fp32_partition)


def _sum_squares(tensors: Iterable[Tensor]) -> Tensor:
    flat = [tensor.detach().reshape(-1) for tensor in tensors]
    if flat[0].is_cpu:  # the CPU norm casts an entire tensor at once, and is inaccurate for long tensors
        chunks = (chunk.float() for tensor in flat for chunk in tensor.split(NORM_CHUNK))
        return torch.stack([chunk.dot(chunk) for chunk in chunks]).sum()
    return torch.stack(torch._foreach_norm(flat, 2, dtype=torch.float32)).square().sum()


class _Fp32Accumulator:
    """Sums 16-bit gradients in fp32 at stages 0 and 1, and restores the sums when a step's last backward begins.

    DeepSpeed rejects fp32 accumulation at stage 0. At stage 1 it switches to another optimizer, which stores each
    gradient in both precisions, reduces twice the bytes and cannot overlap the reduction with backward.
    """

    def __init__(self, engine: Any) -> None:
        self._is_boundary = engine.is_gradient_accumulation_boundary
        self._sums: dict[Tensor, Tensor] = {}
        for parameter in engine.module.parameters():
            if parameter.requires_grad:
                parameter.register_hook(self._restore_gradients)
                parameter.register_post_accumulate_grad_hook(self._accumulate_gradient)

    def _accumulate_gradient(self, parameter: Tensor) -> None:
        if self._is_boundary() or parameter.grad is None:
            return
        if parameter in self._sums:
            self._sums[parameter].add_(parameter.grad)
        else:
            self._sums[parameter] = parameter.grad.float()
        parameter.grad = None

    def _restore_gradients(self, _gradient: Tensor) -> None:
        while self._sums and self._is_boundary():
            parameter, total = self._sums.popitem()
            parameter.grad = total.to(parameter.dtype)

"""Locates this rank's shard of each parameter's master weight and optimizer state, in any ZeRO stage."""

from typing import Any, NamedTuple

from torch import Tensor

from ds_lowrank.distributed import process_group
from ds_lowrank.errors import UserError
from ds_lowrank.integrations.deepspeed.zero3 import is_sharded


class ParameterShard(NamedTuple):
    """Elements [start, start + length) of a flattened parameter, stored in `flat_buffer` from element `offset`."""

    start: int
    length: int
    flat_buffer: Tensor  # the key of the optimizer's state
    offset: int = 0
    replicated: bool = False  # identical on every rank

    def slice_buffer(self, tensor: Tensor) -> Tensor:
        """Return this shard's view of `tensor`, which has the layout of `flat_buffer`."""
        return tensor.detach().view(-1)[self.offset : self.offset + self.length]


def get_model_shard(parameter: Any) -> ParameterShard:
    """Return this rank's shard of the weights that the forward pass uses."""
    if not is_sharded(parameter):
        return ParameterShard(0, parameter.numel(), parameter, replicated=True)
    size = parameter.ds_tensor.numel()  # including ZeRO-3's padding
    start = process_group.get_rank() * size
    return ParameterShard(start, max(0, min(size, parameter.ds_numel - start)), parameter.ds_tensor)


def get_flat_buffers(engine: Any) -> dict[Tensor, Tensor]:
    """Map each parameter to the tensor that the optimizer updates for it, even if this rank's shard is empty."""
    optimizer, stage = engine.optimizer, engine.zero_optimization_stage()
    if stage == 0:
        return {parameter: getattr(parameter, "master_copy", parameter) for parameter in engine.module.parameters()}
    if stage == 3:
        groups, buffers = optimizer.fp16_groups, optimizer.fp32_partitioned_groups_flat
    else:
        groups, buffers = optimizer.bit16_groups, optimizer.single_partition_of_fp32_groups
    return {parameter: buffer for group, buffer in zip(groups, buffers, strict=True) for parameter in group}


def get_master_shards(engine: Any) -> dict[str, ParameterShard]:
    """Return this rank's non-empty master shards by parameter name. A frozen parameter is its own master."""
    optimizer, shards = engine.optimizer, {}
    if hasattr(optimizer, "fp32_groups_flat"):
        raise UserError('Checkpoints at stage 0 in bf16 need "torch_adam": true. Remove "torch_adam": false.')
    for name, parameter in engine.module.named_parameters():
        shard = get_model_shard(parameter)
        if hasattr(parameter, "_z3_optimizer") and optimizer.get_param_id(parameter) in optimizer.grad_position:
            group, offset, _ = optimizer.grad_position[optimizer.get_param_id(parameter)]
            shard = shard._replace(flat_buffer=optimizer.fp32_partitioned_groups_flat[group], offset=offset)
        elif hasattr(parameter, "_hp_mapping"):
            if (mapping := parameter._hp_mapping) is None:
                continue
            (buffer,) = engine.basic_optimizer.param_groups[mapping.param_group_index]["params"]
            address, offset = mapping.lp_fragment_address, int(mapping.hp_fragment_address.start)
            shard = ParameterShard(int(address.start), int(address.numel), buffer, offset)
        elif hasattr(parameter, "master_copy"):
            shard = shard._replace(flat_buffer=parameter.master_copy)
        if shard.length:
            shards[name] = shard
    return shards

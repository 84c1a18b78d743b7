"""ZeRO-3 support for the model. It is installed when the model is built, so it works under any engine."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ds_lowrank.model import LowRankModel
from ds_lowrank.model.context import ShardAccessor


def is_sharded(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_tensor")


def get_full_shape(parameter: Any) -> torch.Size:
    """Return the unsharded shape of `parameter`, whose own shape is empty while ZeRO-3 partitions it."""
    return parameter.ds_shape if is_sharded(parameter) else parameter.shape


class Zero3Shards(ShardAccessor):
    def gather_parameters(self, parameters: list[Any]) -> list[Tensor]:
        """Return full copies of `parameters`, using one all-gather.

        DeepSpeed's own gathers leave a layer gathered, or conflict with its prefetching.
        """
        if not parameters or not is_sharded(parameters[0]):
            return parameters
        shards = [parameter.ds_tensor.to(parameter.device) for parameter in parameters]
        local, group = torch.cat(shards), parameters[0].ds_process_group
        gathered = local.new_empty(dist.get_world_size(group), len(local))
        dist.all_gather(list(gathered), local, group=group)
        blocks = gathered.split([len(shard) for shard in shards], 1)
        # A clone has the alignment that the weight had in forward, so matmuls select the same kernels.
        return [
            block.clone(memory_format=torch.contiguous_format).view(-1)[: parameter.ds_numel].view(parameter.ds_shape)
            for block, parameter in zip(blocks, parameters, strict=True)
        ]

    def assign_parameter(self, parameter: Any, value: Tensor) -> None:
        """Set the scalar `parameter` and its master copy, which would otherwise overwrite `value` at the next step."""
        if not (is_sharded(parameter) or hasattr(parameter, "_hp_mapping") or hasattr(parameter, "master_copy")):
            parameter.copy_(value)
            return
        from deepspeed.runtime.zero import GatheredParameters
        from deepspeed.utils import safe_set_full_fp32_param

        with GatheredParameters(parameter, modifier_rank=0):
            parameter.copy_(value)
        if hasattr(parameter, "master_copy"):
            parameter.master_copy.copy_(value)
        # Under ZeRO-3 a scalar is stored on rank 0, and DeepSpeed's setter fails on other ranks.
        elif hasattr(parameter, "_hp_mapping") or (hasattr(parameter, "_z3_optimizer") and dist.get_rank() == 0):
            safe_set_full_fp32_param(parameter, value.to(parameter.device, torch.float32))

    def all_reduce_max(self, table: Tensor, parameter: Any) -> None:
        if is_sharded(parameter):
            dist.all_reduce(table, dist.ReduceOp.MAX, group=parameter.ds_process_group)


def prepare_for_zero3(base_model: LowRankModel) -> None:
    """Make ZeRO-3 gather each layer as a unit, because recomputation reads weights without calling their modules."""
    base_model.shards = Zero3Shards()
    for layer in base_model.layers:
        layer._z3_leaf = True  # what deepspeed.utils.set_z3_leaf_modules sets

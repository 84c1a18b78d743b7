"""Extracts and restores an engine's state, independent of the ZeRO stage and the world size."""

from typing import Any

import torch
from torch import Tensor

from ds_lowrank.checkpoint import format as checkpoint_format
from ds_lowrank.checkpoint.format import WEIGHT, CheckpointReader, WeightReader
from ds_lowrank.distributed import process_group
from ds_lowrank.integrations.deepspeed.engine_state import convert_optimizer_scalar, get_scalar_state, set_scalar_state
from ds_lowrank.integrations.deepspeed.shards import ParameterShard, get_master_shards, get_model_shard
from ds_lowrank.recompute.guard import ReplaySchedule

# torch creates an optimizer's states all at once, so a state that an option adds on resume must be created here.
# option -> (a state that its optimizer always has, the state that the option adds)
_OPTIONAL_STATES = {
    "amsgrad": ("exp_avg_sq", "max_exp_avg_sq"),
    "centered": ("square_avg", "grad_avg"),
    "momentum": ("square_avg", "momentum_buffer"),
}


def get_engine_state(engine: Any) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return this rank's tensors of `engine` by shard key, and the engine's entries of the manifest.

    The entry "optimizer" maps the name of each optimizer state to its value if it is a scalar, else to None.
    """
    tensors, scalars = {"random.cpu": torch.get_rng_state()}, {}
    if engine.device.type == "cuda":
        tensors["random.cuda"] = torch.cuda.get_rng_state()
    if engine.graphs and engine.graphs.schedule:
        tensors["replay_schedule"] = engine.graphs.schedule.to_tensor()
    for name, shard in get_master_shards(engine).items():
        if shard.replicated and process_group.get_rank():
            continue
        optimizer_state = engine.basic_optimizer.state.get(shard.flat_buffer, {})
        for state, value in {WEIGHT: shard.flat_buffer, **optimizer_state}.items():
            if isinstance(value, Tensor) and value.ndim:
                tensors[checkpoint_format.format_tensor_key(name, state, shard.start)] = shard.slice_buffer(value)
                value = None
            if state != WEIGHT:
                scalars[state] = None if value is None else float(value)
    return tensors, {"optimizer": scalars} | get_scalar_state(engine)


def load_weights(engine: Any, reader: WeightReader) -> None:
    """Load this rank's shards of the model weights and master weights of `engine` from `reader`."""
    for name, parameter in engine.module.named_parameters():
        shard = get_model_shard(parameter)
        reader.read_into(shard.slice_buffer(shard.flat_buffer), name, start=shard.start)
        if not shard.replicated and parameter.numel():  # ZeRO-3 keeps small parameters gathered
            reader.read_into(parameter.data, name)
        process_group.record_heartbeat()
    for name, shard in get_master_shards(engine).items():
        reader.read_into(shard.slice_buffer(shard.flat_buffer), name, start=shard.start)


def load_optimizer(engine: Any, reader: CheckpointReader) -> None:
    """Load this rank's shards of the optimizer state of `engine` from the checkpoint `reader`."""
    optimizer, parameters = engine.basic_optimizer, dict(engine.module.named_parameters())
    for name, shard in get_master_shards(engine).items():
        if not (parameters[name].requires_grad and reader.manifest["optimizer"]):
            continue
        state = optimizer.state[shard.flat_buffer]
        for key, value in reader.manifest["optimizer"].items():
            if value is not None:
                state[key] = convert_optimizer_scalar(optimizer, value, shard.flat_buffer.device)
            elif reader.has_tensor(name, key):
                reader.read_into(_get_state_view(state, key, shard), name, key, shard.start)
        for option, (base_key, key) in _OPTIONAL_STATES.items():
            if optimizer.defaults.get(option) and base_key in state and not reader.has_tensor(name, key):
                _get_state_view(state, key, shard).zero_()
        process_group.record_heartbeat()


def _get_state_view(state: dict[str, Any], key: str, shard: ParameterShard) -> Tensor:
    if key not in state:
        state[key] = torch.zeros_like(shard.flat_buffer)
    return shard.slice_buffer(state[key])


def restore_engine(engine: Any, reader: CheckpointReader) -> None:
    """Load the weights, optimizer state, counters, schedule and RNG state of `engine` from the checkpoint `reader`."""
    load_weights(engine, reader)
    load_optimizer(engine, reader)
    set_scalar_state(engine, reader.manifest)
    engine.lr_scheduler.load_state_dict({"applied": engine.global_steps - engine.skipped_steps})
    rank_file = reader.shards[process_group.get_rank() % len(reader.shards)]
    torch.set_rng_state(rank_file.get_tensor("random.cpu"))
    if engine.device.type == "cuda" and "random.cuda" in rank_file.keys():  # noqa: SIM118
        torch.cuda.set_rng_state(rank_file.get_tensor("random.cuda"))
    if engine.graphs and "replay_schedule" in rank_file.keys():  # noqa: SIM118
        engine.graphs.schedule = ReplaySchedule.from_tensor(rank_file.get_tensor("replay_schedule"))

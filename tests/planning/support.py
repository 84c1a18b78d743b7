"""Seeded random jobs, and their measured memory."""

import random

import numpy as np
import torch

from ds_lowrank.config.merge import merge_config
from ds_lowrank.config.resolve import resolve_config
from ds_lowrank.distributed import process_group
from ds_lowrank.integrations.hf_model import LowRankForCausalLM
from ds_lowrank.planning.candidates import SearchContext
from ds_lowrank.planning.memory_model import Workload, predict_memory
from ds_lowrank.settings import JobConfig, PlanArguments
from ds_lowrank.training.initialize import start_engine
from ds_lowrank.training.memory_monitor import MemoryMonitor
from ds_lowrank.training.model_factory import instantiate_model
from ds_lowrank.training.step import run_step


def create_context(**flags):
    return SearchContext.from_flags(PlanArguments.from_values(**flags))


def sample_job(seed):
    """Return a world size and the settings of a random job."""
    rng = random.Random(seed)
    world_size, projection = rng.choice([1, 2]), rng.choice(["full", "cola", "crnet", "crnet"])
    hidden = rng.choice([64, 96, 128, 192])
    layers, batch = rng.randint(2, 9), rng.choice([1, 2, 4, 6])
    modes = ["none", "checkpoint"] + ["lowrank"] * 2 * (projection != "full")
    config = rng.choice(["zero0", "zero1", "zero2", "zero3"] * 2 + ["zero2-offload", "zero3-offload", "zero3-lean"])
    fields = {
        "hidden_size": hidden,
        "intermediate_size": hidden * rng.choice([2, 3, 4]),
        "num_hidden_layers": layers,
        "num_key_value_heads": rng.choice([2, 4]),
        "vocab_size": rng.choice([320, 1000, 4000]),
        "rank": hidden // rng.choice([4, 8]),
        "tie_word_embeddings": rng.choice(["true", "false", "false"]),
    }
    return world_size, {
        "model": f"{projection}-{rng.choice(['tiny', 'olmo-tiny'])}",
        "set": [f"{name}={value}" for name, value in fields.items()],
        "deepspeed_config": config,
        "precision": None if "lean" in config else rng.choice(["fp32", "fp32", "bf16", "autocast"]),
        "recompute": rng.choice(modes),
        "checkpoints": rng.choice([0, 0, 1]),
        "tile_tokens": rng.choice([128, 4096]),
        "seq_len": rng.choice([32, 64, 128, 256]),
        "micro_batch": batch,
        "global_batch": batch * world_size * rng.choice([1, 1, 2]),
        "optimizer": rng.choice(["adamw", "muon"]),
    }


def measure_and_predict(settings, betas=(0.2, 1.0)):
    """Return the measured peak and activation bytes, each the maximum over ranks, and the prediction."""
    merged = merge_config(JobConfig.from_values(**settings))
    world_size, device = process_group.get_world_size(), process_group.get_device_type()
    resolved_config = resolve_config(merged, merged.build_model_config(), world_size, device)
    torch.manual_seed(0)
    model = instantiate_model(LowRankForCausalLM, resolved_config.model, resolved_config)
    if resolved_config.model.projection == "crnet":
        model.set_betas(torch.empty(resolved_config.model.num_hidden_layers - 1, 7).uniform_(*betas))
    engine = start_engine(model, resolved_config)
    monitor = MemoryMonitor(engine, model.model.layers[0], engine.device)
    measurements = []
    for step in (1, 2, 3, 4):
        monitor.start_step(log_allocations=step > 1)
        batch = np.random.default_rng(step).integers(
            256, size=(resolved_config.global_batch, resolved_config.job.seq_len)
        )
        run_step(engine, batch, 0 if resolved_config.job.mask_documents else None)
        measurements.append(monitor.finish_step(step))
    # The minimum of three steps, because on a busy machine the log can miss a block that gloo's thread frees.
    names = "peak_bytes", "activation_bytes"
    local_bytes = [min(measurement[name].bytes for measurement in measurements[1:]) for name in names]
    by_rank = process_group.run_and_all_gather(lambda: local_bytes)
    return *map(max, zip(*by_rank, strict=True)), predict_memory(Workload.from_config(resolved_config))

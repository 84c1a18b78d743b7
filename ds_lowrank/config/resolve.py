"""The second stage of configuration: completes and validates a merged configuration for a model and its devices."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from ds_lowrank.config import ds_config, validation
from ds_lowrank.config.merge import MergedConfig
from ds_lowrank.config.validation import STAGE_KEY, ZERO
from ds_lowrank.model import LowRankConfig, LowRankModel
from ds_lowrank.optim.factory import is_lean, is_muon
from ds_lowrank.optim.newton_schulz import get_matmul_dtype
from ds_lowrank.recompute import RecomputeConfig, get_memory_saving_mode, validate_recompute_config
from ds_lowrank.settings import JobConfig
from ds_lowrank.settings.config_tree import ConfigView
from ds_lowrank.settings.zero_config import ZeroConfig

RECOMPUTE_SETTINGS = {"recompute", "checkpoints", "tile_tokens", "offload_codes", "compile"}


def build_zero_config(config: ConfigView, world_size: int, device: str, graphs: bool) -> ZeroConfig:
    """Extract the options of the effective `config` that determine memory use, with DeepSpeed's defaults."""
    stage = config.get(STAGE_KEY, 0)
    dtype = ds_config.DTYPES[ds_config.get_weight_dtype_name(config)]
    name = str(config.get("optimizer.type", "adamw")).lower()
    if "adam" in name or is_muon(config):
        moments = 2
    else:  # RMSprop's mean square, and a momentum buffer
        moments = sum([name == "rmsprop", bool(config.get("optimizer.params.momentum"))])
    return ZeroConfig(
        stage=stage,
        world_size=world_size,
        device=device,
        dtype=dtype,
        autocast=bool(config.get("torch_autocast.enabled")),
        lean=is_lean(config),
        gradient_dtype=ds_config.parse_dtype(config.get(ds_config.GRAD_DTYPE_KEY)) or dtype,
        moments=moments,
        muon=is_muon(config),
        muon_dtype=get_matmul_dtype(torch.device(device)),
        accumulating=config.get(ds_config.ACCUMULATION_KEY, 1) > 1,
        bucket_size=int(config.get(f"{ZERO}.reduce_bucket_size", 5e8)),
        contiguous=config.get(f"{ZERO}.contiguous_gradients", True),
        overlap=config.get(f"{ZERO}.overlap_comm", stage == 3),
        offload_optimizer=config.get(f"{ZERO}.offload_optimizer.device") == "cpu",
        offload_parameters=config.get(f"{ZERO}.offload_param.device") == "cpu",
        pin_optimizer=config.get(f"{ZERO}.offload_optimizer.pin_memory", True),
        pin_parameters=config.get(f"{ZERO}.offload_param.pin_memory", True),
        prefetch_size=int(config.get(f"{ZERO}.stage3_prefetch_bucket_size", 5e7)),
        max_live_parameters=int(config.get(f"{ZERO}.stage3_max_live_parameters", 1e9)),
        persistence_threshold=int(config.get(f"{ZERO}.stage3_param_persistence_threshold", 1e5)),
        reuse_distance=int(config.get(f"{ZERO}.stage3_max_reuse_distance", 1e9)),
        graphs=graphs,
    )


def build_recompute_config(job: JobConfig, model: LowRankConfig) -> RecomputeConfig:
    mode = job.recompute or get_memory_saving_mode(model)
    recompute = RecomputeConfig(mode, job.checkpoints, True, job.tile_tokens, job.offload_codes, job.compile)
    return validate_recompute_config(model, recompute)


@dataclass(frozen=True)
class ResolvedConfig:
    """A job with every value decided. `config` is the effective ds_config, with its origins and notes."""

    job: JobConfig
    model: LowRankConfig
    config: ConfigView
    recompute: RecomputeConfig
    zero_config: ZeroConfig

    def with_model_recompute(self, decoder: LowRankModel) -> "ResolvedConfig":
        """Return a copy with the recompute settings of the user's `decoder`, unless the "lowrank" block has any."""
        explicit = RECOMPUTE_SETTINGS & self.job.model_fields_set
        return self if explicit else replace(self, recompute=decoder.recompute)

    def replace_notes(self, notes: Iterable[str]) -> "ResolvedConfig":
        """Return a copy that has `notes` as its notes."""
        return replace(self, config=ConfigView(self.config.values, self.config.origins, tuple(notes)))

    def with_train_notes(self) -> "ResolvedConfig":
        """Return a copy whose notes also report the keys and settings that have no effect in `train`."""
        config = self.config.copy()
        validation.warn_unused_by_train(config, self.job)
        return self.replace_notes(config.notes)

    def to_deepspeed_config(self) -> dict[str, Any]:
        """Return a copy of the effective ds_config, without the keys that ds-lowrank implements itself."""
        values = copy.deepcopy(self.config.values)
        if self.zero_config.sums_in_fp32:
            del values["data_types"]["grad_accum_dtype"]
        if self.zero_config.muon:
            del values["optimizer"]  # or DeepSpeed would mark the matrices for its own Muon
        return values

    @property
    def checkpoints(self) -> int:
        return self.recompute.get_checkpoint_count(self.model, self.zero_config.compute_dtype)

    @property
    def compiles(self) -> bool:
        return self.recompute.should_compile(self.model, self.micro_batch * self.job.seq_len, self.zero_config.device)

    @property
    def micro_batch(self) -> int:
        return self.config.get(ds_config.MICRO_BATCH_KEY)

    @property
    def accumulation(self) -> int:
        return self.config.get(ds_config.ACCUMULATION_KEY)

    @property
    def global_batch(self) -> int:
        return self.config.get(ds_config.GLOBAL_BATCH_KEY)


def resolve_config(merged: MergedConfig, model: LowRankConfig, world_size: int, device: str) -> ResolvedConfig:
    """Complete and validate `merged` for `model` on `world_size` ranks of type `device`. No argument is modified."""
    job, config = merged.job, merged.config.copy()
    recompute = build_recompute_config(job, model)
    ds_config.resolve_ds_config(config, job, model, world_size, device, merged.resumed_batch)
    validation.warn_inapplicable_settings(config, job, model.projection, recompute.mode)
    if "steps" in job.model_fields_set:
        recompute = replace(recompute, micro_batch_count=job.steps * config.get(ds_config.ACCUMULATION_KEY))
    graphs = ds_config.uses_graphs(config, job, world_size, device)
    return ResolvedConfig(job, model, config.freeze(), recompute, build_zero_config(config, world_size, device, graphs))

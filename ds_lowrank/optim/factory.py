"""Builds the parameter groups and the optimizer that a ds_config specifies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ds_lowrank.errors import UserError, format_suggestion
from ds_lowrank.integrations.deepspeed.zero3 import get_full_shape
from ds_lowrank.model.groups import MUON_ROLES, get_muon_role, group_parameter_names
from ds_lowrank.optim.lr_scheduler import GroupLRScheduler, get_scheduler_factory
from ds_lowrank.optim.muon import Muon
from ds_lowrank.optim.stochastic_rounding import LeanAdamW
from ds_lowrank.settings import JobConfig
from ds_lowrank.settings.config_tree import ConfigView

Groups = list[dict[str, Any]]
OptimizerFactory = Callable[..., torch.optim.Optimizer]
# ZeRO passes flat shards to the optimizer. Muon gathers them into matrices; the others are elementwise.
_SUPPORTED_OPTIMIZERS = ("Muon", "AdamW", "Adam", "SGD", "RMSprop", "Adamax", "NAdam", "RAdam")
OPTIMIZER_NAMES = {name.lower(): name for name in _SUPPORTED_OPTIMIZERS}
_DEEPSPEED_OPTIONS = ("torch_adam", "adam_w_mode", "bias_correction", "fp32_optimizer_states")
_CRNET_LR_FACTOR = 0.25
EMBEDDING_FACTOR_KEY = "embedding_lr_factor"


@dataclass(frozen=True)
class _MuonFactory:
    embedding_factor: float
    options: dict[str, Any]

    def __call__(self, groups: Groups) -> Muon:
        return Muon(groups, **self.options)


def is_lean(config: ConfigView) -> bool:
    """Return whether `config` stores master weights and gradients in bf16 (precision `bf16-lean`)."""
    return bool(config.get("bf16.enabled") and config.get("bf16.bf16_master_weights_and_grads"))


def is_muon(config: ConfigView) -> bool:
    return str(config.get("optimizer.type")).lower() == "muon"


def get_lr_factor(projection: str, job: JobConfig) -> float:
    """Return the multiplier of the learning rate for the low-rank factors A and B."""
    default = _CRNET_LR_FACTOR if projection == "crnet" else 1.0
    return default if job.lr_factor is None else job.lr_factor


def build_parameter_groups(parameters: Mapping[str, nn.Parameter], projection: str, job: JobConfig) -> Groups:
    """Group the trainable `parameters`. Each group has an "lr_factor" and inherits the optimizer's "lr"."""
    sizes = {name: get_full_shape(p).numel() for name, p in parameters.items() if p.requires_grad}
    if not sizes:
        raise UserError("Every parameter is frozen, so there is nothing to train.")
    overrides = {"factors": {"lr_factor": get_lr_factor(projection, job)}, "undecayed": {"weight_decay": 0.0}}
    return [
        {"params": [parameters[name] for name in names], "lr_factor": 1.0, **overrides.get(kind, {})}
        for kind, names in group_parameter_names(sizes, job.decay_embeddings)
    ]


def _split_for_muon(groups: Groups, model: nn.Module, embedding_factor: float) -> Groups:
    """Split each group by MUON_ROLES. The "muon" key of a user's group overrides the role of its matrices."""
    roles = {parameter: get_muon_role(name) for name, parameter in model.named_parameters()}

    def get_role(parameter: Any, group: dict[str, Any]) -> str:
        role = roles.get(parameter, "adamw")
        if len(get_full_shape(parameter)) == 2 and group.get("muon", role == "muon"):
            return "muon"
        return "embedding" if role == "embedding" and "lr_factor" in group else "adamw"

    subgroups = []
    for group in groups:
        parameters = [group["params"]] if isinstance(group["params"], torch.Tensor) else list(group["params"])
        for role in MUON_ROLES:
            if selected := [p for p in parameters if p.requires_grad and get_role(p, group) == role]:
                overrides = {"lr_factor": embedding_factor} if role == "embedding" else {}
                subgroups.append(group | {"params": selected, "muon": role == "muon"} | overrides)
    return subgroups


def build_optimizer(factory: OptimizerFactory, groups: Groups, model: nn.Module) -> torch.optim.Optimizer:
    """Call `factory` on `groups`. A group without "lr" gets the optimizer's learning rate times its "lr_factor"."""
    if isinstance(factory, _MuonFactory):
        groups = _split_for_muon(groups, model, factory.embedding_factor)
    inheriting = [group for group in groups if "lr" not in group]
    optimizer = factory(groups)
    for group in inheriting:
        if group.get("lr"):
            group["lr"] = group["lr"] * group.get("lr_factor", 1.0)
    return optimizer


def get_optimizer_factory(config: ConfigView) -> OptimizerFactory | None:
    """Return the factory for the "optimizer" block, or None for DeepSpeed's compiled Adam ("torch_adam": false)."""
    requested = config.get("optimizer.type")
    name = OPTIMIZER_NAMES.get(str(requested).lower())
    if name is None:
        raise UserError(
            f"ds_config: optimizer.type {requested!r} is not supported."
            f"{format_suggestion(str(requested), OPTIMIZER_NAMES)} Use one of {', '.join(OPTIMIZER_NAMES.values())}: "
            "their updates do not depend on how ZeRO shards a tensor."
        )
    options = dict(config.get("optimizer.params"))
    deepspeed_options = {key: options.pop(key, True) for key in _DEEPSPEED_OPTIONS}
    if "betas" in options:
        options["betas"] = tuple(float(beta) for beta in options["betas"])
    if name == "Adam" and deepspeed_options["adam_w_mode"]:
        name = "AdamW"
    if not deepspeed_options["torch_adam"]:
        return None
    if not deepspeed_options["bias_correction"]:
        raise UserError('ds_config: optimizer.params.bias_correction = false needs "torch_adam": false.')
    if name == "Muon":
        return _MuonFactory(options.pop(EMBEDDING_FACTOR_KEY), options)
    if is_lean(config):
        if name != "AdamW":
            raise UserError(f"ds_config: bf16 master weights need optimizer.type Muon or AdamW, not {requested!r}.")
        return partial(LeanAdamW, **options)
    fused = {"fused": True} if name in ("Adam", "AdamW") and not options.get("foreach") else {}
    return partial(getattr(torch.optim, name), **(fused | options))


def check_optimizer_and_schedule(config: ConfigView) -> None:
    """Build the optimizer and scheduler on a one-element tensor, to raise UserError before a model is allocated."""
    block = "optimizer"
    try:
        optimizer = (get_optimizer_factory(config) or torch.optim.AdamW)([torch.zeros(1)])
        block = "scheduler"
        if scheduler_factory := get_scheduler_factory(config):
            GroupLRScheduler(optimizer, scheduler_factory).step()
    except UserError:
        raise
    except (TypeError, ValueError, IndexError, ArithmeticError, AssertionError) as error:
        raise UserError(f"ds_config: {block}.params: {error}") from None

"""Pre-train low-rank language models (CR-Net, CoLA) on DeepSpeed. Importing this registers the Auto classes."""

from importlib import import_module
from typing import Any

from ds_lowrank.integrations.registration import register_lazily

__version__ = "0.3.0"
_EXPORT_MODULES = {
    "LowRankConfig": "ds_lowrank.integrations.hf_model",
    "LowRankForCausalLM": "ds_lowrank.integrations.hf_model",
    "load_cola": "ds_lowrank.pretrained.cola",
    "set_recompute": "ds_lowrank.recompute",
    "build_model": "ds_lowrank.training.model_factory",
    "initialize": "ds_lowrank.training.initialize",
    "Trainer": "ds_lowrank.training.hf_trainer",
}
__all__ = ["LowRankConfig", "LowRankForCausalLM", "load_cola", "set_recompute"]  # the others load DeepSpeed


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_EXPORT_MODULES[name]), name)


register_lazily()

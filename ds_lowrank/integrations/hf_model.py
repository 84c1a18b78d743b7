"""The public model classes: the standalone model plus recomputation and ZeRO-3 support, in transformers' registry."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.dynamic_module_utils import get_relative_import_files

from ds_lowrank.integrations.deepspeed.zero3 import prepare_for_zero3
from ds_lowrank.model import LowRankConfig, causal_lm
from ds_lowrank.recompute import RecomputeConfig, get_memory_saving_mode

# The prefix prevents a saved source file from overwriting a user's config.py or loss.py.
_PREFIX = "ds_lowrank_"
_AUTO_MAP = {
    "AutoConfig": f"{_PREFIX}config.LowRankConfig",
    "AutoModel": f"{_PREFIX}causal_lm.LowRankModel",
    "AutoModelForCausalLM": f"{_PREFIX}causal_lm.LowRankForCausalLM",
}


def _save_source(directory: Path) -> None:
    for file in map(Path, {causal_lm.__file__, *get_relative_import_files(causal_lm.__file__)}):
        source = re.sub(r"^from \.(?=\w)", f"from .{_PREFIX}", file.read_text("utf-8"), flags=re.MULTILINE)
        (directory / f"{_PREFIX}{file.name}").write_text(source, "utf-8")


class _RecomputeMixin(causal_lm.LowRankPreTrainedModel):
    """Overrides transformers' checkpointing switches, which would wrap each layer, to set the recompute mode."""

    def __init__(self, config: LowRankConfig) -> None:
        super().__init__(config)
        self.base_model.recompute = RecomputeConfig("lowrank" if config.kind.factored else "none")
        prepare_for_zero3(self.base_model)

    def save_pretrained(
        self, save_directory: str | Path, is_main_process: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        """Also save the model's source, so that `save_directory` loads where this package is not installed."""
        self.config.auto_map = dict(_AUTO_MAP)
        self.config._auto_class = None  # an older export's loader sets it, and transformers would then copy files too
        if is_main_process and not Path(save_directory).is_file():
            Path(save_directory).mkdir(parents=True, exist_ok=True)
            _save_source(Path(save_directory))
        super().save_pretrained(save_directory, is_main_process, *args, **kwargs)

    def activation_checkpointing_enable(self, *_args: Any, **_kwargs: Any) -> None:
        """Change the mode `none` to the model's memory-saving mode. Any other mode is unchanged."""
        if not self.is_activation_checkpointing:
            self.base_model.recompute = replace(self.base_model.recompute, mode=get_memory_saving_mode(self.config))

    def activation_checkpointing_disable(self) -> None:
        self.base_model.recompute = replace(self.base_model.recompute, mode="none")

    @property
    def is_activation_checkpointing(self) -> bool:
        return self.base_model.recompute.mode != "none"

    gradient_checkpointing_enable = activation_checkpointing_enable
    gradient_checkpointing_disable = activation_checkpointing_disable
    is_gradient_checkpointing = is_activation_checkpointing


class LowRankModel(_RecomputeMixin, causal_lm.LowRankModel):
    """The decoder without a head, with recomputation and ZeRO-3 support."""


class LowRankForCausalLM(_RecomputeMixin, causal_lm.LowRankForCausalLM):
    """The causal language model, with recomputation and ZeRO-3 support."""


AutoConfig.register(LowRankConfig.model_type, LowRankConfig, exist_ok=True)  # replaces the placeholder
AutoModel.register(LowRankConfig, LowRankModel, exist_ok=True)
AutoModelForCausalLM.register(LowRankConfig, LowRankForCausalLM, exist_ok=True)

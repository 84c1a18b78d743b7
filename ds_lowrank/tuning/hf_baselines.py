"""The Hugging Face baselines of `profile`: transformers' full-rank model, with gradient checkpointing."""

import warnings
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_outputs import CausalLMOutputWithPast

from ds_lowrank.model import LowRankConfig
from ds_lowrank.model.hf_configs import to_hf_config
from ds_lowrank.model.loss import Head, shift_labels
from ds_lowrank.planning.trace import Segment, trace_model
from ds_lowrank.planning.variants import COMPILED, LIGER, TILED
from ds_lowrank.settings.zero_config import ZeroConfig


def _run_checkpointed(layer: Any, *inputs: Any, **options: Any) -> Any:
    return checkpoint(type(layer).forward, layer, *inputs, use_reentrant=False, **options)


def build_hf_baseline(variant: str, model: LowRankConfig) -> tuple[Any, Any]:
    """Return the model class of `variant`, and its config with the sizes of `model`."""
    config = to_hf_config(model)
    config.pad_token_id, config.use_cache = None, False
    name = type(config).__name__.removesuffix("Config")
    if variant == LIGER:
        import liger_kernel.transformers

        getattr(liger_kernel.transformers, f"apply_liger_kernel_to_{name.lower()}")()
    hf_class: Any = getattr(transformers, f"{name}ForCausalLM")

    class Checkpointed(hf_class):
        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.loss_type = "ForCausalLM"  # transformers would infer it from the class name
            with warnings.catch_warnings(action="ignore"):  # its new name is not in every release that we support
                self.gradient_checkpointing_enable({"use_reentrant": False})

    class Tiled(Checkpointed):
        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.lm_head = Head(config.hidden_size, config.vocab_size, bias=False)

        def forward(
            self, input_ids: Tensor, labels: Tensor, num_items_in_batch: float | None = None, **options: Any
        ) -> Any:
            hidden, device = self.model(input_ids, **options).last_hidden_state, input_ids.device.type
            hidden = hidden.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else hidden
            return CausalLMOutputWithPast(loss=self.lm_head(hidden, shift_labels(labels), count=num_items_in_batch))

    class Compiled(hf_class):
        """Checkpoints inside each compiled layer, so that the compiler recomputes only what backward needs."""

        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.loss_type = "ForCausalLM"
            self.loss_function: Any = torch.compile(self.loss_function)
            compiled = torch.compile(_run_checkpointed)
            for layer in self.model.layers:
                layer.forward = partial(compiled, layer)

    return {TILED: Tiled, COMPILED: Compiled}.get(variant, Checkpointed), config


def trace_hf_baseline(
    variant: str, model: LowRankConfig, batch_size: int, seq_len: int, zero_config: ZeroConfig
) -> list[Segment]:
    architecture, config = build_hf_baseline(variant, model)

    def create_mask_hook(mask: Any) -> Any:
        return lambda _module, inputs, options: (inputs, options | {"attention_mask": mask})

    def build_baseline() -> Any:
        baseline = architecture(config)
        if seq_len <= (model.sliding_window or seq_len):
            # On fake tensors, transformers builds a mask that a real run omits.
            baseline.model.register_forward_pre_hook(create_mask_hook(torch.empty(1, 1, 1, 1)), with_kwargs=True)
            for layer in baseline.model.layers:
                layer.register_forward_pre_hook(create_mask_hook(None), with_kwargs=True)
        return baseline

    dtype, autocast, device = zero_config.dtype, zero_config.autocast, zero_config.device
    return trace_model(build_baseline, batch_size, seq_len, dtype, autocast, device, checkpointed=True)

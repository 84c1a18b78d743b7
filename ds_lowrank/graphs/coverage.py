"""Decides whether a graph replay can replace a call of the model. Any other call runs eagerly."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ds_lowrank.model.local_attention import pack_documents, supports_packed_documents
from ds_lowrank.recompute.layer_validation import HOOK_ATTRIBUTES

# Keywords that a replayable call may have, each with its only allowed value besides None.
_NEUTRAL_VALUES = dict.fromkeys(("use_cache", "output_attentions", "output_hidden_states"), False)
_NEUTRAL_VALUES |= dict.fromkeys(("return_dict", "skip_logits"), True)


class GraphInputs(NamedTuple):
    input_ids: Tensor  # [batch, seq_len], as are labels and position_ids
    labels: Tensor
    token_count: Tensor | float | None  # the loss's divisor
    position_ids: Tensor | None  # if documents are masked from each other
    document_count: int


def parse_inputs(model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> GraphInputs | None:
    """Return the inputs of a training call that requests only the loss, or None for any other call."""
    if len(arguments) > 1 or (arguments and "input_ids" in keywords):
        return None
    remaining = {name: value for name, value in keywords.items() if value is not None}
    input_ids = arguments[0] if arguments else remaining.pop("input_ids", None)
    labels = remaining.pop("labels", None)
    token_count = remaining.pop("num_items_in_batch", None)
    attention_mask = remaining.pop("attention_mask", None)
    documents = remaining.pop("document_lengths", None)
    if any(_NEUTRAL_VALUES.get(name) is not value for name, value in remaining.items()):
        return None

    weight = model.get_input_embeddings().weight
    if not isinstance(input_ids, Tensor) or input_ids.ndim != 2 or input_ids.device != weight.device:
        return None
    if not _has_shape(labels, input_ids.shape) or (isinstance(token_count, Tensor) and token_count.ndim):
        return None
    if attention_mask is not None and not (_has_shape(attention_mask, input_ids.shape) and attention_mask.all()):
        return None
    if documents is None:
        return GraphInputs(input_ids, labels, token_count, None, 0)
    dtype = _get_autocast_dtype(weight.device) or weight.dtype
    if attention_mask is not None or not isinstance(documents, list):
        return None
    if not supports_packed_documents(model.config, weight.device, dtype):
        return None
    return GraphInputs(input_ids, labels, token_count, *pack_documents(documents, *input_ids.shape))


def _has_shape(value: Any, shape: torch.Size) -> bool:
    return isinstance(value, Tensor) and value.shape == shape and not value.is_floating_point()


def _get_autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def compute_graph_key(model: Any, inputs: GraphInputs) -> Hashable | None:
    """Return everything but tensor values that a graph depends on, or None if a replay would skip a hook or feature."""
    config, recompute = model.config, model.model.recompute
    if config.output_hidden_states or config.output_attentions or config._attn_implementation != "sdpa":
        return None
    if recompute is None or recompute.offload or torch.is_anomaly_enabled():
        return None
    if any(getattr(torch_module, f"_global{name}") for name in HOOK_ATTRIBUTES):
        return None
    modules, parameters = [], []
    for module in model.modules():
        if not _is_supported_class(module) or (module is not model and _has_external_code(module)):
            return None
        modules.append(id(module))
        for parameter in module._parameters.values():
            if parameter is not None:
                if _has_external_hooks(parameter):
                    return None
                parameters.append((parameter.data_ptr(), parameter.requires_grad))
    batch = inputs.input_ids.shape, inputs.input_ids.dtype, inputs.token_count is None, inputs.position_ids is None
    # A script may change any field of the config between steps, such as RoPE's parameters.
    settings = recompute, repr(vars(config)), _get_autocast_dtype(inputs.input_ids.device)
    return batch, settings, tuple(modules), tuple(parameters)


def _is_supported_class(module: nn.Module) -> bool:
    return type(module).__module__.startswith("ds_lowrank.") or type(module) in (nn.Embedding, nn.ModuleList)


def _has_external_code(module: nn.Module) -> bool:
    attributes = vars(module)
    if "forward" in attributes or "compute_outputs" in attributes:
        return True
    return any(_is_external(hook, "ds_lowrank.") for name in HOOK_ATTRIBUTES for hook in attributes[name].values())


def _has_external_hooks(parameter: Tensor) -> bool:
    post_hooks = (parameter._post_accumulate_grad_hooks or {}).values()
    return bool(parameter._backward_hooks) or any(
        _is_external(hook, "ds_lowrank.", "deepspeed.") for hook in post_hooks
    )


def _is_external(hook: Any, *packages: str) -> bool:
    return not getattr(hook, "__module__", "").startswith(packages)

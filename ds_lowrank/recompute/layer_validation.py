"""Rejects modified layers: `lowrank` computes a layer from its parameters, without calling its modules."""

from torch import Tensor, nn

from ds_lowrank.model.attention import Attention, Dispatch
from ds_lowrank.model.blocks import MLP, DecoderLayer
from ds_lowrank.model.norms import RMSNorm
from ds_lowrank.model.projections import Projection

_EXPECTED_PARAMETERS = {
    Projection: {"weight", "a", "b", "beta"},
    RMSNorm: {"weight"},
    Attention: set(),
    Dispatch: set(),
    MLP: set(),
}
HOOK_ATTRIBUTES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_ADVICE = "Remove it, or use set_recompute(model, 'checkpoint'), which calls every module."


def require_unmodified(layer: DecoderLayer) -> None:
    """Raise if `layer` contains a hook, override, module or parameter that `lowrank` would ignore."""
    if type(layer).compute_outputs is not DecoderLayer.compute_outputs or "compute_outputs" in vars(layer):
        raise RuntimeError(f"Mode 'lowrank' cannot run layer {layer.index}'s own `compute_outputs`. {_ADVICE}")
    for name, module in layer.named_modules():
        if module is not layer and (modification := _describe_modification(module)):
            raise RuntimeError(f"Mode 'lowrank' would ignore {modification} at layers.{layer.index}.{name}. {_ADVICE}")


def _describe_modification(module: nn.Module) -> str | None:
    if type(module) not in _EXPECTED_PARAMETERS:
        return f"the {type(module).__name__} module"
    if "forward" in vars(module):
        return "the replaced forward"
    if extra := module._parameters.keys() - _EXPECTED_PARAMETERS[type(module)]:
        return f"the parameter {min(extra)!r}"
    hooks = [hook for kind in HOOK_ATTRIBUTES for hook in getattr(module, kind).values()]
    # DeepSpeed's FLOP profiler hooks every module, but changes no value.
    are_from_deepspeed = all(getattr(hook, "__module__", "").startswith("deepspeed.") for hook in hooks)
    return None if are_from_deepspeed else "a hook"


def require_same_residual(actual: Tensor, expected: Tensor, version: int, layer: int) -> None:
    """Raise unless the input `actual` of `layer` is the previous output `expected`, still at `version`."""
    same_view = (actual.shape, actual.stride()) == (expected.shape, expected.stride())
    if actual.untyped_storage() is not expected.untyped_storage() or not same_view or expected._version != version:
        raise RuntimeError(f"Mode 'lowrank' cannot undo a change to the hidden state before layer {layer}. {_ADVICE}")

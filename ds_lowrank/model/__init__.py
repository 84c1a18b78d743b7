"""The decoder, as a transformers model. It imports only torch, transformers and itself, so an export can carry it.

`ds_lowrank.LowRankForCausalLM` adds the activation manager to it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .causal_lm import LowRankModel
    from .config import SITES, LowRankConfig

__all__ = ["SITES", "LowRankConfig", "LowRankModel"]


def __getattr__(name: str) -> Any:
    """Import lazily, so that the command line can import `errors` without importing torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".causal_lm" if name == "LowRankModel" else ".config", __name__), name)

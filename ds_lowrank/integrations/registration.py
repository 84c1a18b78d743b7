"""Registers the model with transformers' Auto classes, without importing either.

Importing them takes seconds, which would delay `ds-lowrank --help`. An import hook therefore registers a placeholder
with `AutoConfig` when that is imported, and the first use of the placeholder registers the real classes.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_AUTO_CONFIG = "transformers.models.auto.configuration_auto"


class _LazyConfigMeta(type):
    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(import_module("ds_lowrank.integrations.hf_model").LowRankConfig, name)

    def __call__(cls, **fields: Any) -> Any:
        return import_module("ds_lowrank.integrations.hf_model").LowRankConfig(**fields)


class LowRankConfig(metaclass=_LazyConfigMeta):
    model_type = "ds_lowrank"


def _register_placeholder(module: ModuleType) -> None:
    module.AutoConfig.register(LowRankConfig.model_type, LowRankConfig, exist_ok=True)


class _AutoConfigImportHook:
    """Patches the loader of `_AUTO_CONFIG` to register the placeholder right after that module executes."""

    def find_spec(self, name: str, path: Any = None, _target: Any = None) -> ModuleSpec | None:
        if name != _AUTO_CONFIG or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            _register_placeholder(module)

        loader.exec_module = execute_and_register
        return spec


def register_lazily() -> None:
    """Register the placeholder config now if `AutoConfig` is imported, and otherwise when it is."""
    if _AUTO_CONFIG in sys.modules:
        _register_placeholder(sys.modules[_AUTO_CONFIG])
    else:
        sys.meta_path.insert(0, _AutoConfigImportHook())  # type: ignore[arg-type]

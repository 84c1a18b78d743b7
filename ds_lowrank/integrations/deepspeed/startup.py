"""Imports DeepSpeed and builds its launcher's command."""

import base64
import json
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

NODE_LAUNCHER = "deepspeed.launcher.launch"


def import_deepspeed(device: str) -> Any:
    """Import and return `deepspeed` for `device`, "cpu" or "cuda", patched so that no op is compiled or probed."""
    import deepspeed

    backend: Any = import_module("deepspeed.comm.torch")  # as an attribute, that name is torch itself
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)  # DeepSpeed's calls
    if not hasattr(backend, "build_shm_op"):
        raise RuntimeError(f"ds-lowrank does not support DeepSpeed {deepspeed.__version__}: it has no build_shm_op.")
    # This op is only for inference, takes half a minute to build and leaks shared memory. Even checking
    # whether it can be built probes every CUDA op, which prints to standard output where there is no toolkit.
    backend.build_shm_op = lambda: None
    if device == "cpu":
        # DeepSpeed requires fp16 instructions, but torch computes fp16 on any CPU.
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    return deepspeed


def get_config_classes(deepspeed: Any) -> tuple[Any, Any]:
    """Return the base class of the config blocks of the module `deepspeed`, and the class of its ZeRO block.

    DeepSpeed publishes no schema, so these private classes are the only list of the keys that it accepts.
    """
    return deepspeed.runtime.config_utils.DeepSpeedConfigModel, deepspeed.runtime.zero.config.DeepSpeedZeroConfig


def build_node_launcher_command(devices: Sequence[str], port: int) -> list[str]:
    """Return the command that `deepspeed` runs on a node, for one rank on each of `devices`.

    Unlike the `deepspeed` command, it accepts GPU UUIDs.
    """
    world_info = base64.urlsafe_b64encode(json.dumps({"localhost": list(devices)}).encode()).decode()
    options = [f"--world_info={world_info}", "--master_addr=127.0.0.1", f"--master_port={port}"]
    return [sys.executable, "-m", NODE_LAUNCHER, *options, "--quiet", "--no_local_rank"]

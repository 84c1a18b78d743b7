"""Process group setup, device selection, and collectives on Python objects."""

import os
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, Literal

import psutil
import torch
import torch.distributed as dist

from ds_lowrank.distributed.rendezvous import create_store
from ds_lowrank.distributed.signals import resume_launcher
from ds_lowrank.errors import RunError, UserError
from ds_lowrank.integrations.deepspeed.startup import import_deepspeed
from ds_lowrank.settings.placement import Placement, get_placement

Channel = Literal["main", "saving"]  # one process group for each thread that runs collectives
_COLLECTIVE_TIMEOUT = timedelta(minutes=30)
_channels: dict[Channel, Any] = {}
_heartbeat_count = 0


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else get_placement().rank


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else get_placement().world_size


def _has_gpu() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0] in ("", "-1", "NoDevFiles")
    return not hidden and any(os.access(node, os.R_OK | os.W_OK) for node in Path("/dev").glob("nvidia[0-9]*"))


def get_gpu_error() -> str | None:
    """Return why torch cannot use this machine's GPU, or None if it can or there is no GPU."""
    if torch.cuda.is_available() or not _has_gpu():
        return None
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is a build without CUDA"
    return f"torch {torch.__version__} needs a working driver for CUDA {torch.version.cuda}; see `nvidia-smi`"


def get_device_type() -> str:
    """Return "cpu" or "cuda". Raise UserError, instead of falling back to the CPU, if the GPU is unusable."""
    if os.environ.get("DS_ACCELERATOR") == "cpu":
        return "cpu"
    if cause := get_gpu_error():
        raise UserError(
            f"This machine has an NVIDIA GPU, but {cause}. Install a torch that matches the driver, "
            "or set DS_ACCELERATOR=cpu to use the CPU."
        )
    return "cuda" if torch.cuda.is_available() else "cpu"


def get_device() -> torch.device:
    if get_device_type() == "cpu":
        return torch.device("cpu")
    # A scheduler may expose only one GPU to each task.
    return torch.device("cuda", get_placement().local_rank if torch.cuda.device_count() > 1 else 0)


@cache
def load_deepspeed() -> Any:
    """Import and return the `deepspeed` module, configured for this process's device type."""
    os.environ.setdefault("DS_ACCELERATOR", get_device_type())
    return import_deepspeed(get_device_type())


def init_distributed() -> None:
    """Initialize the default process group under a launcher, `srun` or `mpirun`, or else with a single rank."""
    deepspeed = load_deepspeed()
    backend = deepspeed.get_accelerator().communication_backend_name()
    if not dist.is_initialized():
        placement = get_placement()
        _set_thread_count(placement)
        local_rank = placement.local_rank
        if get_device_type() == "cuda":
            local_rank = get_device().index
            torch.cuda.set_device(local_rank)
        variables = {
            "RANK": placement.rank,
            "WORLD_SIZE": placement.world_size,
            "LOCAL_SIZE": placement.local_world_size,
        }
        for name, value in (variables | {"LOCAL_RANK": local_rank}).items():  # DeepSpeed reads them
            os.environ.setdefault(name, str(value))
        store = create_store(placement, _COLLECTIVE_TIMEOUT)
        dist.init_process_group(backend, None, _COLLECTIVE_TIMEOUT, placement.world_size, placement.rank, store)
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False)


def _set_thread_count(placement: Placement) -> None:
    """Divide the cores among the local ranks, unless the user set OMP_NUM_THREADS.

    torchrun's default of one thread is overridden, because it would slow down an offloaded optimizer.
    """
    is_explicit = "OMP_NUM_THREADS" in os.environ
    if is_explicit and "TORCHELASTIC_RUN_ID" in os.environ:
        with suppress(psutil.Error):
            is_explicit = "OMP_NUM_THREADS" in psutil.Process(os.getppid()).environ()
    if is_explicit or placement.local_world_size == 1:
        return
    core_count = psutil.cpu_count(logical=False) or 1
    affinity_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else core_count
    # A scheduler binds each task to its own cores. A launcher's ranks share one affinity mask.
    local_count = affinity_count // placement.local_world_size if "RANK" in os.environ else affinity_count
    torch.set_num_threads(max(1, min(local_count, core_count // placement.local_world_size)))


def destroy_distributed() -> None:
    """Wait for all ranks, then destroy all process groups."""
    if dist.is_initialized():
        run_and_all_gather(lambda: None)
        resume_launcher()  # torchrun hosts the store, which NCCL uses during shutdown
        _channels.clear()
        dist.destroy_process_group()


def get_group(channel: Channel = "main") -> Any:
    """Return the Gloo group of `channel`. Its timeout is long, because rank 0 may be tokenizing a corpus."""
    if not _channels:
        for name in ("main", "saving"):
            _channels[name] = dist.new_group(backend="gloo", timeout=timedelta(days=2))
    return _channels[channel]


def record_heartbeat() -> None:
    """Record that this rank has made progress, which resets the watchdog's timer."""
    global _heartbeat_count
    _heartbeat_count += 1


def get_heartbeat_count() -> int:
    return _heartbeat_count


def _try_call[T](function: Callable[[], T]) -> T | Exception:
    try:
        return function()
    except (UserError, RunError, OSError) as error:
        return error


def run_and_all_gather[T](function: Callable[[], T], channel: Channel = "main") -> list[T]:
    """Call `function` on every rank and return the results, ordered by rank, on every rank.

    If any rank raises UserError, RunError or OSError, all ranks raise it, so that none blocks in a collective.
    """
    results: list[Any] = [None] * get_world_size()
    if get_world_size() == 1:
        results[0] = function()
    else:
        dist.all_gather_object(results, _try_call(function), get_group(channel))
    record_heartbeat()
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


def run_on_rank_zero[T](function: Callable[[], T], channel: Channel = "main") -> T:
    """Call `function` on rank 0 and broadcast its result, or its UserError, RunError or OSError, to every rank."""
    if get_world_size() == 1:
        result: list[Any] = [function()]
    else:
        result = [_try_call(function) if get_rank() == 0 else None]
        dist.broadcast_object_list(result, 0, get_group(channel))
    record_heartbeat()
    if isinstance(result[0], Exception):
        raise result[0]
    return result[0]


def try_barrier(timeout_seconds: float, channel: Channel) -> bool:
    """Return whether all ranks reach this barrier within `timeout_seconds`. After a timeout, `channel` is unusable."""
    if get_world_size() == 1:
        return True
    try:
        dist.monitored_barrier(get_group(channel), timedelta(seconds=timeout_seconds))
    except RuntimeError:
        return False
    return True

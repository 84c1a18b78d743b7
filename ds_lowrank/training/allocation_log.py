"""Measures tensor bytes: those reachable from an object, and those allocated during a step."""

import atexit
import gc
import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch._C._profiler import _EventType

_MARKER_NAME = "ds_lowrank.layers_done"
_CONTAINERS = (dict, list, tuple, set, deque)
_TRAVERSED_PACKAGES = ("deepspeed.", "torch.nn.", "torch.optim.", "transformers.models.", "ds_lowrank.")


def count_reachable_bytes(root: object) -> int:
    """Return the size of all distinct tensor storages reachable from `root`, a model or an engine."""
    storages, seen, stack = {}, set(), [root]
    while stack:
        item = stack.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, torch.Tensor):
            storage = item.untyped_storage()
            storages[storage.data_ptr()] = storage.nbytes()
            stack += [vars(item), item.grad if item.is_leaf else None]
        elif isinstance(item, _CONTAINERS) or type(item).__module__.startswith(_TRAVERSED_PACKAGES):
            stack += gc.get_referents(item)
    return sum(storages.values())


class AllocationPeaks(NamedTuple):
    growth_bytes: int  # peak above the level at which the log started
    activation_bytes: int  # peak of the blocks allocated and freed before `mark_backward_end`


class AllocationLog:
    """Logs every allocation on `device`, kernel temporaries included, with the profiler but no operator events."""

    def __init__(self, device: torch.device) -> None:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        self._device = device
        # A block freed by a gloo thread is not logged. Under SCHED_BATCH this thread does not preempt those threads
        # on wakeup, so it drops the last reference to each block.
        self._use_batch_policy = (
            device.type == "cpu" and sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER
        )
        self._set_scheduling_policy("SCHED_BATCH")
        self._profile = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
        self._profile.__enter__()
        atexit.register(self.close)  # a process that ends with the profiler running crashes
        torch.autograd._enable_record_function(False)

    @staticmethod
    def is_available() -> bool:
        """Return whether no other profiler is running, since only one can run at a time."""
        return not torch.autograd._profiler_enabled()

    def _set_scheduling_policy(self, policy: str) -> None:
        if self._use_batch_policy:
            with suppress(OSError):  # some sandboxes forbid it
                os.sched_setscheduler(0, getattr(os, policy), os.sched_param(0))

    def mark_backward_end(self) -> None:
        """Record that backward has passed all layers. Blocks that are still allocated are not activations."""
        torch.autograd._enable_record_function(True)
        with torch.autograd.profiler.record_function(_MARKER_NAME):
            pass
        torch.autograd._enable_record_function(False)

    def close(self) -> AllocationPeaks:
        """Stop the profiler and return the peaks of the logged interval."""
        atexit.unregister(self.close)
        torch.autograd._enable_record_function(True)
        self._profile.__exit__(None, None, None)
        self._set_scheduling_policy("SCHED_OTHER")
        deltas: list[int] = []  # bytes allocated (positive) or freed (negative), in time order
        activations: dict[int, int] = {}  # index in `deltas` -> delta, for blocks freed before the marker
        live: dict[int, int] = {}  # address -> index of its allocation in `deltas`
        marked = False
        for event in sorted(self._iter_events(), key=lambda event: event.start_time_ns):
            if event.tag != _EventType.Allocation:
                marked = marked or event.name == _MARKER_NAME
                continue
            block = event.extra_fields
            if block.device.type != self._device.type:
                continue
            if block.alloc_size > 0:
                live[block.ptr] = len(deltas)
            elif (start_index := live.pop(block.ptr, None)) is None:
                continue
            elif not marked:
                activations[start_index] = deltas[start_index]
                activations[len(deltas)] = block.alloc_size
            deltas.append(block.alloc_size)
        activation_deltas = [activations[index] for index in sorted(activations)]
        return AllocationPeaks(_compute_peak(deltas), _compute_peak(activation_deltas))

    def _iter_events(self) -> Iterator[Any]:
        results: Any = self._profile.kineto_results
        stack = results.experimental_event_tree()
        while stack:
            yield (event := stack.pop())
            stack += event.children


def _compute_peak(deltas: list[int]) -> int:
    return int(torch.tensor([0, *deltas]).cumsum(0).max())

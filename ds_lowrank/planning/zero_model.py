"""Simulates DeepSpeed's allocations in each ZeRO stage, for the rank with the highest peak."""

from collections import Counter, deque
from collections.abc import Iterable, Mapping
from itertools import accumulate, product

import numpy as np
from torch import Size

from ds_lowrank.model.groups import MUON_ROLES, get_muon_role, group_parameter_names
from ds_lowrank.planning.ledger import BUCKETS, GATHERED, GRADIENTS, OPTIMIZER, WEIGHTS, Ledger
from ds_lowrank.planning.trace import Segment
from ds_lowrank.recompute import fusion
from ds_lowrank.settings.zero_config import LEAN_CHUNK, MUON_CHUNK, NORM_CHUNK, ZeroConfig, get_pinned_bytes

_NORM_BYTES = 8  # with offload and at stage 3, ZeRO takes each gradient's norm on an fp64 copy
_ALL_REDUCE_ELEMENTS = 500_000_000
# Module calls per segment: ZeRO-3 also hooks the top-level model, the decoder and the final norm.
_MODULE_CALLS: dict[tuple[str, int | str], int] = {
    ("forward", "embedding"): 3,
    ("forward", "head"): 2,
    ("backward", "head"): 4,
}


class Replicated:
    """Stage 0, and the base class of the other stages. `shapes` has the shape of each parameter, by name."""

    def __init__(self, config: ZeroConfig, shapes: Mapping[str, Size], device: Ledger, host: Ledger) -> None:
        sizes = {name: shape.numel() for name, shape in shapes.items()}
        self.config, self.sizes, self.device, self.host = config, sizes, device, host
        self._gram_sizes = {shape.numel(): min(shape) ** 2 for shape in shapes.values() if len(shape) == 2}
        self.param_groups: list[tuple[bool, list[int]]] = []  # (uses Muon, elements of each parameter)
        roles = {name: get_muon_role(name) if config.muon else "adamw" for name in sizes}
        for (_, names), role in product(group_parameter_names(sizes), MUON_ROLES):
            if group := [sizes[name] for name in names if roles[name] == role]:
                self.param_groups.append((role == "muon", group))
        self.groups = [group for _, group in self.param_groups]
        self.total, self.largest = sum(sizes.values()), max(sizes.values())
        moment_elements = sum(sum(group) * (1 if muon else config.moments) for muon, group in self.param_groups)
        self.moments = moment_elements / self.total
        self.itemsize, self.master_itemsize = config.dtype.itemsize, (2 if config.lean else 4)
        self.gradient_itemsize = config.gradient_dtype_in_zero.itemsize
        self.sums_in_fp32 = config.sums_in_fp32 and config.accumulating and not config.graphs
        self.on_gloo = config.device == "cpu"  # gloo's collectives use a temporary copy
        self.is_first = self.is_last = True  # the micro-batch's position in the step

    @property
    def keeps_gradients(self) -> bool:
        """Whether a gradient from autograd stays allocated."""
        return self.is_first and not self.sums_in_fp32

    def allocate_states(self, segments: list[Segment]) -> None:
        """Allocate everything that exists before the first forward."""
        self.device.add(WEIGHTS, self.total * self.itemsize)
        self.device.add(OPTIMIZER, 4 * self.total * (self.moments + (self.itemsize != 4)))

    def on_segment_start(self, segment: Segment) -> None:
        """Called before a module's forward or backward."""

    def on_segment_end(self, segment: Segment) -> None:
        """Called after a module's forward or backward."""

    def receive_gradient(self, elements: int) -> None:
        """Called when autograd has produced a gradient of `elements` elements."""
        if self.sums_in_fp32:
            # The last micro-batch is simulated as a middle one, which needs more. A CPU upcasts each addend.
            with self.device.reserve_bytes(GRADIENTS, elements * self.itemsize):
                if self.is_first:
                    self.device.add(GRADIENTS, 4 * elements)
                elif self.on_gloo:
                    self.device.add_temporary(GRADIENTS, 4 * elements)
        elif self.is_first:
            self.device.add(GRADIENTS, elements * self.itemsize)

    def receive_sums(self) -> None:
        """Under CUDA graphs, the step's gradient sums arrive once, and their memory is never released."""
        if self.config.accumulating:
            self.device.add(GRADIENTS, self.total * self.config.gradient_dtype.itemsize)
        self.finish_backward()

    def _cast_sums(self) -> None:
        if self.sums_in_fp32 and self.is_last:
            self.device.add(GRADIENTS, self.total * (self.itemsize - 4))

    def _allocate_on_host(self, item: str, buffers: Iterable[float], pinned: bool) -> None:
        """Allocate `buffers`, given in bytes. The padding of pinned buffers counts as `BUCKETS`."""
        for size in buffers:
            self.host.add(item, size)
            if pinned and not self.on_gloo:
                self.host.add(BUCKETS, get_pinned_bytes(size) - size)

    def _get_shard_bytes(self, itemsize: int) -> list[float]:
        """Return the bytes of this rank's shard of each group."""
        return [sum(group) / self.config.world_size * itemsize for group in self.groups]

    def finish_backward(self) -> None:
        self._cast_sums()
        if self.is_last and self.config.world_size > 1:
            self.device.add_temporary(BUCKETS, min(self.total, _ALL_REDUCE_ELEMENTS + self.largest) * self.itemsize)

    def step(self) -> None:
        with self.device.reserve_bytes(GRADIENTS, 0 if self.itemsize == 4 else 4 * self.total):
            self._run_orthogonalization()

    def _run_orthogonalization(self, releasing: bool = False) -> None:
        """Muon runs on the device, even if its state is offloaded. `releasing` frees each group's gradients first."""
        for muon, group in self.param_groups:
            self.device.add(GRADIENTS, -sum(group) * self.itemsize if releasing else 0)
            self.device.add_temporary(OPTIMIZER, self._estimate_muon_workspace(group) if muon else 0)

    def _estimate_muon_workspace(self, group: list[int]) -> float:
        """Return the bytes of a chunk's unsharded bf16 matrices, plus their exchange or Newton-Schulz iteration."""
        world_size, max_elements = self.config.world_size, max(MUON_CHUNK, *group)
        owned = min(max_elements, max(sum(group) / world_size, *group))
        iterating = max(  # the stacked matrices, two iterates and two Gram matrices
            (3 * size + 2 * self._gram_sizes.get(size, 0)) * min(-(-count // world_size), max_elements // size)
            for size, count in Counter(group).items()
        )
        exchanged = 2 * owned * (1 if self.config.stage else world_size) if world_size > 1 else 0
        return 2 * owned + max(2 * exchanged, iterating * self.config.muon_dtype.itemsize)

    def _update_groups(self, is_flat: bool = False, releasing: bool = False) -> None:
        """Simulate the optimizer step of stages 1 to 3: one group's shard at a time, with flattened gradients."""
        # On a GPU the lean update is one kernel, with no fp32 temporaries.
        widens_chunks = self.config.lean and (self.config.device != "cuda" or fusion.is_fusion_disabled())
        for muon, group in self.param_groups:
            shard_size, itemsize = sum(group) / self.config.world_size, self.gradient_itemsize
            flat = 0 if is_flat or len(group) == 1 else itemsize
            widened = 0 if self.master_itemsize == itemsize else self.master_itemsize
            released = itemsize if releasing else 0
            self.device.add_temporary(GRADIENTS, shard_size * (flat + widened))
            self.device.add(GRADIENTS, -shard_size * released)
            with self.device.reserve_bytes(GRADIENTS, shard_size * (widened or flat or released)):
                if widens_chunks:
                    self.device.add_temporary(OPTIMIZER, (8 if muon else 16) * min(shard_size, LEAN_CHUNK))
                self.device.add_temporary(OPTIMIZER, self._estimate_muon_workspace(group) if muon else 0)


class Bucketed(Replicated):
    """Gradients are copied into a bucket, which is reduced when full. A larger gradient is reduced in place."""

    _pending: tuple[int, ...] = ()

    def _add_to_bucket(self, elements: int) -> None:
        if sum(self._pending) + elements > self.config.bucket_size:
            with self.device.reserve_bytes(GRADIENTS, elements * self.itemsize):
                self._flush_bucket()
        self._pending += (elements,)
        if self._is_unbucketed():
            self.device.add(GRADIENTS, elements * self.itemsize, persistent=False)

    def _is_unbucketed(self) -> bool:
        return sum(self._pending) > self.config.bucket_size or not self.config.contiguous

    def _flush_bucket(self) -> None:
        if self._pending:
            self._reduce_gradients(self._pending)
            if self._is_unbucketed():
                self.device.add(GRADIENTS, -sum(self._pending) * self.itemsize, persistent=False)
        self._pending = ()

    def _reduce_gradients(self, gradients: tuple[int, ...]) -> None:
        raise NotImplementedError


class Partitioned(Bucketed):
    """Stages 1 and 2: each rank owns a shard of every group."""

    def allocate_states(self, segments: list[Segment]) -> None:
        config, shard_size = self.config, self.total / self.config.world_size
        self._compact, self._in_place = self.gradient_itemsize != self.itemsize, config.uses_autograd_gradients
        self._owned = shard_size if self._compact else self._count_overlapping_elements()
        self._max_shard = max(min(max(group), sum(group) / config.world_size) for group in self.groups)
        self._bucket_bytes = config.bucket_size * self.itemsize * (1 + config.overlap) if config.contiguous else 0
        self._has_bucket = self._has_shard = False
        self._unreduced: list[int] = []
        self.device.add(WEIGHTS, self.total * self.itemsize)
        if not config.offload_optimizer:
            self.device.add(OPTIMIZER, shard_size * self.master_itemsize * (1 + self.moments))
            return
        pinned, masters = config.pin_optimizer, self._get_shard_bytes(self.master_itemsize)
        self._allocate_on_host(OPTIMIZER, masters, pinned)
        self.host.add(OPTIMIZER, shard_size * self.master_itemsize * self.moments)
        self._allocate_on_host(GRADIENTS, masters, pinned)
        if config.accumulating and config.stage == 2 and not (self._compact or config.lean):
            self._allocate_on_host(GRADIENTS, self._get_shard_bytes(self.itemsize), pinned)
        self._allocate_on_host(BUCKETS, [*self._get_shard_bytes(self.itemsize), self.largest * self.itemsize], pinned)
        self.device.add(BUCKETS, self.largest * self.itemsize)

    def _count_overlapping_elements(self) -> int:
        """A rank keeps the full gradient of every parameter that overlaps its shard."""
        owned = np.zeros(self.config.world_size, dtype=np.int64)
        for group in self.groups:
            size = -(-sum(group) // (2 * self.config.world_size)) * 2
            for end, elements in zip(accumulate(group), group, strict=True):
                owned[(end - elements) // size : (end - 1) // size + 1] += elements
        return int(owned.max())

    @property
    def _reduces_in_backward(self) -> bool:
        return self.config.stage == 2 or (self.config.overlap and self.is_last and not self.sums_in_fp32)

    @property
    def keeps_gradients(self) -> bool:
        if self._in_place and self.config.stage == 2:
            return True
        return super().keeps_gradients and (self._in_place or not self._reduces_in_backward)

    def receive_gradient(self, elements: int) -> None:
        if self._in_place:
            if self.config.stage == 2:
                self.device.add(GRADIENTS, elements * self.itemsize)
            else:
                super().receive_gradient(elements)
            return
        if not self._has_bucket:
            self._has_bucket = True
            with self.device.reserve_bytes(GRADIENTS, elements * self.itemsize):
                self.device.add(BUCKETS, self._bucket_bytes)
        if self._reduces_in_backward:
            self.device.add(GRADIENTS, -elements * self.itemsize if self._unreduced else 0)
            self._add_to_bucket(elements)
        else:
            self._unreduced += [elements] if self.is_first else []
            super().receive_gradient(elements)

    def receive_sums(self) -> None:
        if self.config.accumulating:
            self.device.add(GRADIENTS, self.total * self.config.gradient_dtype.itemsize)
        if not self._in_place:
            with self.device.reserve_bytes(BUCKETS, self._bucket_bytes):
                self._reduce_gradients(tuple(self.sizes.values()))

    def _reduce_gradients(self, gradients: tuple[int, ...]) -> None:
        config = self.config
        if config.world_size > 1 and (len(gradients) > 1 or self._max_shard <= config.bucket_size):
            self.device.add_temporary(BUCKETS, min(sum(gradients), 2 * config.bucket_size) * self.itemsize)
        if not self._has_shard and (self._compact or not config.offload_optimizer):
            self._has_shard = True
            self.device.add(GRADIENTS, self._owned * self.gradient_itemsize)
        if config.offload_optimizer and self.is_last:
            self.device.add_temporary(BUCKETS, _NORM_BYTES * min(max(gradients), self._max_shard))
        elif self._compact:
            self.device.add_temporary(BUCKETS, 4 * min(max(gradients), self._max_shard))

    def finish_backward(self) -> None:
        self._cast_sums()
        if self._in_place:
            if self.config.stage == 2 and not self.is_first:
                self.device.add(GRADIENTS, -self.total * self.itemsize)
            return
        if not (self.is_last or self._reduces_in_backward):
            return
        for elements in () if self._reduces_in_backward else reversed(self._unreduced):
            self.device.add(GRADIENTS, -elements * self.itemsize)
            self._add_to_bucket(elements)
        self._flush_bucket()
        self.device.add(BUCKETS, -self._bucket_bytes)
        self._has_bucket = False
        if self.config.stage == 2 and self._has_shard and not self._compact:
            # Each further micro-batch fills a second buffer, which is then added to the first.
            self._has_shard = False
            self.device.add(GRADIENTS, 0 if self.is_first else -self._owned * self.itemsize)

    def step(self) -> None:
        if not self.config.offload_optimizer:
            self.device.add_temporary(GRADIENTS, 4 * min(NORM_CHUNK, self._max_shard) if self.on_gloo else 0)
            releasing = self._in_place and not self.config.graphs
            if self.gradient_itemsize < self.master_itemsize:
                with self.device.reserve_bytes(GRADIENTS, max(self._get_shard_bytes(4))):
                    self._run_orthogonalization(releasing=releasing)
            else:
                self._update_groups(is_flat=self._compact, releasing=releasing)
            self.device.add(GRADIENTS, 0 if self._in_place else -self._owned * self.gradient_itemsize)
        else:
            self._run_orthogonalization()
        if self.on_gloo and self.config.world_size > 1:
            self.device.add_temporary(BUCKETS, max(map(sum, self.groups)) * self.itemsize)


class Sharded(Bucketed):
    """Stage 3: each rank has a shard of every parameter, and gathers a module's parameters before it runs."""

    keeps_gradients = False

    def allocate_states(self, segments: list[Segment]) -> None:
        config, shard_size = self.config, self.total / self.config.world_size
        if config.offload_parameters:
            self._allocate_on_host(WEIGHTS, self._get_shard_bytes(self.itemsize), pinned=True)
            if config.pin_parameters and not self.on_gloo:  # torch keeps the shards that the model was built in
                shard_bytes = [size / config.world_size * self.itemsize for size in self.sizes.values()]
                self._allocate_on_host(WEIGHTS, shard_bytes, pinned=True)
        else:
            self.device.add(WEIGHTS, shard_size * self.itemsize)
        if config.offload_optimizer:
            masters = self._get_shard_bytes(self.master_itemsize)
            self._allocate_on_host(OPTIMIZER, masters, config.pin_optimizer)
            self.host.add(OPTIMIZER, shard_size * self.master_itemsize * self.moments)
            self._allocate_on_host(GRADIENTS, [*masters, shard_size * self.gradient_itemsize], config.pin_optimizer)
        else:
            separate_master = self.master_itemsize != self.itemsize or config.offload_parameters
            self.device.add(OPTIMIZER, shard_size * self.master_itemsize * (separate_master + self.moments))
            self.device.add(GRADIENTS, shard_size * self.gradient_itemsize)
        self.device.add(BUCKETS, config.bucket_size * self.itemsize if config.contiguous else 0)
        # A single rank's shard is the parameter itself.
        needs_copy = config.world_size > 1 or (config.offload_parameters and not self.on_gloo)
        self._gather_itemsize = self.itemsize if needs_copy else 0
        persistent_elements = sum(size for size in self.sizes.values() if size <= config.persistence_threshold)
        self.device.add(GATHERED, self._gather_itemsize * persistent_elements)
        by_module: dict[int | str, list[str]] = {"head": []}
        for name in (name for name, elements in self.sizes.items() if elements > config.persistence_threshold):
            module = int(name.split(".")[2]) if ".layers." in name else "embedding" if "embed" in name else "head"
            by_module.setdefault(module, []).append(name)
        if "lm_head.weight" not in self.sizes:
            by_module["head"] += by_module.get("embedding", [])
        self._segment_parameters = [by_module.get(segment.module, []) for segment in segments]
        self._gathered: set[str] = set()
        self._in_flight: list[tuple[list[str], int]] = []
        self._received: list[int] = []
        self._position = 0

    def _count_elements(self, names: Iterable[str]) -> int:
        return sum(self.sizes[name] for name in names)

    def _gather_parameters(self, names: list[str]) -> None:
        """Start one all-gather of `names`. The shards of several parameters are concatenated for it."""
        missing = [name for name in names if name not in self._gathered]
        size = self._gather_itemsize * self._count_elements(missing)
        self._gathered.update(missing)
        self.device.add(GATHERED, size, persistent=False)
        if self.config.world_size > 1:
            if len(missing) > 1:
                self._in_flight.append((missing, size))
                self.device.add(GATHERED, size / self.config.world_size, persistent=False)
            self.device.add_temporary(GATHERED, size if self.on_gloo else 0)

    def _wait_for_parameters(self, names: list[str]) -> None:
        """Finish the all-gathers that include `names`, and copy each parameter out of their outputs."""
        for gather in [gather for gather in self._in_flight if not set(gather[0]).isdisjoint(names)]:
            self._in_flight.remove(gather)
            self.device.add_temporary(GATHERED, gather[1])
            self.device.add(GATHERED, -gather[1] / self.config.world_size, persistent=False)

    def on_segment_start(self, segment: Segment) -> None:
        position = self._position
        if position == 0:
            self._queue = deque((index, name) for index, names in enumerate(self._segment_parameters) for name in names)
            self._next_use: dict[str, int] = {}
        self._gather_parameters(self._segment_parameters[position])
        self._wait_for_parameters(self._segment_parameters[position])
        while self._queue and self._queue[0][0] <= position:
            self._queue.popleft()
        for _ in range(_MODULE_CALLS.get((segment.phase, segment.module), 1)):
            self._prefetch_parameters()

    def _prefetch_parameters(self) -> None:
        """DeepSpeed prefetches another bucket at each module call, up to `max_live_parameters`."""
        capacity = self.config.max_live_parameters - self._count_elements(self._gathered)
        prefetched: list[str] = []
        while self._queue and self._count_elements(prefetched) < min(capacity, self.config.prefetch_size):
            position, name = self._queue.popleft()
            self._next_use[name] = position
            if name not in self._gathered and name not in prefetched:
                prefetched.append(name)
        self._gather_parameters(prefetched)

    def on_segment_end(self, segment: Segment) -> None:
        for elements in self._received:
            self.device.add(GRADIENTS, -elements * self.itemsize, persistent=False)
            self._add_to_bucket(elements)
        self._received = []
        position, self._position = self._position, (self._position + 1) % len(self._segment_parameters)
        releasing = {name for name in self._segment_parameters[position] if self._next_use.get(name, 0) <= position}
        distance = 0
        for names in self._segment_parameters[position + 1 :]:
            if distance >= self.config.reuse_distance:
                break
            releasing -= set(names)
            distance += self._count_elements(names)
        self._gathered -= releasing
        self.device.add(GATHERED, -self._gather_itemsize * self._count_elements(releasing), persistent=False)

    def receive_gradient(self, elements: int) -> None:
        self._received.append(elements)
        self.device.add(GRADIENTS, elements * self.itemsize, persistent=False)

    def _reduce_gradients(self, gradients: tuple[int, ...]) -> None:
        config = self.config
        joined = len(gradients) > 1 or gradients[0] % config.world_size != 0
        with self.device.reserve_bytes(BUCKETS, sum(gradients) * self.itemsize if joined else 0):
            self.device.add_temporary(BUCKETS, sum(gradients) * self.itemsize if self.on_gloo else 0)
            widened = 0 if self.gradient_itemsize == self.itemsize else 4 * sum(gradients)
            norm = _NORM_BYTES * max(gradients) if config.offload_optimizer and self.is_last else 0
            self.device.add_temporary(BUCKETS, (widened + norm) / config.world_size)

    def finish_backward(self) -> None:
        self._flush_bucket()

    def step(self) -> None:
        if not self.config.offload_optimizer:
            self.device.add_temporary(GRADIENTS, _NORM_BYTES * self.largest / self.config.world_size)
            self._update_groups()
        else:
            self._run_orthogonalization()


def create_stage_model(config: ZeroConfig, shapes: Mapping[str, Size], device: Ledger, host: Ledger) -> Replicated:
    """Return the simulation of `config.stage`, which records its allocations in `device` and `host`."""
    return (Replicated, Partitioned, Partitioned, Sharded)[config.stage](config, shapes, device, host)

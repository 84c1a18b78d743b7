"""Writes a run's checkpoints, in the background where host memory allows, and prunes the old ones."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from socket import gethostname
from typing import Any

from ds_lowrank.checkpoint import format as checkpoint_format
from ds_lowrank.checkpoint.state import get_engine_state
from ds_lowrank.distributed import process_group
from ds_lowrank.distributed.free_memory import get_free_host_bytes
from ds_lowrank.distributed.process_group import run_and_all_gather, run_on_rank_zero
from ds_lowrank.errors import RunError
from ds_lowrank.storage import get_partial_path, publish_partial

_MAX_FREE_MEMORY_FRACTION = 0.5  # of a node's free memory, for its ranks' background copies


class CheckpointManager:
    """Every rank must make the same calls. Old checkpoints are pruned only once the new one is durable."""

    def __init__(self, engine: Any, root: Path, keep: int, keep_every: int | None, on_save: Callable[[], None]) -> None:
        """Save `engine` under `root`, retaining the newest `keep` checkpoints and those at multiples of `keep_every`.

        Rank 0 calls `on_save` once a checkpoint is durable, before it prunes the older ones.
        """
        self._engine, self._root, self._keep, self._keep_every = engine, root, keep, keep_every
        self._on_save = on_save
        self._executor = ThreadPoolExecutor(1, "ds-lowrank-saver")
        self._pending: list[Future[None]] = []
        self._newest_step, self._last_healthy_step = engine.global_steps, -1

    def save_checkpoint(self, progress: dict[str, Any], *, background: bool = False) -> None:
        """Save the current step with rank 0's `progress` in the manifest; in the `background` if memory allows."""
        self.wait_for_save()
        self._newest_step = step = self._engine.global_steps
        if run_on_rank_zero(checkpoint_format.get_checkpoint_directory(self._root, step).exists, "saving"):
            return
        tensors, state = get_engine_state(self._engine)
        manifest = progress | state | {"kept": self._is_milestone(step)}
        if background and self._can_copy_to_host(sum(tensor.nbytes for tensor in tensors.values())):
            # A generator drops the copy when it ends, while a list would live as long as a failure's traceback.
            copy = (chunk for chunk in list(checkpoint_format.serialize_shard(tensors, copy=True)))
            self._pending.append(self._executor.submit(self._write_checkpoint, step, copy, manifest))
        else:
            self._write_checkpoint(step, checkpoint_format.serialize_shard(tensors, copy=False), manifest)

    def set_last_healthy_step(self, step: int) -> None:
        """Protect the newest checkpoint at or before `step` from pruning, in place of the one protected so far."""
        became_healthy = self._last_healthy_step < self._newest_step <= step
        self._last_healthy_step = step
        if became_healthy and process_group.get_rank() == 0:
            self._pending.append(self._executor.submit(self._prune_checkpoints))

    def has_failed(self) -> bool:
        return any(future.done() and future.exception() for future in self._pending)

    def wait_for_save(self) -> None:
        """Block until background work has ended, and raise its error if it failed."""
        while self._pending:
            self._pending.pop(0).result()

    def _is_milestone(self, step: int) -> bool:
        return bool(self._keep_every and step and step % self._keep_every == 0)

    def _can_copy_to_host(self, local_bytes: int) -> bool:
        """Return whether every node has enough free memory for its ranks to copy `local_bytes` each. Collective."""
        reports = run_and_all_gather(lambda: (gethostname(), local_bytes, get_free_host_bytes()), "saving")
        required: Counter[str] = Counter()
        for host, rank_bytes, _ in reports:
            required[host] += rank_bytes
        return all(required[host] <= _MAX_FREE_MEMORY_FRACTION * free_bytes for host, _, free_bytes in reports)

    def _write_checkpoint(self, step: int, chunks: Iterable[Any], manifest: dict[str, Any]) -> None:
        directory = checkpoint_format.get_checkpoint_directory(self._root, step)
        partial = get_partial_path(directory)

        def create_partial() -> None:
            self._clear_partials()
            partial.mkdir(parents=True)

        def write_local_shard() -> tuple[str, dict[str, Any]]:
            partial.mkdir(exist_ok=True)  # NFS may cache a failed lookup of this directory for a minute
            path = partial / checkpoint_format.get_shard_filename(process_group.get_rank())
            return checkpoint_format.write_shard(path, chunks), manifest["optimizer"]

        def publish_checkpoint(shards: list[tuple[str, dict[str, Any]]]) -> None:
            checksums = [checksum for checksum, _ in shards]
            states = {name: value for _, rank_states in shards for name, value in rank_states.items()}
            checkpoint_format.write_manifest(partial, manifest | {"shards": checksums, "optimizer": states})
            publish_partial(directory)
            self._on_save()
            self._prune_checkpoints()

        try:
            run_on_rank_zero(create_partial, "saving")
            shards = run_and_all_gather(write_local_shard, "saving")
            run_on_rank_zero(lambda: publish_checkpoint(shards), "saving")
        except OSError as error:
            run_on_rank_zero(self._clear_partials, "saving")
            raise RunError(
                f"Cannot save {directory}: {error}. Earlier checkpoints are intact; free space and rerun the command."
            ) from error

    def _prune_checkpoints(self) -> None:
        paths = checkpoint_format.list_checkpoints(self._root)
        steps = {path: checkpoint_format.get_checkpoint_step(path) for path in paths}
        healthy = next((path for path, step in steps.items() if step <= self._last_healthy_step), None)
        for path in paths[self._keep :]:
            if path != healthy and not self._is_milestone(steps[path]) and not checkpoint_format.is_permanent(path):
                with suppress(OSError):  # a failure to prune must not stop the run
                    path.rename(get_partial_path(path))
        self._clear_partials()

    def _clear_partials(self) -> None:
        for stale in self._root.glob(".*.partial"):
            shutil.rmtree(stale, ignore_errors=True)

"""Rank 0 reads each global batch and scatters it to all ranks, overlapped with the previous step."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from ds_lowrank.data import PADDING, SequenceReader
from ds_lowrank.data.reader_process import wrap_read_error
from ds_lowrank.distributed import process_group
from ds_lowrank.errors import RunError, UserError
from ds_lowrank.inference.evaluate import count_predicted_tokens

_POLL_SECONDS = 1


class Batch(NamedTuple):
    sequences: np.ndarray  # this rank's token ids, [global_batch / world_size, seq_len]
    token_count: int  # non-padding tokens in the global batch
    target_count: int  # tokens of the global batch that enter the loss
    epochs: dict[str, Any]  # fields of the step's record; rank 0 only
    reader_state: dict[str, Any] | None  # the reader's position right after this batch; rank 0 only


class DistributedBatchLoader:
    """Delivers `batch_count` batches of `global_batch` sequences from `reader`, which is None except on rank 0.

    Reads run on a thread, so a stalled source does not block a stop. `separator` is the id that ends a masked document.
    """

    def __init__(
        self,
        reader: SequenceReader | None,
        global_batch: int,
        seq_len: int,
        batch_count: int,
        separator: int | None = None,
    ) -> None:
        self._separator = separator
        self._reader, self._global_batch, self._unsent_count = reader, global_batch, batch_count
        self._local_shape = (global_batch // process_group.get_world_size(), seq_len)
        self._next_batch: Batch | Exception | None = None
        self._scatter_work: Any = None
        self._read_future = self._read_in_background()

    def get_next_batch(self, should_stop: Callable[[], bool]) -> Batch | None:
        """Return the next batch, or None if `should_stop()` is true on any rank while the read is pending."""
        while self._next_batch is None:
            self._scatter_batch()
            if self._next_batch is None and any(process_group.run_and_all_gather(should_stop)):
                return None
        batch, self._next_batch = self._next_batch, None
        if isinstance(batch, Exception):
            raise batch
        if self._scatter_work:
            self._scatter_work.wait()
        if self._unsent_count:
            self._scatter_batch()
        return batch

    def close(self) -> None:
        if reader := self._reader:
            reader.cancel()
            self._read_future.add_done_callback(lambda _: reader.close())

    def _read_in_background(self) -> Future[Batch]:
        future: Future[Batch] = Future()

        def read_batch(reader: SequenceReader) -> None:
            try:
                sequences = reader.take(self._global_batch).astype(np.int32)
                epochs = {"epoch": reader.epoch} | ({"epochs": reader.epochs} if reader.epochs else {})
                token_count = int((sequences != PADDING).sum())
                target_count = count_predicted_tokens(sequences, self._separator)
                future.set_result(Batch(sequences, token_count, target_count, epochs, reader.state_dict()))
            except Exception as error:
                future.set_exception(wrap_read_error(error))

        if self._reader:
            threading.Thread(target=read_batch, args=[self._reader], name="ds-lowrank-batches", daemon=True).start()
        return future

    def _poll_token_counts(self) -> tuple[int, int] | None:
        if not wait([self._read_future], _POLL_SECONDS).done:
            return None
        return self._read_future.result().token_count, self._read_future.result().target_count

    def _scatter_batch(self) -> None:
        """Start scattering the batch being read, if the read ends within `_POLL_SECONDS`. Collective."""
        try:
            counts = process_group.run_on_rank_zero(self._poll_token_counts)
        except (UserError, RunError) as error:
            self._next_batch = error  # raised later, since the previous batch is still valid
            return
        if counts is None:
            return
        self._unsent_count -= 1
        local, shards = np.empty(self._local_shape, np.int32), None
        self._next_batch = Batch(local, *counts, {}, None)
        if self._reader:
            batch, world_size = self._read_future.result(), process_group.get_world_size()
            shards = [torch.from_numpy(batch.sequences[rank::world_size].copy()) for rank in range(world_size)]
            self._next_batch = batch._replace(sequences=local)
            if self._unsent_count:
                self._read_future = self._read_in_background()
        if shards and len(shards) == 1:
            local[:] = shards[0].numpy()
        else:
            group = process_group.get_group()
            self._scatter_work = dist.scatter(torch.from_numpy(local), shards, 0, group, async_op=True)

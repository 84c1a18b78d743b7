"""Demo and hub shards, and reading of any shard with timeouts and retries."""

import logging
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import closing
from itertools import islice
from threading import Event
from typing import Any, Protocol

from ds_lowrank.data.formats import extract_documents, find_column
from ds_lowrank.data.plain_text import join_chunks
from ds_lowrank.data.prefetch import prefetch_items
from ds_lowrank.data.spec import DataSpec
from ds_lowrank.data.splits import select_split
from ds_lowrank.errors import RunError, UserError

STALL_SECONDS = 60.0
RETRY_DELAYS = (2.0, 4.0, 8.0, 16.0)
# `datasets` waits silently for up to 20 minutes on a rate limit. Reopening the shard would extend that wait.
HUB_STALL_SECONDS = 22 * 60.0
HUB_RETRY_DELAYS = (5.0, 30.0, 90.0, 180.0)
HUB_TIMEOUT_SECONDS = 30 * 60.0  # per document, over all attempts

log = logging.getLogger(__name__)


class Shard(Protocol):
    """An ordered source of documents. `size` and `bytes_read` are in bytes; `size` is None if unknown."""

    name: str
    size: int | None
    bytes_read: int

    def iter_documents(self) -> Iterator[str]:
        """Yield the non-blank documents, or their chunks, in the same order on every call."""


class DemoShard:
    """Python's help topics. Every tenth is held out for validation, and dropped if a training topic repeats it."""

    def __init__(self, name: str, with_repeats: bool = False) -> None:
        from pydoc_data.topics import topics

        texts = list(dict.fromkeys(text for _, text in sorted(topics.items())))
        self.texts = [text for index, text in enumerate(texts) if index % 10 != 5]
        if name == "demo-validation":
            training_lines = {line for text in self.texts for line in text.splitlines()}
            self.texts = [text for text in texts[5::10] if with_repeats or _compute_overlap(text, training_lines) < 0.5]
        self.name, self.bytes_read = name, 0
        self.size: int | None = sum(len(text.encode()) for text in self.texts)

    def iter_documents(self) -> Iterator[str]:
        return iter(self.texts)


def _compute_overlap(text: str, lines: set[str]) -> float:
    return sum(len(line) for line in text.splitlines() if line in lines) / len(text)


class HubShard:
    def __init__(self, name: str, dataset: Any, index: int, column: str | None) -> None:
        self.name, self.dataset, self.index, self.column = f"{name} (shard {index})", dataset, index, column
        self.size: int | None = None
        self.bytes_read = 0
        self.first_document: str | None = None

    def iter_documents(self) -> Iterator[str]:
        records = self.dataset.shard(self.dataset.num_shards, self.index)
        return extract_documents(enumerate((record[find_column(record, self.column)] for record in records), 1))


def open_hub_shards(source: str, spec: DataSpec, evaluation: bool) -> list[HubShard]:
    """Open the streaming shards of the hub dataset `source`, which is OWNER/NAME or OWNER/NAME:CONFIG."""

    def load_shards() -> Iterator[list[HubShard]]:
        import datasets

        name, _, config = source.partition(":")
        splits = datasets.load_dataset(name, config or None, streaming=True)
        split = select_split(source, list(splits), spec, evaluation)
        dataset = splits[split]
        shards = [
            HubShard(f"{source} {split}", dataset, index, spec.text_column) for index in range(dataset.num_shards)
        ]
        shards[0].first_document = next(shards[0].iter_documents(), None)  # validates the column before training
        yield shards

    try:
        return next(prefetch_items(load_shards(), 1, lambda waited: waited > HUB_STALL_SECONDS))
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{source} is not a file or directory, and cannot be read as a hub dataset: {error}") from error


def read_with_retries(
    shard: Shard, start: int = 0, closed: Event | None = None, *, join_characters: int | None = None
) -> Iterator[str]:
    """Yield the texts of `shard` from index `start`. After an error or a stall, reopen it at the same index.

    With `join_characters`, each text is a full document, or a prefix of at least that many characters. Once `closed`
    is set, this raises CancelledError.
    """
    is_remote = isinstance(shard, HubShard)
    stall_seconds, delays = (HUB_STALL_SECONDS, HUB_RETRY_DELAYS) if is_remote else (STALL_SECONDS, RETRY_DELAYS)
    closed, failure_count, request_time = closed or Event(), 0, time.monotonic()

    def open_documents() -> Iterator[str]:  # opening can stall too, so it runs in the prefetch thread
        yield from join_chunks(shard.iter_documents(), join_characters) if join_characters else shard.iter_documents()

    def is_timed_out() -> bool:
        return is_remote and time.monotonic() - request_time > HUB_TIMEOUT_SECONDS

    def should_abort(waited: float) -> bool:
        return waited > stall_seconds or is_timed_out() or closed.is_set()

    while not closed.is_set():
        try:
            with closing(prefetch_items(open_documents(), 256, should_abort)) as documents:
                for document in islice(documents, start, None):
                    if closed.is_set():
                        raise CancelledError
                    yield document
                    start += 1
                    failure_count, request_time = 0, time.monotonic()
            return
        except Exception as error:
            failure_count += 1
            if failure_count > len(delays) or is_timed_out():
                raise RunError(
                    f"Cannot read {shard.name} at document {start + 1:,} after {failure_count} attempts: {error}"
                ) from error
            if not closed.is_set():
                log.warning("Reading %s failed. Retrying in %g s. %s", shard.name, delays[failure_count - 1], error)
            closed.wait(delays[failure_count - 1])
    raise CancelledError


def read_shard(shard: Shard) -> Iterator[str]:
    """Read `shard` before training: a hub shard gets retries, and an invalid local file fails immediately."""
    return read_with_retries(shard) if isinstance(shard, HubShard) else shard.iter_documents()


def iter_first_documents(shards: Sequence[Shard], characters: int) -> Iterator[str]:
    """Yield the first documents of every shard, about `characters` in total."""
    for shard in shards:
        remaining = characters // len(shards)
        for document in read_shard(shard):
            yield document
            remaining -= len(document)
            if remaining <= 0:
                break


def select_evenly(shards: Sequence[Shard], count: int) -> Sequence[Shard]:
    """Return at most `count` evenly spaced `shards`."""
    return shards[:: max(1, -(-len(shards) // count))]


def make_empty_error(shards: Sequence[Shard]) -> UserError:
    others = f" and {len(shards) - 1} more" if len(shards) > 1 else ""
    return UserError(f"There is no text in {shards[0].name}{others}: the data is empty.")

"""Runs an iterator in a background thread."""

import queue
import threading
import time
from collections.abc import Callable, Generator, Iterable
from typing import Any

_POLL_SECONDS = 0.1


def prefetch_items[Item](
    items: Iterable[Item], depth: int, should_abort: Callable[[float], bool] = lambda _: False
) -> Generator[Item, None, None]:
    """Yield `items` from a thread that queues up to `depth` of them.

    While the queue is empty, `should_abort` is polled with the seconds waited. If it is true, TimeoutError is raised.
    """
    ready: queue.Queue[tuple[Any, BaseException | None]] = queue.Queue(depth)
    closed = threading.Event()

    def fill_queue() -> None:
        try:
            for item in items:
                ready.put((item, None))
                if closed.is_set():
                    return
            ready.put((None, StopIteration()))
        except BaseException as error:
            ready.put((None, error))

    def wait_for_item() -> tuple[Any, BaseException | None]:
        start_time = time.monotonic()
        while True:
            try:
                return ready.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                if should_abort(waited := time.monotonic() - start_time):
                    raise TimeoutError(f"no data received for {waited:.0f} s") from None

    # A daemon, because a read that hangs on the network cannot be cancelled.
    thread = threading.Thread(target=fill_queue, name="ds-lowrank-data", daemon=True)
    thread.start()
    try:
        while True:
            item, error = wait_for_item()
            if isinstance(error, StopIteration):
                return
            if error:
                raise error
            yield item
    finally:
        closed.set()
        while not ready.empty():
            ready.get()

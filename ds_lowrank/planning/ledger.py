"""Tracks allocated bytes by item during a simulated step, and records the peak."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

WEIGHTS, GRADIENTS, OPTIMIZER = "weights", "gradients", "optimizer"
BUCKETS, GATHERED = "ZeRO buckets", "gathered layers"
LOW_RANK_ACTIVATIONS, STREAMS, CHECKPOINTS, WORKING, LOSS = "Z", "streams", "checkpoints", "working set", "loss"
ITEMS = (WEIGHTS, GRADIENTS, OPTIMIZER, BUCKETS, GATHERED, LOW_RANK_ACTIVATIONS, STREAMS, CHECKPOINTS, WORKING, LOSS)


class Ledger:
    def __init__(self) -> None:
        self.phase = "forward"
        self.tracks_activations = True
        self._items: Counter[str] = Counter()
        self._total = self._activation_bytes = 0
        self.peak, self.peak_phase, self.peak_items = 0, self.phase, dict.fromkeys(ITEMS, 0)
        self.activation_peak = 0

    def add(self, item: str, change: float, persistent: bool = True) -> None:
        """Add `change` bytes to `item`. `persistent` bytes outlast the layers' backward, and are not activations."""
        change = round(change)
        self._items[item] += change
        self._total += change
        if self._total > self.peak:
            self.peak, self.peak_phase = self._total, self.phase
            self.peak_items = {item: self._items[item] for item in ITEMS}
        if self.tracks_activations and not persistent:
            self._activation_bytes += change
            self.activation_peak = max(self.activation_peak, self._activation_bytes)

    @contextmanager
    def reserve_bytes(self, item: str, size: float) -> Iterator[None]:
        """Count `size` bytes under `item` for the duration of the block."""
        self.add(item, size, persistent=False)
        yield
        self.add(item, -size, persistent=False)

    def add_temporary(self, item: str, size: float) -> None:
        """Allocate `size` bytes under `item` and free them immediately."""
        with self.reserve_bytes(item, size):
            pass

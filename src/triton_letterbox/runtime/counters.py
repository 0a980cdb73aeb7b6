"""Counting what happens in an engine, for the metrics."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

# A metric's name, followed by the values of its labels.
Key = tuple[str, ...]


class Counters:
    """Sums that grow until they are drained. Safe to call from several threads."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Start from zero with a new lock, as a forked process must."""
        self._lock = threading.Lock()
        self._sums: defaultdict[Key, float] = defaultdict(float)

    def add(self, key: Key, amount: float = 1) -> None:
        with self._lock:
            self._sums[key] += amount

    def add_time(self, stage: str, start: float) -> None:
        """Count the seconds since `start`, a reading of `time.perf_counter`, toward a stage."""
        with self._lock:
            self._sums["stage_seconds", stage] += time.perf_counter() - start

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        """Count the seconds that the block takes toward a stage."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.add_time(stage, start)

    def drain(self) -> dict[Key, float]:
        """Return the sums since the last call."""
        with self._lock:
            sums, self._sums = self._sums, defaultdict(float)
        return sums

"""What has happened in an engine since someone last asked."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

# A metric's name, then the values of its labels.
Key = tuple[str, ...]


class Tally:
    """Safe to call from several threads."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._sums: defaultdict[Key, float] = defaultdict(float)

    def add(self, key: Key, amount: float = 1) -> None:
        with self._lock:
            self._sums[key] += amount

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.add(("stage_seconds", stage), time.perf_counter() - start)

    def drain(self) -> dict[Key, float]:
        with self._lock:
            sums, self._sums = self._sums, defaultdict(float)
        return sums

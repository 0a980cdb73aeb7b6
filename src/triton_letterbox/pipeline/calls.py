"""Keeping an object open for as long as threads are calling it."""

import contextlib
import threading
from collections.abc import Iterator


class OpenCalls:
    """Counts the calls in progress of an object with this `name`. Each is a `with` block."""

    def __init__(self, name: str) -> None:
        self._name, self._is_closed = name, False
        self.reset()

    def reset(self) -> None:
        """Forget the calls in progress, as a forked child must."""
        self._lock = threading.Lock()
        self._idle = threading.Condition(self._lock)
        self._count = 0

    def __enter__(self) -> None:
        with self._lock:
            if self._is_closed:
                raise RuntimeError(f"this {self._name} is closed")
            self._count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._count -= 1
            if self._is_closed:
                self._idle.notify_all()

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """Refuse new calls, wait for those in progress, and then run the block alone."""
        with self._lock:
            self._is_closed = True
            self._idle.wait_for(lambda: self._count == 0)
            yield

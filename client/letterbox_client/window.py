"""Sending fewer requests at once while the server says that it is full."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from letterbox_client.errors import Overloaded


class Window:
    """A limit on the requests in flight, which follows the server's load as TCP's window does.

    It halves when the server turns requests away, and grows by one for each round of answers.
    """

    def __init__(self, most: int) -> None:
        self._most, self._limit = most, float(most)
        self._in_flight = self._cuts = 0
        self._changed = threading.Condition()

    @contextmanager
    def place(self) -> Iterator[None]:
        """Wait for room in the window, and keep it for a block that sends one request."""
        with self._changed:
            self._changed.wait_for(lambda: self._in_flight + 1 <= self._limit)
            self._in_flight += 1
            cuts = self._cuts
        try:
            yield
        except Overloaded:
            with self._changed:
                if cuts == self._cuts:  # the requests that left before a cut say nothing new
                    self._limit = max(min(self._limit, self._in_flight) / 2, 1)
                    self._cuts += 1
            raise
        else:
            with self._changed:
                self._limit = min(self._limit + 1 / self._limit, self._most)
        finally:
            with self._changed:
                self._in_flight -= 1
                self._changed.notify(2)  # its own place, and one that growth may have added

"""Sharing a model's host memory among the CPU decoders of all its instances."""

import hashlib
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from triton_letterbox.runtime import slots
from triton_letterbox.runtime.share import Share

_POLL_S = 0.005


class HostBudget:
    """A limit in bytes on the host memory that a model's decodes reserve. It is thread-safe.

    The limit is cut into equal parts, as many as there are instances. An instance holds as many
    parts as its running decodes need, so one image may use them all. A part is held by binding a
    socket name, as a decoder slot is.
    """

    def __init__(self, limit: int, owner_pid: int, share: Share) -> None:
        self.limit, self._parts = limit, share.in_all
        if self._parts > 1:
            model = hashlib.blake2b(share.model.encode(), digest_size=8).hexdigest()
            self._prefix = slots.prefix(owner_pid, f"host-{model}")
        self.reset()

    def reset(self) -> None:
        """Start with nothing reserved, as a forked process must."""
        self._used = self._peak = 0
        self._turn = threading.Lock()  # one waiter at a time, so that large needs do not starve
        self._changed = threading.Condition()
        self._held: list[socket.socket] = []
        # Only one instance collects parts at a time, or two could each wait for the other's.
        self._collecting: socket.socket | None = None

    @contextmanager
    def reserve(self, need: int) -> Iterator[None]:
        """Wait for `need` bytes, which must be within the limit, and keep them for the block."""
        with self._turn, self._changed:
            try:
                while not self._covers(self._used + need):
                    self._changed.wait(_POLL_S)
                self._used += need
                self._peak = max(self._peak, self._used)
            finally:
                if self._collecting:
                    self._collecting.close()
                    self._collecting = None
                self._drop_spare_parts()
        try:
            yield
        finally:
            with self._changed:
                self._used -= need
                self._drop_spare_parts()
                self._changed.notify()

    def drain_peak(self) -> int:
        """Return the most bytes that were reserved at once since the last call."""
        with self._changed:
            peak, self._peak = self._peak, self._used
        return peak

    def _parts_for(self, size: int) -> int:
        return -(-size * self._parts // self.limit) if self._parts > 1 else 0

    def _covers(self, size: int) -> bool:
        """Take free parts as needed, and return whether those held now cover `size` bytes."""
        if size > self.limit:
            return False
        wanted = self._parts_for(size)
        if len(self._held) < wanted:
            self._collecting = self._collecting or slots.hold(self._prefix + "lock")
        for number in range(self._parts if self._collecting else 0):
            if len(self._held) < wanted and (part := slots.hold(self._prefix + str(number))):
                self._held.append(part)
        return len(self._held) >= wanted

    def _drop_spare_parts(self) -> None:
        while not self._collecting and len(self._held) > self._parts_for(self._used):
            self._held.pop().close()

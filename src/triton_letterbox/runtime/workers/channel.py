"""Messages between a worker and its supervisor."""

import contextlib
import pickle
import socket
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

_SIZES = struct.Struct("<2Q")  # the bytes of a pickle, and of the buffer that follows it
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


class Channel:
    """One end of a socket that carries pickled messages.

    The first array in a message is sent without being copied into the pickle. Sending and receiving
    raise EOFError or OSError once the other end is gone.
    """

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)
        self._end = end

    def tick_every(self, seconds: float) -> None:
        """Make `send` and `receive` call their `tick` at this interval while they wait.

        The kernel keeps the time. Python's own socket timeout would take the GIL again for each 200
        KB.
        """
        interval = struct.pack("ll", *divmod(int(seconds * 1e6), 1_000_000))
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            self._end.setsockopt(socket.SOL_SOCKET, option, interval)

    def send(self, message: object, tick: Callable[[], None] = lambda: None) -> None:
        """Send one message. `tick` is called while waiting, and may raise to give up."""
        buffers: list[memoryview] = []

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            buffers.append(buffer.raw())
            return len(buffers) > 1

        text = pickle.dumps(message, protocol=5, buffer_callback=is_in_band)
        bulk = buffers[0] if buffers else memoryview(b"")
        for part in (memoryview(_SIZES.pack(len(text), len(bulk)) + text), bulk):
            while part:
                with contextlib.suppress(BlockingIOError):
                    part = part[self._end.send(part, _NO_SIGPIPE) :]
                if part:
                    tick()

    def receive(self, tick: Callable[[], None] = lambda: None) -> Any:
        """Wait for the next message and return it. `tick` is as for `send`."""
        text_bytes, bulk_bytes = _SIZES.unpack(self._read(_SIZES.size, tick))
        body = self._read(text_bytes + bulk_bytes, tick)
        return pickle.loads(body[:text_bytes], buffers=[body[text_bytes:]])

    def _read(self, size: int, tick: Callable[[], None]) -> memoryview:
        whole = rest = np.empty(size, np.uint8).data
        while rest:
            with contextlib.suppress(BlockingIOError):
                count = self._end.recv_into(rest, 0, socket.MSG_WAITALL)
                if not count:
                    raise EOFError
                rest = rest[count:]
            if rest:
                tick()
        return whole

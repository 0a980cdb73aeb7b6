"""Messages between a worker and its supervisor."""

import contextlib
import mmap
import pickle
import socket
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

# The bytes of a pickle and of the array that goes with it, and whether that is in the shared file.
_HEAD = struct.Struct("<2Q?")
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_FIRST_READ_BYTES = 4096  # enough for the head and a usual pickle
# An array of up to this size is sent in one piece with its pickle.
_JOINED_BYTES = 64 << 10
# The size of the shared file. It takes only as much memory as the largest array that it has held.
SHARED_BYTES = 4 << 20
_NOTHING_SHARED = np.empty(0, np.uint8)


def _carry_on() -> None:
    pass


class Channel:
    """One end of a socket that carries pickled messages. The two ends take turns to send.

    The first array in a message travels beside the pickle. A socket holds about 200 KB, and the two
    processes would wake each other for each such piece, so a larger array goes through an in-memory
    file that they share. The receiver copies the array out of it, so nothing that the sender does
    later can change a message.

    Sending and receiving raise EOFError or OSError once the other end is gone.
    """

    def __init__(self, end: socket.socket, shared_file: int | None) -> None:
        """`shared_file` is a descriptor, which it maps. Without one, the socket carries all."""
        end.setblocking(True)
        self._end, self._shared = end, _NOTHING_SHARED
        if shared_file is not None:
            self._shared = np.frombuffer(mmap.mmap(shared_file, SHARED_BYTES), np.uint8)

    def unmap(self) -> None:
        """Let go of the shared file. A copy that another thread is making keeps it until done."""
        self._shared = _NOTHING_SHARED

    def tick_every(self, seconds: float) -> None:
        """Make `send` and `receive` call their `tick` at this interval while they wait.

        The kernel keeps the time. Python's own socket timeout would take the GIL again for each 200
        KB.
        """
        interval = struct.pack("ll", *divmod(int(seconds * 1e6), 1_000_000))
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            self._end.setsockopt(socket.SOL_SOCKET, option, interval)

    def send(self, message: object, tick: Callable[[], None] = _carry_on) -> None:
        """Send one message. `tick` is called while waiting, and may raise to give up."""
        buffers: list[memoryview] = []

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            buffers.append(buffer.raw())
            return len(buffers) > 1

        text = pickle.dumps(message, protocol=5, buffer_callback=is_in_band)
        bulk = buffers[0] if buffers else memoryview(b"")
        shared = self._shared
        is_shared = _JOINED_BYTES < len(bulk) <= len(shared)
        head = _HEAD.pack(len(text), len(bulk), is_shared) + text
        if is_shared:
            shared[: len(bulk)] = bulk
            self._write(head, tick)
        elif len(bulk) <= _JOINED_BYTES:
            self._write(head + bulk, tick)
        else:
            self._write(head, tick)
            self._write(bulk, tick)

    def _write(self, data: bytes | memoryview, tick: Callable[[], None]) -> None:
        rest = memoryview(data)
        while True:
            with contextlib.suppress(BlockingIOError):
                rest = rest[self._end.send(rest, _NO_SIGPIPE) :]
            if not rest:
                return
            tick()

    def receive(self, tick: Callable[[], None] = _carry_on, into: memoryview | None = None) -> Any:
        """Wait for the next message and return it. `tick` is as for `send`.

        The message's first array uses the memory of `into`, if it fits there.
        """
        start = b""
        while len(start) < _HEAD.size:
            try:
                piece = self._end.recv(_FIRST_READ_BYTES)
            except BlockingIOError:
                tick()
                continue
            if not piece:
                raise EOFError
            start += piece
        text_bytes, bulk_bytes, is_shared = _HEAD.unpack_from(start)
        text_end = _HEAD.size + text_bytes
        text = memoryview(bytearray(text_bytes))
        self._fill(text, start[_HEAD.size : text_end], tick)
        if into is None or len(into) < bulk_bytes:
            into = np.empty(bulk_bytes, np.uint8).data
        bulk = into[:bulk_bytes]
        if not is_shared:
            self._fill(bulk, start[text_end:], tick)
        elif len(shared := self._shared) < bulk_bytes:
            raise EOFError
        else:
            np.asarray(bulk)[:] = shared[:bulk_bytes]  # NumPy releases the GIL to copy
        return pickle.loads(text, buffers=[bulk])

    def _fill(self, target: memoryview, start: bytes, tick: Callable[[], None]) -> None:
        """Fill `target` with the bytes that have been read already, and then from the socket."""
        target[: len(start)], rest = start, target[len(start) :]
        while rest:
            with contextlib.suppress(BlockingIOError):
                count = self._end.recv_into(rest, 0, socket.MSG_WAITALL)
                if not count:
                    raise EOFError
                rest = rest[count:]
            if rest:
                tick()

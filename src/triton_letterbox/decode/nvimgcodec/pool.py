"""As many nvImageCodec decoders as callers need and the cap allows."""

import logging
import math
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from triton_letterbox.decode.nvimgcodec.remote import RemoteDecoder
from triton_letterbox.runtime.slots import DecoderSlots

log = logging.getLogger(__name__)

_RETRY_S = 1.0
_RETRY_AFTER_FAILURE_S = 15.0


class CappedDecoders:
    """Lends each calling thread a decoder of its own.

    A caller that finds none idle gets a new one if a slot is free, and otherwise waits for one of
    ours. While we have none at all, a slot is asked for again each second.
    """

    def __init__(self, new: Callable[[], RemoteDecoder], slots: DecoderSlots, cap: int) -> None:
        self._new, self._slots, self._cap = new, slots, cap
        self.held: dict[RemoteDecoder, socket.socket] = {}
        self._idle: list[RemoteDecoder] = []
        self._returned = threading.Condition()
        self._next_try = 0.0

    def _grow(self) -> None:
        slot = self._slots.take(self._cap)
        if slot is None:
            if not self.held and not self._next_try:
                log.warning(
                    "no nvImageCodec decoder for now: this GPU has its max_decoders_per_gpu=%d. "
                    "The other decoders serve until a slot is free.",
                    self._cap,
                )
            self._next_try = time.monotonic() + _RETRY_S
            return
        try:
            decoder = self._new()
        except BaseException:
            slot.close()
            raise
        self.held[decoder] = slot
        self._idle.append(decoder)

    @contextmanager
    def borrowed(self) -> Iterator[RemoteDecoder | None]:
        with self._returned:
            if not self._idle and time.monotonic() >= self._next_try:
                self._grow()
            self._returned.wait_for(lambda: self._idle or not self.held)
            decoder = self._idle.pop() if self._idle else None
        try:
            yield decoder
        finally:
            with self._returned:
                if decoder in self.held:
                    self._idle.append(decoder)
                self._returned.notify_all()

    def discard(self, decoder: RemoteDecoder) -> None:
        """Give up a borrowed decoder that cannot run."""
        decoder.worker.stop()
        with self._returned:
            self.held.pop(decoder).close()
            self._next_try = time.monotonic() + _RETRY_AFTER_FAILURE_S

    def close(self) -> None:
        """Stop the idle decoders, and start no more."""
        with self._returned:
            self._next_try = math.inf
            while self._idle:
                decoder = self._idle.pop()
                with self.held.pop(decoder):
                    decoder.worker.stop()
            self._returned.notify_all()

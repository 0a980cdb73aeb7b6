"""As many nvImageCodec decoders as callers need and `max_decoders_per_gpu` allows."""

import logging
import socket
import threading
import time
from collections.abc import Callable

from triton_letterbox.decode.nvimgcodec.remote import RemoteDecoder
from triton_letterbox.runtime.slots import DecoderSlots

log = logging.getLogger(__name__)

_RETRY_S = 1.0
_RETRY_AFTER_FAILURE_S = 15.0


class DecoderPool:
    """Lends each sub-batch a decoder of its own. Safe to call from several threads.

    A caller that finds none idle gets a new one if the GPU has a free slot, and otherwise waits for
    one of this pool's. While the pool has none at all, it asks for a slot again each second.

    Attributes:
        slots: every decoder of the pool, and the slot that it holds.
    """

    def __init__(self, new: Callable[[], RemoteDecoder], gpu_slots: DecoderSlots, cap: int) -> None:
        self._new, self._gpu_slots, self._cap = new, gpu_slots, cap
        self.slots: dict[RemoteDecoder, socket.socket] = {}
        self._idle: list[RemoteDecoder] = []
        self._returned = threading.Condition()
        self._next_try, self._is_closed = 0.0, False

    def _grow(self) -> None:
        slot = self._gpu_slots.take(self._cap)
        if slot is None:
            if not self.slots and not self._next_try:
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
        self.slots[decoder] = slot
        self._idle.append(decoder)

    def borrow(self) -> RemoteDecoder | None:
        """Return a decoder for `give_back` or `discard`, or None if the pool cannot have any."""
        with self._returned:
            if not self._idle and not self._is_closed and time.monotonic() >= self._next_try:
                self._grow()
            self._returned.wait_for(lambda: self._idle or not self.slots)
            return self._idle.pop() if self._idle else None

    def give_back(self, decoder: RemoteDecoder) -> None:
        with self._returned:
            if not self._is_closed:
                self._idle.append(decoder)
                self._returned.notify_all()
                return
        self.discard(decoder)

    def discard(self, decoder: RemoteDecoder) -> None:
        """Stop a borrowed decoder and free its slot. No other starts for a while."""
        decoder.worker.stop()
        with self._returned:
            self.slots.pop(decoder).close()
            self._next_try = time.monotonic() + _RETRY_AFTER_FAILURE_S
            self._returned.notify_all()

    def close(self) -> None:
        """Stop all the workers for good. A borrowed decoder keeps its slot until it is back."""
        with self._returned:
            self._is_closed = True
            idle, self._idle, everyone = self._idle, [], [*self.slots]
        for decoder in everyone:
            decoder.worker.kill()
        for decoder in idle:
            self.discard(decoder)

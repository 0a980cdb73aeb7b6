"""Sharing a model's host memory among the CPU decoders of all its instances."""

import hashlib
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

from triton_letterbox.runtime import slots
from triton_letterbox.runtime.share import Share

_POLL_S = 0.005
_PARTS = 32
_SMALL_SHARE = 8  # a need is small if it is within this fraction of the budget


class _Pool:
    """A stretch of the budget. Its caller holds the budget's lock.

    Where instances share it, it is cut into equal parts, and each instance holds as many as its
    running decodes need. A part is held by binding a socket name, as a decoder slot is.

    Attributes:
        turn: lets one thread wait at a time, so that larger needs do not starve.
    """

    def __init__(self, limit: int, prefix: str | None) -> None:
        self.limit, self.used, self.turn = limit, 0, threading.Lock()
        self._prefix = prefix
        self._held: list[socket.socket] = []
        # Only one instance collects parts at a time, or two could each wait for the other's.
        self._collecting: socket.socket | None = None

    def take(self, need: int) -> bool:
        """Take `need` bytes if they are free. If not, keep collecting parts until `stop`."""
        if self.used + need > self.limit:
            return False
        wanted = self._parts_for(self.used + need)
        if self._prefix and len(self._held) < wanted:
            self._collecting = self._collecting or slots.hold(self._prefix + "lock")
            for number in range(_PARTS if self._collecting else 0):
                if len(self._held) < wanted and (part := slots.hold(self._prefix + str(number))):
                    self._held.append(part)
            if len(self._held) < wanted:
                return False
        self.used += need
        return True

    def take_in_passing(self, need: int) -> bool:
        """Take `need` bytes only if they are free now, and no thread is waiting for this pool."""
        if self.turn.locked():
            return False
        try:
            return self.take(need)
        finally:
            self.stop()

    def stop(self) -> None:
        """Stop collecting, and let go of the parts that are not in use."""
        if self._collecting:
            self._collecting.close()
            self._collecting = None
        self.give_back(0)

    def give_back(self, size: int) -> None:
        self.used -= size
        while not self._collecting and len(self._held) > self._parts_for(self.used):
            self._held.pop().close()

    def _parts_for(self, size: int) -> int:
        return -(-size * _PARTS // self.limit)


class HostBudget:
    """A limit in bytes on the host memory that a model's decodes reserve. It is thread-safe.

    Large needs wait in line for the main pool, and nothing new enters it while one waits. Small
    needs pass them through a second pool. A need that is larger than the main pool takes the rest
    from the second one last, so it waits there only for small decodes.

    Up to half of the budget may go to held pictures, which nobody waits for. Their bytes leave the
    main pool until they are given back.

    Attributes:
        held, max_held: the bytes of this instance's held pictures, and their limit.
    """

    def __init__(self, limit: int, owner_pid: int, share: Share, sets_aside: bool = False) -> None:
        """With `sets_aside`, the half for held pictures is never in a pool, even while it is free.

        Instances that share a budget need that, since one cannot see what another holds.
        """
        model = hashlib.blake2b(share.model.encode(), digest_size=8).hexdigest()
        self._whole, self._aside = limit, limit // 2 * sets_aside
        self.held, self.max_held = 0, limit // 2 // share.in_all
        self._prefix = slots.prefix(owner_pid, f"host-{model}") if share.in_all > 1 else None
        self.reset()

    def reset(self) -> None:
        """Start with no decode reserved, as a forked process must."""
        small, prefix = (self._whole - self._aside) // _SMALL_SHARE, self._prefix
        main = self._whole - (self._aside or self.held) - small
        self._main = _Pool(main, prefix and prefix + "main/")
        self._small = _Pool(small, prefix and prefix + "small/")
        self._changed, self._peak = threading.Condition(), 0

    @property
    def limit(self) -> int:
        """The most bytes that one decode can reserve now."""
        return self._main.limit + self._small.limit

    @property
    def limit_in_words(self) -> str:
        """Say what `limit` is, for an error message."""
        rest = f", which leaves {self.limit >> 20:,} beside held pictures"
        return f"host_memory_mb is {self._whole >> 20:,}" + rest * (self.limit < self._whole)

    def is_large(self, need: int) -> bool:
        """Return whether a need waits in line with the large ones."""
        return need > self._small.limit

    @contextmanager
    def reserve(self, need: int) -> Iterator[None]:
        """Wait for `need` bytes, and keep them for the block. Raises MemoryError beyond `limit`."""
        main, small = self._main, self._small
        with ExitStack() as held:
            if not self.is_large(need):
                held.enter_context(self._reserved(need, small, rather=main))
            elif (rest := need - held.enter_context(self._reserved(need, main))) > small.limit:
                raise MemoryError(self.limit_in_words)
            elif rest:
                held.enter_context(self._reserved(rest, small))
            yield

    def hold(self, size: int) -> None:
        """Take bytes for pictures until `stop_holding`. They must fit in `max_held` beside `held`.

        It may wait for decodes that are running.
        """
        main = self._main
        with nullcontext() if self._aside else main.turn, self._changed:
            while not self._aside and main.used + size > main.limit:
                self._changed.wait()
            self._change_held(size)

    def stop_holding(self, size: int) -> None:
        with self._changed:
            self._change_held(-size)
            self._changed.notify_all()

    def _change_held(self, change: int) -> None:
        self.held += change
        self._main.limit -= 0 if self._aside else change
        self._peak = max(self._peak, self._used)

    @contextmanager
    def _reserved(self, need: int, pool: _Pool, rather: _Pool | None = None) -> Iterator[int]:
        """Wait in line for `pool`, but take the bytes from `rather` whenever that has room.

        A need that is larger than the pool takes all of it. Yields the bytes that were taken.
        """
        with pool.turn, self._changed:
            need = min(need, pool.limit)  # which cannot shrink while this thread has the turn
            try:
                while not (passed := rather and rather.take_in_passing(need)):
                    if pool.take(need):
                        break
                    self._changed.wait(_POLL_S)
                self._peak = max(self._peak, self._used)
            finally:
                pool.stop()
        try:
            yield need
        finally:
            with self._changed:
                (rather if rather and passed else pool).give_back(need)
                self._changed.notify_all()

    @property
    def _used(self) -> int:
        return self._main.used + self._small.used + self.held

    def drain_peak(self) -> int:
        """Return the most bytes that were reserved at once since the last call."""
        with self._changed:
            peak, self._peak = self._peak, self._used
        return peak

"""Dividing an instance's GPU memory among the sub-batches that run in it."""

import operator
import threading
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

PAGE_BYTES = 2 << 20  # the driver hands out GPU memory in pages of this size


class GpuMemoryError(MemoryError):
    """CUDA has no memory for an allocation, on the GPU or pinned on the host."""


class OverBudget(GpuMemoryError):
    """The need is larger than the whole budget, so waiting or trying again cannot help."""


def _step(size: int) -> int:
    return max(PAGE_BYTES, (1 << size.bit_length()) // 16)


def rounded(size: int) -> int:
    """Round a size up by at most an eighth, or to a page, so that a buffer seldom has to grow.

    Growing a buffer waits for the whole GPU.
    """
    step = _step(size)
    return -(-size // step) * step


def rounded_down(size: int) -> int:
    """Return the largest size within `size`, and at least a page, that `rounded` leaves alone."""
    return max(size // _step(size) * _step(size), PAGE_BYTES)


class Holder(Protocol):
    """Something that keeps GPU memory from one sub-batch to the next, such as a workspace."""

    claim: int  # the bytes that it may keep, which the budget sets

    def release(self) -> None:
        """Free all its GPU memory. This may take seconds."""


H = TypeVar("H", bound=Holder)
_CLAIM = operator.attrgetter("claim")


class GpuBudget:
    """Keeps the claims of all holders within `limit` bytes. Safe to call from several threads.

    `acquire` waits for other threads to give their holders back. So a thread must not call it while
    it has a holder, or is the one that will have to give a holder back.

    The exception is a holder from `hold`, which may be kept for any time. Nobody waits for those,
    so they take at most half of the limit.

    Attributes:
        claimed: the claims of all holders together.
        held, max_held: the part of that which `hold` gave out, and its limit.
        is_holding: whether `hold` has ever been called.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit // PAGE_BYTES * PAGE_BYTES
        self.claimed = self.held = 0
        self.max_held, self.is_holding = self.limit // 2 // PAGE_BYTES * PAGE_BYTES, False
        self._idle: list[Any] = []  # the longest unused comes first
        self._evicted: list[Any] = []  # their memory is being freed, and is not in `claimed`
        self._turn = threading.Lock()  # or small needs could keep a large one waiting for ever
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)

    def acquire(self, need: int, suits: Callable[[Holder], bool], new: Callable[[], H]) -> H:
        """Return an idle holder that `suits`, or a `new` one, with a claim of `need` or more.

        Idle holders lose their memory to make room, and busy ones are waited for. The caller passes
        the holder to `give_back` when it has finished with it. Raises OverBudget.
        """
        return self._acquire(need, suits, new, is_held=False)

    def hold(self, need: int, suits: Callable[[Holder], bool], new: Callable[[], H]) -> H:
        """Do what `acquire` does, for a holder that the caller will pass to `stop_holding`.

        The caller sees to it that the claim fits in `max_held` beside `held`.
        """
        self.is_holding = True
        return self._acquire(need, suits, new, is_held=True)

    def stop_holding(self, holder: Holder, is_reusable: bool = True) -> None:
        """Do what `give_back` does, for a holder from `hold`."""
        with self._lock:
            self.held -= holder.claim
        self.give_back(holder, is_reusable)

    def _acquire(
        self, need: int, suits: Callable[[Holder], bool], new: Callable[[], H], is_held: bool
    ) -> H:
        with self._turn, self._lock:
            # `held` cannot grow while this thread has the turn, so a need that passes will be met.
            if need > self.limit - self.held:
                raise OverBudget(
                    f"it needs {need >> 20:,} MB on the GPU, and gpu_memory_mb leaves "
                    f"{self.limit - self.held >> 20:,}" + " beside held pictures" * bool(self.held)
                )
            while True:
                suitable: list[H] = sorted(filter(suits, self._idle), key=_CLAIM)
                for holder in suitable:
                    if holder.claim >= need:
                        self._idle.remove(holder)
                        self.held += holder.claim * is_held
                        return holder
                room = self.limit - sum(map(_CLAIM, self._evicted))
                fits = self.claimed - sum(map(_CLAIM, self._idle)) + need <= room
                # `new` may return a holder that exists already, which must not be in mid-release.
                if fits and not any(map(suits, self._evicted)):
                    break
                self._changed.wait()
            holder = suitable[-1] if suitable else new()
            if suitable:
                self._idle.remove(holder)
            self.claimed += need - holder.claim
            holder.claim = need
            self.held += need * is_held
            evicted = self._evict_down_to(room)
        try:
            self._free(evicted)
        except BaseException:
            (self.stop_holding if is_held else self.give_back)(holder, is_reusable=False)
            raise
        return holder

    def give_back(self, holder: Holder, is_reusable: bool = True) -> None:
        """End the use of a holder, which keeps its memory for the next sub-batch.

        After an interruption, work on that memory may still be under way. Such a holder is not
        reusable, and the budget forgets it.
        """
        with self._lock:
            if is_reusable:
                self._idle.append(holder)
            else:
                self.claimed -= holder.claim
                holder.claim = 0
            self._changed.notify()

    def release_idle(self) -> None:
        """Free the memory of every holder that is not in use."""
        with self._lock:
            evicted = self._evict_down_to(0)
        self._free(evicted)

    def _evict_down_to(self, room: int) -> list[Holder]:
        """Choose idle holders to lose their memory. The caller holds the lock."""
        evicted = []
        while self.claimed > room and self._idle:
            evicted.append(holder := self._idle.pop(0))
            self.claimed -= holder.claim
        self._evicted += evicted
        return evicted

    def _free(self, evicted: list[Holder]) -> None:
        """Release holders outside the locks, so that other threads can use theirs meanwhile."""
        if not evicted:
            return
        try:
            for holder in evicted:
                holder.release()
        finally:
            with self._lock:
                for holder in evicted:
                    self._evicted.remove(holder)
                    holder.claim = 0
                self._changed.notify()

"""Dividing an instance's GPU memory among the passes that run in it."""

import operator
import threading
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

GRAIN = 2 << 20  # the driver hands out GPU memory in such pages


def _step(size: int) -> int:
    return max(GRAIN, (1 << size.bit_length()) // 16)


def rounded(size: int) -> int:
    """With up to an eighth to spare, so that a buffer seldom regrows: that waits for the GPU."""
    return -(-size // _step(size)) * _step(size)


def rounded_down(size: int) -> int:
    """The largest claim within `size` that rounding leaves as it is."""
    return max(size // _step(size) * _step(size), GRAIN)


class Holder(Protocol):
    """Something that keeps at most `claim` bytes of GPU memory from one pass to the next."""

    claim: int

    def release(self) -> None: ...


H = TypeVar("H", bound=Holder)
T = TypeVar("T")
_CLAIM = operator.attrgetter("claim")


class GpuBudget:
    """The claims of all holders stay within `limit`. Safe to call from several threads.

    Nobody may `use` a holder while using another, and so waiting cannot end in a deadlock.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit // GRAIN * GRAIN
        self.claimed = 0
        self._idle: list[Any] = []  # the longest unused first
        self._turn = threading.Lock()  # or small needs could keep a large one waiting for ever
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)

    def use(
        self,
        need: int,
        suits: Callable[[Holder], bool],
        new: Callable[[], H],
        work: Callable[[H], T],
    ) -> T:
        """Do `work` in an idle holder that `suits`, or a `new` one, with a claim of `need` or more.

        Idle holders lose their memory to make room, and busy ones are waited for. After any
        exception the holder is forgotten, since work on its memory might still be under way. After
        a MemoryError, all idle memory is freed for the next try.
        """
        holder = self._take(need, suits, new)
        try:
            result = work(holder)
        except BaseException as error:
            if isinstance(error, MemoryError):
                holder.release()
                self.release_idle()
            with self._lock:
                self.claimed -= holder.claim
                holder.claim = 0
                self._changed.notify()
            raise
        with self._lock:
            self._idle.append(holder)
            self._changed.notify()
        return result

    def _take(self, need: int, suits: Callable[[Holder], bool], new: Callable[[], H]) -> H:
        if need > self.limit:
            raise MemoryError(
                f"it needs {need >> 20:,} MB on the GPU, and gpu_memory_mb leaves "
                f"{self.limit >> 20:,}"
            )
        with self._turn, self._lock:
            while True:
                ours: list[H] = sorted(filter(suits, self._idle), key=_CLAIM)
                for holder in ours:
                    if holder.claim >= need:
                        self._idle.remove(holder)
                        return holder
                if self.claimed - sum(map(_CLAIM, self._idle)) + need <= self.limit:
                    break
                self._changed.wait()
            holder = ours[-1] if ours else new()
            while self.claimed - holder.claim + need > self.limit:
                self._evict(next(each for each in self._idle if each is not holder))
            if ours:
                self._idle.remove(holder)
            self.claimed += need - holder.claim
            holder.claim = need
            return holder

    def release_idle(self) -> None:
        with self._lock:
            while self._idle:
                self._evict(self._idle[0])

    def _evict(self, holder: Holder) -> None:
        self._idle.remove(holder)
        self.claimed -= holder.claim
        holder.claim = 0
        holder.release()

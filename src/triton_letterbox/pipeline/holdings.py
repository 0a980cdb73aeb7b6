"""Finding room for held pictures: on the GPU, or else on the host, and from their headers alone."""

import functools
import threading
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from triton_letterbox.core.errors import ImageError
from triton_letterbox.gpu.cuda import Gpu
from triton_letterbox.gpu.driver import Kernel
from triton_letterbox.gpu.workspace import Workspace
from triton_letterbox.render import kernels
from triton_letterbox.render.keeping import GpuPlaces
from triton_letterbox.runtime.gpu_budget import (
    PAGE_BYTES,
    GpuBudget,
    GpuMemoryError,
    Holder,
    rounded,
    rounded_down,
)
from triton_letterbox.runtime.host_budget import HostBudget

_SMALL_STORE_BYTES = 32 << 20  # an idle store of up to this size serves any smaller need
_MOST_PASSES = 32  # of a caller that waits for room, by later ones that fit


class _Store(Workspace):
    """The GPU memory of one batch's held pictures. No decoder takes it for a sub-batch."""


@dataclass
class Room:
    """The memory that is reserved for the pictures of one batch.

    Attributes:
        addresses: for each image that has room on the GPU, its place in `store`.
        on_host: for each image that has room on the host, its bytes.
        refused: the error of each image that has no room.
    """

    store: _Store | None = None
    addresses: dict[int, int] = field(default_factory=dict)
    on_host: dict[int, int] = field(default_factory=dict)
    refused: dict[int, ImageError] = field(default_factory=dict)


class Holdings:
    """The held pictures' part of an engine's two budgets. Safe to call from several threads.

    Reserving may wait for decodes, which always end, so its thread must have no unfinished
    submission. A decode never waits for a held picture. So there is no deadlock, however many
    threads hold pictures while they decode more.
    """

    def __init__(self, gpu: Gpu | None, gpu_budget: GpuBudget, host_budget: HostBudget) -> None:
        self._gpu, self._gpu_budget, self._host_budget = gpu, gpu_budget, host_budget
        self._dropped: deque[Room] = deque()
        self.after_fork()

    def after_fork(self) -> None:
        self._turn, self._released = threading.Lock(), threading.Condition()
        self._releases = self._admitted = 0  # these count rooms
        self._waiting: dict[object, int] = {}  # in order, each with `_admitted` as it first was

    @property
    def fast_bytes(self) -> int:
        """The most to hold at once, so that it fits on any GPU, and on the host if that fails."""
        on_host = self._host_budget.max_held
        return min(_unrounded(self._gpu_budget.max_held), on_host) if self._gpu else on_host

    def places(self, room: Room) -> GpuPlaces:
        """Return what a `PictureKeeper` must know of a room. Raises SetupError."""
        assert self._gpu
        stream = room.store.stream if room.store else None
        return GpuPlaces(self._gpu, self._unpack, stream, room.addresses)

    @functools.cached_property
    def _unpack(self) -> Kernel:
        assert self._gpu
        with self._gpu.selected():
            return kernels.build_unpack(self._gpu)

    def reserve(self, sizes: Mapping[int, int], on_gpu: bool, is_patient: bool = False) -> Room:
        """Find room for pictures of these sizes in bytes, which are by their images' indices.

        A caller that `is_patient` waits for other rooms to be released, where that would give it a
        better one. That is only safe if it has no room, and all the others are released soon.
        """
        caller = object()
        try:
            while True:
                releases = self._releases
                with self._turn:
                    self.release_dropped()
                    gpu = self._gpu_budget
                    on_the_gpu = _first_fit(sizes, _unrounded(gpu.max_held - gpu.held) * on_gpu)
                    room = self._room_for(sizes, on_the_gpu)
                    if not (is_patient and self._should_wait(caller, sizes, room, on_gpu)):
                        self._admitted += 1
                        return self._taken(room, sizes, on_the_gpu)
                    self._waiting.setdefault(caller, self._admitted)
                with self._released:
                    if self._releases == releases:
                        self._released.wait()
        finally:
            if caller in self._waiting:
                with self._turn:
                    del self._waiting[caller]
                self._wake_the_waiting()

    def _should_wait(
        self, caller: object, sizes: Mapping[int, int], room: Room, on_gpu: bool
    ) -> bool:
        """Return whether a patient caller should do without `room`. It has the turn."""
        first, since = next(iter(self._waiting.items()), (caller, 0))
        if first is not caller and self._admitted - since >= _MOST_PASSES:
            return True
        gpu, host = self._gpu_budget, self._host_budget
        fitting = _unrounded(gpu.max_held) * on_gpu
        return any(
            (gpu.held and size <= fitting)
            or (host.held and index in room.refused and size <= host.max_held)
            for index, size in sizes.items()
            if index in room.on_host or index in room.refused
        )

    def _room_for(self, sizes: Mapping[int, int], on_the_gpu: Mapping[int, int]) -> Room:
        """Return a room that is not yet taken, for the pictures that are not on the GPU."""
        host = self._host_budget
        others = {index: size for index, size in sizes.items() if index not in on_the_gpu}
        room = Room(on_host=_first_fit(others, host.max_held - host.held))
        left = host.max_held - host.held - sum(room.on_host.values())
        for index in others.keys() - room.on_host.keys():
            fix = ", or close other pictures first" if others[index] <= host.max_held else ""
            room.refused[index] = ImageError(
                "out_of_memory",
                f"holding its picture takes {others[index] / 2**20:,.1f} MB, and held pictures "
                f"have {left / 2**20:,.1f} left of their {host.max_held >> 20:,}: raise "
                "host_memory_mb" + " or gpu_memory_mb" * bool(self._gpu) + fix,
            )
        return room

    def _taken(self, room: Room, sizes: Mapping[int, int], on_the_gpu: Mapping[int, int]) -> Room:
        """Take the memory of `room`, and of the pictures that are to be on the GPU."""
        if on_the_gpu:
            try:
                room.store = self._store_for(rounded(sum(on_the_gpu.values())))
            except GpuMemoryError:  # another process has filled the GPU
                return self._taken(self._room_for(sizes, {}), sizes, {})
            address = room.store.buffer.address
            for index, size in on_the_gpu.items():
                room.addresses[index], address = address, address + size
        try:
            if room.on_host:
                self._host_budget.hold(sum(room.on_host.values()))
        except BaseException:
            self.release(Room(room.store))
            raise
        return room

    def _store_for(self, need: int) -> _Store:
        gpu, budget = self._gpu, self._gpu_budget
        assert gpu
        # A far larger store than is needed would take the room of other batches.
        most = min(max(2 * need, _SMALL_STORE_BYTES), budget.max_held - budget.held)

        def suits(holder: Holder) -> bool:
            return type(holder) is _Store and holder.claim <= most

        with gpu.selected():
            store = budget.hold(need, suits, lambda: _Store(gpu))
            try:
                store.buffer.reserve(store.claim)
            except BaseException:
                budget.stop_holding(store, is_reusable=False)
                raise
        return store

    def release(self, room: Room) -> None:
        """Give back a room, on whose pictures no work is queued. Releasing it twice is safe."""
        store, on_host = room.store, sum(room.on_host.values())
        room.store, room.addresses, room.on_host = None, {}, {}
        if store:
            self._gpu_budget.stop_holding(store)
        if on_host:
            self._host_budget.stop_holding(on_host)
        self._wake_the_waiting()

    def _wake_the_waiting(self) -> None:
        with self._released:
            self._releases += 1
            self._released.notify_all()

    def drop(self, room: Room) -> None:
        """Have a room released before the next batch starts.

        This is for the garbage collector, which may run in a thread that has a budget's lock.
        """
        self._dropped.append(room)

    def release_dropped(self) -> None:
        while self._dropped:
            try:
                room = self._dropped.popleft()
            except IndexError:  # another thread was quicker
                return
            self.release(room)


def _unrounded(limit: int) -> int:
    """Return the most bytes that are still within `limit` once they are `rounded`."""
    return rounded_down(limit) if limit >= PAGE_BYTES else 0


def _first_fit(sizes: Mapping[int, int], free: int) -> dict[int, int]:
    """Return those of `sizes` that fit in `free` bytes, taken in order."""
    chosen = {}
    for index, size in sizes.items():
        if size <= free:
            chosen[index], free = size, free - size
    return chosen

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
        self._releases = 0

    @property
    def fast_bytes(self) -> int:
        """The most that can be held at once on the device that renders."""
        return _unrounded(self._gpu_budget.max_held) if self._gpu else self._host_budget.max_held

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

        A caller that `is_patient` waits for other rooms to be released before it is refused any
        picture. That is only safe if it has no room, and all the others are released soon.
        """
        while True:
            releases = self._releases
            with self._turn:
                self.release_dropped()
                gpu, host = self._gpu_budget, self._host_budget
                others_hold = gpu.held or host.held
                on_the_gpu = _first_fit(sizes, _unrounded(gpu.max_held - gpu.held) * on_gpu)
                room = self._room_for(sizes, on_the_gpu)
                largest = max(_unrounded(gpu.max_held) * on_gpu, host.max_held)
                if not (
                    is_patient and others_hold and any(sizes[n] <= largest for n in room.refused)
                ):
                    return self._taken(room, sizes, on_the_gpu)
            with self._released:
                if self._releases == releases:
                    self._released.wait()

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

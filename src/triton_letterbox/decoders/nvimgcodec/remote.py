"""One nvImageCodec decoder in its worker process, and the memory that we share with it."""

import contextlib
import mmap
import os
import weakref
from collections.abc import Sequence

from triton_letterbox.cuda import TABLE_BYTES, Gpu, Lane
from triton_letterbox.decoders import Declined, Draw, Failure, Job
from triton_letterbox.decoders.nvimgcodec import needs
from triton_letterbox.pictures import DevicePicture
from triton_letterbox.tally import Tally
from triton_letterbox.upload import join_into
from triton_letterbox.workers.worker import Worker, WorkerFailure

SERVICE = "triton_letterbox.decoders.nvimgcodec.service:NvImageCodecService"
MOST_FILE_BYTES = 256 << 20  # only the pages that have been used take memory

_ATTACH_S, _DETACH_S = 60, 5
_FAILED = Declined("unsupported", "nvImageCodec cannot decode this file: add cpu to the decoders")


class RemoteDecoder:
    """A holder in a `GpuBudget`. For one thread at a time, with the GPU selected.

    We own the decoded pixels and the worker maps them, so they are drawn here.
    """

    def __init__(self, gpu: Gpu, threads: int, tally: Tally) -> None:
        self._runtime, self._lane = gpu.cupy.cuda.runtime, Lane(gpu)
        # It has no name, so nothing is left of it however we end.
        descriptor = os.memfd_create("letterbox-files")
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, MOST_FILE_BYTES)
        self._files = memoryview(mmap.mmap(descriptor, 0))
        arguments = gpu.uuid, threads, descriptor
        self.worker = Worker("nvimgcodec", tally, SERVICE, arguments, [descriptor])
        self.claim = self._attached_claim = 0

    def prepare(self) -> None:
        """Have a worker that uses our claim. Raises SetupError, MemoryError or WorkerFailure."""
        if self.worker.alive and self._attached_claim == self.claim:
            return
        self._detach(free_own=False)
        self.worker.start()
        pixels, library = needs.halves(self.claim)
        handle = self._runtime.ipcGetMemHandle(self._lane.buffer.reserve(pixels))
        if error := self.worker.call("attach", handle, TABLE_BYTES, library, seconds=_ATTACH_S):
            raise error
        self._attached_claim = self.claim

    def decode(self, jobs: Sequence[Job], draw: Draw, seconds: float) -> list[Failure | None]:
        """Follows `prepare`. Raises MemoryError or WorkerFailure."""
        lane, offset = self._lane, TABLE_BYTES
        orders, pictures = [], []
        for job in jobs:
            header = job.header
            width, height = header.width, header.height
            orders.append((len(job.data), width, height, header.chroma, offset))
            address = lane.buffer.address + offset
            picture = DevicePicture(
                job.row, job.placement, address, width, height, header.orientation
            )
            if header.chroma:
                picture.planes = *header.chroma, width, height, width, height, False
            pictures.append(picture)
            offset += needs.pixel_bytes(job)
        assert offset <= lane.buffer.size
        files = [job.data for job in jobs]
        join_into(self._files[: sum(map(len, files))], files)
        good = self.worker.call("decode", orders, seconds=seconds)
        if isinstance(good, MemoryError):
            raise good
        if any(good):
            try:
                draw([p for p, came_out in zip(pictures, good, strict=True) if came_out], lane)
            finally:
                lane.stream.wait()
        return [None if came_out else _FAILED for came_out in good]

    def _detach(self, free_own: bool) -> None:
        self._attached_claim = 0
        if self.worker.alive:
            with contextlib.suppress(WorkerFailure):  # then it has let go of everything
                self.worker.call("detach", free_own, seconds=_DETACH_S)

    def release(self) -> None:
        self._detach(free_own=True)
        self._lane.release()

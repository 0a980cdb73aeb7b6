"""One nvImageCodec decoder in its worker process, and the memory that we share with it."""

import contextlib
import mmap
import os
import weakref
from collections.abc import Sequence

from triton_letterbox.core.errors import ImageError, SetupError
from triton_letterbox.core.pictures import DevicePicture
from triton_letterbox.decode.images import Declined, EncodedImage
from triton_letterbox.decode.interface import MAX_IMAGES
from triton_letterbox.decode.lease import DecodedBatch
from triton_letterbox.decode.nvimgcodec import needs
from triton_letterbox.decode.nvimgcodec.needs import Needs
from triton_letterbox.formats import Header
from triton_letterbox.gpu.cuda import Gpu
from triton_letterbox.gpu.pictures import packed_picture, planar_picture
from triton_letterbox.gpu.upload import join_into
from triton_letterbox.gpu.workspace import TABLE_BYTES, Workspace, aligned
from triton_letterbox.runtime.counters import Counters
from triton_letterbox.runtime.workers.shared_memory import unnamed_file
from triton_letterbox.runtime.workers.worker import Worker, WorkerFailure

SERVICE = "triton_letterbox.decode.nvimgcodec.service:NvImageCodecService"
MAX_FILE_BYTES = 256 << 20  # the size of the shared file, of which only used pages take memory

_CALL_FILE_BYTES = 128 << 20  # the most that the files of one call hold, unless there is only one
_ENGINES = 7  # the JPEG engines of an H100 or H200, which take that many pictures at a time
_ATTACH_S, _DETACH_S = 60, 5
_FAILED = Declined("unsupported", "nvImageCodec cannot decode this file: add cpu to the decoders")


class RemoteDecoder:
    """A holder in a `GpuBudget`. It is for one thread at a time, with the GPU selected.

    This process owns the workspace for the decoded pixels, and the worker maps it. So the pictures
    are rendered here, like those of any other decoder.
    """

    def __init__(self, gpu: Gpu, threads: int, counters: Counters) -> None:
        self._runtime, self._workspace = gpu.cupy.cuda.runtime, Workspace(gpu)
        descriptor = unnamed_file(MAX_FILE_BYTES)
        weakref.finalize(self, os.close, descriptor)
        self._files = memoryview(mmap.mmap(descriptor, 0))
        arguments = gpu.uuid, threads, descriptor
        self.worker = Worker("nvimgcodec", counters, SERVICE, arguments, [descriptor])
        self.claim, self.has_engines = 0, True
        self._threads = threads
        self._is_attached = False
        self._kept = Needs()

    def needs(self, images: Sequence[EncodedImage]) -> Needs:
        """Return the GPU memory that one call with these images needs."""
        return needs.of_call(images, self._threads, self.has_engines)

    def choose(
        self, images: Sequence[EncodedImage], room: int
    ) -> tuple[Sequence[EncodedImage], Needs]:
        """Return the first images that fit in `room` bytes and leave no engine idle, or else one.

        Giving memory back takes the library most of a second. So a call is sooner cut to one round
        of the engines than made to wait for that.
        """
        count = len(images) if len(images) <= MAX_IMAGES else MAX_IMAGES // _ENGINES * _ENGINES
        while True:
            chosen = images[:count]
            wanted = self.needs(chosen)
            total = (wanted.after(self._kept) if count > _ENGINES else wanted).total
            fits = total <= room and sum(len(image.data) for image in chosen) <= _CALL_FILE_BYTES
            if fits or count == 1:
                return chosen, wanted
            count = (count - 1) // _ENGINES * _ENGINES or count - 1

    def prepare(self, wanted: Needs) -> None:
        """Get a running worker with room for a call. Raises SetupError or MemoryError."""
        try:
            self._prepare(wanted)
        except WorkerFailure:  # it was given no file, so something else killed it
            try:
                self._prepare(wanted)
            except WorkerFailure as failure:
                raise SetupError(str(failure)) from None

    def _prepare(self, wanted: Needs) -> None:
        kept, buffer = wanted.after(self._kept), self._workspace.buffer
        if not self.worker.alive or kept.total > self.claim:
            self.release()
            kept = wanted
        self._kept = kept
        if self._is_attached and buffer.size >= wanted.pixels:
            return
        self._detach(free_own=False)
        self.worker.start()
        handle = self._runtime.ipcGetMemHandle(buffer.reserve(self._kept.pixels))
        answer = self.worker.call("attach", handle, self._allowance(), seconds=_ATTACH_S)
        if isinstance(answer, Exception):
            raise answer
        self._is_attached, self.has_engines = True, answer

    def _allowance(self) -> int:
        """Return the bytes of the claim that the library may allocate for itself."""
        return self.claim - self._kept.pixels - self._kept.engines

    def decode(self, images: Sequence[EncodedImage], seconds: float) -> DecodedBatch:
        """Decode the images that `prepare` made room for. Raises MemoryError or WorkerFailure."""
        buffer, offset = self._workspace.buffer, TABLE_BYTES
        entries, addresses = [], []
        for image in images:
            header = image.header
            entries.append((len(image.data), header.width, header.height, header.chroma, offset))
            addresses.append(buffer.address + offset)
            offset += aligned(needs.samples(header))
        assert offset <= buffer.size
        files = [image.data for image in images]
        join_into(self._files[: sum(map(len, files))], files)
        results = self.worker.call("decode", entries, self._allowance(), seconds=seconds)
        if isinstance(results, MemoryError):
            raise results
        statuses = [_status(result) for result in results]
        pictures = {
            image.index: _picture(image.header, address)
            for image, address, status in zip(images, addresses, statuses, strict=True)
            if status is None
        }
        return DecodedBatch(images, pictures, self._workspace, statuses)

    def _detach(self, free_own: bool) -> None:
        self._is_attached = False
        if self.worker.alive:
            with contextlib.suppress(WorkerFailure):  # then it has let go of everything
                self.worker.call("detach", free_own, seconds=_DETACH_S)

    def release(self) -> None:
        """Free the workspace, and have the library free its own buffers."""
        self._detach(free_own=True)
        self._workspace.release()
        self._kept = Needs()


def _status(result: bool | ImageError) -> Declined | None:
    if isinstance(result, ImageError):
        return Declined(*result.args)._replace(cause="unended")
    return None if result else _FAILED


def _picture(header: Header, address: int) -> DevicePicture:
    """Describe what the library writes: a JPEG's planes without any padding, or else packed RGB."""
    width, height = header.width, header.height
    if not header.chroma:
        return packed_picture(address, width, height, header.orientation)
    chroma_width, chroma_height = needs.chroma_size(width, height, header.chroma)
    return planar_picture(
        pixels=address,
        width=width,
        height=height,
        orientation=header.orientation,
        chroma_x=header.chroma[0],
        chroma_y=header.chroma[1],
        luma_pitch=width,
        luma_rows=height,
        chroma_pitch=chroma_width,
        chroma_rows=chroma_height,
        is_rgb=False,
    )

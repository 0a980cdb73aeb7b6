"""What a worker process of the `nvimgcodec` decoder does."""

import mmap
from collections.abc import Sequence

import numpy as np
import simplejpeg

from triton_letterbox.core.errors import ImageError, SetupError
from triton_letterbox.decode.nvimgcodec import abi
from triton_letterbox.decode.nvimgcodec.allocator import Allocator
from triton_letterbox.decode.nvimgcodec.calls import NativeDecoder, Task
from triton_letterbox.decode.nvimgcodec.device import Device
from triton_letterbox.formats.header import cut_short
from triton_letterbox.formats.jpeg_scans import scans_of
from triton_letterbox.gpu.cuda import INSTALL_HINT
from triton_letterbox.gpu.workspace import TABLE_BYTES

# A file's length, width, height and chroma, and where its pixels go in the mapped buffer.
FileEntry = tuple[int, int, int, tuple[int, int] | None, int]

_PROBE_SIDE = 256
_TOO_LITTLE = MemoryError("nvImageCodec needs more GPU memory than gpu_memory_mb leaves it")


def up_to_end_marker(jpeg: memoryview) -> memoryview | ImageError:
    """Return an ordinary JPEG without its trailer, or an error unless an end marker ends its scan.

    The scan may be cut, and a later end marker may be that of another file. The library tells
    neither from a good file. The header's reader does not look, since that takes a pass over it.
    """
    try:
        scans = scans_of(jpeg)
    except ImageError as error:
        return error
    if not scans.is_ended:
        return cut_short("JPEG", scans.length, "the end marker")
    return jpeg[: scans.length]


class NvImageCodecService:
    """Reads files from shared host memory, and decodes them into its supervisor's GPU memory."""

    # A decoder uses only the first of these that works. They round differently, and given both,
    # the library moves a bad file's whole batch from the JPEG engines to the other.
    JPEG_BACKENDS = (abi.BACKEND_KIND_HW_GPU_ONLY, abi.BACKEND_KIND_HYBRID_CPU_GPU)

    def __init__(self, gpu_uuid: str, threads: int, files_descriptor: int) -> None:
        abi.load()
        self._device, self._threads = Device(gpu_uuid), threads
        self._files = memoryview(mmap.mmap(files_descriptor, 0, prot=mmap.PROT_READ))
        self._allocator = Allocator(self._device)
        self._native: NativeDecoder | None = None
        self._backends: Sequence[int] = self.JPEG_BACKENDS
        self._pixels = 0

    def attach(self, handle: bytes, allowance: int) -> bool | Exception:
        """Map the exported buffer that pictures are to go into, and start the library.

        It may allocate `allowance` bytes of its own. Returns whether it uses the JPEG engines, or
        the exception that says why it cannot run.
        """
        self._allocator.limit, self._allocator.refused = allowance, False
        try:
            self._pixels = self._device.map(handle)
            self._native = self._native or self._working_decoder(self._pixels + TABLE_BYTES)
        except RuntimeError as error:
            if self._allocator.refused:
                return MemoryError("no GPU memory for nvImageCodec to start in")
            return SetupError(str(error))
        return self._backends[0] == abi.BACKEND_KIND_HW_GPU_ONLY

    def _working_decoder(self, address: int) -> NativeDecoder:
        black = np.zeros((_PROBE_SIDE, _PROBE_SIDE, 3), np.uint8)
        file = memoryview(simplejpeg.encode_jpeg(black))
        device, allocators = self._device, self._allocator.structs
        for backend in self._backends:
            backends = backend, abi.BACKEND_KIND_GPU_ONLY  # the second is for JPEG 2000 and TIFF
            native = NativeDecoder(device.index, device.stream, self._threads, backends, allocators)
            (works,) = native.submit([Task(file, _PROBE_SIDE, _PROBE_SIDE, (1, 1), address)])
            device.wait()
            if works:
                self._backends = [backend]
                return native
            native.close()
            if self._allocator.refused:
                break
        raise SetupError(f"nvImageCodec cannot decode a plain JPEG: {INSTALL_HINT}")

    def detach(self, free_own: bool) -> None:
        """Unmap the buffer, so that its owner may free it. `free_own` also stops the library."""
        if self._pixels:
            self._device.unmap(self._pixels)
        self._pixels = 0
        if free_own and self._native:
            self._native.close()
            self._native = None

    def decode(
        self, files: Sequence[FileEntry], allowance: int
    ) -> list[bool | ImageError] | MemoryError:
        """Decode the files that lie end to end in shared memory.

        Returns for each whether it succeeded, or the error that kept it from the library.
        """
        self._allocator.limit = allowance
        if self._allocator.used > allowance:
            return _TOO_LITTLE
        results: dict[int, bool | ImageError] = {}
        tasks, start = {}, 0
        for index, (length, width, height, chroma, offset) in enumerate(files):
            file, address = self._files[start : start + length], self._pixels + offset
            start += length
            picture = file if chroma is None else up_to_end_marker(file)
            if isinstance(picture, ImageError):
                results[index] = picture
                continue
            tasks[index] = Task(picture, width, height, chroma, address)
            # What a damaged file leaves unwritten must not show an earlier picture. This cannot
            # help a JPEG, which is copied here whole from the library's own buffers.
            if chroma is None:
                self._device.clear(address, 3 * width * height)
        self._device.wait()
        if tasks:
            results.update(zip(tasks, self._decode_into([*tasks.values()]), strict=True))
        if self._allocator.refused:
            return _TOO_LITTLE
        return [results[index] for index in range(len(files))]

    def _decode_into(self, tasks: list[Task]) -> list[bool]:
        """Return which tasks succeeded. One bad file can fail its whole call, so this bisects."""
        assert self._native is not None
        good = self._native.submit(tasks)
        self._device.wait()  # the JPEG engines do not follow stream order
        failed = [index for index, succeeded in enumerate(good) if not succeeded]
        if len(failed) > 1 and not self._allocator.refused:
            for part in (failed[: len(failed) // 2], failed[len(failed) // 2 :]):
                retried = self._decode_into([tasks[index] for index in part])
                for index, succeeded in zip(part, retried, strict=True):
                    good[index] = succeeded
        return good

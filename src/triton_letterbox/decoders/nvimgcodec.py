"""One nvImageCodec decoder, and the GPU memory that it decodes into."""

import functools
import os
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import simplejpeg

from triton_letterbox.cuda import INSTALL_HINT, DeviceBuffer, Gpu
from triton_letterbox.decoders import MOST_JOBS, Declined, Job, Outcome
from triton_letterbox.errors import SetupError
from triton_letterbox.pictures import DevicePicture

# Each picture gets a whole number of cells, so that few different regions ever need wrapping.
_CELL_PIXELS = 1 << 18
_FAILED = Declined("unsupported", "nvImageCodec cannot decode this file: add cpu to the decoders")
# A decoder uses only the first of these that works. They round differently, and given both, the
# library moves a bad file's whole batch from the JPEG engines to the other.
_JPEG_BACKENDS = ("HW_GPU_ONLY", "HYBRID_CPU_GPU")


@functools.cache
def _load_library() -> Any:
    os.environ.setdefault("PYNVIMGCODEC_VERBOSITY", "0")  # it would print every bad image
    try:
        from nvidia import nvimgcodec
    except ImportError as error:
        raise SetupError(f"nvImageCodec does not import ({error}): {INSTALL_HINT}") from error
    return nvimgcodec


class NvImageCodec:
    """For one thread at a time, with the GPU selected."""

    def __init__(self, gpu: Gpu, threads: int) -> None:
        self._library = library = _load_library()
        self._runtime = gpu.cupy.cuda.runtime
        self._stream = gpu.new_stream()
        self._buffer = DeviceBuffer(gpu)
        self._targets: dict[tuple[int, int], Any] = {}
        self._params = library.DecodeParams(apply_exif_orientation=False)
        for backend in _JPEG_BACKENDS:
            self._decoder: Any = None  # never two alive in one slot
            self._decoder = library.Decoder(
                device_id=gpu.index,
                max_num_cpu_threads=threads,
                backends=[
                    library.Backend(getattr(library.BackendKind, kind))
                    for kind in (backend, "GPU_ONLY")  # the second is for JPEG 2000 and TIFF
                ],
                options=":fancy_upsampling=1",  # as libjpeg does; the default differs by version
            )
            if self._decodes_jpeg():
                return
        raise SetupError(f"nvImageCodec cannot decode a plain JPEG: {INSTALL_HINT}")

    def _decodes_jpeg(self) -> bool:
        sample = self._library.CodeStream(simplejpeg.encode_jpeg(np.zeros((256, 256, 3), np.uint8)))
        image = self._decoder.decode(sample, params=self._params, cuda_stream=self._stream.ptr)
        self._stream.synchronize()
        return image is not None

    def _target(self, address: int, pixels: int) -> Any:
        """A region of our buffer as one long row, which the library reshapes to what it decodes."""
        if (address, pixels) not in self._targets:
            region = {
                "shape": (1, pixels, 3),
                "typestr": "|u1",
                "data": (address, False),
                "version": 2,
            }
            self._targets[address, pixels] = self._library.as_image(
                SimpleNamespace(__cuda_array_interface__=region), cuda_stream=self._stream.ptr
            )
        return self._targets[address, pixels]

    def decode(self, jobs: Sequence[Job]) -> list[Outcome]:
        """The pictures stay valid until the next call."""
        sizes = [
            -(-job.header.width * job.header.height // _CELL_PIXELS) * _CELL_PIXELS for job in jobs
        ]
        try:
            address = self._buffer.reserve(3 * sum(sizes))
        except MemoryError as error:
            return [Declined("out_of_memory", str(error))] * len(jobs)
        if len(self._targets) > 64 * MOST_JOBS:
            self._targets.clear()
        pictures, targets = [], []
        for (_, header, at), pixels in zip(jobs, sizes, strict=True):
            pictures.append(
                DevicePicture(at, address, header.width, header.height, header.orientation)
            )
            targets.append(self._target(address, pixels))
            # What a damaged file leaves unwritten must not show an earlier picture. This cannot
            # help a JPEG, which is copied here whole from the library's own buffers.
            if header.format != "JPEG":
                self._runtime.memsetAsync(address, 0, 3 * pixels, self._stream.ptr)
                self._stream.synchronize()
            address += 3 * pixels
        decoded = self._decode_into(list(zip(jobs, targets, strict=True)))
        return [
            picture if good else _FAILED for picture, good in zip(pictures, decoded, strict=True)
        ]

    def _decode_into(self, work: list[tuple[Job, Any]]) -> list[bool]:
        """Which jobs came out. One bad file can fail its whole call, so failures are bisected."""
        good = self._call(work)
        failed = [index for index, came_out in enumerate(good) if not came_out]
        if len(failed) > 1:
            for part in (failed[: len(failed) // 2], failed[len(failed) // 2 :]):
                for index, came_out in zip(
                    part, self._decode_into([work[i] for i in part]), strict=True
                ):
                    good[index] = came_out
        return good

    def _call(self, work: list[tuple[Job, Any]]) -> list[bool]:
        try:
            images = self._decoder.decode(
                [self._library.CodeStream(np.frombuffer(job.data, np.uint8)) for job, _ in work],
                images=[target for _, target in work],
                params=self._params,
                cuda_stream=self._stream.ptr,
            )
        except (RuntimeError, ValueError):
            return [False] * len(work)
        finally:
            self._stream.synchronize()  # the JPEG engines do not follow stream order
        return [
            image is not None and image.shape == (job.header.height, job.header.width, 3)
            for (job, _), image in zip(work, images, strict=True)
        ]

    def close(self) -> None:
        self._decoder = None
        self._targets.clear()
        self._buffer.release()

"""One nvImageCodec decoder, and the GPU memory that it decodes into."""

import functools
import os
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import simplejpeg

from triton_letterbox.cuda import INSTALL_HINT, DeviceBuffer, Gpu
from triton_letterbox.decoders import MOST_JOBS, Declined, Job, Outcome
from triton_letterbox.errors import SetupError
from triton_letterbox.headers import Header
from triton_letterbox.pictures import DevicePicture

# Each picture gets a whole number of cells, so that few different regions ever need wrapping.
_CELL_PIXELS = 1 << 18
_LARGE_PIXELS = 1_000_000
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


class _Task(NamedTuple):
    header: Header
    data: memoryview
    target: Any

    @property
    def shape(self) -> tuple[int, ...]:
        size = self.header.height, self.header.width
        return (3, *size) if self.header.chroma else (*size, 3)


class NvImageCodec:
    """For one thread at a time, with the GPU selected."""

    def __init__(self, gpu: Gpu, threads: int, turn: threading.Lock) -> None:
        """Decoders that share `turn` hand large images to the JPEG engines one at a time."""
        self._turn = turn
        self._library = library = _load_library()
        self._runtime = gpu.cupy.cuda.runtime
        self._stream = gpu.new_stream()
        self._buffer = DeviceBuffer(gpu)
        self._targets: dict[tuple[int, int], Any] = {}
        self._packed = library.DecodeParams(apply_exif_orientation=False)
        # Our kernel converts a JPEG's colours: nvJPEG 12 leaves them up to 5 levels from libjpeg's.
        self._planar = library.DecodeParams(
            apply_exif_orientation=False,
            color_spec=library.ColorSpec.SYCC,
            sample_format=library.SampleFormat.P_YUV,
        )
        for backend in _JPEG_BACKENDS:
            self._decoder: Any = None  # never two alive in one slot
            self._decoder = library.Decoder(
                device_id=gpu.index,
                max_num_cpu_threads=threads,
                backends=[
                    library.Backend(getattr(library.BackendKind, kind))
                    for kind in (backend, "GPU_ONLY")  # the second is for JPEG 2000 and TIFF
                ],
            )
            self._on_engines = backend == "HW_GPU_ONLY"
            if self._decodes_jpeg():
                return
        raise SetupError(f"nvImageCodec cannot decode a plain JPEG: {INSTALL_HINT}")

    def _decodes_jpeg(self) -> bool:
        sample = self._library.CodeStream(simplejpeg.encode_jpeg(np.zeros((256, 256, 3), np.uint8)))
        image = self._decoder.decode(sample, params=self._packed, cuda_stream=self._stream.ptr)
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
        pictures, tasks = [], []
        for (data, header, at), pixels in zip(jobs, sizes, strict=True):
            pictures.append(
                DevicePicture(
                    at, address, header.width, header.height, header.orientation, header.chroma
                )
            )
            tasks.append(_Task(header, data, self._target(address, pixels)))
            # What a damaged file leaves unwritten must not show an earlier picture. This cannot
            # help a JPEG, which is copied here whole from the library's own buffers.
            if header.format != "JPEG":
                self._runtime.memsetAsync(address, 0, 3 * pixels, self._stream.ptr)
                self._stream.synchronize()
            address += 3 * pixels
        decoded = self._decode_into(tasks)
        return [
            picture if good else _FAILED for picture, good in zip(pictures, decoded, strict=True)
        ]

    def _decode_into(self, tasks: list[_Task]) -> list[bool]:
        """Which tasks came out. One bad file can fail its whole call, so failures are bisected."""
        good = self._attempt(tasks)
        failed = [index for index, came_out in enumerate(good) if not came_out]
        if len(failed) > 1:
            for part in (failed[: len(failed) // 2], failed[len(failed) // 2 :]):
                retried = self._decode_into([tasks[index] for index in part])
                for index, came_out in zip(part, retried, strict=True):
                    good[index] = came_out
        return good

    def _attempt(self, tasks: list[_Task]) -> list[bool]:
        packed = [task for task in tasks if not task.header.chroma]
        planar = [task for task in tasks if task.header.chroma]
        # Two threads that feed the engines at once finish together, and then both leave them
        # idle. Taking turns staggers them. With small images the host is the limit instead.
        pixels = sum(task.header.width * task.header.height for task in tasks)
        takes_turn = self._on_engines and pixels > _LARGE_PIXELS * len(tasks)
        try:
            with self._turn if takes_turn else nullcontext():
                packed_good = iter(self._submit(packed, self._packed))
                planar_good = iter(self._submit(planar, self._planar))
        finally:
            self._stream.synchronize()  # the JPEG engines do not follow stream order
        return [next(planar_good if task.header.chroma else packed_good) for task in tasks]

    def _submit(self, tasks: list[_Task], params: Any) -> list[bool]:
        """Which tasks the library accepted, at the size that their header gave."""
        if not tasks:
            return []
        try:
            images = self._decoder.decode(
                [self._library.CodeStream(np.frombuffer(task.data, np.uint8)) for task in tasks],
                images=[task.target for task in tasks],
                params=params,
                cuda_stream=self._stream.ptr,
            )
        except (RuntimeError, ValueError):
            return [False] * len(tasks)
        return [
            image is not None and image.shape == task.shape
            for task, image in zip(tasks, images, strict=True)
        ]

    def close(self) -> None:
        self._decoder = None
        self._targets.clear()
        self._buffer.release()

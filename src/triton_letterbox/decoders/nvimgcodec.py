"""One nvImageCodec decoder, and the GPU memory that it decodes into."""

import functools
import logging
import os
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import simplejpeg

from triton_letterbox.cuda import INSTALL_HINT, DeviceBuffer, Gpu
from triton_letterbox.decoders import Declined, Job, Outcome
from triton_letterbox.errors import SetupError
from triton_letterbox.headers import Header
from triton_letterbox.pictures import DevicePicture

log = logging.getLogger(__name__)

_ALIGNMENT = 256
_FIRST_BATCH = 32
_FAILED = Declined("corrupt", "nvImageCodec could not decode the file")


@functools.cache
def _load_library() -> Any:
    os.environ.setdefault("PYNVIMGCODEC_VERBOSITY", "0")  # it would print every bad image
    try:
        from nvidia import nvimgcodec
    except ImportError as error:
        raise SetupError(f"nvImageCodec does not import ({error}): {INSTALL_HINT}") from error
    return nvimgcodec


def accepts(header: Header) -> bool:
    return header.ordinary


class NvImageCodec:
    """For one thread at a time, with the GPU selected."""

    def __init__(self, gpu: Gpu, threads: int) -> None:
        self._library = library = _load_library()
        self._stream = gpu.new_stream()
        self._buffer = DeviceBuffer(gpu)
        self._params = library.DecodeParams(apply_exif_orientation=False)
        kinds = library.BackendKind
        self._decoder = library.Decoder(
            device_id=gpu.index,
            max_num_cpu_threads=threads,
            backends=[
                library.Backend(kind)
                for kind in (kinds.HW_GPU_ONLY, kinds.GPU_ONLY, kinds.HYBRID_CPU_GPU)
            ],
            options=":fancy_upsampling=1",  # as libjpeg does; the default differs by version
        )
        self._prime()

    def _prime(self) -> None:
        sample = simplejpeg.encode_jpeg(np.zeros((64, 64, 3), np.uint8))
        images = self._decoder.decode(
            [self._library.CodeStream(sample) for _ in range(_FIRST_BATCH)],
            params=self._params,
            cuda_stream=self._stream.ptr,
        )
        self._stream.synchronize()
        if any(image is None for image in images):
            raise SetupError(f"nvImageCodec cannot decode a plain JPEG: {INSTALL_HINT}")

    def decode(self, jobs: Sequence[Job]) -> list[Outcome]:
        """The pictures stay valid until the next call."""
        offsets, total = [], 0
        for job in jobs:
            offsets.append(total)
            total += -(-3 * job.header.width * job.header.height // _ALIGNMENT) * _ALIGNMENT
        try:
            base = self._buffer.reserve(total)
        except MemoryError as error:
            return [Declined("out_of_memory", str(error))] * len(jobs)
        stream = self._stream.ptr
        sources = [self._library.CodeStream(np.frombuffer(job.data, np.uint8)) for job in jobs]
        targets = self._library.as_images(
            [
                SimpleNamespace(
                    __cuda_array_interface__={
                        "shape": (job.header.height, job.header.width, 3),
                        "typestr": "|u1",
                        "data": (base + offset, False),
                        "version": 2,
                    }
                )
                for job, offset in zip(jobs, offsets, strict=True)
            ],
            cuda_stream=stream,
        )
        images = self._decoder.decode(sources, images=targets, params=self._params, cuda_stream=stream)
        self._stream.synchronize()
        return [
            _FAILED
            if image is None
            else DevicePicture(at, base + offset, header.width, header.height, header.orientation)
            for (_, header, at), offset, image in zip(jobs, offsets, images, strict=True)
        ]

    def close(self) -> None:
        self._decoder = None
        self._buffer.release()

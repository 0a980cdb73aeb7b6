"""The decoder that takes every supported file, in worker processes that do one image at a time."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from triton_letterbox.core.errors import ImageError, SetupError
from triton_letterbox.core.pictures import HostPicture, StoredPicture, new_pixels
from triton_letterbox.core.resizing import pixel_bytes
from triton_letterbox.core.settings import MB, Settings
from triton_letterbox.decode.cpu.messages import pack_image, unpack_picture
from triton_letterbox.decode.cpu.needs import host_bytes, resizing_bytes
from triton_letterbox.decode.images import Declined, EncodedImage
from triton_letterbox.decode.interface import Decoder, Resources, SubBatch
from triton_letterbox.decode.lease import DecodedBatch
from triton_letterbox.formats.jpeg_scans import needed_bytes
from triton_letterbox.gpu.workspace import Workspace
from triton_letterbox.runtime.workers.pool import WorkerPool
from triton_letterbox.runtime.workers.quarantine import Quarantine
from triton_letterbox.runtime.workers.worker import Worker, WorkerFailure

SERVICE = "triton_letterbox.decode.cpu.service:CpuService"
# Limits on the pictures of one batch that are on their way to the renderer.
_WAITING_BYTES, _MAX_WAITING = 80 * MB, 64

Result = HostPicture | StoredPicture | Declined | ImageError


def need_of(image: EncodedImage, settings: Settings) -> int:
    """Return the bytes of the host's budget that decoding an image reserves."""
    header = image.header
    return host_bytes(header, settings.background) + resizing_bytes(
        header, image.resize_to, settings
    )


def max_in_flight(settings: Settings, workers: int) -> int:
    """Return how many images of one batch may be started and not yet rendered."""
    fitting = _WAITING_BYTES // (pixel_bytes(settings) * settings.width * settings.height)
    return max(min(fitting, _MAX_WAITING), workers)


class CpuDecoder(Decoder):
    """Each sub-batch is one image, for which a thread waits on one of the workers."""

    name = "cpu"
    uses_gpu, is_blocking = False, True
    max_images = 1

    def __init__(self, resources: Resources, is_first: bool) -> None:
        super().__init__(resources, is_first)
        self._settings, self._budget = resources.settings, resources.host_budget
        self._counters = resources.counters
        self.threads = resources.threads
        self.max_in_flight = max_in_flight(self._settings, self.threads)
        self._has_gpu = resources.gpu is not None
        # Pictures arrive in buffers that are used again. New memory would cost a page fault for
        # each 4 KB, and the allocator is not ours to tune in this process.
        canvas_pixels = self._settings.width * self._settings.height
        self._buffer_bytes = pixel_bytes(self._settings) * canvas_pixels
        kept = min(self.max_in_flight, _WAITING_BYTES // self._buffer_bytes)
        self._free_buffers: deque[memoryview] = deque(maxlen=kept)
        self.after_fork()

    def after_fork(self) -> None:
        arguments = self.name, self._counters, SERVICE, (self._settings,)
        self._workers = WorkerPool([Worker(*arguments) for _ in range(self.threads)])
        self._quarantine = Quarantine()
        self._understated = Quarantine()  # files that needed more memory than their headers said

    def supports(self, image: EncodedImage) -> bool:
        return not image.header.is_frame

    def plan(self, images: Sequence[EncodedImage]) -> SubBatch:
        need = need_of(images[0], self._settings)
        return SubBatch(images[:1], layout=need, may_wait_long=self._budget.is_large(need))

    def decode(self, sub_batch: SubBatch, workspace: Workspace | None) -> DecodedBatch:
        (image,) = sub_batch.images
        buffer = self._take_buffer() if image.resize_to else None
        result = self._decode(image, sub_batch.layout, buffer)
        if isinstance(result, HostPicture | StoredPicture):
            decoded = DecodedBatch([image], {image.index: result})
        else:
            decoded = DecodedBatch([image], {}, statuses=[result])
        if buffer is not None:  # a renderer has read its picture by the time that it returns
            decoded.on_close = lambda _: self._free_buffers.append(buffer)
        return decoded

    def _take_buffer(self) -> memoryview:
        try:
            return self._free_buffers.pop()
        except IndexError:
            return np.empty(self._buffer_bytes, np.uint8).data

    def _decode(self, image: EncodedImage, need: int, into: memoryview | None) -> Result:
        """Wait for `need` bytes of host memory and a worker. A picture that fits uses `into`."""
        if image.header.format == "JPEG" and self._budget.is_large(need):
            # The header shows neither a trailer nor bad scans, and neither should cost this much.
            try:
                length = needed_bytes(image.data)
            except ImageError as error:
                return ImageError(error.code, error.message)  # a traceback would keep the file
            header = replace(image.header, length=length)
            image = replace(image, data=image.data[:length], header=header)
            need = need_of(image, self._settings)
        if need > self._budget.limit:
            message = f"it needs {need >> 20:,} MB to decode, and {self._budget.limit_in_words}"
            return Declined("out_of_memory", message)
        result, is_last = None, False
        try:
            if not image.resize_to:
                into = new_pixels(image.header.width, image.header.height).reshape(-1).data
            while result is None:
                need = self._budget.limit if self._understated.find(image.data) else need
                # The memory comes first, so that an image that waits for it keeps no worker.
                with self._budget.reserve(need), self._workers.borrowed() as running_worker:
                    result = self._attempt(running_worker, image, need, into, is_last)
                is_last = True
        except SetupError as error:
            return Declined("decoder_crashed", str(error))
        except MemoryError:
            return Declined("out_of_memory", "no host memory for the picture")
        return result

    def _attempt(
        self,
        running_worker: Callable[[], Worker],
        image: EncodedImage,
        need: int,
        into: memoryview | None,
        is_last: bool,
    ) -> Result | None:
        """Decode within `need` bytes. Returns None if the image should try the whole budget."""
        if known := self._quarantine.find(image.data):
            return Declined(*known)
        worker, seconds = running_worker(), self._settings.decode_timeout_s
        arguments = *pack_image(image), self._has_gpu and image.is_for_gpu
        try:
            result = worker.call("decode", *arguments, seconds=seconds, most_bytes=need, into=into)
            return result if isinstance(result, ImageError) else unpack_picture(result)
        except WorkerFailure as failure:
            code, message = failure.code, str(failure)
        if is_last or code == "timeout":
            self._quarantine.add(image.data, code, message, is_sure=is_last)
            return Declined(code, message)
        if code == "out_of_memory":  # the header understated the need
            self._understated.add(image.data, code, message, is_sure=True)
            return None
        # Something else may have killed the worker.
        return self._attempt(running_worker, image, need, into, is_last=True)

    def workers_alive(self) -> int:
        return self._workers.alive

    def close(self) -> None:
        self._workers.close()
        self._free_buffers.clear()

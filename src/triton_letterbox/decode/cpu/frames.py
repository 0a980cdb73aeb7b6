"""The decoder for the frames that no GPU renders. It resizes them in this process."""

import contextlib
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core import frames, resizing
from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.frames import DecodedFrame, DeviceFrame
from triton_letterbox.core.geometry import Placement
from triton_letterbox.core.pictures import HostPicture, new_pixels
from triton_letterbox.decode.cpu.decoder import max_in_flight
from triton_letterbox.decode.cpu.needs import resizing_bytes
from triton_letterbox.decode.images import Declined, EncodedImage
from triton_letterbox.decode.interface import Decoder, Resources, SubBatch
from triton_letterbox.decode.lease import DecodedBatch
from triton_letterbox.gpu.driver import Context
from triton_letterbox.gpu.workspace import Workspace


def _has_packed_rows(frame: DecodedFrame) -> bool:
    """Return whether OpenCV can read a frame where it is, as RGB or as BGR."""
    row, pixel, channel = frame.strides
    return row >= 3 * frame.shape[1] and pixel == 3 and abs(channel) == 1


class CpuFrames(Decoder):
    """Each sub-batch is one frame, which a thread resizes without the GIL.

    No codec reads a frame, so there is nothing for a worker process to contain.
    """

    name = "cpu_frame"
    uses_gpu, is_blocking = False, True
    max_images = 1

    def __init__(self, resources: Resources, is_first: bool) -> None:
        super().__init__(resources, is_first)
        self._settings, self._budget = resources.settings, resources.host_budget
        self.threads = resources.threads
        self.max_in_flight = max_in_flight(self._settings, self.threads)

    def supports(self, image: EncodedImage) -> bool:
        return image.header.is_frame

    def plan(self, images: Sequence[EncodedImage]) -> SubBatch:
        image, frame = images[0], images[0].pixels()
        need = frames.span_of(frame)[1] if isinstance(frame, DeviceFrame) else 0
        if image.resize_to:
            need += resizing_bytes(image.header, image.resize_to, self._settings)
            if not _has_packed_rows(frame):
                need += 3 * image.header.width * image.header.height
        return SubBatch(images[:1], layout=need, may_wait_long=self._budget.is_large(need))

    def decode(self, sub_batch: SubBatch, workspace: Workspace | None) -> DecodedBatch:
        (image,) = sub_batch.images
        result = self._decode(image, sub_batch.layout)
        if isinstance(result, HostPicture):
            return DecodedBatch([image], {image.index: result})
        return DecodedBatch([image], {}, statuses=[result])

    def _decode(self, image: EncodedImage, need: int) -> HostPicture | Declined | ImageError:
        if need > self._budget.limit:
            message = f"it needs {need >> 20:,} MB to resize, and {self._budget.limit_in_words}"
            return Declined("out_of_memory", message)
        try:
            with self._budget.reserve(need):
                pixels = _on_the_host(image.pixels())
                if not image.resize_to:
                    copy = new_pixels(image.header.width, image.header.height)
                    frames.pack_into(copy, pixels)
                    return HostPicture(copy)
                return HostPicture(self._resized(pixels, image.resize_to), is_resized=True)
        except ImageError as error:
            return ImageError(error.code, error.message)  # a traceback would keep the frame
        except (MemoryError, cv2.error) as error:
            if isinstance(error, cv2.error) and error.code != cv2.Error.StsNoMem:
                raise
            return Declined("out_of_memory", "no host memory to resize the frame")

    def _resized(self, pixels: NDArray[np.uint8], placement: Placement) -> NDArray[Any]:
        if not _has_packed_rows(pixels):
            pixels = frames.packed(pixels)
        if pixels.strides[2] > 0:
            return np.ascontiguousarray(resizing.resize(pixels, 1, placement, self._settings))
        # This is an RGB view of BGR memory. Filters treat the channels alike, so it is enough to
        # reorder those of the result.
        resized = resizing.resize(pixels[..., ::-1], 1, placement, self._settings)
        return cv2.cvtColor(resized, cv2.COLOR_BGR2RGB)


def _on_the_host(frame: DecodedFrame) -> NDArray[np.uint8]:
    """Return a frame's pixels, from a copy if they are on a GPU. Raises ImageError."""
    if not isinstance(frame, DeviceFrame):
        return frame
    with contextlib.ExitStack() as selected:
        try:
            selected.enter_context(Context(frame.device))
        except RuntimeError as error:
            raise frames.unreadable(error) from None
        return frame.to_host()

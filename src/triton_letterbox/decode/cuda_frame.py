"""The decoder for the frames that a GPU renders. It only brings their pixels within reach."""

import threading
from collections.abc import Sequence

import numpy as np

from triton_letterbox.core import frames
from triton_letterbox.core.frames import DecodedFrame, DeviceFrame
from triton_letterbox.core.pictures import DevicePicture
from triton_letterbox.core.settings import Settings
from triton_letterbox.decode.images import EncodedImage
from triton_letterbox.decode.interface import (
    Decoder,
    Forecast,
    Resources,
    SubBatch,
    forecast_workspaces,
)
from triton_letterbox.decode.lease import DecodedBatch
from triton_letterbox.gpu.pictures import MAX_STRIDE, strided_picture
from triton_letterbox.gpu.upload import Uploader
from triton_letterbox.gpu.workspace import TABLE_BYTES, Workspace, aligned
from triton_letterbox.runtime.gpu_budget import rounded

# The most for a sub-batch of several frames, so that one is staged while another is on the bus.
MAX_UPLOAD_BYTES = 64 << 20


class CudaFrames(Decoder):
    """Lends a frame that is on this GPU where it is, and copies any other into the workspace.

    The kernels follow a frame's strides, so a copy is of its span, in whatever order that has.
    """

    name = "cuda_frame"

    def __init__(self, resources: Resources, is_first: bool) -> None:
        super().__init__(resources, is_first)
        assert resources.gpu
        self.max_gpu_bytes = min(self.max_gpu_bytes, MAX_UPLOAD_BYTES)
        self._device, self._threads = resources.gpu.index, resources.threads
        self._uploader: Uploader | None = None  # its threads start with the first upload
        self._lock = threading.Lock()

    def supports(self, image: EncodedImage) -> bool:
        return image.header.is_frame and max(map(abs, image.pixels().strides)) <= MAX_STRIDE

    def gpu_bytes(self, image: EncodedImage) -> int:
        # A frame that stays where it is still needs a workspace's stream and table.
        return max(self._copied_bytes(image.pixels()), 1)

    def _copied_bytes(self, frame: DecodedFrame) -> int:
        if isinstance(frame, DeviceFrame):
            return 0 if frame.device == self._device else frames.span_of(frame)[1]
        return frame.size if frames.is_sparse(frame) else frames.span_of(frame)[1]

    def decode(self, sub_batch: SubBatch, workspace: Workspace | None) -> DecodedBatch:
        assert workspace
        # The spans of the host's frames come first, because they are uploaded end to end.
        given = sorted(((each.index, each.pixels()) for each in sub_batch.images), key=_turn)
        sizes = [self._copied_bytes(frame) for _, frame in given]
        (start,) = workspace.allocate([sum(sizes)])
        staged = sum(n for n, (_, f) in zip(sizes, given, strict=True) if isinstance(f, np.ndarray))
        if staged > workspace.staging.size:
            workspace.staging.reserve(rounded(staged))
        pictures: dict[int, DevicePicture] = {}
        spans, at = [], 0
        for (index, frame), size in zip(given, sizes, strict=True):
            if isinstance(frame, DeviceFrame):
                address = _lend(frame, workspace, start + at, size)
            elif frames.is_sparse(frame):
                gathered = np.asarray(workspace.staging.view[at : at + size]).reshape(frame.shape)
                frames.pack_into(gathered, frame)
                workspace.stream.copy(start + at, workspace.staging.address + at, size)
                frame, address = gathered, start + at
            else:
                spans.append(frames.span_bytes(frame).data)
                address = start + at + frames.span_of(frame)[0]
            height, width, _ = frame.shape
            pictures[index] = strided_picture(address, width, height, frame.strides)
            at += size
        if spans:
            self._started_uploader().send(spans, workspace, start)
        return DecodedBatch(sub_batch.images, pictures, workspace)

    def _started_uploader(self) -> Uploader:
        with self._lock:
            self._uploader = self._uploader or Uploader(self._threads)
            return self._uploader

    @classmethod
    def forecast(
        cls, settings: Settings, images: Sequence[EncodedImage] | None, batch: int, limit: int
    ) -> tuple[Forecast, Sequence[EncodedImage] | None]:
        if images is None:  # a frame stages all of its workspace
            return Forecast(limit, limit), None
        headers = (image.header for image in images if image.header.is_frame)
        sizes = (aligned(3 * header.width * header.height) for header in headers)
        needs = [(size, size) for size in sizes]
        return forecast_workspaces(needs, TABLE_BYTES, batch, limit, MAX_UPLOAD_BYTES), images

    def close(self) -> None:
        if self._uploader:
            self._uploader.close()


def _turn(entry: tuple[int, DecodedFrame]) -> int:
    """Order a sub-batch: the host's dense frames, its sparse ones, and then those on a GPU."""
    _, frame = entry
    return 2 if isinstance(frame, DeviceFrame) else int(frames.is_sparse(frame))


def _lend(frame: DeviceFrame, workspace: Workspace, to: int, size: int) -> int:
    """Make the workspace's stream wait for a frame, and return the address at which to read it.

    If `size` is not 0, the frame is on another GPU, and its span is copied to the address `to`.
    """
    if frame.ready is not None:
        workspace.stream.cupy_stream.wait_event(frame.ready)
    if not size:
        return frame.address
    offset, _ = frames.span_of(frame)
    workspace.stream.copy(to, frame.address - offset, size)
    return to + offset

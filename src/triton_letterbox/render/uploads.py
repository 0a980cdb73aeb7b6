"""Copying pictures from host memory to the GPU, for the kernels that render them."""

import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from triton_letterbox.core import geometry
from triton_letterbox.core.pictures import DevicePicture, Picture
from triton_letterbox.core.settings import Settings
from triton_letterbox.core.views import View
from triton_letterbox.gpu.cuda import Gpu
from triton_letterbox.gpu.pictures import packed_picture
from triton_letterbox.gpu.workspace import TABLE_BYTES, Workspace, aligned
from triton_letterbox.render import cpu
from triton_letterbox.render.descriptors import MAX_VIEWS
from triton_letterbox.runtime.gpu_budget import rounded

_UPLOAD_BYTES = 8 << 20  # for the host's pictures that one launch renders


def _slot_sizes(settings: Settings) -> list[int]:
    size = aligned(3 * settings.width * settings.height)
    return [size] * min(max(_UPLOAD_BYTES // size, 1), MAX_VIEWS)


def kept_bytes(settings: Settings) -> int:
    """Return the GPU memory that a renderer keeps, so that it works even on a full GPU."""
    return rounded(TABLE_BYTES + sum(_slot_sizes(settings)))


class Uploaded(NamedTuple):
    """Copies of pictures on the GPU, and the views of them that one launch renders."""

    pictures: dict[int, DevicePicture]
    views: list[View]
    is_resized: bool


class PictureUploads:
    """A few slots of GPU memory, each as large as the canvas. Call it with the GPU selected.

    Attributes:
        workspace: holds the slots, and has the stream on which to render them.
        capacity: the most views in a call of `send`.
        lock: to hold from `send` until the launches are queued. The stream's order then keeps each
            picture until it has been read.
    """

    def __init__(self, settings: Settings, gpu: Gpu) -> None:
        self._settings, self._runtime = settings, gpu.cupy.cuda.runtime
        self.workspace, self.lock = Workspace(gpu), threading.Lock()
        self.workspace.claim = kept_bytes(settings)
        self._slots = self.workspace.allocate(_slot_sizes(settings))
        self.capacity = len(self._slots)

    def send(self, pictures: Mapping[int, Picture], views: Sequence[View]) -> list[Uploaded]:
        """Queue a copy of what each view shows, and return what to launch for them."""
        resized = Uploaded({}, [], is_resized=True)
        for slot, view in enumerate(views):
            resized.pictures[slot], placement = self._upload(pictures, view, self._slots[slot])
            resized.views.append(View(slot, placement, view.row))
        return [resized]

    def _upload(
        self, pictures: Mapping[int, Picture], view: View, address: int
    ) -> tuple[DevicePicture, geometry.Placement]:
        """Copy a resized view to the GPU. Returns the copy and its place on the canvas."""
        if not (picture := pictures.get(view.image)):
            return packed_picture(0, 0, 0), geometry.NOWHERE
        left, top, pixels = cpu.resized(picture, view, self._settings)
        runtime, stream = self._runtime, self.workspace.stream.cupy_stream.ptr
        # The array is in pageable memory, so it has been read by the time that this returns.
        kind = runtime.memcpyHostToDevice
        runtime.memcpyAsync(address, pixels.ctypes.data, pixels.nbytes, kind, stream)
        height, width = pixels.shape[:2]
        return packed_picture(address, width, height), geometry.unscaled(width, height, left, top)

"""Copying pictures from host memory to the GPU, for the kernels that render them."""

import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core import geometry
from triton_letterbox.core.pictures import DevicePicture, Picture, StoredPicture
from triton_letterbox.core.resizing import pixel_bytes
from triton_letterbox.core.settings import Settings
from triton_letterbox.core.views import View
from triton_letterbox.gpu.cuda import Gpu
from triton_letterbox.gpu.pictures import packed_picture, planar_picture
from triton_letterbox.gpu.workspace import TABLE_BYTES, Workspace, aligned
from triton_letterbox.render import cpu
from triton_letterbox.render.descriptors import MAX_VIEWS
from triton_letterbox.runtime.gpu_budget import rounded

_UPLOAD_BYTES = 8 << 20  # for the host's pictures that one launch renders


def _slot_sizes(settings: Settings) -> list[int]:
    size = aligned(pixel_bytes(settings) * settings.width * settings.height)
    return [size] * min(max(_UPLOAD_BYTES // size, 1), MAX_VIEWS)


def kept_bytes(settings: Settings) -> int:
    """Return the GPU memory that a renderer keeps, so that it works even on a full GPU."""
    return rounded(TABLE_BYTES + sum(_slot_sizes(settings)))


class Uploaded(NamedTuple):
    """Copies of pictures on the GPU, and the views of them that one launch renders.

    If `is_resized`, the pictures have their final size, and only need to be placed.
    """

    pictures: dict[int, DevicePicture]
    views: list[View]
    is_resized: bool


def _described(picture: StoredPicture, address: int) -> DevicePicture:
    """Describe a copy of a stored picture's samples at a GPU address."""
    _, layout, width, height, orientation = picture
    if layout == "rgb":
        return packed_picture(address, width, height, orientation)
    is_webp = layout == "webp"
    return planar_picture(
        pixels=address,
        width=width,
        height=height,
        orientation=orientation,
        chroma_x=2 * is_webp,
        chroma_y=2 * is_webp,
        luma_pitch=width,
        luma_rows=height,
        chroma_pitch=(width + 1) // 2,
        chroma_rows=(height + 1) // 2,
        is_rgb=False,
        is_webp=is_webp,
    )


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
        sizes = _slot_sizes(settings)
        self._slots, self._slot_bytes = self.workspace.allocate(sizes), sizes[0]
        self.capacity = len(sizes)

    def send(self, pictures: Mapping[int, Picture], views: Sequence[View]) -> list[Uploaded]:
        """Queue a copy of what each view shows, and return what to launch for them."""
        resized, stored = Uploaded({}, [], is_resized=True), Uploaded({}, [], is_resized=False)
        for slot, view in enumerate(views):
            picture, address = pictures.get(view.image), self._slots[slot]
            if isinstance(picture, StoredPicture):
                self._copy(picture.samples, address)
                stored.pictures[view.image] = _described(picture, address)
                stored.views.append(view)
                continue
            width, height, placement = 0, 0, geometry.NOWHERE
            if picture:
                left, top, pixels = cpu.resized(picture, view, self._settings)
                self._copy(pixels, address)
                height, width = pixels.shape[:2]
                placement = geometry.unscaled(width, height, left, top)
            resized.pictures[slot] = packed_picture(address, width, height)
            resized.views.append(View(slot, placement, view.row))
        return [each for each in (resized, stored) if each.views]

    def _copy(self, array: NDArray[np.uint8], address: int) -> None:
        assert array.nbytes <= self._slot_bytes
        runtime, stream = self._runtime, self.workspace.stream.cupy_stream.ptr
        # The array is in pageable memory, so it has been read by the time that this returns.
        kind = runtime.memcpyHostToDevice
        runtime.memcpyAsync(address, array.ctypes.data, array.nbytes, kind, stream)

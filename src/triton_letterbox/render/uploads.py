"""Copying pictures from host memory to the GPU, for the kernels that render them."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core import geometry
from triton_letterbox.core.pictures import DevicePicture, Picture, StoredPicture
from triton_letterbox.core.resizing import pixel_bytes
from triton_letterbox.core.settings import Settings
from triton_letterbox.core.views import View, Warp
from triton_letterbox.gpu.driver import Stream
from triton_letterbox.gpu.pictures import packed_picture, planar_picture
from triton_letterbox.gpu.workspace import TABLE_BYTES, aligned
from triton_letterbox.render import cpu
from triton_letterbox.render.descriptors import MAX_VIEWS
from triton_letterbox.render.launcher import Launcher
from triton_letterbox.render.outputs import OutputBuffers
from triton_letterbox.runtime.gpu_budget import rounded

_UPLOAD_BYTES = 8 << 20  # for the host's pictures that one launch renders


def _slot_sizes(settings: Settings) -> list[int]:
    size = aligned(pixel_bytes(settings) * settings.width * settings.height)
    return [size] * min(max(_UPLOAD_BYTES // size, 1), MAX_VIEWS)


def kept_bytes(settings: Settings) -> int:
    """Return the GPU memory that a renderer keeps, so that it works even on a full GPU."""
    return rounded(TABLE_BYTES + sum(_slot_sizes(settings)))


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
    """A few slots of GPU memory, each as large as the canvas. It is for one thread at a time.

    Attributes:
        capacity: the most views in a call of `render`.
    """

    def __init__(self, launcher: Launcher, stream: Stream, address: int) -> None:
        """It uses the `kept_bytes` from `address` on, and queues all its work on `stream`."""
        self._launcher, self._stream, self._table = launcher, stream, address
        sizes = _slot_sizes(launcher.settings)
        self._slots = [*itertools.accumulate(sizes[:-1], initial=address + TABLE_BYTES)]
        self._slot_bytes, self.capacity = sizes[0], len(sizes)

    def render(
        self, pictures: Mapping[int, Picture], views: Sequence[View | Warp], outputs: OutputBuffers
    ) -> None:
        """Queue a copy of what each view shows, and the launches that render those.

        The stream's order keeps each picture in its slot until it has been read.
        """
        launcher = self._launcher
        copies: dict[int, DevicePicture] = {}  # by slot
        resized: list[View] = []  # these have their final size, and only need to be placed
        stored: list[View] = []
        for slot, view in enumerate(views):
            picture, address = pictures.get(view.image), self._slots[slot]
            if isinstance(picture, StoredPicture):
                assert isinstance(view, View)
                self._copy(picture.samples, address)
                copies[slot] = _described(picture, address)
                stored.append(View(slot, view.placement, view.row))
                continue
            width, height, placement = 0, 0, geometry.NOWHERE
            if shown := cpu.on_canvas(picture, view, launcher.settings):
                left, top, pixels = shown
                self._copy(pixels, address)
                height, width = pixels.shape[:2]
                placement = geometry.unscaled(width, height, left, top)
            copies[slot] = packed_picture(address, width, height)
            resized.append(View(slot, placement, view.row))
        for kernel, some in (launcher.copying, resized), (launcher.resizing, stored):
            if some:
                launcher.launch(kernel, copies, some, outputs, self._stream, self._table)

    def _copy(self, array: NDArray[np.uint8], address: int) -> None:
        assert array.nbytes <= self._slot_bytes
        self._stream.upload(address, array)

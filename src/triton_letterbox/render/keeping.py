"""Copying pictures out of their decoders' leases, into memory that is held for longer."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core.pictures import DevicePicture, HostPicture, Picture, new_pixels
from triton_letterbox.core.views import View
from triton_letterbox.gpu.cuda import Gpu
from triton_letterbox.gpu.driver import Kernel, Stream
from triton_letterbox.gpu.pictures import packed_picture
from triton_letterbox.gpu.workspace import Workspace, aligned
from triton_letterbox.render.descriptors import COPIES, MAX_VIEWS, RUN
from triton_letterbox.render.interface import Pictures
from triton_letterbox.render.outputs import OutputBuffers

_BAND_PIXELS = 1 << 22  # of a picture that is on its way from the GPU to the host
_PIXELS_PER_THREAD, _MAX_BLOCKS = 4, 4096


def held_bytes(width: int, height: int) -> int:
    """Return the memory that a held picture takes. unpack.cu writes four pixels at a time."""
    return aligned(3 * (width * height + _PIXELS_PER_THREAD - 1))


class GpuPlaces(NamedTuple):
    """Where on a GPU some pictures will be held.

    Attributes:
        kernel: the compiled unpack.cu.
        stream: for uploads, or None if no picture has a place.
        addresses: by the index of each image that has one. The others go to the host.
    """

    gpu: Gpu
    kernel: Kernel
    stream: Stream | None
    addresses: Mapping[int, int]


class PictureKeeper:
    """A `Renderer` that fills no outputs, and keeps each view's picture whole instead.

    A kept picture is upright, packed RGB, whichever decoder made it. That converts its colours only
    once, however many views follow, and leaves the decoder's far larger workspace to other batches.

    Attributes:
        pictures: by each image's index. That of an image which has failed may hold rubbish.
    """

    def __init__(self, places: GpuPlaces | None) -> None:
        """Without `places`, every picture comes from the host and stays there."""
        self._places = places
        self.pictures: dict[int, Picture] = {}

    def render(self, decoded: Pictures, views: Sequence[View], outputs: OutputBuffers) -> None:
        addresses = self._places.addresses if self._places else {}
        workspace, copies = decoded.workspace, []
        for view in views:
            if not (picture := decoded.pictures.get(index := view.image)):
                continue
            width, height = view.placement.source_width, view.placement.source_height
            if address := addresses.get(index):
                self.pictures[index] = packed_picture(address, width, height)
                if isinstance(picture, HostPicture):
                    self._upload(picture.pixels, address)
                else:
                    copies.append((cast("DevicePicture", picture), address, 0, width * height))
            elif workspace:
                pixels = new_pixels(width, height)
                self._download(cast("DevicePicture", picture), pixels, workspace)
                self.pictures[index] = HostPicture(pixels)
            else:
                self.pictures[index] = picture
        for start in range(0, len(copies), MAX_VIEWS):
            assert workspace
            self._unpack(copies[start : start + MAX_VIEWS], workspace)

    def _unpack(self, copies: list[tuple[DevicePicture, int, int, int]], on: Workspace) -> None:
        """Queue each copy: a picture, the target's address, its first pixel and how many."""
        assert self._places
        kernel, address = self._places.kernel, on.buffer.address
        table = b"".join(
            [
                picture + RUN.pack(target=target, first=first, count=count)
                for picture, target, first, count in copies
            ]
        )
        on.stream.copy(address, table, len(table))
        blocks = -(-max(each[3] for each in copies) // (_PIXELS_PER_THREAD * kernel.threads[0]))
        grid = min(blocks, _MAX_BLOCKS), len(copies), 1
        on.stream.launch(kernel, grid, COPIES.pack(table=address))

    def _upload(self, pixels: NDArray[np.uint8], address: int) -> None:
        assert self._places and self._places.stream
        self._places.stream.upload(address, pixels)

    def _download(self, picture: DevicePicture, pixels: NDArray[np.uint8], on: Workspace) -> None:
        """Copy a picture to the host in bands, so that it needs little more of the GPU."""
        assert self._places
        cupy, flat = self._places.gpu.cupy, pixels.reshape(-1, 3)
        band = cupy.empty(held_bytes(_BAND_PIXELS, 1), np.uint8)
        # CuPy's pool may hand out memory that work queued on the caller's stream has yet to read.
        cupy.cuda.get_current_stream().synchronize()
        try:
            for first in range(0, len(flat), _BAND_PIXELS):
                part = flat[first : first + _BAND_PIXELS]
                self._unpack([(picture, band.data.ptr, first, len(part))], on)
                on.stream.download(part, band.data.ptr)
        finally:
            on.stream.wait()

    def wait(self) -> None:
        if self._places and self._places.stream:
            self._places.stream.wait()

"""Rendering any number of views of held pictures, by settings of their own."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from triton_letterbox.core.pictures import HostPicture
from triton_letterbox.core.views import Warp
from triton_letterbox.gpu.driver import Stream
from triton_letterbox.gpu.pictures import NO_PICTURE
from triton_letterbox.render import uploads
from triton_letterbox.render.launcher import Launcher
from triton_letterbox.render.outputs import OutputBuffers

_MAX_VIEWS = 65535  # in one launch, which is CUDA's limit on the third dimension of a grid


def render(
    launcher: Launcher, pictures: Mapping[int, Any], views: Sequence[Any], outputs: OutputBuffers
) -> None:
    """Fill the rows of some `View`s or some `Warp`s, with the GPU selected, and wait for that.

    One launch serves all the pictures on the GPU. The CPU resizes those in host memory, which are
    uploaded a few at a time. A view of an image that is not in `pictures` is all padding.

    It works on CuPy's current stream, and takes its little memory from CuPy's pool. So it never
    waits for the budget, and a thread may call it while its batch is still being decoded.
    """
    cupy, on_gpu = launcher.gpu.cupy, views
    on_host = [view for view in views if type(pictures.get(view.image)) is HostPicture]
    if on_host:
        on_gpu = [view for view in views if type(pictures.get(view.image)) is not HostPicture]
    size = launcher.table_bytes(min(len(on_gpu), _MAX_VIEWS))
    scratch = cupy.empty(
        max(size, uploads.kept_bytes(launcher.settings) if on_host else 0), np.uint8
    )
    stream, address = Stream(cupy, cupy.cuda.get_current_stream()), scratch.data.ptr
    if on_gpu:
        kernel = launcher.warping if type(on_gpu[0]) is Warp else launcher.resizing
        described = dict.fromkeys({view.image for view in on_gpu}, NO_PICTURE) | {**pictures}
        for start in range(0, len(on_gpu), _MAX_VIEWS):
            some = on_gpu[start : start + _MAX_VIEWS]
            launcher.launch(kernel, described, some, outputs, stream, address)
    if on_host:
        slots = uploads.PictureUploads(launcher, stream, address)
        for start in range(0, len(on_host), slots.capacity):
            slots.render(pictures, on_host[start : start + slots.capacity], outputs)
    stream.wait()

"""Rendering the pictures of a decoder's lease, with a table of views for each launch."""

import threading
from collections.abc import Mapping, Sequence
from typing import cast

from triton_letterbox.core.pictures import DevicePicture
from triton_letterbox.core.settings import Settings
from triton_letterbox.core.views import View
from triton_letterbox.gpu.cuda import Gpu
from triton_letterbox.gpu.workspace import TABLE_BYTES, Workspace
from triton_letterbox.render.descriptors import MAX_VIEWS
from triton_letterbox.render.interface import Pictures
from triton_letterbox.render.launcher import Launcher
from triton_letterbox.render.outputs import OutputBuffers
from triton_letterbox.render.uploads import PictureUploads, kept_bytes


class GpuRenderer:
    """Renders the pictures of any decoder into CuPy arrays. Call it with the GPU selected."""

    def __init__(self, settings: Settings, gpu: Gpu) -> None:
        self.launcher = Launcher(settings, gpu)
        assert self.launcher.table_bytes(MAX_VIEWS) <= TABLE_BYTES
        self._workspace = workspace = Workspace(gpu)  # for the pictures in host memory
        address = workspace.buffer.reserve(kept_bytes(settings))
        self._uploads = PictureUploads(self.launcher, workspace.stream, address)
        self._uploading = threading.Lock()

    def render(self, decoded: Pictures, views: Sequence[View], outputs: OutputBuffers) -> None:
        if not (workspace := decoded.workspace):
            uploads = self._uploads
            for start in range(0, len(views), uploads.capacity):
                with self._uploading:
                    some = views[start : start + uploads.capacity]
                    uploads.render(decoded.pictures, some, outputs)
            return
        pictures = cast("Mapping[int, DevicePicture]", decoded.pictures)
        launcher, stream, table = self.launcher, workspace.stream, workspace.buffer.address
        for start in range(0, len(views), MAX_VIEWS):
            some = views[start : start + MAX_VIEWS]
            launcher.launch(launcher.resizing, pictures, some, outputs, stream, table)

    def wait(self) -> None:
        self._workspace.stream.wait()

    def close(self) -> None:
        self._workspace.release()

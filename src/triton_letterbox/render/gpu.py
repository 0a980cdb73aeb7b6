"""Rendering a table of views with each launch of a kernel."""

from collections.abc import Collection, Mapping, Sequence
from typing import cast

from triton_letterbox.core import colours, geometry
from triton_letterbox.core.pictures import DevicePicture, Picture
from triton_letterbox.core.settings import Settings
from triton_letterbox.core.views import View
from triton_letterbox.gpu.cuda import Gpu
from triton_letterbox.gpu.driver import is_idle
from triton_letterbox.gpu.workspace import TABLE_BYTES, Workspace
from triton_letterbox.render import descriptors, kernels
from triton_letterbox.render.descriptors import MAX_VIEWS, OUTPUTS
from triton_letterbox.render.interface import Pictures
from triton_letterbox.render.outputs import OutputBuffers, new_arrays
from triton_letterbox.render.uploads import PictureUploads


class GpuRenderer:
    """Renders the pictures of any decoder into CuPy arrays. Call it with the GPU selected."""

    def __init__(self, settings: Settings, gpu: Gpu) -> None:
        self._gpu, self._settings = gpu, settings
        self._levels = colours.levels(settings).tobytes()
        self._fill = int.from_bytes(bytes(settings.fill), "little")
        self._copying = self._resizing = kernels.build(gpu, settings, only_places=True)
        if settings.filter != "linear":
            self._resizing = kernels.build(gpu, settings)
        self._uploads = PictureUploads(settings, gpu)

    def allocate(self, count: int, kinds: Collection[str], size: geometry.Size) -> OutputBuffers:
        """Return new outputs of these kinds, with `count` rows on a canvas of `size`."""
        cupy = self._gpu.cupy
        arrays = new_arrays(cupy.empty, self._settings, count, kinds, size)
        # CuPy's pool may hand out memory that work queued on the caller's stream has yet to read.
        callers = cupy.cuda.get_current_stream()
        writable = (
            None if is_idle(callers) else callers.record(cupy.cuda.Event(disable_timing=True))
        )
        return OutputBuffers(*arrays, True, writable, layout=self._settings.layout)

    def render(self, decoded: Pictures, views: Sequence[View], outputs: OutputBuffers) -> None:
        if not (workspace := decoded.workspace):
            self._render_from_host(decoded.pictures, views, outputs)
            return
        pictures = cast("Mapping[int, DevicePicture]", decoded.pictures)
        for start in range(0, len(views), MAX_VIEWS):
            some = views[start : start + MAX_VIEWS]
            self._launch(self._resizing, pictures, some, outputs, workspace)

    def _render_from_host(
        self, pictures: Mapping[int, Picture], views: Sequence[View], outputs: OutputBuffers
    ) -> None:
        uploads = self._uploads
        for start in range(0, len(views), uploads.capacity):
            with uploads.lock:
                for uploaded in uploads.send(pictures, views[start : start + uploads.capacity]):
                    kernel = self._copying if uploaded.is_resized else self._resizing
                    self._launch(
                        kernel, uploaded.pictures, uploaded.views, outputs, uploads.workspace
                    )

    def _launch(
        self,
        kernel: kernels.RenderKernel,
        pictures: Mapping[int, DevicePicture],
        views: Sequence[View],
        outputs: OutputBuffers,
        workspace: Workspace,
    ) -> None:
        """Copy the normalisation table, descriptors and frames to a workspace, and launch."""
        images, preview, bgr, _, writable, frames, _ = outputs
        address = workspace.buffer.address
        contents = b"".join([self._levels, *descriptors.table(pictures, views)])
        frames_address = address + len(contents)
        if frames:
            contents += b"".join([descriptors.frame(frames[view.row]) for view in views])
        assert len(contents) <= TABLE_BYTES
        workspace.stream.copy(address, contents, len(contents))
        if writable is not None:
            workspace.stream.cupy_stream.wait_event(writable)
        parameter = OUTPUTS.pack(
            descriptors=address + len(self._levels),
            frames=frames_address,
            levels=address,
            images=0 if images is None else images.data.ptr,
            preview=0 if preview is None else preview.data.ptr,
            bgr=0 if bgr is None else bgr.data.ptr,
            width=self._settings.width,
            height=self._settings.height,
            fill=self._fill,
        )
        workspace.stream.launch(kernel.kernel, (*kernel.grid, len(views)), parameter)

    def wait(self) -> None:
        self._uploads.workspace.stream.wait()

    def close(self) -> None:
        self._uploads.workspace.release()

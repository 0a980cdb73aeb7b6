"""Rendering a table of views with each launch of a kernel."""

import threading
from collections.abc import Collection, Mapping, Sequence
from typing import cast

from triton_letterbox.core import colours, geometry
from triton_letterbox.core.pictures import DevicePicture, Picture
from triton_letterbox.core.settings import Settings
from triton_letterbox.core.views import View
from triton_letterbox.gpu.cuda import Gpu
from triton_letterbox.gpu.driver import is_idle
from triton_letterbox.gpu.pictures import packed_picture
from triton_letterbox.gpu.workspace import TABLE_BYTES, Workspace, aligned
from triton_letterbox.render import cpu, descriptors, kernels
from triton_letterbox.render.descriptors import MAX_VIEWS, OUTPUTS
from triton_letterbox.render.interface import Pictures
from triton_letterbox.render.outputs import OutputBuffers, new_arrays
from triton_letterbox.runtime.gpu_budget import rounded

_UPLOAD_BYTES = 8 << 20  # for the host's pictures that one launch renders


def _upload_sizes(settings: Settings) -> list[int]:
    size = aligned(3 * settings.width * settings.height)
    return [size] * min(max(_UPLOAD_BYTES // size, 1), MAX_VIEWS)


def kept_bytes(settings: Settings) -> int:
    """Return the GPU memory that a renderer keeps, so that it works even on a full GPU."""
    return rounded(TABLE_BYTES + sum(_upload_sizes(settings)))


class GpuRenderer:
    """Renders the pictures of any decoder into CuPy arrays. Call it with the GPU selected."""

    def __init__(self, settings: Settings, gpu: Gpu) -> None:
        self._gpu, self._settings = gpu, settings
        self._levels = colours.levels(settings).tobytes()
        self._fill = int.from_bytes(bytes(settings.fill), "little")
        # Pictures from the host are uploaded already resized, so the linear kernel just copies.
        self._copying = self._resizing = kernels.build(gpu, "linear", settings)
        if settings.filter != "linear":
            self._resizing = kernels.build(gpu, settings.filter, settings)
        self._uploads, self._upload_lock = Workspace(gpu), threading.Lock()
        self._uploads.claim = kept_bytes(settings)
        self._upload_addresses = self._uploads.allocate(_upload_sizes(settings))

    def allocate(self, count: int, kinds: Collection[str], size: geometry.Size) -> OutputBuffers:
        """Return new outputs of these kinds, with `count` rows on a canvas of `size`."""
        cupy = self._gpu.cupy
        arrays = new_arrays(cupy.empty, self._settings, count, kinds, size)
        # CuPy's pool may hand out memory that work queued on the caller's stream has yet to read.
        callers = cupy.cuda.get_current_stream()
        writable = (
            None if is_idle(callers) else callers.record(cupy.cuda.Event(disable_timing=True))
        )
        return OutputBuffers(*arrays, True, writable)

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
        addresses = self._upload_addresses
        for start in range(0, len(views), len(addresses)):
            some = views[start : start + len(addresses)]
            with self._upload_lock:  # the stream's order then keeps each upload until it is read
                uploaded, copies = {}, []
                for index, view in enumerate(some):
                    uploaded[index], placement = self._upload(pictures, view, addresses[index])
                    copies.append(View(index, placement, view.row))
                self._launch(self._copying, uploaded, copies, outputs, self._uploads)

    def _upload(
        self, pictures: Mapping[int, Picture], view: View, address: int
    ) -> tuple[DevicePicture, geometry.Placement]:
        """Copy a resized view to the GPU. Returns the copy and its place on the canvas."""
        if not (picture := pictures.get(view.image)):
            return packed_picture(0, 0, 0), geometry.NOWHERE
        left, top, pixels = cpu.resized(picture, view, self._settings)
        runtime, stream = self._gpu.cupy.cuda.runtime, self._uploads.stream.cupy_stream.ptr
        # The array is in pageable memory, so it has been read by the time that this returns.
        kind = runtime.memcpyHostToDevice
        runtime.memcpyAsync(address, pixels.ctypes.data, pixels.nbytes, kind, stream)
        height, width = pixels.shape[:2]
        return packed_picture(address, width, height), geometry.unscaled(width, height, left, top)

    def _launch(
        self,
        kernel: kernels.RenderKernel,
        pictures: Mapping[int, DevicePicture],
        views: Sequence[View],
        outputs: OutputBuffers,
        workspace: Workspace,
    ) -> None:
        """Copy the normalisation table, descriptors and frames to a workspace, and launch."""
        images, preview, bgr, _, writable, frames = outputs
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
        self._uploads.stream.wait()

    def close(self) -> None:
        self._uploads.release()

"""Launching the kernels that render by one set of settings."""

import functools
from collections.abc import Collection, Mapping, Sequence

from triton_letterbox.core import colours, geometry
from triton_letterbox.core.pictures import DevicePicture
from triton_letterbox.core.settings import Settings
from triton_letterbox.core.views import View, Warp
from triton_letterbox.gpu.cuda import Gpu
from triton_letterbox.gpu.driver import Stream, is_idle
from triton_letterbox.render import descriptors, kernels
from triton_letterbox.render.descriptors import OUTPUTS
from triton_letterbox.render.outputs import OutputBuffers, new_arrays


class Launcher:
    """The kernels for some settings, and their launches. Call it with the GPU selected.

    Attributes:
        resizing: the kernel for `View`s.
        copying: the same for pictures that the host has resized already.
    """

    def __init__(self, settings: Settings, gpu: Gpu) -> None:
        """Raises SetupError if the kernels do not compile."""
        self.gpu, self.settings = gpu, settings
        self._levels = colours.levels(settings).tobytes()
        self._fill = int.from_bytes(bytes(settings.fill), "little")
        self.copying = self.resizing = kernels.build(gpu, settings, only_places=True)
        if settings.filter != "linear":
            self.resizing = kernels.build(gpu, settings)

    @functools.cached_property
    def warping(self) -> kernels.RenderKernel:
        """The kernel for `Warp`s."""
        return kernels.build_warp(self.gpu, self.settings)

    def allocate(self, count: int, kinds: Collection[str], size: geometry.Size) -> OutputBuffers:
        """Return new outputs of these kinds, with `count` rows on a canvas of `size`."""
        cupy = self.gpu.cupy
        arrays = new_arrays(cupy.empty, self.settings, count, kinds, size)
        # CuPy's pool may hand out memory that work queued on the caller's stream has yet to read.
        callers = cupy.cuda.get_current_stream()
        writable = (
            None if is_idle(callers) else callers.record(cupy.cuda.Event(disable_timing=True))
        )
        return OutputBuffers(*arrays, True, writable, layout=self.settings.layout)

    def table_bytes(self, count: int) -> int:
        """Return the GPU memory that `launch` needs for the table of `count` views."""
        return len(self._levels) + count * descriptors.MAX_ENTRY_BYTES

    def launch(
        self,
        kernel: kernels.RenderKernel,
        pictures: Mapping[int, DevicePicture],
        views: Sequence[View] | Sequence[Warp],
        outputs: OutputBuffers,
        stream: Stream,
        address: int,
    ) -> None:
        """Copy the normalisation table, descriptors and frames to a GPU address, and launch."""
        images, preview, bgr, _, writable, frames, _ = outputs
        contents = b"".join([self._levels, *kernel.table(pictures, views)])
        frames_address = address + len(contents)
        if frames:
            contents += b"".join([descriptors.frame(frames[view.row]) for view in views])
        stream.copy(address, contents, len(contents))
        if writable is not None:
            stream.cupy_stream.wait_event(writable)
        parameter = OUTPUTS.pack(
            descriptors=address + len(self._levels),
            frames=frames_address,
            levels=address,
            images=0 if images is None else images.data.ptr,
            preview=0 if preview is None else preview.data.ptr,
            bgr=0 if bgr is None else bgr.data.ptr,
            width=self.settings.width,
            height=self.settings.height,
            fill=self._fill,
        )
        stream.launch(kernel.kernel, (*kernel.grid, len(views)), parameter)

"""Compiling the PNG kernels, and the order and the grids in which they run."""

from collections.abc import Sequence

from triton_letterbox.decode.cuda_png import layout, statuses
from triton_letterbox.decode.cuda_png.layout import Layout
from triton_letterbox.gpu.cuda import Gpu, kernel_source
from triton_letterbox.gpu.driver import Stream

_FILES = "batch gather headers walk synchronise sections tokens copies filters colours"
_CONSTANTS = (
    "THREADS STRETCHES STRETCH_BITS GATHER_BYTES SEARCH_BYTES SPARE_BYTES TILE_BYTES RUN_BYTES"
)
_THREADS = {  # in a block of each kernel, in the order in which they run
    "gather_chunks": layout.THREADS,
    "find_headers": layout.THREADS,
    "measure_sections": layout.STRETCHES,
    "link_sections": layout.THREADS,
    "clear_area": layout.THREADS,
    "write_tokens": layout.STRETCHES,
    "copy_within_tiles": layout.THREADS,
    "copy_across_tiles": layout.TILE_BYTES // 8,
    "split_planes": layout.THREADS,
    "unfilter": layout.THREADS,
    "convert_colours": layout.THREADS,
}
_WINDOW_BYTES = layout.STRETCHES * layout.STRETCH_BITS // 8
_FEWEST_READERS = 64  # blocks of threads for an image's sections, which may be many and short
_SHARE_BYTES = 32768  # of an image's area, for each block of threads that loops over it


def source() -> str:
    """Return the CUDA source of all the kernels, with the constants that Python shares."""
    constants = {name: getattr(layout, name) for name in _CONSTANTS.split()} | statuses.FLAGS
    files = [f"decode/cuda_png/{name}.cu" for name in _FILES.split()]
    return kernel_source(constants, files, layout.STRUCT_BYTES)


class Kernels:
    """The compiled kernels on one GPU."""

    def __init__(self, gpu: Gpu) -> None:
        compiled = gpu.compile(source(), {name: (count,) for name, count in _THREADS.items()})
        self._kernels = dict(zip(_THREADS, compiled, strict=True))

    def launch(self, batch: bytes, layouts: Sequence[Layout], stream: Stream) -> None:
        """Queue the kernels, each once for a whole sub-batch. `batch` is their `Batch` struct."""
        stream_bytes = max(each.stream_bytes for each in layouts) + layout.SPARE_BYTES
        readers = max(3 * stream_bytes // (2 * _WINDOW_BYTES), _FEWEST_READERS)
        shares = max(each.area_bytes for each in layouts) // _SHARE_BYTES + 1
        widths = {
            "gather_chunks": stream_bytes // layout.GATHER_BYTES + 1,
            "find_headers": stream_bytes // layout.SEARCH_BYTES + 1,
            "measure_sections": readers,
            "link_sections": 1,
            "clear_area": shares,
            "write_tokens": readers,
            "copy_within_tiles": max(each.raw_bytes for each in layouts) // layout.TILE_BYTES + 1,
            "copy_across_tiles": 1,
            "split_planes": shares,
            "unfilter": max(each.plane_count for each in layouts),
            "convert_colours": shares * any(each.converts for each in layouts),
        }
        for name, kernel in self._kernels.items():
            if widths[name]:
                stream.launch(kernel, (widths[name], len(layouts), 1), batch)

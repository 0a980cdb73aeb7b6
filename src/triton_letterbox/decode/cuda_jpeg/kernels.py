"""Compiling the JPEG kernels, and the order in which they run."""

import functools

import numpy as np
import simplejpeg

from triton_letterbox.decode.cuda_jpeg import layout, statuses
from triton_letterbox.decode.cuda_jpeg.layout import Layout
from triton_letterbox.formats.signatures import FILE_TAGS
from triton_letterbox.gpu.cuda import Gpu, kernel_source
from triton_letterbox.gpu.driver import Stream

_FILES = "batch tables unstuff walk synchronise recover unended index transform blocks"
_THREADS = {  # in a block of each kernel
    "count_bytes": layout.SLICES,
    "unstuff": layout.SLICES,
    "settle_spans": layout.STRETCHES,
    "try_entries": layout.TRIALS,
    "follow_trials": layout.TRIALS,
    "join_spans": layout.STRETCHES,
    "index_blocks": layout.STRETCHES,
    "carry_dc": layout.STRETCHES,
    "decode_blocks": layout.TILE_BLOCKS,
}
_FINISH = ("join_spans", "index_blocks", "carry_dc", "decode_blocks")
DECODE = ("count_bytes", "unstuff", "settle_spans", *_FINISH)
RECOVER = ("try_entries", "follow_trials", *_FINISH)  # for the images that DECODE left unsettled


@functools.cache
def standard_tables() -> bytes:
    """Return the Huffman tables of T.81's annex K, as libjpeg-turbo writes them."""
    file = simplejpeg.encode_jpeg(np.zeros((8, 8, 3), np.uint8))
    at, tables = 2, b""
    while file[at + 1] != 0xDA:
        end = at + 2 + int.from_bytes(file[at + 2 : at + 4], "big")
        if file[at + 1] == 0xC4:
            tables += file[at + 4 : end]
        at = end
    return tables


def source() -> str:
    """Return the CUDA source of all the kernels, with the constants that Python shares."""
    names = ("SPAN_BYTES", "SPARE_BYTES", "SLICES", "STRETCHES", "TRIALS", "TILE_BLOCKS")
    constants = {name: getattr(layout, name) for name in names} | statuses.FLAGS
    constants["STANDARD_BYTES"] = len(standard_tables())
    tags = ", ".join(f"0x{tag.hex()}u" for tag in FILE_TAGS)
    files = (f"decode/cuda_jpeg/{name}.cu" for name in _FILES.split())
    return f"#define FILE_TAGS {{{tags}}}\n{kernel_source(constants, files, layout.STRUCT_BYTES)}"


class Kernels:
    """The compiled kernels on one GPU."""

    def __init__(self, gpu: Gpu) -> None:
        compiled = gpu.compile(source(), {name: (count,) for name, count in _THREADS.items()})
        self._kernels = dict(zip(_THREADS, compiled, strict=True))

    def launch(self, names: tuple[str, ...], batch: bytes, plan: Layout, stream: Stream) -> None:
        """Queue these kernels, each once for a whole sub-batch. `batch` is their `Batch` struct."""
        spans, images = plan.max_spans, len(plan.block_counts)
        widths = {"count_bytes": spans + 3, "follow_trials": 1, "decode_blocks": plan.max_tiles}
        for name in names:
            stream.launch(self._kernels[name], (widths.get(name, spans), images, 1), batch)

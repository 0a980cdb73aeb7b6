"""Compiling the kernels that render."""

from typing import NamedTuple

from triton_letterbox.core.settings import DTYPES, Settings
from triton_letterbox.gpu.cuda import Gpu, read_sources
from triton_letterbox.gpu.driver import Kernel
from triton_letterbox.gpu.structs import size_check
from triton_letterbox.render import descriptors

_ELEMENTS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned int"}


class _Shape(NamedTuple):
    name: str
    threads: tuple[int, ...]  # of a block
    tile: tuple[int, int]  # the canvas pixels of a block, across and down


_LINEAR = _Shape("letterbox", (64, 4), (64, 4))
_ANTIALIAS = _Shape("antialias", (256,), (32, 16))


class RenderKernel(NamedTuple):
    """A compiled kernel, and the thread blocks across and down that cover the whole canvas."""

    kernel: Kernel
    grid: tuple[int, int]


def source(filter: str, settings: Settings) -> str:
    """Return the CUDA source of a filter's kernel, for the tensor that `settings` describes."""
    common = (
        f"typedef {_ELEMENTS[DTYPES[settings.dtype].itemsize]} ELEMENT;\n"
        f"constexpr bool IS_BGR = {int(settings.channel_order == 'bgr')};\n"
        f"constexpr bool HAS_FRAMES = {int(settings.stride is not None)};\n"
    ) + read_sources("render/source.cu", "render/canvas.cu")
    common += "".join(size_check(*each) for each in descriptors.STRUCT_BYTES.items())
    if filter == "linear":
        return common + read_sources("render/letterbox.cu")
    (threads,), (across, down) = _ANTIALIAS.threads, _ANTIALIAS.tile
    constants = (
        f"constexpr int THREADS = {threads}, TILE_X = {across}, TILE_Y = {down};\n"
        f"constexpr bool REPEATS_EDGES = {int(filter == 'triangle')};\n"
    )
    return common + constants + read_sources("gpu/threads.cu", "render/antialias.cu")


def build(gpu: Gpu, filter: str, settings: Settings) -> RenderKernel:
    """Compile a filter's kernel. Raises SetupError."""
    name, threads, (across, down) = _LINEAR if filter == "linear" else _ANTIALIAS
    (kernel,) = gpu.compile(source(filter, settings), {name: threads})
    return RenderKernel(kernel, (-(-settings.width // across), -(-settings.height // down)))

"""Compiling the kernels that render."""

from collections.abc import Callable
from typing import Any, NamedTuple

from triton_letterbox.core import colours
from triton_letterbox.core.resizing import SUPPORTS
from triton_letterbox.core.settings import DTYPES, Settings
from triton_letterbox.gpu.cuda import Gpu, read_sources
from triton_letterbox.gpu.driver import Kernel
from triton_letterbox.gpu.structs import size_check
from triton_letterbox.render import descriptors

_ELEMENTS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned int"}


class _Shape(NamedTuple):
    name: str  # of the kernel, and of its file
    threads: tuple[int, ...]  # of a block
    tile: tuple[int, int]  # the canvas pixels of a block, across and down

    def blocks(self, settings: Settings) -> tuple[int, int]:
        """Return the blocks across and down that cover the canvas."""
        return -(-settings.width // self.tile[0]), -(-settings.height // self.tile[1])


_LINEAR = _Shape("letterbox", (64, 4), (64, 4))
_FLOAT_LINEAR = _LINEAR._replace(name="float_linear")
_WARP = _LINEAR._replace(name="warp")
_ANTIALIAS = _Shape("antialias", (256,), (32, 16))


class RenderKernel(NamedTuple):
    """A compiled kernel that fills a row of the outputs for each entry of a table.

    Attributes:
        grid: the thread blocks across and down that cover the whole canvas.
        table: takes the pictures and the views, and returns the pieces of that table.
    """

    kernel: Kernel
    grid: tuple[int, int]
    table: Callable[[Any, Any], list[bytes]] = descriptors.table


def _shape(settings: Settings, only_places: bool) -> _Shape:
    if settings.filter == "float_linear":
        return _FLOAT_LINEAR
    # At a scale of 1, the linear kernel just copies.
    return _LINEAR if only_places or settings.filter == "linear" else _ANTIALIAS


def _constants(kind: str, **values: object) -> str:
    return "".join(f"constexpr {kind} {name} = {value};\n" for name, value in values.items())


def _shared_source(settings: Settings) -> str:
    """Return the source for reading pictures, and for writing outputs by `settings`."""
    text = f"typedef {_ELEMENTS[DTYPES[settings.dtype].itemsize]} ELEMENT;\n" + _constants(
        "bool",
        IS_BGR=int(settings.channel_order == "bgr"),
        IS_NHWC=int(settings.layout == "nhwc"),
        HAS_FRAMES=int(settings.stride is not None),
    )
    text += read_sources("render/source.cu", "render/canvas.cu")
    return text + "".join(size_check(*each) for each in descriptors.STRUCT_BYTES.items())


def source(settings: Settings, only_places: bool = False) -> str:
    """Return the CUDA source of the kernel that renders by `settings`.

    With `only_places`, it is the kernel for pictures that the host has resized already.
    """
    text, shape = _shared_source(settings), _shape(settings, only_places)
    if shape is _FLOAT_LINEAR:
        divisor, mean, std = colours.normalisation(settings)
        text += _constants("bool", IS_RESIZED=int(only_places))
        text += _constants(
            "float",
            DIVISOR=divisor,
            **{f"MEAN_{channel}": value for channel, value in enumerate(mean.tolist())},
            **{f"STD_{channel}": value for channel, value in enumerate(std.tolist())},
        )
    elif shape is _ANTIALIAS:
        (threads,), (across, down) = shape.threads, shape.tile
        support = SUPPORTS[settings.filter]
        text += _constants("int", THREADS=threads, TILE_X=across, TILE_Y=down, SUPPORT=support)
        text += _constants(
            "bool",
            REPEATS_EDGES=int(settings.filter == "triangle"),
            MAY_GO_DOWN_FIRST=int(settings.pass_order == "by_size"),
        )
        text += read_sources("gpu/threads.cu")
    return text + read_sources(f"render/{shape.name}.cu")


def build(gpu: Gpu, settings: Settings, only_places: bool = False) -> RenderKernel:
    """Compile the kernel that `source` gives for the same arguments. Raises SetupError."""
    name, threads, (across, down) = shape = _shape(settings, only_places)
    (kernel,) = gpu.compile(source(settings, only_places), {name: threads})
    columns, rows = shape.blocks(settings)
    if shape is _ANTIALIAS and settings.pass_order == "by_size":
        # The blocks must also be enough for the transposed canvas.
        blocks = -(-settings.height // across) * -(-settings.width // down)
        rows = max(rows, -(-blocks // columns))
    return RenderKernel(kernel, (columns, rows))


def warp_source(settings: Settings) -> str:
    """Return the CUDA source of the kernel that warps, with the colours of `settings`."""
    return _shared_source(settings) + read_sources("render/warp.cu")


def build_warp(gpu: Gpu, settings: Settings) -> RenderKernel:
    """Compile the kernel that `warp_source` gives. Raises SetupError."""
    (kernel,) = gpu.compile(warp_source(settings), {_WARP.name: _WARP.threads})
    return RenderKernel(kernel, _WARP.blocks(settings), descriptors.warp_table)


def unpack_source() -> str:
    """Return the CUDA source of the kernel that copies pictures which are to be held."""
    return read_sources("render/source.cu", "render/unpack.cu")


def build_unpack(gpu: Gpu) -> Kernel:
    """Compile the kernel that `unpack_source` gives. Raises SetupError."""
    return gpu.compile(unpack_source(), {"unpack": (256,)})[0]

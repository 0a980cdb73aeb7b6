"""The declarations of nvimgcodec.h that we use, as of nvImageCodec 0.9."""

import ctypes
import functools
from ctypes import POINTER, c_char, c_char_p, c_float, c_int, c_size_t, c_uint8, c_uint32, c_void_p
from pathlib import Path
from typing import Any, ClassVar

from triton_letterbox.core.errors import SetupError
from triton_letterbox.gpu import libraries
from triton_letterbox.gpu.cuda import INSTALL_HINT

SERIES = "0.9."  # how the versions start that these declarations fit
_LIBRARY = "libnvimgcodec.so.0"
_CODECS = ("nvjpeg", "nvjpeg2k", "libnvcomp", "nvtiff")  # which its extensions load by name

# Each is the header's name without its prefix NVIMGCODEC_.
BACKEND_KIND_CPU_ONLY = 1
BACKEND_KIND_GPU_ONLY = 2
BACKEND_KIND_HYBRID_CPU_GPU = 3
BACKEND_KIND_HW_GPU_ONLY = 4
COLORSPEC_SRGB = 1
DEVICE_CPU_ONLY = -99999
IMAGE_BUFFER_KIND_STRIDED_DEVICE = 1
IMAGE_BUFFER_KIND_STRIDED_HOST = 2
LOAD_HINT_POLICY_FIXED = 2
PROCESSING_STATUS_SUCCESS = 1
SAMPLE_DATA_TYPE_UINT8 = 0x0802
SAMPLEFORMAT_P_UNCHANGED = 1
SAMPLEFORMAT_I_RGB = 8
SAMPLING_NONE = 0

# They take a context, the memory or where to put its address, a size and a stream.
Malloc = ctypes.CFUNCTYPE(c_int, c_void_p, POINTER(c_void_p), c_size_t, c_void_p)
Free = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, c_void_p)


class Struct(ctypes.Structure):
    """Every structure opens with its type and size, which the library checks."""

    TYPE: ClassVar[int]
    _fields_: ClassVar[Any] = (
        ("struct_type", c_int),
        ("struct_size", c_size_t),
        ("struct_next", c_void_p),
    )

    def __init__(self, **fields: Any) -> None:
        super().__init__(self.TYPE, ctypes.sizeof(self), **fields)


class Properties(Struct):
    TYPE = 1
    _fields_ = (("version", c_uint32), ("cudart_version", c_uint32))


class InstanceCreateInfo(Struct):
    TYPE = 2
    _fields_ = (
        ("load_builtin_modules", c_int),
        ("load_extension_modules", c_int),
        ("extension_modules_path", c_char_p),
        ("create_debug_messenger", c_int),
        ("debug_messenger_desc", c_void_p),
        ("message_severity", c_uint32),
        ("message_category", c_uint32),
    )


class DeviceAllocator(Struct):
    TYPE = 3
    _fields_ = (
        ("device_malloc", Malloc),
        ("device_free", Free),
        ("device_ctx", c_void_p),
        ("device_mem_padding", c_size_t),
    )


class PinnedAllocator(Struct):
    TYPE = 4
    _fields_ = (
        ("pinned_malloc", Malloc),
        ("pinned_free", Free),
        ("pinned_ctx", c_void_p),
        ("pinned_mem_padding", c_size_t),
    )


class DecodeParams(Struct):
    TYPE = 5
    _fields_ = (("apply_exif_orientation", c_int),)


class Orientation(Struct):
    TYPE = 7
    _fields_ = (("rotated", c_int), ("flip_x", c_int), ("flip_y", c_int))


class ImagePlaneInfo(Struct):
    TYPE = 12
    _fields_ = (
        ("width", c_uint32),
        ("height", c_uint32),
        ("row_stride", c_size_t),
        ("num_channels", c_uint32),
        ("sample_type", c_int),
        ("precision", c_uint8),
    )


class ImageInfo(Struct):
    TYPE = 11
    _fields_ = (
        ("codec_name", c_char * 256),
        ("color_spec", c_int),
        ("chroma_subsampling", c_int),
        ("sample_format", c_int),
        ("orientation", Orientation),
        ("num_planes", c_uint32),
        ("plane_info", ImagePlaneInfo * 32),
        ("buffer", c_void_p),
        ("buffer_kind", c_int),
        ("cuda_stream", c_void_p),
    )


class BackendParams(Struct):
    TYPE = 29
    _fields_ = (("load_hint", c_float), ("load_hint_policy", c_int))


class Backend(Struct):
    TYPE = 17
    _fields_ = (("kind", c_int), ("params", BackendParams))


class ExecutionParams(Struct):
    TYPE = 30
    _fields_ = (
        ("device_allocator", c_void_p),
        ("pinned_allocator", c_void_p),
        ("max_num_cpu_threads", c_int),
        ("executor", c_void_p),
        ("device_id", c_int),
        ("pre_init", c_int),
        ("skip_pre_sync", c_int),
        ("num_backends", c_int),
        ("backends", POINTER(Backend)),
    )


class Library:
    """The library's functions, which return 0 on success, and this process's instance of it."""

    def __init__(self, path: Path) -> None:
        library = ctypes.CDLL(str(path))

        def declare(name: str, *arguments: Any) -> Any:
            function = library[f"nvimgcodec{name}"]
            function.argtypes = arguments
            return function

        p = c_void_p
        self.decoder_create = declare("DecoderCreate", p, p, p, c_char_p)
        self.decoder_decode = declare("DecoderDecode", p, p, p, c_int, p, p)
        self.decoder_destroy = declare("DecoderDestroy", p)
        self.future_wait = declare("FutureWaitForAll", p)
        self.future_status = declare("FutureGetProcessingStatus", p, p, p)
        self.future_destroy = declare("FutureDestroy", p)
        self.stream_create = declare("CodeStreamCreateFromHostMem", p, p, p, c_size_t, p)
        self.stream_info = declare("CodeStreamGetImageInfo", p, p)
        self.stream_destroy = declare("CodeStreamDestroy", p)
        self.image_create = declare("ImageCreate", p, p, p)
        self.image_destroy = declare("ImageDestroy", p)

        properties = Properties()
        library.nvimgcodecGetProperties(ctypes.byref(properties))
        if properties.version // 100 != 9:  # 0.9.1 is 901
            raise SetupError(f"the installed nvImageCodec is not version 0.9: {INSTALL_HINT}")
        self.instance = c_void_p()
        info = InstanceCreateInfo(
            load_builtin_modules=1,
            load_extension_modules=1,
            # Otherwise NVIMGCODEC_EXTENSIONS_PATH could name the extensions of another version.
            extension_modules_path=bytes(path.with_name("extensions")),
        )
        if status := library.nvimgcodecInstanceCreate(
            ctypes.byref(self.instance), ctypes.byref(info)
        ):
            raise SetupError(f"nvImageCodec does not start (status {status}): {INSTALL_HINT}")


def _package() -> libraries.Package | None:
    return libraries.find("nvimgcodec", *libraries.CUDA_MAJORS, series=SERIES)


def package_folder() -> Path | None:
    """Return the folder in which pip put the library and its header, if they are installed."""
    package = _package()
    return package.libraries[_LIBRARY].parent if package else None


@functools.cache
def load() -> Library:
    """Load nvImageCodec, and the codec libraries that were installed with it."""
    package = _package()
    if package is None:
        raise SetupError(f"nvImageCodec 0.9 is not installed: {INSTALL_HINT}")
    for name in _CODECS:
        if codec := libraries.find(name, package.cuda, beside=package):
            codec.load(f"lib{name.removeprefix('lib')}.so.*")
    try:
        return Library(package.libraries[_LIBRARY])
    except (OSError, AttributeError) as error:
        raise SetupError(f"nvImageCodec does not load ({error}): {INSTALL_HINT}") from error

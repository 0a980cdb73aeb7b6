"""The source of the kernel that decodes indexed scans."""

from triton_letterbox.decode.cuda_jpeg.layout import TILE_BLOCKS
from triton_letterbox.decode.cuda_jpeg.progressive import structs
from triton_letterbox.gpu.cuda import kernel_source

THREADS = {"decode_scans": (TILE_BLOCKS,)}
_SHARED = "MAX_SCANS DC_VALUES IN_RUN LOOKUP_BITS LIMITS OFFSETS ENTRIES BITS_AT EXTRA_AT ZEROS_AT"
_FILES = "decode/cuda_jpeg/transform.cu", "decode/cuda_jpeg/progressive/scans.cu"


def source() -> str:
    """Return the kernel's CUDA source, with the constants that Python shares."""
    constants = {name: getattr(structs, name) for name in _SHARED.split()}
    sizes = {each.name: each.size for each in (structs.FRAME, structs.SCAN, structs.BATCH)}
    return kernel_source(constants | {"TILE_BLOCKS": TILE_BLOCKS}, _FILES, sizes)

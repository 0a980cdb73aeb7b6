"""The source of the kernel that decodes indexed scans."""

from triton_letterbox.decode.cuda_jpeg.layout import TILE_BLOCKS
from triton_letterbox.decode.cuda_jpeg.progressive import structs
from triton_letterbox.gpu.cuda import read_sources
from triton_letterbox.gpu.structs import size_check

THREADS = {"decode_scans": (TILE_BLOCKS,)}
_SHARED = "MAX_SCANS DC_VALUES IN_RUN LOOKUP_BITS LIMITS OFFSETS ENTRIES BITS_AT EXTRA_AT ZEROS_AT"
_FILES = "gpu/threads.cu", "decode/cuda_jpeg/transform.cu", "decode/cuda_jpeg/progressive/scans.cu"


def source() -> str:
    """Return the kernel's CUDA source, with the constants that Python shares."""
    lines = [f"constexpr int TILE_BLOCKS = {TILE_BLOCKS};"]
    lines += (f"constexpr unsigned {name} = {getattr(structs, name)};" for name in _SHARED.split())
    lines.append(read_sources(*_FILES))
    shared = structs.FRAME, structs.SCAN, structs.BATCH
    lines += (size_check(each.name, each.size) for each in shared)
    return "\n".join(lines)

"""What the kernels report about each JPEG's data, and what that means for its image."""

from collections.abc import Sequence

from triton_letterbox.core.errors import ImageError
from triton_letterbox.decode.images import Declined, DecodeStatus, EncodedImage
from triton_letterbox.formats.header import cut_short
from triton_letterbox.gpu.structs import UINT, CudaStruct

STATUS = CudaStruct("Status", faults=UINT, walk_flags=UINT, blocks_found=UINT, skip=UINT)
# The bits of `faults`, and then those of `walk_flags`.
BAD_TABLES, WRONG_RESTART, ODD_STREAM, OUT_OF_RANGE = 1, 2, 4, 8
UNSETTLED, INVALID_CODE, REACHED_END = 16, 32, 64
FLAGS = {
    "BAD_TABLES": BAD_TABLES,
    "WRONG_RESTART": WRONG_RESTART,
    "ODD_STREAM": ODD_STREAM,
    "OUT_OF_RANGE": OUT_OF_RANGE,
    "UNSETTLED": UNSETTLED,
    "INVALID_CODE": INVALID_CODE,
    "REACHED_END": REACHED_END,
}

# The functions below take a sub-batch's structs as one list of 32-bit words. These slices pick one
# field of every image from it.
_WORDS = STATUS.size // 4
_FAULTS, _WALK_FLAGS, _BLOCKS_FOUND = (
    slice(STATUS.offset(field) // 4, None, _WORDS)
    for field in ("faults", "walk_flags", "blocks_found")
)


def all_good(block_counts: list[int]) -> list[int]:
    """Return the words that the kernels write if every image is good at the first attempt."""
    words = [0] * (_WORDS * len(block_counts))
    words[_WALK_FLAGS], words[_BLOCKS_FOUND] = [REACHED_END] * len(block_counts), block_counts
    return words


def any_unsettled(words: list[int]) -> bool:
    """Return whether the spans of some image did not join, which recovery may mend."""
    return any(flags & UNSETTLED for flags in words[_WALK_FLAGS])


def of_each(
    words: list[int], images: Sequence[EncodedImage], block_counts: list[int]
) -> list[DecodeStatus]:
    """Return the status of each image, which should have its number of `block_counts`."""
    fields = words[_FAULTS], words[_WALK_FLAGS], words[_BLOCKS_FOUND]
    return [
        _status(image, faults | walk_flags, found == wanted)
        for image, faults, walk_flags, found, wanted in zip(
            images, *fields, block_counts, strict=True
        )
    ]


def _status(image: EncodedImage, flags: int, has_all_blocks: bool) -> DecodeStatus:
    if flags & BAD_TABLES:
        return _for_the_cpu("its tables are missing, damaged or unusual")
    if flags & WRONG_RESTART:
        return ImageError("corrupt", "the JPEG's restart markers are out of sequence")
    if flags & UNSETTLED:
        return _for_the_cpu("its data cannot be read in parallel")
    if flags & INVALID_CODE:
        return ImageError("corrupt", "the JPEG's data has an invalid code")
    if not flags & REACHED_END:
        error = cut_short("JPEG", len(image.data) - (image.data[-1] == 0), "the last block")
        # With every block found, there is no end marker, and the data does not stop at the last
        # block. The CPU tells a whole scan that other bytes follow from a cut one.
        return Declined("truncated", error.message) if has_all_blocks else error
    if not has_all_blocks:
        return ImageError("corrupt", "the JPEG has too few blocks between two restart markers")
    if flags & ODD_STREAM:
        return _for_the_cpu("its data has a stray marker")
    if flags & OUT_OF_RANGE:
        return _for_the_cpu("its coefficients are larger than any picture's")
    return None


def _for_the_cpu(reason: str) -> Declined:
    return Declined("unsupported", f"this JPEG needs cpu among the decoders: {reason}")

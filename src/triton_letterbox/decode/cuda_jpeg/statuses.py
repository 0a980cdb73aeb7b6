"""What the kernels report about each JPEG's data, and what that means for its image."""

from collections.abc import Sequence

from triton_letterbox.core.errors import ImageError
from triton_letterbox.decode.cuda_jpeg import endings
from triton_letterbox.decode.images import Declined, DecodeStatus, EncodedImage, for_the_cpu
from triton_letterbox.formats.jpeg_scans import truncated, why_not_ended
from triton_letterbox.gpu.structs import UINT, CudaStruct

STATUS = CudaStruct(
    "Status",
    faults=UINT,
    walk_flags=UINT,
    blocks_found=UINT,
    skip=UINT,
    scan_end=UINT,
    spare_bytes=UINT,
    ending_flags=UINT,
)
# The bits of `faults`, then those of `walk_flags`, and then those of `ending_flags`.
BAD_TABLES, WRONG_RESTART, ODD_STREAM, OUT_OF_RANGE, SPARE_RESTART = 1, 2, 4, 8, 16
UNSETTLED, INVALID_CODE, REACHED_END = 32, 64, 128
FILLED_WITH_ONES, CLOSED, HAS_FILE_TAG = 256, 512, 1024
FLAGS = {
    "BAD_TABLES": BAD_TABLES,
    "WRONG_RESTART": WRONG_RESTART,
    "ODD_STREAM": ODD_STREAM,
    "OUT_OF_RANGE": OUT_OF_RANGE,
    "SPARE_RESTART": SPARE_RESTART,
    "UNSETTLED": UNSETTLED,
    "INVALID_CODE": INVALID_CODE,
    "REACHED_END": REACHED_END,
    "FILLED_WITH_ONES": FILLED_WITH_ONES,
    "CLOSED": CLOSED,
    "HAS_FILE_TAG": HAS_FILE_TAG,
}
_SEALED = FILLED_WITH_ONES | CLOSED
_STRAY_MARKER = for_the_cpu("JPEG", "its data has a stray marker", "marker")

# The functions below take a sub-batch's structs as one list of 32-bit words. These slices pick one
# field of every image from it.
_WORDS = STATUS.size // 4
_FAULTS, _WALK_FLAGS, _BLOCKS_FOUND, _, _SCAN_END, _SPARE_BYTES, _ENDING_FLAGS = (
    slice(index, None, _WORDS) for index in range(_WORDS)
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
    words: list[int], images: Sequence[EncodedImage], block_counts: list[int], has_cpu: bool
) -> list[DecodeStatus]:
    """Return the status of each image, which should have its number of `block_counts`.

    `has_cpu` says that the CPU decoder will judge an image that is declined.
    """
    fields = _FAULTS, _WALK_FLAGS, _ENDING_FLAGS, _BLOCKS_FOUND, _SCAN_END, _SPARE_BYTES
    statuses = []
    for image, wanted, faults, walk_flags, ending_flags, found, scan_end, spare_bytes in zip(
        images, block_counts, *(words[field] for field in fields), strict=True
    ):
        flags = faults | walk_flags | ending_flags
        status = _of_stream(image, flags, found == wanted)
        if scan_end:
            status = _of_unended(image, status, flags, scan_end, spare_bytes, has_cpu)
        statuses.append(status)
    return statuses


def _of_stream(image: EncodedImage, flags: int, has_all_blocks: bool) -> DecodeStatus:
    """Return the status that an image has if an end marker follows its scan."""
    if flags & BAD_TABLES:
        return for_the_cpu("JPEG", "its tables are missing, damaged or unusual", "tables")
    if flags & WRONG_RESTART:
        return ImageError("corrupt", "the JPEG's restart markers are out of sequence")
    if flags & UNSETTLED:
        return for_the_cpu("JPEG", "its data cannot be read in parallel", "unsettled")
    if flags & INVALID_CODE:
        return ImageError("corrupt", "the JPEG's data has an invalid code")
    if not flags & REACHED_END:
        return truncated(image.data)
    if not has_all_blocks:
        return ImageError("corrupt", "the JPEG has too few blocks between two restart markers")
    if flags & ODD_STREAM:
        return _STRAY_MARKER
    if flags & OUT_OF_RANGE:
        return for_the_cpu("JPEG", "its coefficients are larger than any picture's", "range")
    return None


def _of_unended(
    image: EncodedImage,
    status: DecodeStatus,
    flags: int,
    scan_end: int,
    spare_bytes: int,
    has_cpu: bool,
) -> DecodeStatus:
    """Return the status of an image without an end marker, given the `status` of its stream."""
    if isinstance(status, ImageError):
        if status.code == "truncated" and not flags & ODD_STREAM:
            return status
        # What looks like damage may be the bytes that follow a cut.
        return Declined(*status.args)._replace(cause="unended")
    if flags & BAD_TABLES and not has_cpu and (error := why_not_ended(image.data)):
        return Declined(*error.args)._replace(cause="tables")  # it may be cut in its scan header
    if flags & (BAD_TABLES | UNSETTLED):
        return status
    if not flags & (ODD_STREAM | SPARE_RESTART | HAS_FILE_TAG) and endings.is_whole(
        image.data, scan_end, spare_bytes, is_sealed=flags & _SEALED == _SEALED
    ):
        return status
    if scan_end < len(image.data):
        return _STRAY_MARKER
    # With nobody to ask, ones must fill the last byte, and only a byte of padding may follow.
    if not has_cpu and flags & FILLED_WITH_ONES and spare_bytes <= 1:
        return status
    return Declined("truncated", truncated(image.data).message, "unended")

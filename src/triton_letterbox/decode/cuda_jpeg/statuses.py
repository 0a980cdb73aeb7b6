"""What the kernels report about each JPEG's data, and what that means for its image."""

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

# The positions of three fields among a struct's 32-bit words, and the number of those.
_FAULTS, _WALK_FLAGS, _BLOCKS_FOUND = (
    STATUS.offset(field) // 4 for field in ("faults", "walk_flags", "blocks_found")
)
_WORDS = STATUS.size // 4


class Statuses:
    """The `Status` structs of a sub-batch whose images should have `block_counts` blocks."""

    def __init__(self, structs: bytes, block_counts: list[int]) -> None:
        words = memoryview(structs).cast("I").tolist()
        self._faults, self._walk_flags = words[_FAULTS::_WORDS], words[_WALK_FLAGS::_WORDS]
        self._found, self._wanted = words[_BLOCKS_FOUND::_WORDS], block_counts

    def all_good(self) -> bool:
        """Return whether every image has its picture. This is quicker than asking for each."""
        has_all = self._found == self._wanted
        return has_all and not any(self._faults) and set(self._walk_flags) == {REACHED_END}

    def any_unsettled(self) -> bool:
        """Return whether the spans of some image did not join, which recovery may mend."""
        return any(flags & UNSETTLED for flags in self._walk_flags)

    def of(self, position: int, image: EncodedImage) -> DecodeStatus:
        """Return the status of the image at this position in the sub-batch."""
        flags = self._faults[position] | self._walk_flags[position]
        if flags & BAD_TABLES:
            return _for_the_cpu("its tables are missing, damaged or unusual")
        if flags & WRONG_RESTART:
            return ImageError("corrupt", "the JPEG's restart markers are out of sequence")
        if flags & UNSETTLED:
            return _for_the_cpu("its data cannot be read in parallel")
        if flags & INVALID_CODE:
            return ImageError("corrupt", "the JPEG's data has an invalid code")
        if not flags & REACHED_END:
            return cut_short("JPEG", len(image.data) - (image.data[-1] == 0), "the last block")
        if self._found[position] != self._wanted[position]:
            return ImageError("corrupt", "the JPEG has too few blocks between two restart markers")
        if flags & ODD_STREAM:
            return _for_the_cpu("its data has a stray marker")
        if flags & OUT_OF_RANGE:
            return _for_the_cpu("its coefficients are larger than any picture's")
        return None


def _for_the_cpu(reason: str) -> Declined:
    return Declined("unsupported", f"this JPEG needs cpu among the decoders: {reason}")

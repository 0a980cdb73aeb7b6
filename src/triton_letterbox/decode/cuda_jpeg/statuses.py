"""What the kernels report about each stream, and what that means for its image."""

from triton_letterbox.core.errors import ImageError
from triton_letterbox.decode.interface import Declined, Job
from triton_letterbox.formats.header import cut_short

# Bits of `Verdict` in batch.cu. The first four are faults, and the others are walk flags.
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


def _for_the_cpu(reason: str) -> Declined:
    return Declined("unsupported", f"this JPEG needs cpu among the decoders: {reason}")


class Verdicts:
    """The `Verdict` structs of a batch whose images should have `block_counts` blocks."""

    def __init__(self, structs: bytes, block_counts: list[int]) -> None:
        words = memoryview(structs).cast("I").tolist()
        self._faults, self._walk_flags, self._found = words[::4], words[1::4], words[2::4]
        self._wanted = block_counts

    def all_good(self) -> bool:
        has_all = self._found == self._wanted
        return has_all and not any(self._faults) and set(self._walk_flags) == {REACHED_END}

    def any_unsettled(self) -> bool:
        return any(flags & UNSETTLED for flags in self._walk_flags)

    def failure(self, row: int, job: Job) -> Declined | ImageError | None:
        """Why an image has no picture, if it has none."""
        flags = self._faults[row] | self._walk_flags[row]
        if flags & BAD_TABLES:
            return _for_the_cpu("its tables are missing, damaged or unusual")
        if flags & WRONG_RESTART:
            return ImageError("corrupt", "the JPEG's restart markers are out of sequence")
        if flags & UNSETTLED:
            return _for_the_cpu("its data cannot be read in parallel")
        if flags & INVALID_CODE:
            return ImageError("corrupt", "the JPEG's data has an invalid code")
        if not flags & REACHED_END:
            return cut_short("JPEG", len(job.data) - (job.data[-1] == 0), "the last block")
        if self._found[row] != self._wanted[row]:
            return ImageError("corrupt", "the JPEG has too few blocks between two restart markers")
        if flags & ODD_STREAM:
            return _for_the_cpu("its data has a stray marker")
        if flags & OUT_OF_RANGE:
            return _for_the_cpu("its coefficients are larger than any picture's")
        return None

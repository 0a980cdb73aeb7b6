"""What the kernels report about each PNG's data, and what that means for its image."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.decode.images import Declined, DecodeStatus, EncodedImage, for_the_cpu
from triton_letterbox.formats.header import cut_short
from triton_letterbox.gpu.structs import UINT, CudaStruct

STATUS = CudaStruct(
    "Status",
    stream_faults=UINT,
    pixel_faults=UINT,
    sections=UINT,
    pieces=UINT,
    stretches=UINT,
    work=UINT,
)


def _damaged(reason: str) -> Declined:
    return Declined("corrupt", f"the PNG's pixel data {reason}", "damaged")


# Each flag of a `Status`, the gravest first. None of them rejects an image. libpng forgives some
# damage that lies after the last row, so the CPU has the last word and both devices answer alike.
_FAULTS = {
    "WRONG_CRC": _damaged("has a chunk that fails its checksum"),
    "INVALID_DATA": _damaged("does not decode"),
    "CUT_SHORT": _damaged("ends too soon"),
    "TOO_FAR": _damaged("copies bytes from too far back"),
    "WRONG_ADLER": _damaged("fails its checksum"),
    "UNKNOWN_FILTER": _damaged("has a row with an unknown filter"),
    "SPARE_DATA": for_the_cpu("PNG", "it has more data than its pixels need", "irregular"),
    "BEYOND_PALETTE": for_the_cpu("PNG", "it uses a colour that its palette lacks", "irregular"),
    "TOO_SLOW": for_the_cpu("PNG", "its data cannot be read in parallel", "slow"),
}
FLAGS = {name: 1 << bit for bit, name in enumerate(_FAULTS)}


def of_each(structs: memoryview, images: Sequence[EncodedImage]) -> list[DecodeStatus]:
    """Return the status of each image, from the bytes of their `Status` structs."""
    found: NDArray[Any] = np.frombuffer(structs, STATUS.dtype, len(images))
    faults = (found["stream_faults"] | found["pixel_faults"]).tolist()
    pairs = zip(images, faults, strict=True)
    return [_status(image, flags) if flags else None for image, flags in pairs]


def _status(image: EncodedImage, flags: int) -> Declined:
    status = next(status for name, status in _FAULTS.items() if flags & FLAGS[name])
    if status.code == "corrupt" and image.data[-8:-4] != b"IEND":
        error = cut_short("PNG", len(image.data), "the end of its pixels")
        return status._replace(code="truncated", message=error.message)
    return status

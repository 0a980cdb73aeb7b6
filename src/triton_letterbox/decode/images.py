"""An image on its way into a decoder, and what the decoder reports about it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from triton_letterbox.core.errors import Code, ImageError
from triton_letterbox.core.frames import DecodedFrame
from triton_letterbox.core.geometry import Placement
from triton_letterbox.formats import Header


@dataclass(slots=True)
class EncodedImage:
    """A file or a frame whose header is good.

    Attributes:
        index: its position in the batch.
        data: its bytes, without the padding or anything else that a decoder does not need.
        resize_to: if its only view is of the whole picture, that view's placement. A decoder on the
            host may then return the picture already resized. Without one, it returns contiguous
            pixels that are the receiver's to keep.
        is_suspect: a worker died while it held this image among others, so it is tried alone.
        is_for_gpu: the engine's GPU, if it has one, renders the picture. A decoder on the host may
            then leave the resizing to it.
    """

    index: int
    data: memoryview
    header: Header
    resize_to: Placement | None
    is_suspect: bool = False
    is_for_gpu: bool = True

    def pixels(self) -> DecodedFrame:
        """Return the pixels of an image whose header says that it `is_frame`, without a copy."""
        height, width = self.header.height, self.header.width
        return np.frombuffer(self.data[-3 * height * width :], np.uint8).reshape(height, width, 3)


@dataclass(slots=True)
class ArrayImage(EncodedImage):
    """A frame that was given as an array. It has no file, so its `data` is empty."""

    array: DecodedFrame = field(kw_only=True)

    def pixels(self) -> DecodedFrame:
        return self.array


class Declined(NamedTuple):
    """A decoder passes an image on to the next. If there is none, this is the image's error.

    Attributes:
        cause: a word for the metrics, from a short list, if the code alone says too little.
    """

    code: Code
    message: str
    cause: str = ""


def for_the_cpu(format: str, reason: str, cause: str) -> Declined:
    """Return the status with which a GPU decoder passes on a file that may be good."""
    return Declined("unsupported", f"this {format} needs cpu among the decoders: {reason}", cause)


# None means that the image has its picture. An ImageError rejects the image for good, because the
# next decoder might accept half a file.
DecodeStatus = Declined | ImageError | None

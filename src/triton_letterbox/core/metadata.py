"""Everything about a batch's results except the pixels."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.views import Frame


class BatchMetadata(NamedTuple):
    """How to map each output row back to its source, and what became of each file.

    A letterbox has one row for each file.

    Attributes:
        shift, scale, source_size: [rows, 2], with the meanings that they have in `Batch`.
        errors: for each file, None or why it has no picture.
        decoders: for each file, the name of the last decoder that was given it, if any was.
        formats: for each file, the name of its format, if that is known.
        frames: under `stride`, the canvas of each row.
    """

    shift: NDArray[np.float32]
    scale: NDArray[np.float32]
    source_size: NDArray[np.int32]
    errors: list[ImageError | None]
    decoders: list[str | None]
    formats: list[str | None]
    frames: list[Frame] | None = None

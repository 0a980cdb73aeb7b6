"""Everything about a batch but its pixels."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core.errors import ImageError
from triton_letterbox.render.outputs import Frame


class Report(NamedTuple):
    """One row per image."""

    shift: NDArray[np.float32]
    scale: NDArray[np.float32]
    source_size: NDArray[np.int32]
    errors: list[ImageError | None]
    decoders: list[str | None]
    formats: list[str | None]
    frames: list[Frame] | None = None


def joined(reports: Sequence[Report], frames: list[Frame] | None) -> Report:
    shift, scale, size, errors, decoders, formats, _ = zip(*reports, strict=True)
    arrays = np.concatenate(shift), np.concatenate(scale), np.concatenate(size)
    return Report(*arrays, [*chain(*errors)], [*chain(*decoders)], [*chain(*formats)], frames)

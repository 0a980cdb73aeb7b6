"""What a reader is told about the images whose outputs it reads."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core.geometry import Size
from triton_letterbox.core.settings import DetectSettings


class Sources(NamedTuple):
    """Where N sources lie on the canvas. Each is [N, 2], as in `Batch`."""

    shift: NDArray[np.float32]
    scale: NDArray[np.float32]
    source_size: NDArray[np.int32]


class Reading(NamedTuple):
    """The N images of one call of a detector, and what is wanted of each.

    A reader may use `confidence` and `classes` to leave boxes out early, and need not.

    Attributes:
        canvas: the width and height of the detector's input.
        confidence: [N], what a score must be above.
        classes: for each image the classes to keep, or None for all.
    """

    settings: DetectSettings
    canvas: Size
    confidence: NDArray[np.float32]
    classes: Sequence[frozenset[int] | None]

    def allowed(self, count: int) -> NDArray[np.bool_] | None:
        """Return which of `count` classes each image keeps, [N, count], or None if all keep all."""
        if all(each is None for each in self.classes):
            return None
        table = np.ones((len(self.classes), count), bool)
        for row, kept in zip(table, self.classes, strict=True):
            if kept is not None:
                row[:] = False
                row[[each for each in kept if each < count]] = True
        return table

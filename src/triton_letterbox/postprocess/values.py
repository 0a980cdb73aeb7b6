"""Telling formats of the same shape apart by their values.

NaN and infinity are ignored, so that one image that has them does not fail the whole batch.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.postprocess.candidates import as_float32, to_host
from triton_letterbox.postprocess.shapes import FormatMismatch

LARGEST_FRACTION = 2  # a box may reach over the edge of the canvas
_SCORE_SLACK = 0.01  # for approximate and quantised sigmoids
_SAMPLES = 16


def mostly_within(boxes: Any, limit: float) -> bool:
    """Return whether most of some image's boxes [N, K, 4] have no coordinate over `limit`.

    Such boxes are too small to be in pixels. Rows of zeros are padding, and are not counted as
    small.
    """
    sizes = _sample(boxes)
    return bool((((sizes > 0) & (sizes <= limit)).sum(axis=1) > 0.75 * sizes.shape[1]).any())


def mostly_beyond(boxes: Any, limit: float) -> bool:
    """Return whether most of some image's boxes [N, K, 4] exceed `limit`, and so are in pixels."""
    sizes = _sample(boxes)
    beyond = ((sizes > limit) & (sizes < np.inf)).sum(axis=1)
    return bool((2 * beyond > (sizes != 0).sum(axis=1)).any())


def all_fractions(boxes: NDArray[Any]) -> bool:
    """Return whether some image has several boxes [N, K, 4] that are not zeros, all tiny."""
    sizes = abs(as_float32(boxes)).max(axis=2)
    are_several = ((sizes > 0) & (sizes <= LARGEST_FRACTION)).sum(axis=1) > 1
    return bool((are_several & ~(sizes > LARGEST_FRACTION).any(axis=1)).any())


def sample_step(count: int) -> int:
    """Return the step between the few of `count` boxes that are looked at."""
    return count // _SAMPLES or 1


def spread(boxes: Any) -> NDArray[Any]:
    """Return a few of each image's boxes [N, K, 4], whatever their scores, on the host."""
    return to_host(boxes[:, :: sample_step(boxes.shape[1])])


def _sample(boxes: Any) -> NDArray[np.float32]:
    """Return the largest absolute coordinate of a few boxes of each image."""
    sizes: NDArray[np.float32] = abs(as_float32(spread(boxes))).max(axis=2)
    return sizes


def require_scores(values: NDArray[Any], likely: str | None = None) -> None:
    """Raise FormatMismatch, suggesting `likely`, if a finite value is clearly outside 0 to 1."""
    wrong = values[abs(values - 0.5) > 0.5 + _SCORE_SLACK]
    if len(wrong) and len(wrong := wrong[np.isfinite(wrong)]):
        raise FormatMismatch(f"a score is {wrong.max():g}, outside 0 to 1", likely)


def require_whole(classes: NDArray[Any], likely: str | None = None) -> None:
    """Raise FormatMismatch, suggesting `likely`, if a class is not a whole number."""
    if classes.dtype.kind == "f" and len(wrong := classes[abs(classes - np.rint(classes)) > 0]):
        raise FormatMismatch(f"a class is {wrong[0]:g}, not a whole number", likely)

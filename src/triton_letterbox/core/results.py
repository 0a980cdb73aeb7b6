"""What a detector found, as `Detector` and `Client.detect` return it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.masks import Masks


class Found(NamedTuple):
    """One image's results in source pixels, as the attributes of `Detections` describe them.

    `ignored_iou` says that the image had an `iou` of its own, for which there was no NMS.
    """

    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]
    classes: NDArray[np.int32]
    labels: list[str]
    masks: Masks | None = None
    keypoints: NDArray[np.float32] | None = None
    oriented_boxes: NDArray[np.float32] | None = None
    outputs: dict[str, NDArray[Any]] | None = None
    second: dict[str, NDArray[Any]] | None = None
    has_second: NDArray[np.bool_] | None = None
    second_labels: list[str] | None = None
    second_scores: NDArray[np.float32] | None = None
    ignored_iou: bool = False


@dataclass(frozen=True, eq=False)
class Detections:
    """The detections of one call, with an entry for each image in the order given.

    An image's best detection comes first, and a failed image has none. Coordinates are in the
    upright source's pixels. An attribute that the detector's format does not give is None.

    Attributes:
        boxes: each [count, 4], as x1, y1, x2, y2. A classifier has none.
        scores, classes: each [count].
        errors: for each image None, or why it failed.
        labels: each a list of the classes' names. A class without a name has its number as text.
        masks: each a `Masks`, which unpacks to booleans [count, height, width].
        keypoints: each [count, K, 2 or 3], as x, y and a confidence.
        oriented_boxes: each [count, 5], as centre x, centre y, width, height and radians.
        outputs: under the format `raw`, each a dict of the network's own outputs.
        second: each a dict of the second model's outputs, with a row for each detection.
        has_second: each [count], whether a detection had a crop. If not, its rows there are zeros.
        second_labels, second_scores: if the second model classifies, each has the best class of
            every detection and its score. A detection without a crop has "" and 0.
    """

    boxes: list[NDArray[np.float32]]
    scores: list[NDArray[np.float32]]
    classes: list[NDArray[np.int32]]
    errors: list[ImageError | None]
    labels: list[list[str]] | None = None
    masks: list[Masks] | None = None
    keypoints: list[NDArray[np.float32]] | None = None
    oriented_boxes: list[NDArray[np.float32]] | None = None
    outputs: list[dict[str, NDArray[Any]]] | None = None
    second: list[dict[str, NDArray[Any]]] | None = None
    has_second: list[NDArray[np.bool_]] | None = None
    second_labels: list[list[str]] | None = None
    second_scores: list[NDArray[np.float32]] | None = None

    def __len__(self) -> int:
        return len(self.errors)


def alike(found: list[Found]) -> list[Found]:
    """Return the results of several images, with no key points if any of them has none.

    Some exports of SCRFD give none, which a failed image's empty results cannot know.
    """
    if len({each.keypoints is None for each in found}) < 2:
        return found
    return [each._replace(keypoints=None) for each in found]


def joined(found: list[Found], errors: list[ImageError | None]) -> Detections:
    """Return the results of several images as one `Detections`."""
    columns: dict[str, Any] = {
        name: [getattr(each, name) for each in found] for name in Found._fields
    }
    for name in Found._field_defaults:
        if all(value is None for value in columns[name]):
            columns[name] = None
    del columns["ignored_iou"]
    return Detections(errors=errors, **columns)

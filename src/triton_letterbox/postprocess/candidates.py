"""The boxes of a whole batch as one flat list, and their conversion to padded results."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class PaddedDetections(NamedTuple):
    """The detections of N images, best first, with zeros after each image's `count`."""

    boxes: NDArray[np.float32]  # [N, max_detections, 4]: x1 y1 x2 y2 in canvas pixels, unclipped
    scores: NDArray[np.float32]  # [N, max_detections]
    classes: NDArray[np.int32]  # [N, max_detections]
    count: NDArray[np.int32]  # type: ignore[assignment]  # [N]; hides tuple.count


class Candidates(NamedTuple):
    """K boxes of a whole batch on the host, initially in the order of the detector's output.

    `images` [K] holds each box's index in the batch, and `xyxy` [K, 4] its corners in canvas
    pixels. `scores` and `classes` are [K]. `need_nms` is set if the detector leaves duplicates.
    """

    batch_size: int
    images: NDArray[np.intp]
    xyxy: NDArray[np.float32]
    scores: NDArray[np.float32]
    classes: NDArray[Any]
    need_nms: bool = False

    def take(self, indices: NDArray[np.intp]) -> "Candidates":
        """Return the boxes at `indices`, in that order."""
        images, scores, classes = self.images[indices], self.scores[indices], self.classes[indices]
        xyxy = self.xyxy.take(indices, axis=0)
        return Candidates(self.batch_size, images, xyxy, scores, classes, self.need_nms)

    def ranked(self, confidence: float) -> "Candidates":
        """Return the finite boxes above `confidence`, sorted by image and then best first.

        Equal scores keep their order.
        """
        valid = (self.scores > confidence) & (self.scores < np.inf)
        finite = np.isfinite(self.xyxy)
        if not finite.all():
            valid &= finite.all(axis=1)
        (indices,) = valid.nonzero()
        # Positive floats are in the order of their bits, and one key sorts faster than two.
        keys = (self.images << 32) - self.scores.view(np.int32)
        return self.take(indices[keys[indices].argsort(kind="stable")])

    def counts(self) -> NDArray[np.intp]:
        """Return the number of boxes of each image, [N]."""
        return np.bincount(self.images, minlength=self.batch_size)

    def ranks(self) -> NDArray[np.intp]:
        """Return each box's position within its image, [K]. The boxes must be sorted by image."""
        counts = self.counts()
        starts: NDArray[np.intp] = counts.cumsum() - counts
        return np.arange(len(self.images)) - starts.repeat(counts)

    def padded(self, limit: int) -> PaddedDetections:
        """Return the first `limit` boxes of each image, padded with zeros to that length."""
        found = PaddedDetections(
            np.zeros((self.batch_size, limit, 4), np.float32),
            np.zeros((self.batch_size, limit), np.float32),
            np.zeros((self.batch_size, limit), np.int32),
            np.minimum(self.counts(), limit).astype(np.int32),
        )
        ranks = self.ranks()
        (first,) = (ranks < limit).nonzero()
        best, at = self.take(first), (self.images[first], ranks[first])
        found.boxes[at], found.scores[at], found.classes[at] = best.xyxy, best.scores, best.classes
        return found


def no_candidates(batch_size: int) -> Candidates:
    """Return an empty list of boxes for a batch of `batch_size` images."""
    indices = np.empty(0, np.intp)
    return Candidates(
        batch_size, indices, np.empty((0, 4), np.float32), np.empty(0, np.float32), indices
    )


def to_host(array: Any) -> NDArray[Any]:
    """Return a NumPy or CuPy array as NumPy. The result may be the input, so do not write to it."""
    return array if isinstance(array, np.ndarray) else np.asarray(array.get())


def as_float32(array: Any) -> Any:
    """Return `array` as float32, on its own device.

    Call this before any comparison, since float16 would round the threshold as well.
    """
    return array.astype(np.float32, copy=False)


def corners(cxcywh: NDArray[np.float32]) -> NDArray[np.float32]:
    """Convert boxes [K, 4] from centre x, centre y, width and height to x1, y1, x2, y2."""
    x, y, width, height = cxcywh.T
    across, down = width / 2, height / 2
    return np.stack([x - across, y - down, x + across, y + down], axis=1)


def corners_on_canvas(
    cxcywh_fractions: NDArray[np.float32], canvas_wh: tuple[int, int]
) -> NDArray[np.float32]:
    """Convert boxes [K, 4] from centre and size in canvas fractions to corners in pixels."""
    return corners(cxcywh_fractions) * np.array([*canvas_wh, *canvas_wh], np.float32)

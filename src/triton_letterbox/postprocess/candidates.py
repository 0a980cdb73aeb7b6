"""The boxes of a whole batch in one flat list, and their way into padded results."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class PaddedDetections(NamedTuple):
    """Each image's detections, best first, with zeros after `count`."""

    boxes: NDArray[np.float32]  # [N, max_detections, 4]: x1 y1 x2 y2 in canvas pixels, unclipped
    scores: NDArray[np.float32]  # [N, max_detections]
    classes: NDArray[np.int32]  # [N, max_detections]
    count: NDArray[np.int32]  # type: ignore[assignment]  # [N]; hides tuple.count


class Candidates(NamedTuple):
    """K boxes on the host, in the order of the detector's output."""

    batch_size: int
    images: NDArray[np.intp]
    xyxy: NDArray[np.float32]
    scores: NDArray[np.float32]
    classes: NDArray[Any]
    need_nms: bool = False

    def take(self, indices: NDArray[np.intp]) -> "Candidates":
        images, scores, classes = self.images[indices], self.scores[indices], self.classes[indices]
        xyxy = self.xyxy.take(indices, axis=0)
        return Candidates(self.batch_size, images, xyxy, scores, classes, self.need_nms)

    def ranked(self, confidence: float) -> "Candidates":
        """The finite ones above `confidence`, by image and then best first. Ties keep order."""
        valid = (self.scores > confidence) & (self.scores < np.inf)
        finite = np.isfinite(self.xyxy)
        if not finite.all():
            valid &= finite.all(axis=1)
        (indices,) = valid.nonzero()
        # Positive floats are in the order of their bits, and one key sorts faster than two.
        keys = (self.images << 32) - self.scores.view(np.int32)
        return self.take(indices[keys[indices].argsort(kind="stable")])

    def counts(self) -> NDArray[np.intp]:
        return np.bincount(self.images, minlength=self.batch_size)

    def ranks(self) -> NDArray[np.intp]:
        """Each box's place within its image."""
        counts = self.counts()
        starts: NDArray[np.intp] = counts.cumsum() - counts
        return np.arange(len(self.images)) - starts.repeat(counts)

    def padded(self, limit: int) -> PaddedDetections:
        """The first `limit` of each image."""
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
    indices = np.empty(0, np.intp)
    return Candidates(
        batch_size, indices, np.empty((0, 4), np.float32), np.empty(0, np.float32), indices
    )


def to_host(array: Any) -> NDArray[Any]:
    """A NumPy or CuPy array as NumPy. It may be the caller's own, so it must not be written."""
    return array if isinstance(array, np.ndarray) else np.asarray(array.get())


def as_float32(array: Any) -> Any:
    """Before any comparison, since float16 would round the threshold as well."""
    return array.astype(np.float32, copy=False)


def corners(cxcywh: NDArray[np.float32]) -> NDArray[np.float32]:
    x, y, width, height = cxcywh.T
    across, down = width / 2, height / 2
    return np.stack([x - across, y - down, x + across, y + down], axis=1)


def corners_on_canvas(
    cxcywh_fractions: NDArray[np.float32], canvas_wh: tuple[int, int]
) -> NDArray[np.float32]:
    return corners(cxcywh_fractions) * np.array([*canvas_wh, *canvas_wh], np.float32)

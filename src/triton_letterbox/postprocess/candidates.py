"""The boxes of a whole batch as one flat list."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.postprocess.reading import Reading

_ABOVE_SCORES = 1 << 30  # the bits of 2.0, which every score is below


class Candidates(NamedTuple):
    """K boxes of a whole batch, on the host.

    Attributes:
        images: [K], each box's index in the batch.
        places: [K], numbers that rise in the order of the detector's output, and differ within an
            image. They decide between equal scores.
        boxes: [K, 4], as corners in canvas pixels. An oriented box has its centre and size here.
        scores, classes: [K].
        extras: [K, E], the mask coefficients, key points or angle, if the format has any.
        need_nms: whether the detector leaves duplicates.
    """

    images: NDArray[np.intp]
    places: NDArray[np.intp]
    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]
    classes: NDArray[Any]
    extras: NDArray[np.float32] | None = None
    need_nms: bool = False

    def take(self, indices: NDArray[np.intp]) -> "Candidates":
        """Return the boxes at `indices`, in that order."""
        return Candidates(
            self.images[indices],
            self.places[indices],
            self.boxes.take(indices, axis=0),
            self.scores[indices],
            self.classes[indices],
            None if self.extras is None else self.extras.take(indices, axis=0),
            self.need_nms,
        )

    def ranked(self, reading: Reading) -> "Candidates":
        """Return the finite boxes that are wanted, sorted by image and then best first."""
        if not len(self.images):
            return self
        valid = (self.scores > reading.confidence[self.images]) & (self.scores < np.inf)
        for numbers in self.boxes, self.extras:
            if numbers is not None and not (finite := np.isfinite(numbers)).all():
                valid &= finite.all(axis=1)
        for kept in set(reading.classes) - {None}:
            applies = np.array([each == kept for each in reading.classes])[self.images]
            valid &= ~applies | np.isin(self.classes, [*(kept or ())])
        (indices,) = valid.nonzero()
        # Positive floats are in the order of their bits, and one key sorts faster than three.
        keys = self.images * _ABOVE_SCORES - abs(self.scores).view(np.int32)
        keys = keys * (self.places.max() + 1) + self.places
        return self.take(indices[keys[indices].argsort()])

    def counts(self, batch_size: int) -> NDArray[np.intp]:
        """Return the number of boxes of each image, [N]."""
        return np.bincount(self.images, minlength=batch_size)

    def ranks(self) -> NDArray[np.intp]:
        """Return each box's position within its image, [K]. The boxes must be sorted by image."""
        counts = np.bincount(self.images)
        starts: NDArray[np.intp] = counts.cumsum() - counts
        return np.arange(len(self.images)) - starts.repeat(counts)

    def first(self, limits: NDArray[np.intp]) -> "Candidates":
        """Return the first `limits` [N] boxes of each image. The boxes must be sorted by image."""
        if (self.counts(len(limits)) <= limits).all():
            return self
        return self.take((self.ranks() < limits[self.images]).nonzero()[0])


def no_candidates() -> Candidates:
    """Return an empty list of boxes."""
    indices = np.empty(0, np.intp)
    return Candidates(
        indices, indices, np.empty((0, 4), np.float32), np.empty(0, np.float32), indices
    )


def is_on_gpu(array: Any) -> bool:
    """Return whether an array is CuPy's, and not NumPy's."""
    return hasattr(array, "get")


def to_host(array: Any) -> NDArray[Any]:
    """Return a NumPy or CuPy array as NumPy. The result may be the input, so do not write to it."""
    return np.asarray(array.get() if is_on_gpu(array) else array)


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

"""Finding the boxes that show one object, among all those of a picture's tiles.

The overlap of two boxes is their IOS: the area of their intersection over that of the smaller. The
functions in `nms` do not serve here. They take a round of NumPy calls over all the boxes for each
one that they keep, and a picture's tiles can give hundreds of thousands.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.postprocess import oriented

Indices = NDArray[np.intp]

# These affect only the time and the memory. No more pairs than the second are compared at once.
_FEW_BOXES, _PAIRS_AT_ONCE = 192, 1 << 18
# OpenCV intersects in float32, so a turned rectangle inside another has an IOS of only nearly 1.
_ROUNDING = 1e-4


class Duplicates:
    """The greedy grouping of K boxes, which are given best first.

    Each box in turn is kept unless a better one has claimed it. A kept box claims all the unclaimed
    ones of its group whose IOS with it, in float32, is at least `threshold`.

    Args:
        boxes: [K, 4] as corners, or [K, 5] for oriented boxes, which are compared as they lie.
        groups: [K]. Only boxes of the same group are compared.

    Attributes:
        owners: [K], for each box the one that has claimed it, or else its own index.
    """

    def __init__(
        self, boxes: NDArray[np.float32], groups: NDArray[np.int32], threshold: float
    ) -> None:
        self.owners = np.arange(len(boxes))
        self._groups, self._threshold = groups, np.float32(threshold)
        self._turned = boxes if boxes.shape[1] == 5 else None
        if self._turned is None:
            upright, sides = boxes, boxes[:, 2:] - boxes[:, :2]
        else:
            upright, sides = oriented.enclosing(boxes), boxes[:, 2:4]
            self._threshold *= np.float32(1 - _ROUNDING)
        self._table = np.empty((5, len(boxes)), np.float32)  # x1, y1, x2, y2, area
        self._table[:4], self._table[4] = upright.T, sides[:, 0] * sides[:, 1]

    def keep(self, limit: int, claim_all: bool) -> Indices:
        """Return the first `limit` kept boxes, rising.

        Without `claim_all`, `owners` is not completed for the boxes after the last of them.
        """
        if self._threshold > 0:
            return self._keep(np.arange(len(self.owners)), limit, claim_all)
        # Even boxes that do not touch have an IOS of 0, so each group's best claims the rest.
        _, bests, groups = np.unique(self._groups, return_index=True, return_inverse=True)
        self.owners = bests[groups]
        return np.sort(bests)[:limit]

    def _keep(self, some: Indices, limit: int, claim_all: bool) -> Indices:
        """As `keep`, for `some` boxes that none before them has claimed."""
        if len(some) <= _FEW_BOXES:
            self._claim_in_turn(*self._matches(some, some))
            return self._unclaimed(some)[:limit]
        better, worse = some[: len(some) // 2], some[len(some) // 2 :]
        kept = self._keep(better, limit, claim_all)
        if len(kept) < limit or claim_all:
            for near_kept, near_worse in self._neighbourhoods(kept, worse):
                pairs = self._matches(near_kept, near_worse)
                if self._turned is None:
                    np.minimum.at(self.owners, pairs[1], pairs[0])
                else:
                    self._claim_in_turn(*pairs)
        if len(kept) == limit:
            return kept
        rest = self._keep(self._unclaimed(worse), limit - len(kept), claim_all)
        return np.concatenate([kept, rest])

    def _unclaimed(self, some: Indices) -> Indices:
        return some[self.owners[some] == some]

    def _neighbourhoods(self, better: Indices, worse: Indices) -> Iterator[tuple[Indices, Indices]]:
        """Split `worse` into small sets, and yield each with those of `better` near it."""
        if len(better) * len(worse) <= _PAIRS_AT_ONCE or len(worse) == 1:
            yield better, worse
            return
        ours, theirs = (self._table[:4].take(each, axis=1) for each in (worse, better))
        lowest, highest = ours.min(axis=1, keepdims=True), ours.max(axis=1, keepdims=True)
        near = better[((theirs[:2] < highest[2:]) & (theirs[2:] > lowest[:2])).all(axis=0)]
        # Splitting by any of the four coordinates also parts the large boxes from the small.
        middle = len(worse) // 2
        worse = worse[ours[(highest - lowest).argmax()].argpartition(middle)]
        yield from self._neighbourhoods(near, worse[:middle])
        yield from self._neighbourhoods(near, worse[middle:])

    def _matches(self, better: Indices, worse: Indices) -> tuple[Indices, Indices]:
        """Return the pairs of a better and a worse box that match, in the order of `worse`.

        Oriented boxes are judged by the intersection of the upright boxes around them, which is
        too large, so some of their pairs are false.
        """
        across, down = self._table.take(better, axis=1), self._table.take(worse, axis=1)
        touch = self._groups[worse, None] == self._groups[better]
        for axis in 0, 1:
            touch &= down[axis, :, None] < across[axis + 2]
            touch &= down[axis + 2, :, None] > across[axis]
        rows, columns = np.divmod(np.flatnonzero(touch), len(better))
        one, other = across.take(columns, axis=1), down.take(rows, axis=1)
        sides = np.minimum(one[2:4], other[2:4]) - np.maximum(one[:2], other[:2])
        with np.errstate(all="ignore"):
            overlaps = sides[0] * sides[1] / np.minimum(one[4], other[4])
        better, worse = better[columns], worse[rows]
        (matches,) = ((overlaps >= self._threshold) & (better < worse)).nonzero()
        return better[matches], worse[matches]

    def _claim_in_turn(self, better: Indices, worse: Indices) -> None:
        """Go through pairs from `_matches`, and let each unclaimed better box claim the worse."""
        claims: dict[int, int] = {}
        for one, other in zip(better.tolist(), worse.tolist(), strict=True):
            if other in claims or one in claims:
                continue
            if self._turned is None or self._turned_match(one, other):
                claims[other] = one
        self.owners[list(claims)] = list(claims.values())

    def _turned_match(self, one: int, other: int) -> bool:
        import cv2

        assert self._turned is not None
        x, y, width, height, angle = self._turned[one].tolist()
        other_x, other_y, other_width, other_height, other_angle = self._turned[other].tolist()
        # Near the origin, float32 is precise enough.
        _, corners = cv2.rotatedRectangleIntersection(
            ((0, 0), (width, height), math.degrees(angle)),
            ((other_x - x, other_y - y), (other_width, other_height), math.degrees(other_angle)),
        )
        shared = 0 if corners is None else cv2.contourArea(corners)
        smaller = min(width * height, other_width * other_height)
        return shared > 0 and shared >= float(self._threshold) * smaller

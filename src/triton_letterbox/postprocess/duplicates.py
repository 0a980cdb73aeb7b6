"""Finding the boxes that show one object, among all those of a picture's tiles.

The overlap of two boxes is their IOS: the area of their intersection over that of the smaller. The
functions in `nms` do not serve here. They take a round of NumPy calls over all the boxes for each
one that they keep, and a picture's tiles can give hundreds of thousands.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.postprocess import oriented

Indices = NDArray[np.intp]

# These affect only the time and the memory.
_FEW_BOXES, _PAIRS_AT_ONCE, _TURNED_PAIRS_AT_ONCE = 320, 1 << 18, 1 << 10
# The corners of a rectangle of size 1 about the origin, in order, and the first one again.
_OUTLINE = np.array([[-1, 1, 1, -1, -1], [-1, -1, 1, 1, -1]])[..., None] / 2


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
        self._threshold = np.float32(threshold)
        self._groups, self._has_groups = groups, bool((groups != groups[:1]).any())
        self._turned = boxes if boxes.shape[1] == 5 else None
        if self._turned is None:
            upright, sides = boxes, boxes[:, 2:] - boxes[:, :2]
        else:
            upright, sides = oriented.enclosing(boxes), boxes[:, 2:4]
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
                claimers, claimed = self._matches(near_kept, near_worse)
                np.minimum.at(self.owners, claimed, claimers)
        if len(kept) == limit:
            return kept
        rest = self._keep(self._unclaimed(worse), limit - len(kept), claim_all)
        return np.concatenate([kept, rest])

    def _unclaimed(self, some: Indices) -> Indices:
        return some.compress(self.owners[some] == some)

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
        """Return the pairs of a better and a worse box that match, in the order of `worse`."""
        across, down = self._table.take(better, axis=1), self._table.take(worse, axis=1)
        touch = down[0, :, None] < across[2]
        touch &= down[1, :, None] < across[3]
        touch &= down[2, :, None] > across[0]
        touch &= down[3, :, None] > across[1]
        if self._has_groups:
            touch &= self._groups[worse, None] == self._groups[better]
        (pairs,) = touch.ravel().nonzero()  # several times as fast as in two dimensions
        rows = pairs // len(better)
        columns = pairs - rows * len(better)
        one, other = across.take(columns, axis=1), down.take(rows, axis=1)
        sides = np.minimum(one[2:4], other[2:4]) - np.maximum(one[:2], other[:2])
        with np.errstate(all="ignore"):
            overlaps = sides[0] * sides[1] / np.minimum(one[4], other[4])
        better, worse = better[columns], worse[rows]
        overlaps[better >= worse] = 0
        if self._turned is not None:
            # The upright boxes share at least as much as the turned ones, but for their rounding.
            (close,) = (overlaps >= 0.9 * self._threshold).nonzero()
            for start in range(0, len(close), _TURNED_PAIRS_AT_ONCE):
                some = close[start : start + _TURNED_PAIRS_AT_ONCE]
                overlaps[some] = _turned_ios(self._turned[better[some]], self._turned[worse[some]])
        (matches,) = (overlaps >= self._threshold).nonzero()
        return better[matches], worse[matches]

    def _claim_in_turn(self, better: Indices, worse: Indices) -> None:
        """Go through pairs from `_matches`, and let each unclaimed better box claim the worse."""
        claims: dict[int, int] = {}
        for one, other in zip(better.tolist(), worse.tolist(), strict=True):
            if other not in claims and one not in claims:
                claims[other] = one
        self.owners[list(claims)] = list(claims.values())


def _turned_ios(first: NDArray[np.float32], second: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return the IOS of each pair of oriented boxes, given as two arrays [K, 5].

    Moving each point of the second's outline to the nearest point in the first box gives an outline
    of their intersection. OpenCV's `rotatedRectangleIntersection` is not used, because for some
    nearly equal rectangles, which is what duplicates are, it finds half the area or none.
    """
    x, y, width, height, angle = first.T.astype(np.float64)
    other_x, other_y, other_width, other_height, other_angle = second.T.astype(np.float64)
    # These are the second's corners [2, 5, K], where the first is upright and about the origin.
    outline = _OUTLINE[0] * other_width + 1j * _OUTLINE[1] * other_height
    outline *= np.exp(1j * (other_angle - angle))
    outline += (other_x - x + 1j * (other_y - y)) * np.exp(-1j * angle)
    corners = np.stack([outline.real, outline.imag])
    starts, sides = corners[:, :-1], np.diff(corners, axis=1)
    reach = np.stack([width, height])[:, None] / 2
    # A moved side bends only where it crosses one of the four lines that bound the first box.
    with np.errstate(all="ignore"):
        bends = np.concatenate([(-reach - starts) / sides, (reach - starts) / sides])
    bends = np.sort(np.fmin(np.fmax(bends, 0), 1), axis=0)  # these two also replace NaN
    steps = np.concatenate([np.zeros_like(bends[:1]), bends, np.ones_like(bends[:1])])
    xs, ys = (starts[:, None] + steps * sides[:, None]).clip(-reach[:, None], reach[:, None])
    shared = ((xs[1:] + xs[:-1]) * (ys[1:] - ys[:-1])).sum(axis=(0, 1)) / 2
    smaller = np.minimum(width * height, other_width * other_height)
    return np.asarray(shared / np.where(smaller > 0, smaller, np.inf))

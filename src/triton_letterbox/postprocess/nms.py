"""Non-maximum suppression for a whole batch at once.

OpenCV's NMSBoxes is not used: it takes any two boxes without area for duplicates, cannot stop
at a number of detections, and needs a call for each image.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.postprocess.candidates import Candidates

MAX_CANDIDATES = 30_000  # for each image, like Ultralytics' max_nms
# Ultralytics moves each class this far from the last. Classes are kept apart here without that,
# but the float32 rounding of the moved corners decides the overlaps that are near the threshold.
_CLASS_OFFSET = 7680


class Rules(NamedTuple):
    """How to suppress the boxes of N images.

    Attributes:
        iou: [N], the overlap above which the worse of two boxes is dropped.
        limits: [N], the most boxes that are wanted.
        is_agnostic: whether boxes of different classes are compared.
        pixel: [N, 2], the size of a source's pixel on the canvas.
    """

    iou: NDArray[np.float32]
    limits: NDArray[np.intp]
    is_agnostic: bool
    pixel: NDArray[np.float32]

    def groups(self, ranked: Candidates) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return an order that brings the boxes that compete together, and their groups in it."""
        if self.is_agnostic:
            return np.arange(len(ranked.images)), ranked.images
        groups = ranked.images * (ranked.classes.max() + 1) + ranked.classes
        # NumPy sorts 16-bit numbers by radix, which is several times as fast.
        order = groups.astype(np.min_scalar_type(groups.max())).argsort(kind="stable")
        return order, groups[order]

    def offsets(self, ranked: Candidates) -> NDArray[np.float32]:
        """Return how far Ultralytics moves each box across and down before it compares them."""
        return ranked.classes.astype(np.float32) * np.float32(
            _CLASS_OFFSET * (not self.is_agnostic)
        )


# Takes ranked boxes, and returns the indices of those that it keeps, rising.
Method = Callable[[Candidates, Rules], NDArray[np.intp]]


def suppress(ranked: Candidates, rules: Rules, method: Method) -> Candidates:
    """Drop the duplicates. `ranked` and the result are in the order of `Candidates.ranked`.

    No box depends on a worse one, so an image's worst are looked at only if its best fall short.
    """
    batch_size = len(rules.limits)
    offered = np.minimum(ranked.counts(batch_size), MAX_CANDIDATES)
    reach = np.minimum(np.maximum(4 * rules.limits, 256), offered)
    while True:
        some = ranked.first(reach)
        kept = some.take(method(some, rules))
        short = (offered > reach) & (kept.counts(batch_size) < rules.limits)
        if not short.any():
            return kept
        reach = np.where(short, np.minimum(4 * reach, offered), reach)


def greedy(ranked: Candidates, rules: Rules) -> NDArray[np.intp]:
    """Drop each box that overlaps a better, kept one of its group by more than `iou`.

    Each round keeps the best remaining box of every group, and drops its duplicates. So the Python
    loop grows with the detections of the fullest group, and not with the batch.
    """
    left, groups = rules.groups(ranked)
    table = np.empty((6, len(left)), np.float32)  # x1, y1, x2, y2, area, iou
    np.add(ranked.boxes.T, rules.offsets(ranked), out=table[:4])
    table[4] = (table[2] - table[0]) * (table[3] - table[1])
    table[5] = rules.iou[ranked.images]
    table = table.take(left, axis=1)

    kept = np.zeros(len(left), bool)
    opens_group = np.ones(len(left) + 1, bool)
    for _ in range(rules.limits.max()):
        if not len(left):
            break
        opens_group = opens_group[: len(left) + 1]
        np.not_equal(groups[1:], groups[:-1], out=opens_group[1:-1])
        opens_group[-1] = True
        (edges,) = opens_group.nonzero()
        firsts = edges[:-1]
        kept[left[firsts]] = True

        best = table[:5].take(firsts, axis=1).repeat(edges[1:] - firsts, axis=1)
        sides = np.minimum(table[2:4], best[2:4]) - np.maximum(table[:2], best[:2])
        np.maximum(sides, 0, out=sides)
        shared = sides[0] * sides[1]
        done = shared / (best[4] + table[4] - shared) > table[5]
        done[firsts] = True
        (rest,) = (~done).nonzero()
        left, groups, table = left[rest], groups[rest], table.take(rest, axis=1)
    return kept.nonzero()[0]


def greedy_inclusive(ranked: Candidates, rules: Rules) -> NDArray[np.intp]:
    """As `greedy`, but a box also covers the source's pixel at its far corner, as in SCRFD."""
    boxes = ranked.boxes.copy()
    boxes[:, 2:] += rules.pixel[ranked.images]
    return greedy(ranked._replace(boxes=boxes), rules)

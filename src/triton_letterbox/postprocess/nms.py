"""Class-wise non-maximum suppression for a whole batch at once.

OpenCV's NMSBoxes is not used: it takes any two boxes without area for duplicates, cannot stop
at a number of detections, and needs a call for each image.
"""

import numpy as np

from triton_letterbox.postprocess.candidates import Candidates

MAX_CANDIDATES = 30_000  # for each image, like Ultralytics' max_nms
# Ultralytics moves each class this far from the last. Classes are kept apart here without that,
# but the float32 rounding of the moved corners decides the overlaps that are near the threshold.
_CLASS_OFFSET = 7680


def suppress(ranked: Candidates, iou: float, max_detections: int) -> Candidates:
    """Drop each box that overlaps a better, kept one of its image and class by more than `iou`.

    `ranked` and the result are in the order of `Candidates.ranked`.

    No box depends on a worse one, so an image's worst are looked at only if its best fall short.
    """
    offered, ranks = ranked.counts(), ranked.ranks()
    reach = min(4 * max_detections, MAX_CANDIDATES)
    kept = _survivors(ranked.take((ranks < reach).nonzero()[0]), iou, max_detections)
    short = (offered > reach) & (kept.counts() < max_detections)
    if short.any():
        wanted = ranks < np.where(short, MAX_CANDIDATES, reach)[ranked.images]
        kept = _survivors(ranked.take(wanted.nonzero()[0]), iou, max_detections)
    return kept


def _survivors(ranked: Candidates, iou: float, max_detections: int) -> Candidates:
    """Return the boxes that NMS keeps, at most `max_detections` for each image and class.

    Each round keeps the best remaining box of every image and class, and drops its duplicates. So
    the Python loop grows with the detections of the fullest class, and not with the batch.
    """
    groups = (ranked.images << 32) + ranked.classes
    left = groups.argsort(kind="stable")
    groups = groups[left]
    table = np.empty((5, len(left)), np.float32)  # x1, y1, x2, y2, area
    table[:4] = ranked.xyxy.take(left, axis=0).T
    table[:4] += ranked.classes[left].astype(np.float32) * _CLASS_OFFSET
    table[4] = (table[2] - table[0]) * (table[3] - table[1])

    kept = np.zeros(len(left), bool)
    opens_group = np.ones(len(left) + 1, bool)
    for _ in range(max_detections):
        if not len(left):
            break
        opens_group = opens_group[: len(left) + 1]
        opens_group[1:-1], opens_group[-1] = groups[1:] != groups[:-1], True
        (edges,) = opens_group.nonzero()
        firsts = edges[:-1]
        kept[left[firsts]] = True

        best = table.take(firsts, axis=1).repeat(edges[1:] - firsts, axis=1)
        sides = np.minimum(table[2:4], best[2:4]) - np.maximum(table[:2], best[:2])
        np.maximum(sides, 0, out=sides)
        shared = sides[0] * sides[1]
        done = shared / (best[4] + table[4] - shared) > iou
        done[firsts] = True
        (rest,) = (~done).nonzero()
        left, groups, table = left[rest], groups[rest], table.take(rest, axis=1)
    return ranked.take(kept.nonzero()[0])

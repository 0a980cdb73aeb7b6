"""Oriented boxes, each a centre x, a centre y, a width, a height and an angle in radians."""

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.postprocess.candidates import Candidates
from triton_letterbox.postprocess.nms import Rules

_PAIRS_AT_ONCE = 1 << 13
# These affect only the speed. Boxes often stand in rows or columns, and seldom along this slant.
_NEIGHBOUR_ROUNDS, _SLANT, _GROUP_SPACING = 3, 0.618, 1e6
_EPSILON, _FARTHEST = np.float32(1e-7), 100  # the bounds of a distance, as in Ultralytics


def suppress(ranked: Candidates, rules: Rules) -> NDArray[np.intp]:
    """Drop each box that overlaps any better one of its group, even one that is itself dropped.

    That is Ultralytics' rule for oriented boxes. The overlap is ProbIoU.
    """
    assert ranked.extras is not None
    order, groups = rules.groups(ranked)
    centres = ranked.boxes[:, :2].T + rules.offsets(ranked)
    table = np.vstack([centres, _covariances(ranked.boxes, ranked.extras[:, 0])]).take(order, 1)
    iou = rules.iou[ranked.images[order]]
    kept = np.ones(len(order), bool)

    def compare(better: NDArray[np.intp], worse: NDArray[np.intp]) -> None:
        overlap = _overlap(table.take(better, axis=1), table.take(worse, axis=1))
        kept[worse[overlap > iou[worse]]] = False

    # Most duplicates are found cheaply, beside a better box when a group is sorted along a slant.
    along = ranked.boxes[order, 0] + ranked.boxes[order, 1] * _SLANT
    left = (groups * _GROUP_SPACING + along).argsort()
    for _ in range(_NEIGHBOUR_ROUNDS):
        (pairs,) = (groups[left[:-1]] == groups[left[1:]]).nonzero()
        one, other = left[pairs], left[pairs + 1]
        compare(np.minimum(one, other), np.maximum(one, other))
        left = left[kept[left]]

    # Those that are left meet every better box of their group.
    firsts = groups.searchsorted(groups[left])
    rivals = left - firsts
    ends = rivals.cumsum()
    cuts = ends.searchsorted(np.arange(_PAIRS_AT_ONCE, ends[-1], _PAIRS_AT_ONCE))
    for some in np.split(np.arange(len(left)), np.unique(cuts)):
        counts = rivals[some]
        worse = left[some].repeat(counts)
        better = np.arange(len(worse)) + (firsts[some] + counts - counts.cumsum()).repeat(counts)
        compare(better, worse)
    return np.sort(order[kept])


def _covariances(boxes: NDArray[np.float32], angles: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the variances in x and y, and the covariance, of the points in each box, [3, K]."""
    along, across = boxes[:, 2:].T ** 2 / 12
    cos, sin = np.cos(angles), np.sin(angles)
    in_x, in_y = along * cos**2 + across * sin**2, along * sin**2 + across * cos**2
    return np.stack([in_x, in_y, (along - across) * cos * sin])


def _overlap(first: NDArray[np.float32], second: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return 1 less the Hellinger distance of pairs of Gaussians, given as mean and covariance."""
    (dx, dy), (xx, yy, xy) = first[:2] - second[:2], first[2:] + second[2:]
    joint = xx * yy - xy**2
    each = [np.maximum(one[2] * one[3] - one[4] ** 2, 0) for one in (first, second)]
    apart = (yy * dx**2 + xx * dy**2 - 2 * xy * dx * dy) / (4 * (joint + _EPSILON))
    unlike = np.log(joint / (4 * np.sqrt(each[0] * each[1]) + _EPSILON) + _EPSILON) / 2
    bhattacharyya = (apart + unlike).clip(_EPSILON, _FARTHEST)
    return np.asarray(1 - np.sqrt(1 - np.exp(-bhattacharyya) + _EPSILON))


def to_source(
    boxes: NDArray[np.float32],
    shift: NDArray[np.float32],
    scale: NDArray[np.float32],
    is_stretched: bool,
) -> NDArray[np.float32]:
    """Map boxes [K, 5] from the canvas to their sources, given the shift and scale [K, 2] of each.

    In a stretched picture a rectangle maps to a parallelogram. The result then has its centre, its
    area, and the side that was the width.
    """
    mapped = boxes.astype(np.float64)
    mapped[:, :2] = (mapped[:, :2] - shift) / scale
    if is_stretched:
        angle = mapped[:, 4].copy()
        x, y = np.cos(angle) / scale[:, 0], np.sin(angle) / scale[:, 1]
        length = np.hypot(x, y)
        mapped[:, 2] *= length
        mapped[:, 3] /= length * scale[:, 0] * scale[:, 1]
        mapped[:, 4] += (np.arctan2(y, x) - angle + np.pi) % (2 * np.pi) - np.pi
    else:
        mapped[:, 2:4] /= scale
    return mapped.astype(np.float32)


def enclosing(boxes: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the corners [K, 4] of the upright boxes around oriented ones [K, 5]."""
    width, height = abs(boxes[:, 2:4].T)
    cos, sin = abs(np.cos(boxes[:, 4])), abs(np.sin(boxes[:, 4]))
    reach = np.stack([width * cos + height * sin, width * sin + height * cos], axis=1) / 2
    return np.hstack([boxes[:, :2] - reach, boxes[:, :2] + reach])

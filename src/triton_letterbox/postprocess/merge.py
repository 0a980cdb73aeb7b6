"""Joining the results of a picture's tiles into one, with SAHI's arithmetic."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core import geometry, masks
from triton_letterbox.core.geometry import Size
from triton_letterbox.core.results import Found
from triton_letterbox.core.settings import DetectSettings
from triton_letterbox.postprocess import oriented
from triton_letterbox.postprocess.duplicates import Duplicates, Indices
from triton_letterbox.postprocess.results import clips_keypoints


def merged(
    parts: Sequence[Found],
    corners: Sequence[tuple[int, int]],
    source_wh: Size,
    settings: DetectSettings,
    max_detections: int,
) -> Found:
    """Return one image's results in the whole source's pixels, best first.

    Each of `parts`, of which there is at least one, holds a tile's results in that tile's pixels.
    `corners` has the left and top of each tile. Under `tile_merge=nms` a box's duplicates are
    dropped, and under `greedy_nmm` it grows to enclose them.
    """

    def column(name: str) -> Any:
        columns = [getattr(part, name) for part in parts]
        return None if any(each is None for each in columns) else np.concatenate(columns)

    boxes, scores, classes = column("boxes"), column("scores"), column("classes")
    counts = [len(part.scores) for part in parts]
    shifts = np.array(corners, np.float64)[:, [0, 1, 0, 1]].repeat(counts, axis=0)
    (ranked,) = ((boxes[:, 0] < boxes[:, 2]) & (boxes[:, 1] < boxes[:, 3])).nonzero()
    # SAHI shifts and grows boxes in float64, but sorts and groups them in float32.
    exact = boxes + shifts
    boxes = exact.astype(np.float32)
    ranked = ranked[_ranking(boxes.take(ranked, axis=0), scores[ranked])]
    if (turned := column("oriented_boxes")) is not None:
        turned[:, :2] += shifts[:, :2]

    grows, threshold = settings.tile_merge == "greedy_nmm", settings.tile_merge_threshold
    groups = np.zeros(len(ranked), np.int32) if settings.agnostic_nms else classes[ranked]
    compared = boxes if turned is None else turned
    duplicates = Duplicates(compared.take(ranked, axis=0), groups, threshold)
    kept = named_by = ranked[duplicates.keep(max_detections, claim_all=grows)]
    if grows:
        places = np.full(len(exact), -1)
        places[kept] = np.arange(len(kept))
        owners = ranked[duplicates.owners]
        claimed = (owners != ranked) & (places[owners] >= 0)
        members, owners = ranked[claimed], places[owners[claimed]]
        boxes, named_by = _grown(exact, scores, kept, members, owners, threshold)
    else:
        boxes = boxes[kept]

    labels: list[str] = []
    for part in parts:
        labels += part.labels
    if (keypoints := column("keypoints")) is not None:
        keypoints = keypoints[kept]
        keypoints[..., :2] += shifts[kept, None, :2]
        if clips_keypoints(settings):
            keypoints = geometry.points_to_source(keypoints, 0, 1, source_wh)
    if turned is not None:  # A tile's upright box ends at its edge, and the turned one does not.
        boxes = geometry.boxes_to_source(oriented.enclosing(turned[kept]), 0, 1, source_wh)
    return Found(
        boxes,
        scores[kept],
        classes[named_by],
        [labels[each] for each in named_by.tolist()],
        masks=None if parts[0].masks is None else _masks(parts, corners, kept, source_wh),
        keypoints=keypoints,
        oriented_boxes=None if turned is None else turned[kept],
        ignored_iou=any(part.ignored_iou for part in parts),
    )


def _ranking(boxes: NDArray[np.float32], scores: NDArray[np.float32]) -> Indices:
    """Return the order of falling score, and then of rising x1, y1, x2, y2 and index."""
    # Complex numbers sort by both their parts, so few boxes need the slower sort by five keys.
    keys = boxes[:, 0] * 1j - scores
    order: Indices = keys.argsort()
    keys = keys[order]
    equals_previous = np.zeros(len(keys) + 1, bool)
    equals_previous[1:-1] = keys[1:] == keys[:-1]
    has_tie = equals_previous[:-1] | equals_previous[1:]
    tied = order[has_tie]
    order[has_tie] = tied[np.lexsort((tied, *boxes[tied].T[::-1], -scores[tied]))]
    return order


def _grown(
    boxes: NDArray[np.float64],
    scores: NDArray[np.float32],
    kept: Indices,
    members: Indices,
    owners: Indices,
    threshold: float,
) -> tuple[NDArray[np.float32], Indices]:
    """Return the `kept` boxes grown around their duplicates, and the box whose class each takes.

    `members` are the duplicates, best first, and `owners` their places in `kept`. Each is tested
    again, against the box as it has grown so far, and is lost if it fails. One that passes with an
    equal score gives its class.
    """
    grown, named_by = boxes.take(kept, axis=0).T.copy(), kept.copy()
    ties = np.where(scores[members] == scores[kept][owners], members, -1)
    columns: list[Any] = [owners, ties, *boxes.take(members, axis=0).T]
    # Memory views and conditional expressions are several times as fast as arrays and `min`.
    lefts, tops, rights, bottoms = (each.data for each in grown)
    for owner, tied, x1, y1, x2, y2 in zip(*(each.data for each in columns), strict=True):
        left, top, right, bottom = lefts[owner], tops[owner], rights[owner], bottoms[owner]
        if threshold:  # The two then touch, since they matched before.
            width = (x2 if x2 < right else right) - (x1 if x1 > left else left)
            height = (y2 if y2 < bottom else bottom) - (y1 if y1 > top else top)
            area, own_area = (x2 - x1) * (y2 - y1), (right - left) * (bottom - top)
            if width * height / (area if area < own_area else own_area) < threshold:
                continue
        if x1 < left:
            lefts[owner] = x1
        if y1 < top:
            tops[owner] = y1
        if x2 > right:
            rights[owner] = x2
        if y2 > bottom:
            bottoms[owner] = y2
        if tied >= 0:
            named_by[owner] = tied
    return grown.T.astype(np.float32, order="C"), named_by


def _masks(
    parts: Sequence[Found], corners: Sequence[tuple[int, int]], kept: Indices, source_wh: Size
) -> masks.Masks:
    """Return the masks of the `kept` results, which are counted through all the parts."""
    ends = np.cumsum([len(part.scores) for part in parts])
    rles = []
    for index, part in zip(kept.tolist(), ends.searchsorted(kept, "right").tolist(), strict=True):
        own = parts[part].masks
        assert own is not None
        _, height, width = own.shape
        rle = own.rle[index - ends[part]]  # counted from the part's end
        rles.append(masks.pasted(rle, (width, height), corners[part], source_wh))
    return masks.Masks(rles, *source_wh[::-1])

"""Seeded detections in the tiles of a picture, as `merged` takes them."""

import numpy as np

from triton_letterbox.core import tiles
from triton_letterbox.core.results import Found
from triton_letterbox.core.settings import DetectSettings


def part(boxes, scores, classes=None, **more):
    classes = np.int32([0] * len(scores) if classes is None else classes)
    labels = [f"class {each}" for each in classes]
    return Found(np.float32(boxes).reshape(-1, 4), np.float32(scores), classes, labels, **more)


def merging(method="greedy_nmm", threshold=0.5, agnostic=False):
    return DetectSettings(
        detector="net",
        tile_size=640,
        tile_merge=method,
        tile_merge_threshold=threshold,
        agnostic_nms=agnostic,
    )


def scene(seed, most=40):
    """The parts, their corners and the source's size, with up to `most` boxes in a part.

    Most scenes have few different scores and coordinates, so that there are ties of every kind.
    Steps of 0.1 and 1/3 put overlaps on either side of a threshold, by their rounding alone.
    """
    random = np.random.default_rng(seed)
    step = random.choice([0, 0.1, 1 / 3, 1, 4])
    tile = int(random.choice([4, 10, 40]) * max(step, 1))
    source_wh = tuple(int(side) for side in random.integers(tile // 2, 3 * tile, 2))
    rectangles = tiles.grid(source_wh, (tile, tile), random.choice([0, 0.2, 0.5]))
    rectangles += [(0, 0, *source_wh)] * (len(rectangles) > 1)
    levels, classes = random.choice([1, 4, 1000]), random.choice([1, 3, 80])
    longest, parts = random.choice([0.1, 0.3, 1]), []
    for _, _, *size in rectangles:
        count = random.integers(most + 1)
        near = random.uniform(-0.1, 1, (count, 2)) * size
        boxes = np.hstack([near, near + random.uniform(0, longest, (count, 2)) * size])
        boxes = ((boxes / step).round() * step if step else boxes).clip(0, size * 2)
        scores = np.sort(random.integers(1, levels + 1, count))[::-1] / levels
        parts.append(part(boxes, scores, random.integers(classes, size=count)))
    return parts, [each[:2] for each in rectangles], source_wh


def rows(found):
    """Each result as its score, its corners and its class."""
    return [
        (score, *box, class_)
        for score, box, class_ in zip(
            found.scores.tolist(), found.boxes.tolist(), found.classes.tolist(), strict=True
        )
    ]

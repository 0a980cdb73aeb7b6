"""Drawing detections on the pictures that they were found in."""

import colorsys
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from triton_letterbox.cli.job.captions import Captions, Colour, Point
from triton_letterbox.core.masks import Masks
from triton_letterbox.core.results import Found

_THINNEST_LINE = 2
# A line is this many times thinner than the picture's longer side, and than its box's.
_LINES_IN_PICTURE, _LINES_IN_BOX = 400, 40
_GOLDEN_RATIO = 0.618034  # steps of it keep hues apart
_MASK_OPACITY = 128
_CLASSES_SHOWN = 5  # of a classifier's
_SEEN = 0.5  # a key point with less confidence is not drawn
# COCO's points are the nose, then left and right: eyes, ears, shoulders, elbows, wrists, hips,
# knees and ankles.
_BODY_POINTS = 17
_CHAINS = ((3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12))
_LIMBS = [limb for chain in _CHAINS for limb in itertools.pairwise(chain)]


class Decoded(NamedTuple):
    """RGB pixels [height, width, 3], and how many of them span a source pixel, across and down."""

    pixels: NDArray[np.uint8]
    scale: tuple[float, float]


def _outlines(found: Found) -> NDArray[Any]:
    """Return the corners of each box, or of each oriented box, in turn: [count, 4, 2]."""
    if (oriented := found.oriented_boxes) is None:
        return found.boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
    x, y, width, height, angle = oriented.T[..., None]
    turned = (width * [-1, 1, 1, -1] + 1j * height * [-1, -1, 1, 1]) / 2 * np.exp(1j * angle)
    return np.stack([x + turned.real, y + turned.imag], axis=-1)


def _tint(
    picture: Image.Image,
    decoded: Decoded,
    masks: Masks,
    boxes: NDArray[Any],
    colours: Sequence[Colour],
) -> None:
    """Lay each mask over the picture in its colour. Where they overlap, the best one shows.

    A mask lies within its box, so the rest of a large picture is never touched.
    """
    for index in reversed(range(len(masks))):
        around = np.clip(boxes[index] + [-1, -1, 2, 2], 0, masks.shape[:0:-1] * 2).astype(int)
        x1, y1, x2, y2 = around.tolist()
        left, top, right, bottom = np.rint(around * (decoded.scale * 2)).astype(int).tolist()
        if not (under := decoded.pixels[top:bottom, left:right]).size:
            continue
        patch = Image.fromarray(under)
        patch.paste(colours[index], mask=Image.new("L", patch.size, _MASK_OPACITY))
        mask = Image.fromarray(masks[index][y1:y2, x1:x2])
        picture.paste(patch, (left, top), mask.resize(patch.size, Image.Resampling.NEAREST))


def _mark_points(
    pen: ImageDraw.ImageDraw, points: NDArray[Any], scale: Point, colour: Colour, line: int
) -> None:
    """Draw the key points that are likely to be seen, and the limbs if they are a person's."""
    is_shown = np.isfinite(points).all(axis=1) & (points[:, 2:] >= _SEEN).all(axis=1)
    places = (points[:, :2] * scale).tolist()
    for first, second in _LIMBS if len(points) == _BODY_POINTS else ():
        if is_shown[first] and is_shown[second]:
            pen.line((*places[first], *places[second]), colour, line)
    radius = 1.5 * line
    for x, y in itertools.compress(places, is_shown):
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), colour, "black")


def _texts(found: Found) -> list[str]:
    """Return each detection's caption. The class from a second model has a line of its own."""
    texts = [f"{name} {score:.2f}" for name, score in zip(found.labels, found.scores, strict=True)]
    for index, name in enumerate(found.second_labels or ()):
        score = "" if found.second_scores is None else f" {found.second_scores[index]:.2f}"
        texts[index] += f"\n{name}{score}" if name else ""
    return texts


def _colour(number: int) -> Colour:
    """Return a class's colour, which is the same in every job, and pale enough for black text."""
    hue = number * _GOLDEN_RATIO % 1
    return tuple(round(255 * value) for value in colorsys.hsv_to_rgb(hue, 0.6, 1))


def draw(decoded: Decoded, found: Found) -> Image.Image:
    """Return a copy of the picture with what was found."""
    picture, scale, texts = Image.fromarray(decoded.pixels), decoded.scale, _texts(found)
    colours = [*map(_colour, found.classes.tolist())]
    if found.masks:
        _tint(picture, decoded, found.masks, found.boxes, colours)
    pen, captions = ImageDraw.Draw(picture), Captions(picture)
    thickest = max(round(max(picture.size) / _LINES_IN_PICTURE), _THINNEST_LINE)
    if not len(found.boxes):  # a classifier's
        captions.list_in_corner(texts[:_CLASSES_SHOWN], colours, thickest)
        return picture
    scaled = _outlines(found) * scale
    in_proportion = np.ptp(scaled, axis=1).max(axis=1) / _LINES_IN_BOX
    lines = in_proportion.clip(_THINNEST_LINE, thickest).round().astype(int).tolist()
    outlines = scaled.tolist()
    for corners, colour, line in zip(outlines, colours, lines, strict=True):
        # Going round once more rounds the last corner too.
        pen.line([*map(tuple, corners + corners[:2])], colour, line, "curve")
    if found.keypoints is not None:
        for points, colour, line in zip(found.keypoints, colours, lines, strict=True):
            _mark_points(pen, points, scale, colour, line)
    for caption in zip(texts, outlines, colours, lines, strict=True):  # the best chooses first
        captions.add(*caption)
    return picture

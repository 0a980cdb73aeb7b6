"""Drawing detections on the pictures that they were found in."""

import colorsys
import functools
import itertools
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from letterbox_client import Record
from triton_letterbox.core.masks import Masks
from triton_letterbox.core.pictures import HostPicture
from triton_letterbox.core.results import Found
from triton_letterbox.core.settings import MB, Settings
from triton_letterbox.decode.cpu.decoder import CpuDecoder
from triton_letterbox.decode.interface import Resources
from triton_letterbox.pipeline.plan import plan_letterbox
from triton_letterbox.runtime.counters import Counters
from triton_letterbox.runtime.gpu_budget import GpuBudget
from triton_letterbox.runtime.host_budget import HostBudget
from triton_letterbox.runtime.share import ALONE

log = logging.getLogger(__name__)

_LONGEST_SIDE = 16384  # a larger picture is drawn smaller
_GOLDEN_RATIO = 0.618034  # steps of it keep hues apart
_MASK_OPACITY = 128
_CLASSES_SHOWN = 5  # of a classifier's
_SEEN = 0.5  # a key point with less confidence is not drawn
# COCO's points are the nose, then left and right: eyes, ears, shoulders, elbows, wrists, hips,
# knees and ankles.
_BODY_POINTS = 17
_CHAINS = ((3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12))
_LIMBS = [limb for chain in _CHAINS for limb in itertools.pairwise(chain)]

Colour = tuple[int, ...]
Point = Sequence[float]


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Return DejaVu Sans if it is installed, since Pillow's own font has little beyond ASCII."""
    try:
        return ImageFont.truetype("DejaVuSans.ttf", size)
    except OSError:
        return ImageFont.load_default(size)


def _outlines(found: Found) -> NDArray[Any]:
    """Return the corners of each box, or of each oriented box, in turn: [count, 4, 2]."""
    if (oriented := found.oriented_boxes) is None:
        return found.boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
    x, y, width, height, angle = oriented.T[..., None]
    turned = (width * [-1, 1, 1, -1] + 1j * height * [-1, -1, 1, 1]) / 2 * np.exp(1j * angle)
    return np.stack([x + turned.real, y + turned.imag], axis=-1)


def _tint(picture: Image.Image, masks: Masks, colours: Sequence[Colour]) -> None:
    """Lay each mask over the picture in its colour. Where they overlap, the best one shows."""
    layer = Image.new("RGBA", masks.shape[:0:-1])
    for index in reversed(range(len(masks))):
        layer.paste((*colours[index], _MASK_OPACITY), mask=Image.fromarray(masks[index]))
    layer = layer.resize(picture.size, Image.Resampling.NEAREST)
    picture.paste(layer, mask=layer)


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


def _caption(
    picture: Image.Image, text: str, at: Point, colour: Colour, line: int, is_above: bool
) -> float:
    """Write on a plate above or below the point `at`, inside the picture. Return its lower edge."""
    pen, font = ImageDraw.Draw(picture), _font(6 * line)
    width, height = (end + line for end in pen.textbbox((line, line), text, font)[2:])
    x = max(min(at[0], picture.width - width), 0)
    y = max(min(at[1] - height * is_above, picture.height - height), 0)
    pen.rectangle((x, y, x + width, y + height), colour)
    pen.text((x + line, y + line), text, "black", font)
    return y + height


class Painter:
    """Draws detections. It decodes by the model's rules, so the boxes are in the right frame."""

    def __init__(self, model: Settings) -> None:
        whole = Settings(width=_LONGEST_SIDE, height=_LONGEST_SIDE, enlarge=False)
        self._settings = replace(
            whole,
            exif=model.exif,
            background=model.background,
            max_pixels=model.max_pixels,
            max_bytes=model.max_bytes,
        )
        budget = HostBudget(whole.host_memory_mb * MB, os.getpid(), ALONE)
        resources = Resources(
            self._settings, None, 1, GpuBudget(0), budget, Counters(), os.getpid()
        )
        self._decoder = CpuDecoder(resources, is_first=True)
        self._hues: dict[int, float] = {}

    def _colour(self, number: int) -> Colour:
        """Return a class's colour, pale enough for black text. Hues go in order of first use."""
        hue = self._hues.setdefault(number, len(self._hues) * _GOLDEN_RATIO % 1)
        return tuple(round(255 * value) for value in colorsys.hsv_to_rgb(hue, 0.6, 1))

    def draw(self, source: Record, found: Found) -> Image.Image | None:
        """Return the picture with what was found, or warn and return None if it does not decode."""
        plan = plan_letterbox([memoryview(source.data)], self._settings)
        decoded = self._decoder.decode_one(plan.images[0]) if plan.images else plan.errors[0]
        if not isinstance(decoded, HostPicture):
            log.warning("%s is not drawn: %s", source, decoded and decoded.message)
            return None
        picture, at = Image.fromarray(decoded.pixels), plan.views[0][0].placement
        colours, scale = [*map(self._colour, found.classes.tolist())], (at.scale_x, at.scale_y)
        if found.masks:
            _tint(picture, found.masks, colours)
        pen, line = ImageDraw.Draw(picture), max(round(max(picture.size) / 400), 2)
        texts = [
            f"{name} {score:.2f}" for name, score in zip(found.labels, found.scores, strict=True)
        ]
        if not len(found.boxes):  # a classifier's
            bottom = 0.0
            for text, colour in zip(texts[:_CLASSES_SHOWN], colours, strict=False):
                bottom = _caption(picture, text, (0, bottom), colour, line, is_above=False)
            return picture
        outlines = _outlines(found) * scale
        for corners, colour in zip(outlines.tolist(), colours, strict=True):
            # Going round once more rounds the last corner too.
            pen.line([*map(tuple, corners + corners[:2])], colour, line, "curve")
        if found.keypoints is not None:
            for points, colour in zip(found.keypoints, colours, strict=True):
                _mark_points(pen, points, scale, colour, line)
        for index in reversed(range(len(texts))):  # the best on top
            highest = min(outlines[index].tolist(), key=lambda corner: corner[::-1])
            _caption(picture, texts[index], highest, colours[index], line, is_above=True)
        return picture

    def close(self) -> None:
        self._decoder.close()

"""Drawing boxes on the pictures that they were found in."""

import colorsys
import functools
import logging
import os
from dataclasses import replace

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from letterbox_client import Record
from triton_letterbox.core.pictures import HostPicture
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


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Return DejaVu Sans if it is installed, since Pillow's own font has little beyond ASCII."""
    try:
        return ImageFont.truetype("DejaVuSans.ttf", size)
    except OSError:
        return ImageFont.load_default(size)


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

    def _colour(self, number: int) -> tuple[int, ...]:
        """Return a class's colour, pale enough for black text. Hues go in order of first use."""
        hue = self._hues.setdefault(number, len(self._hues) * _GOLDEN_RATIO % 1)
        return tuple(round(255 * value) for value in colorsys.hsv_to_rgb(hue, 0.6, 1))

    def draw(
        self,
        source: Record,
        boxes: list[list[float]],
        scores: list[float],
        classes: list[int],
        labels: list[str],
    ) -> Image.Image | None:
        """Return the picture with its boxes, or warn and return None if it does not decode."""
        plan = plan_letterbox([memoryview(source.data)], self._settings)
        decoded = self._decoder.decode_one(plan.images[0]) if plan.images else plan.errors[0]
        if not isinstance(decoded, HostPicture):
            log.warning("%s is not drawn: %s", source, decoded and decoded.message)
            return None
        picture, at = Image.fromarray(decoded.pixels), plan.views[0][0].placement
        pen, line = ImageDraw.Draw(picture), max(round(max(picture.size) / 400), 2)
        font = _font(6 * line)
        corners = np.sort(np.reshape(boxes, (-1, 2, 2)) * (at.scale_x, at.scale_y), axis=1).tolist()
        for (low, high), number in zip(corners, classes, strict=True):
            pen.rectangle((*low, *high), outline=self._colour(number), width=line)
        for index in reversed(range(len(boxes))):  # the best on top
            text, (left, top) = f"{labels[index]} {scores[index]:.2f}", corners[index][0]
            *_, width, height = pen.textbbox((line, line), text, font)
            x, y = max(min(left, picture.width - width - line), 0), max(top - height - line, 0)
            pen.rectangle((x, y, x + width + line, y + height + line), self._colour(classes[index]))
            pen.text((x + line, y + line), text, "black", font)
        return picture

    def close(self) -> None:
        self._decoder.close()

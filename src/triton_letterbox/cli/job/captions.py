"""Writing captions on a picture, so that none covers another."""

import functools
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, ...]
Point = Sequence[float]


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Return DejaVu Sans if it is installed, since Pillow's own font has little beyond ASCII."""
    try:
        return ImageFont.truetype("DejaVuSans.ttf", size)
    except OSError:
        return ImageFont.load_default(size)


class Captions:
    """The captions of one picture. Each is black text on a plate, sized for a `line` thickness."""

    def __init__(self, picture: Image.Image) -> None:
        self._size, self._pen = picture.size, ImageDraw.Draw(picture)
        self._plates = np.empty((0, 4))

    def list_in_corner(self, texts: Sequence[str], colours: Sequence[Colour], line: int) -> None:
        """Write the texts one under another, from the top left."""
        top = 0.0
        for text, colour in zip(texts, colours, strict=False):
            plate = self._plate((0, top), self._measure(text, line))
            self._write(text, plate, colour, line)
            top = plate[3]

    def add(self, text: str, corners: Sequence[Point], colour: Colour, line: int) -> None:
        """Write above the outline with these corners, or else under it, or else just inside it.

        The caption is left out if earlier ones are in all three places.
        """
        size = self._measure(text, line)
        x, top = min(corners, key=lambda corner: (corner[1], corner[0]))
        lowest = min(corners, key=lambda corner: (-corner[1], corner[0]))
        for at in (x, top - size[1]), lowest, (x, top):
            plate, others = self._plate(at, size), self._plates
            if not ((others[:, :2] < plate[2:]) & (others[:, 2:] > plate[:2])).all(axis=1).any():
                self._plates = np.vstack([others, plate])
                self._write(text, plate, colour, line)
                return

    def _measure(self, text: str, line: int) -> Point:
        ends = self._pen.textbbox((line, line), text, _font(6 * line), spacing=line)[2:]
        return [end + line for end in ends]

    def _plate(self, at: Point, size: Point) -> list[float]:
        """Return x1, y1, x2, y2 of a plate with its top left `at`, moved into the picture."""
        x, y = (max(min(at[axis], self._size[axis] - size[axis]), 0) for axis in (0, 1))
        return [x, y, x + size[0], y + size[1]]

    def _write(self, text: str, plate: list[float], colour: Colour, line: int) -> None:
        self._pen.rectangle(plate, colour)
        at = plate[0] + line, plate[1] + line
        self._pen.text(at, text, "black", _font(6 * line), spacing=line)

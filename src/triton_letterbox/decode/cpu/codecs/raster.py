"""Samples as a codec gives them, and the one set of rules that turns them into 8-bit pixels."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import cv2
import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core.presets import Colour
from triton_letterbox.core.resizing import bands

Model = Literal["grey", "rgb", "cmyk", "lab", "palette"]
COLOUR_CHANNELS: dict[Model, int] = {"grey": 1, "rgb": 3, "cmyk": 4, "lab": 3, "palette": 1}


@dataclass(slots=True)
class Banded:
    """A lazy array [height, width, channels], of which only one band of rows exists at a time.

    `band` returns the samples of a slice of rows.
    """

    shape: tuple[int, int, int]
    band: Callable[[slice], NDArray[Any]]

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        return self.band(rows)


@dataclass(slots=True)
class Raster:
    """A decoded picture, with what is needed to interpret its samples.

    Attributes:
        samples: [height, width, channels], the colour model's channels first and then any others.
        model: the colour model. In "lab", a and b are offset by half of the full scale.
        maximum: a sample's full scale.
        inverted: grey counts from white, or CMYK from full ink.
        palette: the 8-bit RGB of each index.
        alpha: the channel that holds opacity.
        premultiplied: colour has already been multiplied by that opacity.
        key: the samples of the one colour that is transparent.
        orientation: the EXIF orientation still to apply, if the library has rotated the picture.
    """

    samples: NDArray[Any] | Banded
    model: Model
    maximum: int = 255
    inverted: bool = False
    palette: NDArray[np.uint8] | None = None
    alpha: int | None = None
    premultiplied: bool = False
    key: tuple[int, ...] | None = None
    orientation: int | None = None


def plain(samples: NDArray[Any] | Banded, maximum: int = 255) -> Raster:
    """Return a grey raster for 1 or 2 channels, or else an RGB one. A second or fourth is alpha."""
    if isinstance(samples, np.ndarray):
        samples = np.atleast_3d(samples)
    channels = samples.shape[2]
    alpha = channels - 1 if channels in (2, 4) else None
    return Raster(samples, "grey" if channels < 3 else "rgb", maximum, alpha=alpha)


def to_pixels(raster: Raster, background: Colour | None) -> NDArray[np.uint8]:
    """Return C-contiguous uint8 [height, width, 3], with alpha dropped or laid over `background`.

    Plain grey keeps its one channel, which is cheaper to resize.
    """
    samples = raster.samples
    if raster.alpha is None and raster.key is None:
        background = None
    height, width, channels = samples.shape
    layout = raster.model, raster.maximum, raster.inverted, channels, background
    is_ready = layout in (("rgb", 255, False, 3, None), ("grey", 255, False, 1, None))
    if is_ready and isinstance(samples, np.ndarray) and samples.flags.c_contiguous:
        return samples
    pixels = np.empty((height, width, 3), np.uint8)
    for rows in bands(height, width):
        band = samples[rows]
        colour = _colour(band, raster)
        pixels[rows] = colour if background is None else _over(colour, band, raster, background)
    return pixels


@functools.lru_cache(maxsize=8)
def _levels(maximum: int) -> NDArray[np.uint8]:
    """Return the 8-bit value of each sample value from 0 to `maximum`.

    Deep samples keep their top 8 bits, as in OpenCV. Shallow ones are stretched to 255.
    """
    values = np.arange(maximum + 1)
    if maximum > 255:
        return (values * 256 // (maximum + 1)).astype(np.uint8)
    return ((values * 255 + maximum // 2) // maximum).astype(np.uint8)


def _bytes(samples: NDArray[Any], maximum: int) -> NDArray[Any]:
    if maximum >= 255 and maximum & (maximum + 1) == 0:
        shift = maximum.bit_length() - 8
        return (samples >> shift if shift else samples).astype(np.uint8, copy=False)
    return _levels(maximum).take(samples, mode="clip")


def _colour(band: NDArray[Any], raster: Raster) -> NDArray[Any]:
    if raster.palette is not None:
        return raster.palette.take(band[..., 0], axis=0)
    if raster.model == "rgb" and band.shape[2] == 4:  # many times faster than a slice
        return cv2.cvtColor(_bytes(band, raster.maximum), cv2.COLOR_RGBA2RGB)
    colour = _bytes(band[..., : COLOUR_CHANNELS[raster.model]], raster.maximum)
    if raster.inverted != (raster.model == "cmyk"):
        colour = 255 - colour
    if raster.model == "grey":
        return cv2.cvtColor(colour, cv2.COLOR_GRAY2RGB)
    if raster.model == "lab":
        return _from_lab(colour)
    if raster.model == "cmyk":
        colour = (colour[..., :3].astype(np.uint16) * colour[..., 3:] + 127) // 255
    return colour


@functools.cache
def _lab_transform() -> Any:
    from PIL import ImageCms  # here, since most workers never need Pillow

    profiles = ImageCms.createProfile("LAB"), ImageCms.createProfile("sRGB")
    return ImageCms.buildTransform(*profiles, "LAB", "RGB")


def _from_lab(lab: NDArray[Any]) -> NDArray[Any]:
    """Convert 8-bit Lab with a white point of D50 to sRGB, with LittleCMS as Pillow does."""
    from PIL import Image

    planes = [Image.fromarray(np.ascontiguousarray(lab[..., channel])) for channel in range(3)]
    return np.asarray(_lab_transform().apply(Image.merge("LAB", planes)))


def _over(
    colour: NDArray[Any], band: NDArray[Any], raster: Raster, background: Colour
) -> NDArray[Any]:
    """Return the RGB `colour` of one band, composited over `background`."""
    if raster.key is not None:
        alpha = (band[..., : len(raster.key)] != raster.key).any(axis=2) * np.uint8(255)
    else:
        alpha = _bytes(band[..., raster.alpha], raster.maximum)
    opacity = cv2.cvtColor(alpha, cv2.COLOR_GRAY2RGB).astype(np.uint32)
    behind = np.tile(np.array(background, np.uint32), (band.shape[1], 1))
    total = colour.astype(np.uint32) * (255 if raster.premultiplied else opacity)
    total += behind * (255 - opacity) + 127
    return np.minimum(total // 255, 255)

"""Converting between 8-bit pixel values and the normalised values of the tensor."""

import logging
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core.settings import DTYPES, Settings

log = logging.getLogger(__name__)


def warn_of_units(settings: Settings) -> None:
    """Log a warning if `std` looks as if it were given in 0 to 1 units instead of 0 to 255."""
    if settings.dtype != "uint8" and max(settings.std) < 1:
        log.warning("mean and std are in 0 to 255 units: multiply those of 0 to 1 by 255")


def channels(settings: Settings) -> slice:
    """Return the slice that reorders R, G and B to the tensor's channel order, and also back."""
    return slice(None, None, -1 if settings.channel_order == "bgr" else 1)


def normalisation(settings: Settings) -> tuple[int, NDArray[np.float32], NDArray[np.float32]]:
    """Return the terms of (pixel / divisor - mean) / std, the last two in the tensor's order."""
    divisor = 255 if settings.rescale_first else 1
    mean, std = (np.array([settings.mean, settings.std]) / divisor).astype(np.float32)
    return divisor, mean, std


def levels(settings: Settings) -> NDArray[Any]:
    """Return the tensor's value for each of its channels and each 8-bit level, [3, 256].

    Both renderers look values up here, so they cannot round differently.
    """
    values = np.tile(np.arange(256, dtype=np.float32), (3, 1))
    if settings.dtype != "uint8":
        divisor, mean, std = normalisation(settings)
        values = (values / np.float32(divisor) - mean[:, None]) / std[:, None]
    return values.astype(DTYPES[settings.dtype])


def padding(settings: Settings) -> NDArray[Any]:
    """Return the tensor's value for each channel where there is no picture, [3]."""
    return levels(settings)[range(3), settings.fill[channels(settings)]]


def channels_last(settings: Settings, tensor: Any) -> Any:
    """Return a view [H, W, 3] of one image's NumPy or CuPy tensor, whatever its `layout`."""
    return tensor if settings.layout == "nhwc" else tensor.transpose(1, 2, 0)


def picture(settings: Settings, tensor: NDArray[Any]) -> NDArray[np.uint8]:
    """Return the uint8 RGB picture [H, W, 3] that one image's tensor was made from."""
    pixels = channels_last(settings, tensor)
    if tensor.dtype != np.uint8:
        pixels = np.rint(pixels * np.array(settings.std, np.float32) + settings.mean).clip(0, 255)
    return np.ascontiguousarray(pixels[..., channels(settings)], np.uint8)

"""Named preprocessing conventions, as plain data."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

DTYPES: dict[str, np.dtype[Any]] = {
    "fp32": np.dtype(np.float32),
    "fp16": np.dtype(np.float16),
    "uint8": np.dtype(np.uint8),
}


@dataclass(frozen=True)
class Preset:
    """Colour rules of one family of detectors, in RGB order and 0 to 255 units."""

    fill: tuple[int, int, int]
    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    def levels(self, dtype: np.dtype[Any]) -> NDArray[Any]:
        """The tensor's value for each channel and byte, [3, 256].

        Both renderers look values up here, so they cannot round differently.
        """
        levels = np.tile(np.arange(256, dtype=np.float32), (3, 1))
        if dtype != np.uint8:
            levels -= np.array(self.mean, np.float32)[:, None]
            levels /= np.array(self.std, np.float32)[:, None]
        return levels.astype(dtype)

    def picture(self, tensor: NDArray[Any]) -> NDArray[np.uint8]:
        """The RGB picture [H, W, 3] that a tensor [3, H, W] was made from."""
        pixels = tensor.transpose(1, 2, 0)
        if tensor.dtype != np.uint8:
            pixels = np.rint(pixels * np.array(self.std, np.float32) + self.mean).clip(0, 255)
        return np.ascontiguousarray(pixels, np.uint8)


PRESETS = {
    "ultralytics": Preset(fill=(114, 114, 114), mean=(0, 0, 0), std=(255, 255, 255)),
}

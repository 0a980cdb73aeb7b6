"""Pictures in which `onnx_models.finder` finds known boxes."""

import numpy as np

from tests.support import noise, upright

SIZE = 200, 150
# The red one crosses an edge of a first tile of 64 pixels, the green one a corner, and the blue one
# touches the picture's end.
BOXES = np.array([[52, 10, 76, 30], [92, 50, 114, 72], [178, 126, 200, 150]], np.float32)


def with_objects(seed=0):
    """Dark noise, with each of BOXES bright in the channel of its number."""
    pixels = noise(*SIZE, seed) // 8
    for channel, (left, top, right, bottom) in enumerate(BOXES.astype(int)):
        pixels[top:bottom, left:right, channel] += 224
    return pixels


def stored_as(pixels, orientation):
    """The pixels that a file with this EXIF orientation stores for an upright picture."""
    return np.ascontiguousarray(upright(pixels, {6: 8, 8: 6}.get(orientation, orientation)))

"""The bytes that a model's tensors take."""

import math
from collections.abc import Iterable

from triton_letterbox.core.settings import Settings
from triton_letterbox.modelspec import config

_VALUE_BYTES = {"TYPE_FP16": 2, "TYPE_UINT8": 1}  # the other types of our outputs have 4


def _picture_bytes(settings: Settings, data_type: str) -> int:
    # Under `stride`, this is the most that a picture can have.
    return _VALUE_BYTES.get(data_type, 4) * 3 * settings.width * settings.height


def _sized(dims: list[int], settings: Settings) -> list[int]:
    """Return `dims` with the most detections for a first -1, and a pose's sizes for the others."""
    usual = getattr(settings, "max_detections", 1), 17, 3
    return [size if size >= 0 else usual[axis] for axis, size in enumerate(dims)]


def tensor_bytes(settings: Settings) -> int:
    """Return the bytes of the tensor that a detector is given for one image."""
    return _picture_bytes(settings, config.tensor_of(settings)[0])


def bytes_per_image(settings: Settings, outputs: Iterable[str]) -> int:
    """Return the bytes of these outputs for one image, apart from text and a detector's own."""
    known, total = config.outputs(settings), 0
    for name in known.keys() & outputs:
        data_type, dims = known[name]
        is_picture = name in config.PICTURES
        total += (
            _picture_bytes(settings, data_type)
            if is_picture
            else 4 * math.prod(_sized(dims, settings))
        )
    return total

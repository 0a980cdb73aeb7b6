"""The bytes that a model's tensors take."""

import math
from collections.abc import Iterable

from triton_letterbox.core.settings import Settings
from triton_letterbox.modelspec import config

_VALUE_BYTES = {"TYPE_FP16": 2, "TYPE_UINT8": 1}  # the other types of our outputs have 4


def _picture_bytes(settings: Settings, data_type: str) -> int:
    # Under `stride`, this is the most that a picture can have.
    return _VALUE_BYTES.get(data_type, 4) * 3 * settings.width * settings.height


def tensor_bytes(settings: Settings) -> int:
    """Return the bytes of the tensor that a detector is given for one image."""
    return _picture_bytes(settings, config.tensor_of(settings)[0])


def bytes_per_image(settings: Settings, outputs: Iterable[str]) -> int:
    """Return the bytes of these outputs for one image, apart from text and a detector's own."""
    known, total = config.outputs(settings), 0
    for name in known.keys() & outputs:
        data_type, dims = known[name]
        is_picture = name in config.PICTURES
        total += _picture_bytes(settings, data_type) if is_picture else 4 * math.prod(dims)
    return total

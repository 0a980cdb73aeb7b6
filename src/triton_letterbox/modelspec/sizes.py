"""The bytes that a model's tensors take."""

import math
from collections.abc import Iterable

from triton_letterbox.core.settings import Settings
from triton_letterbox.modelspec import config
from triton_letterbox.networks.interface import Tensors

_VALUE_BYTES = {  # the other types have 4
    **dict.fromkeys(("TYPE_BOOL", "TYPE_INT8", "TYPE_UINT8"), 1),
    **dict.fromkeys(("TYPE_FP16", "TYPE_INT16", "TYPE_UINT16"), 2),
    **dict.fromkeys(("TYPE_FP64", "TYPE_INT64", "TYPE_UINT64"), 8),
}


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


def _second_bytes(settings: Settings, data_type: str, dims: list[int]) -> int:
    """Return the most bytes of one of a second model's own outputs. A free size counts as 1."""
    sizes = _sized(dims[:1], settings) + [max(size, 1) for size in dims[1:]]
    return _VALUE_BYTES.get(data_type, 4) * math.prod(sizes)


def bytes_per_image(
    settings: Settings, outputs: Iterable[str], declared: Tensors | None = None
) -> int:
    """Return the bytes of these outputs for one image, apart from text and a raw detector's own.

    A second model's own count only if the `declared` outputs give their dims.
    """
    known, total = config.outputs(settings), 0
    for name in set(outputs):
        if name in config.PICTURES and name in known:
            total += _picture_bytes(settings, known[name][0])
        elif name in known:
            total += 4 * math.prod(_sized(known[name][1], settings))
        elif declared and config.is_of_second(name):
            total += _second_bytes(settings, *declared[name])
    return total

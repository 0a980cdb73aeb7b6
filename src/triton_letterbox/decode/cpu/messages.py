"""An image on its way to a worker, and its picture on the way back.

Both travel as built-in types. Pickle imports the module of each class that it meets, which for
arrays, headers and placements would hold the serving process's GIL several times as long.
"""

import dataclasses
import operator
import pickle
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core.geometry import Placement
from triton_letterbox.core.pictures import HostPicture, StoredPicture
from triton_letterbox.decode.images import EncodedImage
from triton_letterbox.formats import Header

Fields = tuple[Any, ...]

_header_fields, _placement_fields = (
    operator.attrgetter(*(field.name for field in dataclasses.fields(kind)))
    for kind in (Header, Placement)
)


def _lent(array: NDArray[np.uint8]) -> pickle.PickleBuffer:
    """Mark an array's bytes to travel beside the pickle."""
    return pickle.PickleBuffer(cast("Any", array))  # NumPy 1's types lack the buffer protocol


def pack_image(image: EncodedImage) -> tuple[pickle.PickleBuffer, Fields, Fields | None]:
    """Return an image's file, which arrives as a memoryview, and `unpack_image`'s arguments."""
    # Older Pythons crash on collecting a PickleBuffer together with the memoryview that lent it the
    # bytes, as they may after an exception. An array in between keeps that from happening.
    file = _lent(np.frombuffer(image.data, np.uint8))
    resize_to = None if image.resize_to is None else _placement_fields(image.resize_to)
    return file, _header_fields(image.header), resize_to


def unpack_image(header: Fields, resize_to: Fields | None) -> tuple[Header, Placement | None]:
    """Return the image's header, and the placement that it is to be resized to."""
    return Header(*header), None if resize_to is None else Placement(*resize_to)


def pack_picture(picture: HostPicture | StoredPicture) -> Fields:
    """Return the fields for `unpack_picture`. The picture's array must be C-contiguous."""
    array, is_stored = picture[0], isinstance(picture, StoredPicture)
    return is_stored, _lent(array), array.shape, array.dtype.char, picture[1:]


def unpack_picture(fields: Fields) -> HostPicture | StoredPicture:
    """Return the picture, which keeps the memory that it arrived in."""
    is_stored, data, shape, dtype, others = fields
    array: NDArray[Any] = np.frombuffer(data, dtype).reshape(shape)
    return StoredPicture(array, *others) if is_stored else HostPicture(array, *others)

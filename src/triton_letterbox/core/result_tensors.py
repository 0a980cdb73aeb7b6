"""The model `detect`'s results as the tensors of a response, and back again."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from triton_letterbox.core.masks import Masks
from triton_letterbox.core.results import Found

Array = NDArray[Any]

_OF_FIXED_LENGTH = ("boxes", "scores", "classes")
NAMES = (*_OF_FIXED_LENGTH, "count", "labels", "masks", "keypoints", "oriented_boxes")


def tensor_of(name: str, found: Sequence[Found], max_detections: int) -> Array:
    """Return one of NAMES for the images of a request, padded with zeros or empty texts."""
    if name in _OF_FIXED_LENGTH:
        first = getattr(found[0], name)
        array = np.zeros((len(found), max_detections, *first.shape[1:]), first.dtype)
        for row, each in enumerate(found):
            values = getattr(each, name)
            array[row, : len(values)] = values
        return array
    if name == "count":
        return np.array([[len(each.scores)] for each in found], np.int32)
    if name == "labels":  # Triton serialises short texts faster from this type than from objects
        return _texts([[label.encode() for label in each.labels] for each in found], np.bytes_)
    if name == "masks":
        return _texts([[t.encode() for t in e.masks.rle] if e.masks else [] for e in found], object)
    dims = [-1, -1, -1] if name == "keypoints" else [-1, 5]
    return stacked([getattr(each, name) for each in found], np.float32, dims)


def _texts(rows: list[list[bytes]], dtype: DTypeLike) -> Array:
    longest = max(map(len, rows))
    return np.array([row + [b""] * (longest - len(row)) for row in rows], dtype)


def stacked(rows: Sequence[Array | None], dtype: DTypeLike, dims: Sequence[int]) -> Array:
    """Stack one array for each image, padded with zeros to the largest. None is all zeros.

    If all are None, the result has this `dtype` and these `dims`, with 0 for a -1.
    """
    if len(rows) == 1 and rows[0] is not None:
        return np.atleast_1d(rows[0])[None]
    known = {index: np.atleast_1d(row) for index, row in enumerate(rows) if row is not None}
    if not known:
        return np.zeros((len(rows), *np.maximum(dims, 0)), dtype)
    shape = np.max([row.shape for row in known.values()], axis=0)
    array = np.zeros((len(rows), *shape), next(iter(known.values())).dtype)
    for index, row in known.items():
        array[(index, *map(slice, row.shape))] = row
    return array


def found_in(arrays: Mapping[str, Array]) -> Found:
    """Return the results in one image's rows of a response, without the padding.

    It needs `scores`, `classes` and `count`, and `source_size` beside `masks`.
    """
    count = int(arrays["count"][0])
    rows = {name: arrays[name][:count].copy() for name in NAMES if name in arrays}
    if "labels" in rows:
        labels = [label.decode() for label in rows["labels"].tolist()]
    else:
        labels = [str(number) for number in rows["classes"].tolist()]
    masks = Masks(rows["masks"], *arrays["source_size"][::-1]) if "masks" in rows else None
    keypoints = rows.get("keypoints")
    return Found(
        rows["boxes"] if "boxes" in rows else np.empty((0, 4), np.float32),
        rows["scores"],
        rows["classes"],
        labels,
        masks,
        None if keypoints is None or not keypoints.shape[-1] else keypoints,
        rows.get("oriented_boxes"),
    )


def found_in_raw(outputs: dict[str, Array]) -> Found:
    """Return one image's results under the format `raw`: the detector's outputs and no boxes."""
    nothing = np.empty((0, 4), np.float32), np.empty(0, np.float32), np.empty(0, np.int32)
    return Found(*nothing, [], outputs=outputs)

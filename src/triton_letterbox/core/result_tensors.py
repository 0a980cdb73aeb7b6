"""The model `detect`'s results as the tensors of a response, and back again."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from triton_letterbox.core.masks import Masks
from triton_letterbox.core.results import Found

Array = NDArray[Any]

_OF_FIXED_LENGTH = ("boxes", "scores", "classes")
# The type and dims of those that are as long as the largest count, and hold no text.
_AS_LONG_AS_NEEDED: dict[str, tuple[DTypeLike, list[int]]] = {
    "keypoints": (np.float32, [-1, -1, -1]),
    "oriented_boxes": (np.float32, [-1, 5]),
    "has_second": (np.bool_, [-1]),
    "second_scores": (np.float32, [-1]),
}
NAMES = (*_OF_FIXED_LENGTH, "count", "labels", "masks", *_AS_LONG_AS_NEEDED, "second_labels")
SECOND = "second."  # comes before the name of each of the second model's own outputs


def results_among(names: Iterable[str]) -> list[str]:
    """Return those of a model's outputs that hold results: NAMES, then the second model's own."""
    names = list(names)
    return [name for name in NAMES if name in names] + [n for n in names if n.startswith(SECOND)]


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
    if name in ("labels", "second_labels"):
        labels = (getattr(each, name) or () for each in found)
        # Triton serialises short texts faster from this type than from objects.
        return _texts([[label.encode() for label in each] for each in labels], np.bytes_)
    if name == "masks":
        return _texts([[t.encode() for t in e.masks.rle] if e.masks else [] for e in found], object)
    return stacked([getattr(each, name) for each in found], *_AS_LONG_AS_NEEDED[name])


def second_tensor_of(
    name: str, found: Sequence[Found], dtype: DTypeLike, dims: Sequence[int]
) -> Array:
    """Return an output whose name starts with SECOND, padded with zeros to the largest count.

    `dtype` and `dims` are those that the output is declared with.
    """
    own = name.removeprefix(SECOND)
    return stacked([each.second[own] if each.second else None for each in found], dtype, dims)


def _texts(rows: list[list[bytes]], dtype: DTypeLike) -> Array:
    longest = max(map(len, rows))
    return np.array([row + [b""] * (longest - len(row)) for row in rows], dtype)


def stacked(rows: Sequence[Array | None], dtype: DTypeLike, dims: Sequence[int]) -> Array:
    """Stack one array for each image, padded with zeros to the largest. None is all zeros.

    If all are None, the result has this `dtype` and these `dims`, with 0 for a -1. A scalar
    counts as an array of one value, unless `dims` is empty.
    """
    as_array = np.atleast_1d if dims else np.asarray
    if len(rows) == 1 and rows[0] is not None:
        return as_array(rows[0])[None]
    known = {index: as_array(row) for index, row in enumerate(rows) if row is not None}
    if not known:
        return np.zeros((len(rows), *(max(size, 0) for size in dims)), dtype)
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
    rows = {name: arrays[name][:count].copy() for name in results_among(arrays)}
    second = {name.removeprefix(SECOND): rows[name] for name in rows if name.startswith(SECOND)}
    if "labels" in rows:
        labels = _decoded(rows["labels"])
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
        second=second if second or "has_second" in rows else None,
        has_second=rows.get("has_second"),
        second_labels=_decoded(rows["second_labels"]) if "second_labels" in rows else None,
        second_scores=rows.get("second_scores"),
    )


def _decoded(texts: Array) -> list[str]:
    return [text.decode() for text in texts.tolist()]


def found_in_raw(outputs: dict[str, Array]) -> Found:
    """Return one image's results under the format `raw`: the detector's outputs and no boxes."""
    nothing = np.empty((0, 4), np.float32), np.empty(0, np.float32), np.empty(0, np.int32)
    return Found(*nothing, [], outputs=outputs)

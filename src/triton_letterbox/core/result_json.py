"""One image's results as plain values, for JSON."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core.results import Found


def plain(array: NDArray[Any], decimals: int | None = None) -> Any:
    """Return an array as nested lists. JSON has no NaN or infinity, so those become None."""
    if array.dtype.kind in "OS":
        return np.char.decode(array.astype(np.bytes_), errors="replace").tolist()
    if array.dtype.kind != "f":
        return array.tolist()
    values = array if decimals is None else array.astype(np.float64).round(decimals)
    is_finite = np.isfinite(values)
    return (values if is_finite.all() else np.where(is_finite, values, np.array(None))).tolist()


def as_objects(found: Found) -> list[dict[str, Any]]:
    """Return an object for each detection, with its numbers rounded for people to read."""
    columns = {
        "label": found.labels,
        "class": found.classes.tolist(),
        "score": plain(found.scores, 4),
    }
    for name, array, decimals in (
        ("box", found.boxes, 2),
        ("keypoints", found.keypoints, 3),
        ("oriented_box", found.oriented_boxes, 4),
    ):
        if array is not None and len(array):
            columns[name] = plain(array, decimals)
    if found.masks:
        columns["mask"] = found.masks.coco()
    if found.second is not None:
        columns["second"] = _second_objects(found, found.second)
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _second_objects(found: Found, outputs: dict[str, NDArray[Any]]) -> list[dict[str, Any] | None]:
    """Return what the second model gave for each detection, or None for one without a crop.

    The model's own outputs are not rounded. They have an object to themselves, so any name will do.
    """
    best: dict[str, list[Any]] = {}
    if found.second_labels is not None:
        best["label"] = found.second_labels
    if found.second_scores is not None:
        best["score"] = plain(found.second_scores, 4)
    own = {name: plain(array) for name, array in outputs.items()}
    return [
        {
            **{key: values[row] for key, values in best.items()},
            "outputs": {name: values[row] for name, values in own.items()},
        }
        if found.has_second is None or found.has_second[row]
        else None
        for row in range(len(found.scores))
    ]

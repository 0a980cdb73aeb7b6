"""Results as Arrow columns, whose types never depend on what a batch happens to hold."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.results import Detections

ERROR = pa.struct([("code", pa.string()), ("message", pa.string())])
# The columns that say where a record is, as the keys of a line of `run` do.
PLACE = {"input": pa.string(), "index": pa.int64(), "offset": pa.int64(), "name": pa.string()}

_TEXTS = pa.large_list(pa.string())
_COCO_MASK = pa.struct([("size", pa.list_(pa.int32())), ("counts", pa.string())])


def as_utf8(text: str) -> str:
    """Escape the surrogates that stand for the bytes of a name that is not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def error_column(errors: Iterable[ImageError | None]) -> Any:
    """Return a struct of `code` and `message` for each error, and a null for each None."""
    return pa.array([(e.code, as_utf8(e.message)) if e else None for e in errors], ERROR)


def _type_of(name: str, example: Any) -> Any:
    """Return the type of the attribute `name` of `Detections`, from one image's value."""
    if name == "masks":
        return pa.large_list(_COCO_MASK)
    if isinstance(example, list):
        return _TEXTS
    if isinstance(example, dict):
        return pa.struct([(key, _type_of("", array)) for key, array in example.items()])
    # Few of Parquet's readers know FP16, and FP32 holds each of its values.
    dtype = np.float32 if example.dtype == np.float16 else example.dtype
    kind = pa.string() if example.dtype.hasobject else pa.from_numpy_dtype(dtype)
    for _ in example.shape:
        kind = pa.large_list(kind)
    return kind


def result_types(example: Detections) -> dict[str, Any]:
    """Return the type of each result that a detector gives, from its results for a good image."""
    names = (each.name for each in dataclasses.fields(Detections) if each.name != "errors")
    return {name: _type_of(name, rows[0]) for name in names if (rows := getattr(example, name))}


def _nested_lists(arrays: Sequence[NDArray[Any]], kind: Any) -> Any:
    """Return arrays of one rank as a column, without making a Python object for each value."""
    column = pa.array(np.concatenate([array.reshape(-1) for array in arrays]))
    for axis in reversed(range(arrays[0].ndim)):
        counts = [math.prod(array.shape[:axis]) for array in arrays]
        lengths = np.repeat([array.shape[axis] for array in arrays], counts)
        column = pa.LargeListArray.from_arrays(np.r_[0, lengths.cumsum()], column)
    return column.cast(kind)


def _structs(rows: Sequence[dict[str, NDArray[Any]]], kind: Any) -> Any:
    """Return a network's outputs as a column. A failed image, which has none, gets a null."""
    if not (known := [row for row in rows if row]):
        return pa.nulls(len(rows), kind)
    fields = [_nested_lists([row[each.name] for row in known], each.type) for each in kind]
    is_known = np.array([bool(row) for row in rows])
    places = pa.array(is_known.cumsum() - 1, mask=~is_known)
    column = pa.StructArray.from_arrays(fields, fields=list(kind))
    return column if is_known.all() else column.take(places)


def result_column(found: Detections, name: str, kind: Any) -> Any:
    """Return one attribute of `found` as a column of the type that `result_types` gave it."""
    rows = getattr(found, name) or []
    if not rows:
        return pa.nulls(len(found), kind)
    if name == "masks":
        return pa.array([masks.coco() for masks in rows], kind)
    if kind == _TEXTS:
        return pa.array(rows, kind)
    return _structs(rows, kind) if pa.types.is_struct(kind) else _nested_lists(rows, kind)

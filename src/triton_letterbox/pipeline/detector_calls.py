"""Sending the rendered rows of a batch to a detector."""

import itertools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core.geometry import Size
from triton_letterbox.core.metadata import BatchMetadata
from triton_letterbox.gpu import cuda
from triton_letterbox.networks.interface import MASK, DetectorError, DetectorSpec, Network
from triton_letterbox.render.outputs import OutputBuffers


class DetectorResult(NamedTuple):
    """The outputs of one call of a detector.

    Attributes:
        rows: the row of the batch that each of its N images came from.
        canvas: the width and height that they share.
        unmasked: if it was given a mask, the width and height that this left of each, [N, 2].
        outputs: NumPy or CuPy arrays [N, ...], by their names.
    """

    rows: list[int]
    canvas: Size
    unmasked: NDArray[Any] | None
    outputs: dict[str, Any]


def call_detector(
    network: Network,
    spec: DetectorSpec,
    buffers: OutputBuffers,
    metadata: BatchMetadata,
    rows: Collection[int],
    reserved: Collection[int] = (),
) -> Iterator[DetectorResult]:
    """Run the network on those of `rows` that have a picture, in as few calls as possible.

    A call takes rows that lie together on one canvas, so pictures are moved over the rows between
    them. The `reserved` rows, which are unfinished or needed later, are left alone.
    """
    for canvas, places in _stretches(buffers, len(metadata.errors), reserved):
        good = {row for row in places if row in rows and not metadata.errors[row]}
        if not good:
            continue
        places = places[places.index(min(good)) :]
        packed = _pack(places, good, buffers)
        step = min(filter(None, (spec.batch, *spec.sizes[-1:], len(packed))))
        for start in range(0, len(packed), step):
            some = packed[start : start + step]
            inputs = {spec.input: buffers.rows("images", places[start], len(some))}
            unmasked = _extents(canvas, metadata, some) if MASK in spec.other_inputs else None
            for name, (_, dims) in spec.other_inputs.items():
                if name == MASK and unmasked is not None:
                    inputs[name] = _mask(dims, canvas, unmasked)
                else:
                    inputs[name] = np.tile(canvas, (len(some), 1))
            yield DetectorResult(some, canvas, unmasked, _call(network, spec, inputs, len(some)))


def _stretches(
    buffers: OutputBuffers, count: int, reserved: Collection[int]
) -> Iterator[tuple[Size, list[int]]]:
    """Yield each run of rows that lie together in memory with no reserved one, and its canvas."""
    by_canvas: dict[Size, list[int]] = {}
    whole = buffers.canvas
    for row in range(count):
        by_canvas.setdefault(buffers.frames[row].size if buffers.frames else whole, []).append(row)
    for canvas, rows in by_canvas.items():
        for is_reserved, run in itertools.groupby(rows, reserved.__contains__):
            if not is_reserved:
                yield canvas, [*run]


def _pack(places: list[int], good: set[int], buffers: OutputBuffers) -> list[int]:
    """Move the pictures of the `good` rows to the first places, and return whose each then has."""
    packed, last = places[: len(good)], sorted(good)
    gaps = [index for index, place in enumerate(packed) if place not in good]
    for index in gaps:
        packed[index] = last.pop()
        buffers.rows("images", places[index])[...] = buffers.rows("images", packed[index])
    if gaps and buffers.on_gpu:
        cuda.load_cupy().cuda.get_current_stream().synchronize()
    return packed


def _extents(canvas: Size, metadata: BatchMetadata, rows: list[int]) -> NDArray[Any]:
    """Return how far the pictures of these rows reach across and down the canvas, [N, 2]."""
    ends = metadata.shift[rows] + metadata.scale[rows] * metadata.source_size[rows]
    return np.asarray(np.rint(ends).clip(1, canvas))


def _mask(dims: list[int], canvas: Size, extents: NDArray[Any]) -> NDArray[np.bool_]:
    """Return a mask [N, height, width] that is false on the padding.

    If `dims` is coarser than the canvas, each cell goes by its first pixel.
    """
    across, down = (
        np.linspace(0, side, side if count < 0 else count, endpoint=False) < ends[:, None]
        for side, count, ends in zip(canvas, dims[::-1], extents.T, strict=True)
    )
    return np.asarray(down[:, :, None] & across[:, None, :])


def _padded(array: Any, size: int) -> Any:
    """Return a NumPy or CuPy array with `size` rows, which repeats its last row."""
    if isinstance(array, np.ndarray):
        return array[np.minimum(np.arange(size), len(array) - 1)]
    cupy = cuda.load_cupy()
    padded = cupy.empty((size, *array.shape[1:]), array.dtype)
    padded[: len(array)], padded[len(array) :] = array, array[-1]
    cupy.cuda.get_current_stream().synchronize()
    return padded


def _call(
    network: Network, spec: DetectorSpec, inputs: dict[str, Any], count: int
) -> dict[str, Any]:
    """Return the outputs for `count` images, after padding them to one of the detector's sizes."""
    if (size := spec.size_for(count)) == count:
        return _checked(network(inputs), spec, count)
    outputs = network({name: _padded(array, size) for name, array in inputs.items()})
    return {name: array[:count] for name, array in _checked(outputs, spec, size).items()}


def _checked(outputs: dict[str, Any], spec: DetectorSpec, count: int) -> dict[str, Any]:
    """Return the outputs with a batch dimension each. Raises DetectorError if that is wrong."""
    outputs |= {name: outputs[name][None] for name in spec.unbatched if name in outputs}
    for name, array in outputs.items():
        if array.shape[:1] != (count,):
            raise DetectorError(
                f"{spec.who} was given {count} images, but its output {name!r} has "
                f"shape {list(array.shape)}"
            )
    return outputs

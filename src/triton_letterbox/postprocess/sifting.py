"""Picking the few anchors that may pass the threshold, out of the thousands that a detector scores.

NumPy's arrays are sifted here, and CuPy's by the kernel in sift.cu, with the same result.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.postprocess import kernels, values
from triton_letterbox.postprocess.candidates import as_float32, to_host
from triton_letterbox.postprocess.reading import Reading

_ROW_WORDS = 10  # of a row in sift.cu, before its extras
# The list has room for this many rows for each image, and one image may use another's share.
_ROWS_PER_IMAGE, _FEWEST_ROWS = 512, 4096


class Level(NamedTuple):
    """A anchors of N images, as views of a detector's tensors.

    Attributes:
        boxes: [N, A, 4].
        scores: [N, A, classes].
        extras: [N, A, E], where E may be 0.
        objectness: [N, A], from the same tensor as `scores`, if the format has it.
    """

    boxes: Any
    scores: Any
    extras: Any
    objectness: Any = None


class Sifted(NamedTuple):
    """K anchors that may pass, on the host and in no particular order.

    An anchor passes by its objectness if it has one, and otherwise by its highest score. One with a
    NaN among its scores does not.

    Attributes:
        images, anchors: [K], where each was found. Anchors are numbered through all the levels.
        classes: [K], the first class that has the highest score.
        highest: [K], the highest of its class scores.
        lowest: [K], the lowest of them, or 0 if none is negative.
        objectness: [K], which is 1 in a format without it.
        boxes, extras: [K, 4] and [K, E].
        samples: [N, S, 4], a few boxes of each image's first level, whatever their scores.
    """

    images: NDArray[np.intp]
    anchors: NDArray[np.intp]
    classes: NDArray[np.intp]
    highest: NDArray[np.float32]
    lowest: NDArray[np.float32]
    objectness: NDArray[np.float32]
    boxes: NDArray[np.float32]
    extras: NDArray[np.float32]
    samples: NDArray[np.float32]


def sift(levels: Sequence[Level], reading: Reading) -> Sifted:
    """Return the anchors that may pass. CuPy's arrays usually cost one wait for the GPU."""
    tensors = [each for level in levels for each in level if each is not None]
    if kernels.can_read(*tensors) and all(level.boxes.size for level in levels):
        return _on_gpu(levels, reading)
    parts = map(_on_host, levels, _first_anchors(levels), itertools.repeat(reading.confidence))
    columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
    return Sifted._make([*columns, as_float32(values.spread(levels[0].boxes))])


def _first_anchors(levels: Sequence[Level]) -> list[int]:
    return [0, *itertools.accumulate(level.boxes.shape[1] for level in levels[:-1])]


def _on_host(level: Level, first: int, confidence: NDArray[np.float32]) -> list[NDArray[Any]]:
    """Return the fields of `Sifted` for one level, but for the samples."""
    level = Level(*(each if each is None else to_host(each) for each in level))
    gate = _highest(level.scores) if level.objectness is None else as_float32(level.objectness)
    at = np.divmod(np.flatnonzero(gate > confidence[:, None]), max(gate.shape[1], 1))
    scores = as_float32(level.scores[at])
    highest, lowest = scores.max(axis=1), np.minimum(scores.min(axis=1), 0)
    objectness = np.ones_like(highest) if level.objectness is None else gate[at]
    # The product can tie two classes that differ in the last bit, and YOLOv5 takes the first.
    classes = (scores * objectness[:, None]).argmax(axis=1)
    boxes, extras = as_float32(level.boxes[at]), as_float32(level.extras[at])
    columns = at[0], at[1] + first, classes, highest, lowest, objectness, boxes, extras
    return [column[~np.isnan(highest)] for column in columns]


def _highest(scores: NDArray[Any]) -> Any:
    """Reduce scores [N, A, classes] to each anchor's highest, as float32 [N, A]."""
    if scores.dtype == np.float16:
        # NumPy is slow to compare halves, and positive ones are in the order of their bits.
        return as_float32(scores.view(np.int16).max(axis=2).view(np.float16))
    return as_float32(scores.max(axis=2))


def _on_gpu(levels: Sequence[Level], reading: Reading) -> Sifted:
    batch_size, anchor_count = len(reading.confidence), sum(each.boxes.shape[1] for each in levels)
    capacity = min(max(_ROWS_PER_IMAGE * batch_size, _FEWEST_ROWS), batch_size * anchor_count)
    count, samples, rows = _run_kernel(levels, reading, capacity)
    if count > capacity:
        count, samples, rows = _run_kernel(levels, reading, count)
    images, anchors, classes = rows[:count, :3].T.astype(np.intp, order="C")
    numbers = rows[:count, 3:].view(np.float32)
    highest, lowest, objectness = numbers[:, :3].T.copy()
    boxes, extras = numbers[:, 3:7].copy(), numbers[:, 7:].copy()
    return Sifted(images, anchors, classes, highest, lowest, objectness, boxes, extras, samples)


def _run_kernel(
    levels: Sequence[Level], reading: Reading, capacity: int
) -> tuple[int, NDArray[np.float32], NDArray[np.int32]]:
    """Return the number of anchors that pass, the samples, and the list of `capacity` rows."""
    batch_size, first_anchors, classes = levels[0].scores.shape
    extra_count, step = levels[0].extras.shape[2], values.sample_step(first_anchors)
    sample_count = -(-first_anchors // step)
    allowed = reading.allowed(classes)
    exchange = kernels.Exchange(
        levels[0].scores,
        up={"confidence": reading.confidence, "allowed": allowed, "count": np.zeros(1, np.int32)},
        down={
            "samples": ((batch_size, sample_count, 4), np.float32),
            "rows": ((capacity, _ROW_WORDS + extra_count), np.int32),
        },
    )
    for level, first in zip(levels, _first_anchors(levels), strict=True):
        views = {}
        for name in "boxes", "scores", "extras":
            view = getattr(level, name)
            views[name] = view.data.ptr
            for axis, stride in zip(("image", "anchor", "channel"), view.strides, strict=True):
                views[f"{name}_{axis}"] = stride
        anchors = level.scores.shape[1]
        parameter = kernels.SIFT.pack(
            **views,
            **exchange.addresses,
            objectness=0 if level.objectness is None else level.objectness.data.ptr,
            capacity=capacity,
            anchors=anchors,
            first_anchor=first,
            classes=classes,
            extra_count=extra_count,
            sample_step=step,
            sample_count=0 if first else sample_count,
            is_half=level.scores.dtype == np.float16,
        )
        exchange.launch("sift", anchors, batch_size, parameter)
    count, samples, rows = exchange.fetch("count", "samples", "rows")
    return int(count[0]), samples.copy(), rows

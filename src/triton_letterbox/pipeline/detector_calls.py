"""Sending a rendered batch to a detector. Imports only inside a Triton server."""

import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from triton_letterbox.core.geometry import Size
from triton_letterbox.core.metadata import Report
from triton_letterbox.gpu.cuda import Gpu
from triton_letterbox.modelspec.detector import MASK, SIZES, Detector
from triton_letterbox.triton.outputs import Outputs

_OF_SHAPES = re.compile("unexpected shape|batch-size must be")


class DetectorError(Exception):
    """The detector failed or answered in another form. `code` names one of TritonError's."""

    def __init__(self, message: str, code: str = "INTERNAL") -> None:
        super().__init__(message)
        self.code = code


class Answer(NamedTuple):
    """The detector's outputs for these rows of the batch, which share a canvas.

    If it was given a mask, `unmasked` has the width and height that this left of each, [N, 2].
    """

    rows: list[int]
    canvas: Size
    unmasked: NDArray[Any] | None
    outputs: dict[str, Any]


def _close_gaps(places: list[int], outputs: Outputs, report: Report) -> list[int]:
    """Move good pictures over the failed ones. Returns whose picture each place then has."""
    good = [row for row in places if not report.errors[row]]
    rows = places[: len(good)]
    for index, place in enumerate(rows):
        if report.errors[place]:
            rows[index] = good.pop()
            outputs.move("images", rows[index], place, report.frames)
    return rows


def _extents(canvas: Size, report: Report, rows: list[int]) -> NDArray[Any]:
    """How far the pictures reach across and down the canvas, [N, 2]."""
    ends = report.shift[rows] + report.scale[rows] * report.source_size[rows]
    return np.asarray(np.rint(ends).clip(1, canvas))


def _mask(dims: list[int], canvas: Size, extents: NDArray[Any]) -> NDArray[np.bool_]:
    """[N, height, width], false on the padding. A coarse one goes by each cell's first pixel."""
    across, down = (
        np.linspace(0, side, side if count < 0 else count, endpoint=False) < ends[:, None]
        for side, count, ends in zip(canvas, dims[::-1], extents.T, strict=True)
    )
    return np.asarray(down[:, :, None] & across[:, None, :])


def _other_inputs(
    detector: Detector, canvas: Size, count: int, unmasked: NDArray[Any] | None
) -> Iterator[Any]:
    for name, (data_type, dims) in detector.other_inputs.items():
        if name == SIZES or unmasked is None:
            values = np.tile(canvas, (count, 1))
        else:
            values = _mask(dims, canvas, unmasked)
        yield pb_utils.Tensor(name, values.astype(pb_utils.triton_string_to_numpy(data_type)))


def _call(
    detector: Detector, inputs: list[Any], names: Collection[str], gpu: Gpu | None
) -> dict[str, Any]:
    if gpu:
        memory = pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_GPU, gpu.index)
    else:
        memory = pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU, 0)
    response = pb_utils.InferenceRequest(
        model_name=detector.name,
        inputs=inputs,
        requested_output_names=list(names),
        preferred_memory=memory,
    ).exec()
    if response.has_error():
        reason = response.error().message()
        code = "UNAVAILABLE" if "is not ready" in reason else "INTERNAL"
        if not detector.batch and (count := inputs[0].shape()[0]) > 1 and _OF_SHAPES.search(reason):
            reason += f" (if it cannot take {count} images at once, set detector_batch_size)"
        raise DetectorError(f"the detector {detector.name!r} failed: {reason}", code)
    return {
        tensor.name(): tensor.as_numpy()
        if tensor.is_cpu() or not gpu
        else gpu.cupy.from_dlpack(tensor)
        for tensor in response.output_tensors()
    }


def answers(
    detector: Detector,
    outputs: Outputs,
    report: Report,
    canvas: Size,
    names: Collection[str],
    gpu: Gpu | None,
) -> Iterator[Answer]:
    """One call for the good rows of each canvas, or more if the detector takes fewer.

    No `names` asks for all its outputs. They come on `gpu`, or else on the host.
    """
    by_canvas: dict[Size, list[int]] = {}
    for row in range(len(report.errors)):
        by_canvas.setdefault(report.frames[row].size if report.frames else canvas, []).append(row)
    for size, places in by_canvas.items():
        good = _close_gaps(places, outputs, report)
        step = detector.batch or len(places)
        for start in range(0, len(good), step):
            rows = good[start : start + step]
            together = slice(places[start], places[start] + len(rows))
            images = outputs.tensor(detector.input, together, report.frames, "images")
            unmasked = _extents(size, report, rows) if MASK in detector.other_inputs else None
            inputs = [images, *_other_inputs(detector, size, len(rows), unmasked)]
            arrays = _call(detector, inputs, names, gpu)
            arrays |= {name: arrays[name][None] for name in detector.unbatched if name in arrays}
            for name, array in arrays.items():
                if array.shape[:1] != (len(rows),):
                    raise DetectorError(
                        f"the detector {detector.name!r} was given {len(rows)} images, but its "
                        f"output {name!r} has shape {list(array.shape)}"
                    )
            yield Answer(rows, size, unmasked, arrays)

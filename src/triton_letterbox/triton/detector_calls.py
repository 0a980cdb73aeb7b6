"""Sending a rendered batch to a detector. Imports only inside a Triton server."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from triton_letterbox.cuda import Gpu
from triton_letterbox.geometry import Size
from triton_letterbox.report import Report
from triton_letterbox.triton.detector import SIZES, Detector
from triton_letterbox.triton.outputs import Outputs


class DetectorError(Exception):
    """The detector failed or answered in another form. `code` names one of TritonError's."""

    def __init__(self, message: str, code: str = "INTERNAL") -> None:
        super().__init__(message)
        self.code = code


class Answer(NamedTuple):
    """The detector's outputs for these rows of the batch, which share a canvas."""

    rows: list[int]
    canvas: Size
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


def _mask(dims: list[int], canvas: Size, report: Report, rows: list[int]) -> NDArray[np.bool_]:
    """[N, height, width]: true on the picture, and false on the padding."""
    low = report.shift[rows]
    high = low + report.scale[rows] * report.source_size[rows]
    inside = []
    for axis, (side, declared) in enumerate(zip(canvas, dims[::-1], strict=True)):
        count = side if declared < 0 else declared
        centres = (np.arange(count) + 0.5) * (side / count)
        reach = max(side / count - 1, 0) / 2  # a coarse mask keeps what the picture only touches
        inside.append((centres > low[:, [axis]] - reach) & (centres < high[:, [axis]] + reach))
    return np.asarray(inside[1][:, :, None] & inside[0][:, None, :])


def _other_inputs(detector: Detector, canvas: Size, report: Report, rows: list[int]) -> list[Any]:
    tensors = []
    for name, (data_type, dims) in detector.other_inputs.items():
        values = (
            np.tile(canvas, (len(rows), 1)) if name == SIZES else _mask(dims, canvas, report, rows)
        )
        dtype = pb_utils.triton_string_to_numpy(data_type)
        tensors.append(pb_utils.Tensor(name, values.astype(dtype)))
    return tensors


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
            inputs = [images, *_other_inputs(detector, size, report, rows)]
            arrays = _call(detector, inputs, names, gpu)
            for name, array in arrays.items():
                if array.shape[:1] != (len(rows),):
                    raise DetectorError(
                        f"the detector {detector.name!r} was given {len(rows)} images, but its "
                        f"output {name!r} has shape {list(array.shape)}"
                    )
            yield Answer(rows, size, arrays)

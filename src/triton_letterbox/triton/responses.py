"""Reading Triton's requests, and building their responses from a finished batch."""

import json
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import triton_python_backend_utils as pb_utils

from triton_letterbox.core.errors import SERVER_FAULTS, STATUS, ImageError
from triton_letterbox.core.geometry import Geometry
from triton_letterbox.core.metadata import Report
from triton_letterbox.core.settings import ON_ERROR
from triton_letterbox.modelspec.config import ModelConfig
from triton_letterbox.render.outputs import Frame

_MOST_ERRORS_LISTED = 8


class Source(Protocol):
    """Of the outputs that are not in a `Report`."""

    @property
    def names(self) -> Collection[str]: ...

    def tensor(self, name: str, rows: slice, frames: Sequence[Frame] | None) -> Any: ...


class Order(NamedTuple):
    """What one request asks for."""

    files: list[memoryview]
    outputs: list[str]
    marks_errors: bool


def read_order(request: Any, config: ModelConfig) -> Order:
    """Raises ValueError for a request that cannot be served."""
    on_error, parameters = config.settings.on_error, request.parameters()
    if parameters not in ("", "{}"):
        on_error = json.loads(parameters).get("on_error", on_error)
    if on_error not in ON_ERROR:
        raise ValueError(f"on_error must be one of {', '.join(ON_ERROR)}, not {on_error!r}")
    requested = request.requested_output_names()
    names = [name for name in config.outputs if name in requested]
    if on_error == "mark" and "status" not in names:
        raise ValueError("on_error=mark needs the output 'status', or a bad image would go unseen")
    tensor = pb_utils.get_input_tensor_by_name(request, config.input_name)
    if tensor is None:
        raise ValueError(f"the request has no input {config.input_name!r}")
    rows = tensor.as_numpy()
    # Indexing is quicker than iterating, which ends in an exception.
    files = [memoryview(rows[n, 0] if rows.dtype.hasobject else rows[n]) for n in range(len(rows))]
    return Order(files, names, on_error == "mark")


def refusal(message: str, code: str) -> Any:
    """An error response. `code` names one of TritonError's codes."""
    error = pb_utils.TritonError(message, getattr(pb_utils.TritonError, code))
    return pb_utils.InferenceResponse(error=error)


def _failure(failed: list[tuple[int, ImageError]]) -> Any:
    lines = [f"image {index}: {error}" for index, error in failed[:_MOST_ERRORS_LISTED]]
    if len(failed) > len(lines):
        lines.append(f"and {len(failed) - len(lines)} more")
    worth_retrying = all(error.code in SERVER_FAULTS for _, error in failed)
    return refusal("; ".join(lines), "UNAVAILABLE" if worth_retrying else "INVALID_ARG")


def _info(format: str | None, decoder: str | None, error: ImageError | None) -> bytes:
    return json.dumps(
        {
            "format": format,
            "decoder": decoder,
            "code": error and error.code,
            "message": error and error.message,
        }
    ).encode()


def respond(order: Order, rows: slice, source: Source, report: Report, geometry: Geometry) -> Any:
    """The response to the order whose images are these rows of the batch."""
    errors = report.errors[rows]
    if not order.marks_errors and any(errors):
        return _failure([(index, error) for index, error in enumerate(errors) if error])
    tensors = []
    for name in order.outputs:
        if name in source.names:
            tensors.append(source.tensor(name, rows, report.frames))
            continue
        if name == "status":
            array = np.array([[STATUS[error.code] if error else 0] for error in errors], np.int32)
        elif name == "info":
            facts = zip(report.formats[rows], report.decoders[rows], errors, strict=True)
            array = np.array([[_info(*fact)] for fact in facts], object)
        elif name == "scale_ratio":
            sizes = report.source_size[rows].tolist()
            array = np.array([[geometry.ratio(w, h) if w else 1] for w, h in sizes], np.float32)
        else:
            array = getattr(report, name)[rows]
        tensors.append(pb_utils.Tensor(name, array))
    return pb_utils.InferenceResponse(tensors)

"""Building one request's response from its rows of a batch."""

import functools
import json
from collections.abc import Collection, Sequence
from typing import Any, Protocol

import numpy as np
import triton_python_backend_utils as pb_utils

from triton_letterbox.core.errors import SERVER_FAULTS, STATUS, ImageError
from triton_letterbox.core.geometry import Geometry
from triton_letterbox.core.metadata import BatchMetadata
from triton_letterbox.core.views import Frame
from triton_letterbox.triton.request_batch import Request

_MAX_ERRORS_LISTED = 8


class TensorSource(Protocol):
    """Gives the outputs that are not in the metadata: the pictures, or a detector's results."""

    @property
    def names(self) -> Collection[str]:
        """The outputs that it has."""

    def tensor(self, name: str, rows: slice, frames: Sequence[Frame] | None) -> Any:
        """Return these rows of one output, as a Triton tensor."""


def build_response(
    request: Request, source: TensorSource, metadata: BatchMetadata, geometry: Geometry
) -> Any:
    """Return the outputs that a request asks for, or an error if a bad image fails it."""
    rows = request.rows
    errors = metadata.errors[rows]
    if not request.marks_errors and any(errors):
        return _image_errors([(index, error) for index, error in enumerate(errors) if error])
    tensors = []
    for name in request.outputs:
        if name in source.names:
            tensors.append(source.tensor(name, rows, metadata.frames))
            continue
        if name in ("status", "info") and errors == [None]:
            facts = metadata.formats[rows.start], metadata.decoders[rows.start]
            tensors.append(kept_tensor(name, 0 if name == "status" else _good_info(*facts)))
            continue
        if name == "status":
            array = np.array([[STATUS[error.code] if error else 0] for error in errors], np.int32)
        elif name == "info":
            each = zip(metadata.formats[rows], metadata.decoders[rows], errors, strict=True)
            array = np.array([[_info(*facts)] for facts in each], object)
        elif name == "scale_ratio":
            sizes = metadata.source_size[rows].tolist()
            array = np.array([[geometry.ratio(w, h) if w else 1] for w, h in sizes], np.float32)
        else:
            array = getattr(metadata, name)[rows]
        tensors.append(pb_utils.Tensor(name, array))
    return pb_utils.InferenceResponse(tensors)


@functools.cache
def kept_tensor(name: str, value: int | bytes) -> Any:
    """Return an output that holds one value for one image, the same tensor every time.

    A tensor is copied to shared memory only once, so a kept one costs later responses nothing. The
    cache must be cleared while that memory still exists.
    """
    return pb_utils.Tensor(
        name, np.array([[value]], np.int32 if isinstance(value, int) else object)
    )


def error_response(message: str, code: str) -> Any:
    """Return a response that fails its request. `code` names one of TritonError's codes."""
    error = pb_utils.TritonError(message, getattr(pb_utils.TritonError, code))
    return pb_utils.InferenceResponse(error=error)


def _image_errors(failed: list[tuple[int, ImageError]]) -> Any:
    lines = [f"image {index}: {error}" for index, error in failed[:_MAX_ERRORS_LISTED]]
    if len(failed) > len(lines):
        lines.append(f"and {len(failed) - len(lines)} more")
    worth_retrying = all(error.code in SERVER_FAULTS for _, error in failed)
    return error_response("; ".join(lines), "UNAVAILABLE" if worth_retrying else "INVALID_ARG")


@functools.cache
def _good_info(format: str | None, decoder: str | None) -> bytes:
    return _info(format, decoder, None)


def _info(format: str | None, decoder: str | None, error: ImageError | None) -> bytes:
    return json.dumps(
        {
            "format": format,
            "decoder": decoder,
            "code": error and error.code,
            "message": error and error.message,
        }
    ).encode()

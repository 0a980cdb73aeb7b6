"""Reading the requests of one call of `execute` as one batch of files."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton_python_backend_utils as pb_utils

from triton_letterbox.core.selection import Selection
from triton_letterbox.modelspec.config import ModelConfig
from triton_letterbox.triton.parameters import ParameterReader, Parameters


class Request(NamedTuple):
    """What one request asks for.

    Attributes:
        rows: where its files are in the batch.
        outputs: the names of the outputs to return, in the order of the response.
        marks_errors, selection: as in `Parameters`.
    """

    rows: slice
    outputs: list[str]
    marks_errors: bool
    selection: Selection | None

    @property
    def row_numbers(self) -> range:
        return range(self.rows.start, self.rows.stop)


class RequestBatch:
    """The requests of one call, known by their positions in Triton's list.

    Attributes:
        valid: those that can be served.
        invalid: the others, each with the reason.
        files: the files of all the valid ones, in order.
        counts: how many of the files each valid one has.
        wanted: the outputs that any of them asks for.
    """

    def __init__(self, requests: Sequence[Any], config: ModelConfig, read: ParameterReader) -> None:
        self.valid: dict[int, Request] = {}
        self.invalid: dict[int, str] = {}
        self.files: list[memoryview] = []
        self.counts: list[int] = []
        for index, request in enumerate(requests):
            try:
                parameters = read(request.parameters())
                files, outputs = _read(request, config, parameters)
            except ValueError as error:
                self.invalid[index] = str(error)
                continue
            start = len(self.files)
            self.valid[index] = Request(slice(start, start + len(files)), outputs, *parameters)
            self.files += files
            self.counts.append(len(files))
        self.wanted = frozenset().union(*(request.outputs for request in self.valid.values()))


def _read(
    request: Any, config: ModelConfig, parameters: Parameters
) -> tuple[list[memoryview], list[str]]:
    """Return a request's files and its outputs. Raises ValueError."""
    requested = request.requested_output_names()
    names = [name for name in config.outputs if name in requested]
    if parameters.marks_errors and "status" not in names:
        raise ValueError("on_error=mark needs the output 'status', or a bad image would go unseen")
    tensor = pb_utils.get_input_tensor_by_name(request, config.input_name)
    if tensor is None:
        raise ValueError(f"the request has no input {config.input_name!r}")
    rows = tensor.as_numpy()
    # Indexing is quicker than iterating, which ends in an exception.
    files = [memoryview(rows[n, 0] if rows.dtype.hasobject else rows[n]) for n in range(len(rows))]
    return files, names

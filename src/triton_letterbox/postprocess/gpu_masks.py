"""Tracing masks on the GPU, from which only their RLE comes to the host.

A usual batch costs two waits: one for the length of each mask's text, and one for the texts.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.postprocess import kernels
from triton_letterbox.postprocess.spans import Span

_SCRATCH_AT_ONCE = 64 << 20  # bytes of the GPU's memory for the logits and the `Writer`s
_TEXT_AT_ONCE = 16 << 20  # bytes of the GPU's memory, and as many of pinned memory
_WRITERS_BYTES = kernels.WRITER_BYTES * kernels.TRACE_THREADS  # for one mask


def trace(
    prototypes: Any, images: NDArray[np.intp], coefficients: NDArray[np.float32], spans: Span
) -> Iterator[str]:
    """Return the RLE of each mask, or "" for an empty one. Every box must hold a pixel."""
    records = np.empty((len(images), 2), kernels.SPAN.dtype)
    for name, field in spans._asdict().items():
        records[name] = field
    windows = np.column_stack([images, spans.first_cell, spans.stop_cell]).astype(np.int32)
    cells = (spans.stop_cell - spans.first_cell).prod(axis=1)
    return itertools.chain.from_iterable(
        _trace_piece(prototypes, coefficients[some], records[some], windows[some], cells[some])
        for some in _pieces(4 * cells + _WRITERS_BYTES, _SCRATCH_AT_ONCE)
    )


def _pieces(sizes: NDArray[Any], limit: int) -> Iterator[slice]:
    """Yield runs of items whose sizes add up to at most `limit`. A larger item comes alone."""
    ends, start = sizes.cumsum(dtype=np.int64), 0
    while start < len(sizes):
        stop = max(int(ends.searchsorted(ends[start] - sizes[start] + limit, "right")), start + 1)
        yield slice(start, stop)
        start = stop


def _trace_piece(
    prototypes: Any,
    coefficients: NDArray[np.float32],
    spans: NDArray[Any],
    windows: NDArray[np.int32],
    cells: NDArray[np.intp],
) -> list[str]:
    """Return the RLE of masks whose logits are on the GPU together."""
    count, starts = len(cells), cells.cumsum(dtype=np.int64) - cells
    exchange = kernels.Exchange(
        prototypes,
        up={"spans": spans, "windows": windows, "starts": starts, "coefficients": coefficients},
        down={"lengths": ((count,), np.int32)},
        scratch={"writers": count * _WRITERS_BYTES, "logits": 4 * int(cells.sum())},
    )
    at = exchange.addresses
    image, channel, row, column = prototypes.strides
    parameter = kernels.COMBINE.pack(
        **{name: at[name] for name in ("windows", "starts", "coefficients", "logits")},
        prototypes=prototypes.data.ptr,
        image_stride=image,
        channel_stride=channel,
        row_stride=row,
        column_stride=column,
        channels=prototypes.shape[1],
        is_half=prototypes.dtype == np.float16,
    )
    exchange.launch("combine", int(cells.max()), count, parameter)
    shared = {name: at[name] for name in ("spans", "starts", "logits", "writers", "lengths")}
    parameter = kernels.TRACE.pack(**shared, offsets=0, text=0, first_mask=0)
    exchange.launch("measure_masks", kernels.TRACE_THREADS, count, parameter)
    (lengths,) = exchange.fetch("lengths")
    rles = []
    for some in _pieces(lengths, _TEXT_AT_ONCE):
        rles += _texts(prototypes, shared, some.start, lengths[some])
    return rles


def _texts(
    prototypes: Any, addresses: dict[str, int], first: int, lengths: NDArray[np.int32]
) -> list[str]:
    """Return the RLE of the masks from `first` on, which were measured to have these lengths."""
    ends = lengths.cumsum(dtype=np.int64)
    if not ends[-1]:
        return [""] * len(lengths)
    exchange = kernels.Exchange(
        prototypes, up={"offsets": ends - lengths}, down={"text": ((int(ends[-1]),), np.uint8)}
    )
    parameter = kernels.TRACE.pack(**addresses, **exchange.addresses, first_mask=first)
    exchange.launch("write_masks", kernels.TRACE_THREADS, len(lengths), parameter)
    text = exchange.fetch("text")[0].data
    bounds = itertools.pairwise([0, *ends.tolist()])
    return [str(text[start:stop], "ascii") for start, stop in bounds]

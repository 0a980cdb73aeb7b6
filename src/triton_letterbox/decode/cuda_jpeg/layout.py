"""Where a batch of JPEG files goes in GPU memory. The structs are those of batch.cu."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from triton_letterbox.core.pictures import DevicePicture
from triton_letterbox.decode.interface import Job
from triton_letterbox.gpu.cuda import ALIGNMENT, TABLE_BYTES

SPAN_BYTES = 16384
SPARE_BYTES = 16
SLICES = 256  # threads that unstuff a span
STRETCHES = 256  # threads that walk a span
TRIALS = 64
TILE_BLOCKS = 128

FILE = struct.Struct("<Q3I8i3I")
VERDICT = struct.Struct("<4I")
BATCH = struct.Struct("<11Q")
STRUCT_BYTES = {
    "File": FILE.size,
    "Verdict": VERDICT.size,
    "Batch": BATCH.size,
    "Image": 21040,
    "Span": 32 + 8 * TRIALS,
    "Stretch": 16,
    "Block": 8,
}
_PER_IMAGE = FILE.size + VERDICT.size + STRUCT_BYTES["Image"]
_PER_SPAN = STRUCT_BYTES["Span"] + STRETCHES * STRUCT_BYTES["Stretch"] + SPAN_BYTES
_PER_BLOCK = STRUCT_BYTES["Block"] + 64
# Of a pass, beyond its images' needs: the standard tables, and the gaps between the arrays.
PASS_BYTES = TABLE_BYTES + 1024 + 8 * ALIGNMENT
_LENGTH, _INTERVALS = 1, 11  # fields of FILE


def _need(images: int, file_bytes: int, spans: int, blocks: int, intervals: int) -> int:
    """Bytes of GPU memory."""
    return (
        _PER_IMAGE * images + file_bytes + _PER_SPAN * spans + _PER_BLOCK * blocks + 4 * intervals
    )


class Arrays(NamedTuple):
    """A size or an address for each working array of `Batch`."""

    images: int
    spans: int
    stretches: int
    words: int
    interval_ends: int
    blocks: int
    planes: int


class Layout:
    """The `File` rows of a batch whose files are packed end to end, and the room that it needs.

    The addresses of `pictures` count from the start of the array `planes`.
    """

    def __init__(self, jobs: Sequence[Job]) -> None:
        rows, pictures, block_counts, span_counts = [], [], [], []
        offset = all_spans = all_blocks = all_intervals = 0
        for job in jobs:
            header, length = job.header, len(job.data)
            assert header.scan is not None
            frame, start, (luma_x, luma_y, chroma_x, chroma_y), interval_mcus, is_rgb = header.scan
            width, height = header.width, header.height
            mcus_x, mcus_y = (width - 1) // (8 * luma_x) + 1, (height - 1) // (8 * luma_y) + 1
            mcus = mcus_x * mcus_y
            intervals = (mcus - 1) // interval_mcus + 1 if interval_mcus else 1
            blocks = mcus * (luma_x * luma_y + 2 * chroma_x * chroma_y)
            spans = (length - start + SPARE_BYTES) // SPAN_BYTES + 1
            rows.append(
                FILE.pack(
                    offset, length, frame, start, mcus_x, mcus_y, luma_x, luma_y, chroma_x,
                    chroma_y, interval_mcus or mcus, intervals, all_spans, all_blocks,
                    all_intervals,
                )
            )  # fmt: skip
            planes = (
                chroma_x and luma_x // chroma_x, chroma_y and luma_y // chroma_y,
                8 * luma_x * mcus_x, 8 * luma_y * mcus_y,
                8 * chroma_x * mcus_x, 8 * chroma_y * mcus_y,
                is_rgb,
            )  # fmt: skip
            at = 64 * all_blocks
            pictures.append(
                DevicePicture(job.row, job.placement, at, width, height, header.orientation, planes)
            )
            block_counts.append(blocks)
            span_counts.append(spans)
            offset += length
            all_spans += spans
            all_blocks += blocks
            all_intervals += intervals
        self.rows, self.file_bytes = b"".join(rows), offset
        self.pictures, self.block_counts = pictures, block_counts
        self.most_spans = max(span_counts)
        self.most_tiles = max(block_counts) // TILE_BLOCKS + 3  # each plane ends in a part of one
        self.sizes = Arrays(
            images=len(jobs) * STRUCT_BYTES["Image"],
            spans=all_spans * STRUCT_BYTES["Span"],
            stretches=all_spans * STRETCHES * STRUCT_BYTES["Stretch"],
            words=all_spans * SPAN_BYTES,
            interval_ends=all_intervals * 4,
            blocks=all_blocks * STRUCT_BYTES["Block"],
            planes=all_blocks * 64,
        )
        self.need = _need(len(jobs), offset, all_spans, all_blocks, all_intervals)
        self._span_counts = span_counts

    def needs(self) -> list[int]:
        """Each image's part of `need`."""
        parts = zip(FILE.iter_unpack(self.rows), self._span_counts, self.block_counts, strict=True)
        return [_need(1, row[_LENGTH], spans, n, row[_INTERVALS]) for row, spans, n in parts]

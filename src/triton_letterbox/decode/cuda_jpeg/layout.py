"""Where a sub-batch of JPEG files goes in GPU memory. The structs are declared in batch.cu."""

import sys
from collections.abc import Iterable, Sequence

from triton_letterbox.core.pictures import DevicePicture
from triton_letterbox.decode.cuda_jpeg import statuses
from triton_letterbox.decode.cuda_jpeg.planes import picture_of
from triton_letterbox.decode.images import EncodedImage
from triton_letterbox.gpu.structs import INT, POINTER, UINT, UINT64, CudaStruct
from triton_letterbox.gpu.workspace import ALIGNMENT, TABLE_BYTES

SPAN_BYTES = 16384  # of a scan, for each block of threads
SPARE_BYTES = 16  # after a scan, for a missing end marker and for a reader that looks ahead
SLICES = 256  # threads that unstuff a span
STRETCHES = 256  # threads that walk a span
TRIALS = 64  # guesses from which recovery walks each span
TILE_BLOCKS = 128  # 8 x 8 blocks for each block of threads in the inverse DCT

FILE = CudaStruct(
    "File",
    offset=UINT64,
    length=UINT,
    frame=UINT,
    scan=UINT,
    mcus_x=INT,
    mcus_y=INT,
    luma_x=INT,
    luma_y=INT,
    chroma_x=INT,
    chroma_y=INT,
    interval_mcus=INT,
    intervals=INT,
    first_span=UINT,
    first_block=UINT,
    first_interval=UINT,
)
BATCH = CudaStruct(
    "Batch",
    files=POINTER,
    statuses=POINTER,
    bytes=POINTER,
    standard_tables=POINTER,
    images=POINTER,
    spans=POINTER,
    stretches=POINTER,
    words=POINTER,
    interval_ends=POINTER,
    blocks=POINTER,
    planes=POINTER,
)
# Only the kernels look inside these structs, so Python needs just their sizes in bytes.
_IMAGE, _SPAN, _STRETCH, _BLOCK = 21040, 32 + 8 * TRIALS, 16, 8
STRUCT_BYTES = {"Image": _IMAGE, "Span": _SPAN, "Stretch": _STRETCH, "Block": _BLOCK} | {
    shared.name: shared.size for shared in (FILE, statuses.STATUS, BATCH)
}

_BYTES_PER_IMAGE = FILE.size + statuses.STATUS.size + _IMAGE
_BYTES_PER_SPAN = _SPAN + STRETCHES * _STRETCH + SPAN_BYTES
_BYTES_PER_BLOCK = _BLOCK + 64
# Every sub-batch also needs the renderer's table, the standard tables, and gaps between its arrays.
FIXED_BYTES = TABLE_BYTES + 1024 + 8 * ALIGNMENT


class Layout:
    """The arrays for a sub-batch whose files are packed end to end.

    Attributes:
        images: the first images that keep within the limits, and at least one.
        files: a `File` struct for each image.
        parts: the bytes of each image that are uploaded.
        file_bytes: the length of all those together.
        gpu_bytes: the size of the workspace that they need.
        array_bytes: the sizes of the arrays of `Batch`, from `images` to `planes`.
        block_counts: the number of 8 x 8 blocks in each image.
        max_spans, max_tiles: the most that any of the images has, which set the kernels' grids.
    """

    def __init__(
        self,
        images: Sequence[EncodedImage],
        parts: Iterable[memoryview],
        max_gpu_bytes: int = sys.maxsize,
        max_file_bytes: int = sys.maxsize,
    ) -> None:
        """`parts` has each image's file, which may lack its trailer."""
        self.parts: list[memoryview] = []
        files: list[bytes] = []
        block_counts: list[int] = []
        # Each image's MCUs across and down, and the number of its first block.
        grids: list[tuple[int, int, int]] = []
        offset = all_spans = all_blocks = all_intervals = max_spans = 0
        gpu_bytes, pack = FIXED_BYTES, FILE.pack
        for image, part in zip(images, parts, strict=True):
            header, length = image.header, len(part)
            assert header.scan is not None
            frame, scan, (luma_x, luma_y, chroma_x, chroma_y), interval_mcus, _ = header.scan
            mcus_x = (header.width - 1) // (8 * luma_x) + 1
            mcus_y = (header.height - 1) // (8 * luma_y) + 1
            mcus = mcus_x * mcus_y
            intervals = (mcus - 1) // interval_mcus + 1 if interval_mcus else 1
            blocks = mcus * (luma_x * luma_y + 2 * chroma_x * chroma_y)
            spans = (length - scan + SPARE_BYTES) // SPAN_BYTES + 1
            grown = gpu_bytes + _BYTES_PER_IMAGE + length + 4 * intervals
            grown += _BYTES_PER_SPAN * spans + _BYTES_PER_BLOCK * blocks
            if (grown > max_gpu_bytes or offset + length > max_file_bytes) and files:
                break
            files.append(
                pack(
                    offset=offset,
                    length=length,
                    frame=frame,
                    scan=scan,
                    mcus_x=mcus_x,
                    mcus_y=mcus_y,
                    luma_x=luma_x,
                    luma_y=luma_y,
                    chroma_x=chroma_x,
                    chroma_y=chroma_y,
                    interval_mcus=interval_mcus or mcus,
                    intervals=intervals,
                    first_span=all_spans,
                    first_block=all_blocks,
                    first_interval=all_intervals,
                )
            )
            self.parts.append(part)
            grids.append((mcus_x, mcus_y, all_blocks))
            block_counts.append(blocks)
            gpu_bytes = grown
            offset += length
            all_spans += spans
            all_blocks += blocks
            all_intervals += intervals
            if spans > max_spans:
                max_spans = spans
        self.block_counts, self._grids = block_counts, grids
        self.images, self.files = images[: len(files)], b"".join(files)
        self.file_bytes, self.gpu_bytes, self.max_spans = offset, gpu_bytes, max_spans
        self.max_tiles = (
            max(self.block_counts) // TILE_BLOCKS + 3
        )  # each plane ends in a part of one
        self.array_bytes = (
            len(files) * _IMAGE,
            all_spans * _SPAN,
            all_spans * STRETCHES * _STRETCH,
            all_spans * SPAN_BYTES,
            all_intervals * 4,
            all_blocks * _BLOCK,
            all_blocks * 64,
        )

    def pictures(self, planes: int) -> dict[int, DevicePicture]:
        """Describe each image's planes, by its index in the batch, given that array's address."""
        pictures = {}
        for image, (mcus_x, mcus_y, first_block) in zip(self.images, self._grids, strict=True):
            header = image.header
            assert header.scan is not None
            address = planes + 64 * first_block
            pictures[image.index] = picture_of(header, header.scan, mcus_x, mcus_y, address)
        return pictures

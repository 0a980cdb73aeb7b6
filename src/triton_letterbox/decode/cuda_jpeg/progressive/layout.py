"""Where a sub-batch of progressive JPEG files goes, in pinned memory and on the GPU."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from triton_letterbox.core.pictures import DevicePicture
from triton_letterbox.decode.cuda_jpeg.layout import TILE_BLOCKS
from triton_letterbox.decode.cuda_jpeg.planes import picture_of
from triton_letterbox.decode.cuda_jpeg.progressive.structs import (
    DC_VALUES,
    FRAME,
    MAX_SCANS,
    NOTES,
    SCAN,
    TABLE_WORDS,
)
from triton_letterbox.decode.images import EncodedImage
from triton_letterbox.gpu.workspace import ALIGNMENT, TABLE_BYTES

# The scans are not known until they are walked, so an index has room for this many AC scans of
# every block, this many scans with restart markers, and this many tables. They share that room.
_AC_SCANS, _RESTARTED_SCANS, _TABLES = 6, 8, 24
# No picture's scans take more bytes than these, for each block and for their tables. The rest of a
# longer file is a trailer, and gets no room.
_MOST_BLOCK_BYTES, _MOST_TABLE_BYTES = 256, 1 << 16
_MOST_SPARE_WORDS = 1 << 29  # so that every word's number fits 31 bits
# Each stream has zeros after it, and in a damaged one the walk may overshoot by a block or an MCU.
_PADDING_WORDS = 3 * MAX_SCANS + 256
_LINE_WORDS = 32  # no two threads write to one line of the processor's cache

HEAD_BYTES = FRAME.size + MAX_SCANS * SCAN.size  # for each image
FIXED_BYTES = TABLE_BYTES + 3 * ALIGNMENT  # the renderer's table, and the gaps between arrays


class Place(NamedTuple):
    """One image's part of a sub-batch's arrays.

    Attributes:
        data: the part of its file that is walked.
        words, scratch: its index, and its 64-bit words of scratch.
        first_block: where its planes start, in blocks of 64 bytes.
    """

    data: memoryview
    words: slice
    scratch: slice
    first_block: int
    mcus_x: int
    mcus_y: int


class Layout:
    """The arrays for a sub-batch. Pinned memory has the scratch, the indexes and then the structs.

    Attributes:
        images: the first images that keep within the limit, and at least one.
        frames: a `Frame` struct for each image.
        words, scratch_words, blocks: the lengths of the indexes, the scratch and the planes.
        gpu_bytes, pinned_bytes: the memory that they need.
        max_tiles: the most that any of the images has, which sets the kernel's grid.
    """

    def __init__(self, images: Sequence[EncodedImage], max_gpu_bytes: int = sys.maxsize) -> None:
        frames: list[bytes] = []
        self.places: list[Place] = []
        all_words = all_scratch = all_blocks = max_blocks = 0
        gpu_bytes = FIXED_BYTES
        for image in images:
            header = image.header
            assert header.progressive is not None
            component_list, scan, sampling, interval_mcus, _ = header.progressive
            luma_x, luma_y, chroma_x, chroma_y = sampling
            mcus_x = (header.width - 1) // (8 * luma_x) + 1
            mcus_y = (header.height - 1) // (8 * luma_y) + 1
            blocks = mcus_x * mcus_y * (luma_x * luma_y + 2 * chroma_x * chroma_y)
            intervals = blocks // interval_mcus if interval_mcus else 0
            spare = _AC_SCANS * blocks + _RESTARTED_SCANS * intervals + _TABLES * TABLE_WORDS
            spare = min(spare, _MOST_SPARE_WORDS)
            data = image.data[: scan + _MOST_BLOCK_BYTES * blocks + _MOST_TABLE_BYTES]
            words = DC_VALUES + blocks + spare + (len(data) - scan) // 4 + _PADDING_WORDS
            words += -words % _LINE_WORDS
            scratch = NOTES + blocks + -blocks % _LINE_WORDS
            grown = gpu_bytes + HEAD_BYTES + 4 * words + 64 * blocks
            if grown > max_gpu_bytes and frames:
                break
            frames.append(
                FRAME.pack(
                    first_word=all_words,
                    first_block=all_blocks,
                    width=header.width,
                    height=header.height,
                    component_list=component_list,
                    mcus_x=mcus_x,
                    mcus_y=mcus_y,
                    luma_x=luma_x,
                    luma_y=luma_y,
                    chroma_x=chroma_x,
                    chroma_y=chroma_y,
                    spare_words=spare,
                    used_words=0,
                    scans=0,
                    is_out_of_range=0,
                )
            )
            own = slice(all_words, all_words + words), slice(all_scratch, all_scratch + scratch)
            self.places.append(Place(data, *own, all_blocks, mcus_x, mcus_y))
            gpu_bytes, max_blocks = grown, max(max_blocks, blocks)
            all_words += words
            all_scratch += scratch
            all_blocks += blocks
        self.images, self.frames = images[: len(frames)], b"".join(frames)
        self.words, self.scratch_words, self.blocks = all_words, all_scratch, all_blocks
        self.gpu_bytes = gpu_bytes
        self.pinned_bytes = 8 * all_scratch + 4 * all_words + len(frames) * HEAD_BYTES
        self.max_tiles = max_blocks // TILE_BLOCKS + 3  # each plane ends in a part of one

    def picture(self, number: int, planes: int) -> DevicePicture:
        """Describe the planes of the image at place `number`, given that array's address."""
        header = self.images[number].header
        *_, first_block, mcus_x, mcus_y = self.places[number]
        assert header.progressive is not None
        return picture_of(header, header.progressive, mcus_x, mcus_y, planes + 64 * first_block)

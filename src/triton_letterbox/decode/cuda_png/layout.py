"""Where a PNG goes in GPU memory. The structs are declared in batch.cu."""

from collections.abc import Sequence

from triton_letterbox.core.pictures import DevicePicture
from triton_letterbox.formats import Header
from triton_letterbox.formats.png import CHUNK_FRAMING
from triton_letterbox.gpu.pictures import packed_picture, planar_picture
from triton_letterbox.gpu.structs import INT, POINTER, UINT, UINT64, CudaStruct
from triton_letterbox.gpu.workspace import aligned

THREADS = 256  # in a block of most kernels
STRETCHES, STRETCH_BITS = 256, 512  # in a window of a Huffman-coded block, and in each of those
GATHER_BYTES, SEARCH_BYTES = 32768, 16384  # of the stream, for a block of threads in two kernels
SPARE_BYTES = 16  # after the stream, for readers that look ahead
TILE_BYTES = 8192  # raw bytes whose copies are carried out together
RUN_BYTES = 16  # of a row, for each step of unfiltering

# Positions in the stream, in bits, and among the raw bytes must fit 31 bits. Unfiltering takes a
# step for each row and for each run of one, so very long pictures are quicker on the CPU.
_MAX_STREAM_BYTES, _MAX_RAW_BYTES, _LONGEST_SIDE = (1 << 28) - 1, (1 << 31) - 1, 65535
_MAX_SECTIONS = 16384  # each looks through all the others for its successor

FILE = CudaStruct(
    "File",
    chunks=POINTER,
    chunk_starts=POINTER,
    checksums=POINTER,
    palette=POINTER,
    transparency=POINTER,
    words=POINTER,
    section_starts=POINTER,
    sections=POINTER,
    pieces=POINTER,
    stretches=POINTER,
    area=POINTER,
    area_bytes=UINT64,
    planes=POINTER,
    pixels=POINTER,
    chunk_count=UINT,
    stream_bytes=UINT,
    raw_bytes=UINT,
    max_sections=UINT,
    max_pieces=UINT,
    max_stretches=UINT,
    width=UINT,
    height=UINT,
    bits=UINT,
    channels=UINT,
    plane_count=UINT,
    plane_step=UINT,
    pitch=UINT,
    palette_bytes=UINT,
    transparency_bytes=UINT,
)
BATCH = CudaStruct("Batch", files=POINTER, statuses=POINTER, background=INT)
# Only the kernels look inside these structs, so Python needs just their sizes in bytes.
_SECTION, _PIECE, _STRETCH = 340, 24, 4
STRUCT_BYTES = {"Section": _SECTION, "Piece": _PIECE, "Stretch": _STRETCH}


def _rounded_up(size: int, step: int) -> int:
    return -(-size // step) * step


def _raw_bytes(header: Header) -> int:
    return header.height * (1 + -(-header.width * header.channels * header.bits // 8))


def is_too_large(header: Header) -> bool:
    """Return whether a PNG is beyond the kernels' own limits, whatever the budget."""
    return (
        max(header.width, header.height) > _LONGEST_SIDE
        or header.length > _MAX_STREAM_BYTES
        or _raw_bytes(header) > _MAX_RAW_BYTES
    )


class Layout:
    """The arrays of one image, all of whose sizes follow from its header.

    Attributes:
        tables: what is uploaded besides its chunks: their starts, a zero checksum for each, and any
            palette and transparency. The length is a multiple of 8.
        chunks: the range of its IDAT chunks in the file.
        converts: whether it needs `convert_colours`.
        array_bytes: the sizes of the arrays of `File`, from `words` to `area`.
        upload_bytes: the length of `tables` and the chunks together.
        gpu_bytes: the size of those and of the arrays.
    """

    def __init__(self, header: Header, has_background: bool) -> None:
        assert header.png
        starts, self._palette, self._transparency, _ = header.png
        self._header, width, height = header, header.width, header.height
        self._chunk_count = len(starts) - 1
        self.chunks = slice(starts[0], starts[-1])
        self.stream_bytes = starts[-1] - starts[0] - CHUNK_FRAMING * self._chunk_count
        self.raw_bytes = _raw_bytes(header)
        tables = bytes(starts) + bytes(4 * self._chunk_count) + self._palette + self._transparency
        self.tables = tables + bytes(-len(tables) % 8)

        # These leave room for a flush after every row, and for some false headers.
        wanted = 256 + height + self.stream_bytes // 2048
        self.max_sections = min(wanted, self.stream_bytes // 8 + 2, _MAX_SECTIONS)
        self._max_pieces = 2 * wanted
        self._max_stretches = 4 * self._max_pieces + 2 * 8 * self.stream_bytes // STRETCH_BITS

        has_alpha = header.channels % 2 == 0 or bool(self._transparency)
        self.converts = bool(self._palette) or header.bits < 8 or (has_background and has_alpha)
        pixel_bytes = -(-header.channels * header.bits // 8)
        if self.converts:
            self.plane_count, self._plane_step = pixel_bytes, 1
        else:  # only the high byte of each colour is needed
            self.plane_count, self._plane_step = 1 if header.channels < 3 else 3, header.bits // 8
        self._pitch = _rounded_up((self.raw_bytes // height - 1) // pixel_bytes, RUN_BYTES)
        self._planes = _rounded_up(self.raw_bytes, TILE_BYTES)  # an offset in the area, as is this
        self._pixels = self._planes + self.plane_count * self._pitch * height
        picture_end = self._pixels + _rounded_up(3 * width * height * self.converts, RUN_BYTES)
        self.area_bytes = max(2 * self._planes, picture_end)

        self.array_bytes = (
            _rounded_up(self.stream_bytes + SPARE_BYTES, 4),
            4 * self.max_sections,
            _SECTION * self.max_sections,
            _PIECE * self._max_pieces,
            _STRETCH * self._max_stretches,
            self.area_bytes,
        )
        self.upload_bytes = len(self.tables) + starts[-1] - starts[0]
        self.gpu_bytes = self.upload_bytes + sum(map(aligned, self.array_bytes))

    def file(self, tables: int, chunks: int, arrays: Sequence[int]) -> bytes:
        """Return its `File` struct, given the GPU addresses of its upload and of its arrays."""
        words, section_starts, sections, pieces, stretches, area = arrays
        checksums = tables + 8 * (self._chunk_count + 1)
        palette, header = checksums + 4 * self._chunk_count, self._header
        return FILE.pack(
            chunks=chunks,
            chunk_starts=tables,
            checksums=checksums,
            palette=palette,
            transparency=palette + len(self._palette),
            words=words,
            section_starts=section_starts,
            sections=sections,
            pieces=pieces,
            stretches=stretches,
            area=area,
            area_bytes=self.area_bytes,
            planes=area + self._planes,
            pixels=area + self._pixels if self.converts else 0,
            chunk_count=self._chunk_count,
            stream_bytes=self.stream_bytes,
            raw_bytes=self.raw_bytes,
            max_sections=self.max_sections,
            max_pieces=self._max_pieces,
            max_stretches=self._max_stretches,
            width=header.width,
            height=header.height,
            bits=header.bits,
            channels=header.channels,
            plane_count=self.plane_count,
            plane_step=self._plane_step,
            pitch=self._pitch,
            palette_bytes=len(self._palette),
            transparency_bytes=len(self._transparency),
        )

    def picture(self, arrays: Sequence[int]) -> DevicePicture:
        """Describe its pixels, given the GPU addresses of its arrays."""
        area, header = arrays[-1], self._header
        width, height, orientation = header.width, header.height, header.orientation
        if self.converts:
            return packed_picture(area + self._pixels, width, height, orientation)
        is_colour = self.plane_count == 3
        return planar_picture(
            pixels=area + self._planes,
            width=width,
            height=height,
            orientation=orientation,
            chroma_x=is_colour,
            chroma_y=is_colour,
            luma_pitch=self._pitch,
            luma_rows=height,
            chroma_pitch=self._pitch,
            chroma_rows=height,
            is_rgb=True,
        )

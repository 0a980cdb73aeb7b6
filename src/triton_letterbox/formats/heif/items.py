"""Finding the primary picture and its alpha in the tables of a `meta` box."""

import functools
import struct
from collections.abc import Iterator

from triton_letterbox.core.errors import ImageError
from triton_letterbox.formats.boxes import Fields, boxes, children
from triton_letterbox.formats.heif.picture import Coded, Extent, Picture, Properties, find
from triton_letterbox.formats.limits import Steps, check_size

_ALPHA = (b"urn:mpeg:mpegB:cicp:systems:auxiliary:alpha\0", b"urn:mpeg:hevc:2015:auxid:1\0")
_IN_FILE, _IN_IDAT = 0, 1


class Items:
    """The item tables of a HEIF file.

    `meta` is where the payload of the `meta` box lies in `data`. Parsing raises KeyError for a
    missing box or item, and struct.error for a short box.
    """

    def __init__(self, data: memoryview, meta: Extent, steps: Steps, max_pixels: int) -> None:
        self._data, self._steps, self._max_pixels = data, steps, max_pixels
        self._meta = meta[0] + 4, min(meta[1], len(data))  # after its version and flags
        self._boxes = dict(children(data[slice(*self._meta)], steps))
        fields = Fields(self._boxes[b"pitm"])
        self._primary = fields.number(4 if fields.version_and_flags()[0] else 2)
        iprp = list(children(self._boxes[b"iprp"], steps))
        self._known = list(children(find(iprp, b"ipco"), steps))
        self._links = dict(self._read_links(iprp))
        self._size(self._primary)  # too large a picture is refused before the longer tables
        self._types = dict(self._read_types())
        self._places = dict(self._read_places())
        self._references = dict(self._read_references())

    def pictures(self) -> list[Picture]:
        """Return the primary picture, followed by its alpha if it has any."""
        for (kind, item), targets in self._references.items():
            if kind == b"auxl" and self._primary in targets:
                role = dict(self._properties(item)).get(b"auxC")
                if role and bytes(role[4:64]).startswith(_ALPHA):
                    return [self._picture(self._primary), self._picture(item)]
        return [self._picture(self._primary)]

    def _size(self, item: int) -> tuple[int, int]:
        width, height = struct.unpack_from(">4xII", find(self._properties(item), b"ispe"))
        check_size(self._steps.name, width, height, self._max_pixels)
        return width, height

    def _picture(self, item: int) -> Picture:
        width, height = self._size(item)
        tiles = self._tiles(item, width, height) if self._types[item] == b"grid" else [item]
        return Picture(width, height, self._properties(item), [self._coded(tile) for tile in tiles])

    def _coded(self, item: int) -> Coded:
        method, extents = self._places[item][0], self._in_file(item)
        self._steps.take(len(extents))  # tiles may share an item
        if method not in (_IN_FILE, _IN_IDAT):
            raise ImageError("unsupported", f"{self._steps.name} with pixels inside another item")
        return Coded(self._types[item], self._properties(item), extents)

    @functools.cached_property
    def _idat(self) -> Extent:
        """Where the payload of the `idat` box lies in the file."""
        inner = boxes(self._data, *self._meta, self._steps)
        return {kind: (start, end) for kind, start, end in inner}[b"idat"]

    def _in_file(self, item: int) -> list[Extent]:
        """Return the start and end in the file of each part of an item's data."""
        method, parts = self._places[item]
        origin, limit = self._idat if method == _IN_IDAT else (0, len(self._data))
        starts = [(origin + offset, size) for offset, size in parts]
        extents = [(start, start + size if size else max(start, limit)) for start, size in starts]
        if method == _IN_IDAT and any(end > limit for _, end in extents):
            raise struct.error("an item lies outside the idat box")
        return extents

    def _tiles(self, grid: int, width: int, height: int) -> list[int]:
        parts = (self._data[start:end][:12] for start, end in self._in_file(grid))
        fields = Fields(memoryview(b"".join(parts)))
        _, flags, last_row, last_column = fields.take(4)
        size = [fields.number(4 if flags & 1 else 2) for _ in range(2)]
        tiles = self._references[b"dimg", grid]
        rows, columns = last_row + 1, last_column + 1
        sizes = {self._size(tile) for tile in set(tiles)}
        if size == [width, height] and len(tiles) == rows * columns and len(sizes) == 1:
            tile_width, tile_height = sizes.pop()
            if tile_width * columns >= width and tile_height * rows >= height:
                return tiles
        raise ImageError("corrupt", f"the {self._steps.name}'s tiles do not make up its picture")

    def _count(self, fields: Fields, size: int) -> range:
        count = fields.number(size)
        self._steps.take(count)
        return range(count)

    def _properties(self, item: int) -> Properties:
        size, links = self._links[item]
        self._steps.take(len(links) // size)
        fields, mask = Fields(links), (1 << 8 * size - 1) - 1  # the top bit marks it as essential
        numbers = [fields.number(size) & mask for _ in range(len(links) // size)]
        if max(numbers, default=0) > len(self._known):
            raise KeyError(b"ipco")
        return [self._known[number - 1] for number in numbers if number]

    def _read_links(self, iprp: Properties) -> Iterator[tuple[int, tuple[int, memoryview]]]:
        """Yield each item's id, with the bytes per property number and the packed numbers."""
        for fields in (Fields(payload) for kind, payload in iprp if kind == b"ipma"):
            version, flags = fields.version_and_flags()
            size = 2 if flags & 1 else 1
            for _ in self._count(fields, 4):
                item, count = divmod(fields.number(5 if version else 3), 256)
                yield item, (size, fields.take(size * count))

    def _read_types(self) -> Iterator[tuple[int, bytes]]:
        fields = Fields(self._boxes[b"iinf"])
        fields.take(4 if fields.version_and_flags()[0] else 2)
        for _, payload in children(fields.rest(), self._steps):
            entry = Fields(payload)
            if (version := entry.version_and_flags()[0]) >= 2:
                yield entry.number(2 if version == 2 else 4), bytes(entry.take(6)[2:])

    def _read_places(self) -> Iterator[tuple[int, tuple[int, list[tuple[int, int]]]]]:
        """Yield each item's id, with its construction method and its parts' offsets and sizes.

        A size of 0 means the rest of the file, or of the `idat` box.
        """
        fields = Fields(self._boxes[b"iloc"])
        version = fields.version_and_flags()[0]
        offset_size, length_size = divmod(fields.number(1), 16)
        base_size, index_size = divmod(fields.number(1), 16)
        id_size = 4 if version == 2 else 2
        for _ in self._count(fields, id_size):
            item = fields.number(id_size)
            method = fields.number(2) & 15 if version else _IN_FILE
            fields.take(2)
            base = fields.number(base_size)
            extents = []
            for _ in self._count(fields, 2):
                fields.take(index_size if version else 0)
                start = base + fields.number(offset_size)
                extents.append((start, fields.number(length_size)))
            yield item, (method, extents)

    def _read_references(self) -> Iterator[tuple[tuple[bytes, int], list[int]]]:
        if b"iref" in self._boxes:
            table = Fields(self._boxes[b"iref"])
            size = 4 if table.version_and_flags()[0] else 2
            for kind, payload in children(table.rest(), self._steps):
                fields = Fields(payload)
                item = fields.number(size)
                yield (kind, item), [fields.number(size) for _ in self._count(fields, 2)]

"""One image of a data set, and where it is."""

import re
from dataclasses import dataclass, field

from letterbox_client.datasets.location import Location, Stamp
from triton_letterbox.core.errors import ImageError

IMAGE_SUFFIX = re.compile(
    r"\.(avif|bmp|dib|gif|hei[cf]|j2[ck]|jfif|jp2|jpe|jpe?g|jxl|mpo|p[bgnp]m|png|tiff?|webp)\Z",
    re.I,
)


@dataclass(frozen=True, slots=True)
class Record:
    """An image file, or one image in a shard.

    Attributes:
        file: the image file or the shard.
        index: in the shard, from 0. None for an image file.
        offset: the byte of the shard at which the record starts, after any compression is undone.
        name: what the shard calls it, if anything.
        data: the encoded image, which has not been looked at.
        error: why there is no `data`.
        stamp: the size and the version that the file had when it was opened, if they are known.
    """

    file: Location
    index: int | None = None
    offset: int | None = None
    name: str | None = None
    data: bytes = field(default=b"", repr=False)
    error: ImageError | None = None
    stamp: Stamp | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        """Return the image's location, on one line that is safe to print."""
        if self.index is None:
            return printable(self.file)
        named = "" if self.name is None else f" ({self.name})"
        return printable(f"{self.file}, record {self.index} at byte {self.offset}{named}")


def record_of(
    file: Location, index: int, offset: int, name: str | None, content: bytes | ImageError
) -> Record:
    """Return the record of an image in a shard, whose `content` is its bytes or its error."""
    if isinstance(content, ImageError):
        return Record(file, index, offset, name, error=content)
    return Record(file, index, offset, name, content)


def printable(text: object) -> str:
    """Return `text` with unprintable characters escaped.

    File names can hold line breaks and terminal escapes.
    """
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))

"""Limits on the work and memory that one file may cost.

Headers are read in the serving process, where no timeout stops a slow reader.
"""

from triton_letterbox.core.errors import ImageError

MAX_PARTS = 10_000  # segments, boxes or comments, which describe a picture
MAX_DATA_PARTS = 100_000  # chunks, blocks or tiles, which hold it; a larger file may have more
MAX_CHANNELS = 16
MAX_SPARE_PIXELS = 4096 * 4096


class Steps:
    """A budget for the work of parsing one file of format `name`, counted in `parts`."""

    def __init__(self, name: str, parts: str, limit: int = MAX_PARTS) -> None:
        self.name = name
        self._parts = parts
        self._limit = self._left = limit

    def take(self, count: int = 1) -> None:
        """Spend `count` steps. Raises ImageError (`too_large`) once the budget is exceeded."""
        self._left -= count
        if self._left < 0:
            raise too_many(self.name, self._parts, self._limit)


def too_many(name: str, parts: str, limit: int) -> ImageError:
    """Return the `too_large` error for a file of format `name` with over `limit` `parts`."""
    return ImageError("too_large", f"the {name} has more than {limit:,} {parts}")


def max_data_parts(length: int, part_bytes: int = 1024) -> int:
    """Return the most chunks, blocks or tiles that a file of `length` bytes may have.

    A file of any length is within the limit if its parts have `part_bytes` on average.
    """
    return MAX_DATA_PARTS + length // part_bytes


def check_size(name: str, width: int, height: int, max_pixels: int) -> None:
    """Raise ImageError unless the size is positive and within `max_pixels`."""
    if width <= 0 or height <= 0:
        raise ImageError("corrupt", f"the {name} header gives a size of {width} x {height}")
    if width * height > max_pixels:
        raise ImageError(
            "too_large",
            f"{width} x {height} is {width * height:,} pixels, and max_pixels is {max_pixels:,}",
        )


def check_coded_pixels(name: str, coded: int, width: int, height: int, max_pixels: int) -> None:
    """Raise ImageError if a file codes far more pixels than its picture shows.

    Decoders also work through whatever tiles or a frame hold beyond the picture's edges.
    """
    limit = 4 * width * height + min(max_pixels, MAX_SPARE_PIXELS)
    if coded > limit:
        raise ImageError(
            "too_large",
            f"the {name} codes {coded:,} pixels for a picture of {width} x {height}, "
            f"and the limit for that is {limit:,}",
        )


def too_many_bands(name: str, bands: int) -> ImageError:
    """Return the `unsupported` error for a picture whose `bands` are not grey or a colour model."""
    return ImageError(
        "unsupported", f"{name} of {bands} bands, which does not say which of them are colours"
    )


def check_samples(name: str, channels: int, bits: int) -> None:
    """Raise ImageError unless the samples per pixel and their bit depth are within limits."""
    if channels > MAX_CHANNELS:
        raise too_many(name, "samples per pixel", MAX_CHANNELS)
    if not channels or not 0 < bits <= 64:
        raise ImageError("corrupt", f"the {name} gives {channels} samples of {bits} bits per pixel")

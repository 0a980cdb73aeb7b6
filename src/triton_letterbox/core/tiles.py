"""The grid of overlapping tiles that covers a picture, as SAHI lays it out."""

from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.geometry import Size

Rectangle = tuple[int, int, int, int]  # left, top, width and height, in the upright source's pixels


def _starts(side: int, tile: int, overlap: float) -> range:
    """Return where the tiles along one side would start if the last did not slide back."""
    step = tile - int(overlap * tile)
    return range(0, max(side - tile, 0) + step, step)


def count(source_wh: Size, tile_wh: Size, overlap: float) -> int:
    """Return how many tiles `grid` gives, without making them."""
    across, down = (len(_starts(*sides, overlap)) for sides in zip(source_wh, tile_wh, strict=True))
    return across * down


def grid(source_wh: Size, tile_wh: Size, overlap: float) -> list[Rectangle]:
    """Return a picture's tiles, row by row. `overlap` is a fraction of a tile's side, below 1.

    The last tile along a side slides back to stay whole, and no tile is larger than the picture. A
    side of 1500 in tiles of 640 with an overlap of 0.2 has tiles at 0, 512 and 860.
    """
    lefts, tops = (
        [min(start, max(side - tile, 0)) for start in _starts(side, tile, overlap)]
        for side, tile in zip(source_wh, tile_wh, strict=True)
    )
    width, height = map(min, source_wh, tile_wh)
    return [(left, top, width, height) for top in tops for left in lefts]


def too_many(source_wh: Size, tile_wh: Size, overlap: float, max_tiles: int) -> ImageError | None:
    """Return the `too_large` error of a picture that needs more than `max_tiles`, or else None."""
    if (needed := count(source_wh, tile_wh, overlap)) <= max_tiles:
        return None
    return ImageError(
        "too_large",
        f"{source_wh[0]} x {source_wh[1]} needs {needed:,} tiles of {tile_wh[0]} x {tile_wh[1]}, "
        f"and max_tiles is {max_tiles:,}",
    )

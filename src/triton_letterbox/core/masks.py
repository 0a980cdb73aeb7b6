"""One image's masks in COCO's compressed run-length encoding (RLE).

The runs go down each column in turn, and the first is of background. From the fourth on, a run is
stored as its difference from the run two before. Each number is written in groups of five bits, the
lowest first, as the characters from "0" up. A sixth bit marks that another group follows.
"""

from collections.abc import Iterable, Iterator
from typing import Any, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

from triton_letterbox.core.geometry import Size

_BITS, _VALUE, _SIGN, _MORE, _ZERO = 5, 0x1F, 0x10, 0x20, ord("0")
_MOST_GROUPS = 12


class Masks:
    """The masks of one image, which act as booleans [count, height, width] and unpack on demand.

    `masks[0]` is one mask as an array, and `np.asarray(masks)` is all of them. A slice, a list of
    indices or an array of booleans picks some, which stay packed.

    Attributes:
        rle: the `counts` of each mask in COCO's compressed RLE.
        shape: the count, the height and the width.
    """

    dtype, ndim = np.dtype(bool), 3

    def __init__(self, rle: Iterable[str | bytes], height: int, width: int) -> None:
        self.rle = [each if isinstance(each, str) else each.decode("ascii") for each in rle]
        self.shape = len(self.rle), int(height), int(width)

    def coco(self) -> list[dict[str, Any]]:
        """Return each mask as the `segmentation` of a COCO result, which pycocotools takes."""
        return [{"size": list(self.shape[1:]), "counts": each} for each in self.rle]

    def __len__(self) -> int:
        return len(self.rle)

    def __iter__(self) -> Iterator[NDArray[np.bool_]]:
        return (_unpack(each, *self.shape[1:]) for each in self.rle)

    @overload
    def __getitem__(self, index: int | np.integer[Any] | tuple[Any, ...]) -> NDArray[np.bool_]: ...

    @overload
    def __getitem__(self, index: slice | list[Any] | NDArray[Any]) -> "Masks": ...

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            if index and isinstance(index[0], int | np.integer):
                return self[index[0]][index[1:]]
            return np.asarray(self)[index]
        picked = np.arange(len(self))[index]
        if picked.ndim == 0:
            return _unpack(self.rle[picked], *self.shape[1:])
        if picked.ndim > 1:
            return np.asarray(self)[index]
        return Masks((self.rle[each] for each in picked), *self.shape[1:])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("masks are packed, so they cannot become an array without a copy")
        array = np.empty(self.shape, dtype or bool)
        for index, mask in enumerate(self):
            array[index] = mask
        return array

    def __repr__(self) -> str:
        return f"Masks(shape={self.shape})"


def encode(edges: NDArray[np.int64], pixels: int) -> str:
    """Return the RLE of a mask that starts as background and changes at each of `edges`.

    An edge is column x height + row. They must rise, and be less than the number of `pixels`.
    """
    runs = np.empty(len(edges) + 1, np.int64)
    runs[:-1], runs[-1] = edges, pixels
    runs[1:] -= edges
    numbers = runs.copy()
    numbers[3:] -= runs[1:-2]
    magnitudes = numbers ^ (numbers >> 63)
    most = int(magnitudes.max()).bit_length() // _BITS + 1
    # A character that is not needed stays 0, and is cut out at the end.
    characters = np.zeros((len(numbers), most), np.uint8)
    rows: Any = slice(None)
    for group in range(most):
        more = magnitudes >= _SIGN
        characters[rows, group] = (numbers & _VALUE) + more * _MORE + _ZERO
        (longer,) = more.nonzero()
        rows = rows[longer] if group else longer
        numbers, magnitudes = numbers[longer] >> _BITS, magnitudes[longer] >> _BITS
    return characters.tobytes().replace(b"\0", b"").decode("ascii")


def pasted(rle: str, size_wh: Size, corner: tuple[int, int], whole_wh: Size) -> str:
    """Return the RLE of an empty mask of `whole_wh` with a smaller one pasted in, still packed.

    `corner` is the left and top of the smaller mask. Raises ValueError if it does not fit there.
    """
    (width, height), (left, top) = map(int, size_wh), map(int, corner)
    whole_width, whole_height = map(int, whole_wh)
    if not (0 <= left <= whole_width - width and 0 <= top <= whole_height - height):
        raise ValueError(
            f"a mask of {width} x {height} pixels at {left}, {top} does not fit in one of "
            f"{whole_width} x {whole_height}"
        )
    if (width, height) == (whole_width, whole_height):
        return rle
    edges = _runs(rle, height, width).cumsum()
    edges = edges[: len(edges) // 2 * 2]  # where each run of the object starts, and where it stops
    columns = edges // height
    if height < whole_height and len(edges):
        # A run that goes on in the next column is cut, since background now lies between them.
        columns[1::2] = (edges[1::2] - 1) // height
        firsts, counts = columns[::2], columns[1::2] - columns[::2] + 1
        if (counts != 1).any():
            columns = np.arange(counts.sum()) + (firsts + counts - counts.cumsum()).repeat(counts)
            columns = columns.repeat(2)
            edges = edges.reshape(-1, 2).repeat(counts, axis=0).ravel()
            edges = edges.clip(columns * height, (columns + 1) * height)
    edges += columns * (whole_height - height) + (left * whole_height + top)
    pixels = whole_width * whole_height
    return encode(edges[edges < pixels], pixels)


def _runs(rle: str, height: int, width: int) -> NDArray[np.int64]:
    """Return the lengths of a mask's runs. Raises ValueError if it is not one of that size."""
    wrong = ValueError(f"the RLE is not that of a mask of {width} x {height} pixels")
    groups = np.frombuffer(rle.encode("ascii"), np.uint8).astype(np.int64) - _ZERO
    if not len(groups) or groups.min() < 0 or groups.max() >= 2 * _MORE or groups[-1] & _MORE:
        raise wrong
    (lasts,) = (groups < _MORE).nonzero()
    lengths = np.diff(lasts, prepend=-1)
    if lengths.max() > _MOST_GROUPS:
        raise wrong
    firsts = lasts + 1 - lengths
    values = groups & _VALUE
    values[lasts] -= 2 * (values[lasts] & _SIGN)
    places = np.arange(len(groups)) - firsts.repeat(lengths)
    runs: NDArray[np.int64] = np.add.reduceat(values << (_BITS * places), firsts)
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    if runs.min() < 0 or runs.sum() != height * width:
        raise wrong
    return runs


def _unpack(rle: str, height: int, width: int) -> NDArray[np.bool_]:
    """Return a mask [height, width]. Raises ValueError if `rle` is not one of that size."""
    runs = _runs(rle, height, width)
    # Turning columns into rows is slow, so the empty ones at either side are left out.
    is_inside = np.arange(len(runs)) % 2 == 1
    before, after = runs[0] // height, 0 if is_inside[-1] or len(runs) == 1 else runs[-1] // height
    runs[0] -= before * height
    runs[-1] -= after * height
    mask = np.zeros((height, width), bool)
    mask[:, before : width - after] = is_inside.repeat(runs).reshape(-1, height).T
    return mask

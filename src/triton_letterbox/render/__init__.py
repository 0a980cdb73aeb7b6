"""Resize, orient, pad, normalise and transpose, to the same bytes on the GPU and the CPU."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from triton_letterbox.pictures import Picture


class Canvases(NamedTuple):
    """Arrays for a renderer to fill, in its own kind of memory. None is not wanted."""

    images: Any  # [N, 3, H, W]
    preview: Any  # [N, H, W, 3], RGB bytes

    def rows(self, start: int, stop: int) -> "Canvases":
        return Canvases(*(None if array is None else array[start:stop] for array in self))


class Renderer(Protocol):
    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        """A new array that `render` can fill."""

    def render(self, pictures: Sequence[Picture | None], canvases: Canvases) -> None:
        """Fill one row for each picture, with padding for None. All is done when this returns."""

    def close(self) -> None: ...

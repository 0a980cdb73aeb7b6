"""`Pictures`: what `Letterbox.decode` returns, from which a caller renders views."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from triton_letterbox.core import parsers, regions, tiles
from triton_letterbox.core.batch import Batch
from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.geometry import NOWHERE, Size
from triton_letterbox.core.regions import Rows
from triton_letterbox.core.settings import NOT_OF_WARPS, DetectSettings, Settings
from triton_letterbox.core.tiles import Rectangle
from triton_letterbox.core.views import frames_of
from triton_letterbox.pipeline import styles
from triton_letterbox.pipeline.calls import OpenCalls
from triton_letterbox.pipeline.engine import Engine
from triton_letterbox.pipeline.held import HeldPictures
from triton_letterbox.pipeline.plan import Plan
from triton_letterbox.pipeline.styles import Style


class Pictures:
    """The decoded pictures of some images, which are held until `close` or collection.

    Each method renders views of them, and returns a `Batch` with a row for each view, by image.
    Its keyword arguments are geometry and colour settings, which replace the `Letterbox`'s for that
    call. All coordinates are in the upright source. Safe to call from several threads.

    Attributes:
        source_size: [N, 2], the width and height of each upright picture, or (0, 0) if it failed.
        errors: for each image None, or why it failed.
    """

    def __init__(self, engine: Engine, plan: Plan, style_of: Callable[[Settings], Style]) -> None:
        self._engine, self._style_of = engine, style_of
        self._calls = OpenCalls("batch of pictures")
        self._held = held = HeldPictures(engine, plan, plan.images)
        try:
            held.collect()
        except BaseException:
            held.close()
            raise
        self._errors = held.errors
        sizes = [(0, 0) if error else held.sizes[n] for n, error in enumerate(held.errors)]
        self._source_size = np.array(sizes, np.int32).reshape(-1, 2)
        self.source_size, self.errors = self._source_size.copy(), [*held.errors]

    def __len__(self) -> int:
        return len(self._errors)

    def render(self, **settings: object) -> Batch:
        """Return each whole picture on a canvas, as calling the `Letterbox` with the files does."""
        style, sizes = self._style(settings), self._held.sizes
        # As in that call, an image that fails after its header still counts towards `stride`.
        wholes: list[tuple[int, Any]] = [
            (index, (0, 0, *sizes[index]) if index in sizes else error)
            for index, error in enumerate(self._errors)
        ]
        return self._rectangles(style, wholes)

    def tiles(
        self,
        size: int | str | Sequence[int] = 640,
        overlap: float = DetectSettings.tile_overlap,
        max_tiles: int = DetectSettings.max_tiles,
        **settings: object,
    ) -> Batch:
        """Return each picture's tiles, row by row, each prepared as a picture of its own.

        `size` is a tile's side in source pixels, or its width and height. `overlap` is the part of
        a side that the next tile shares. A failed image has no tiles. One that needs more than
        `max_tiles` has a single row of padding, with the error `too_large`.
        """
        style = self._style(settings)
        tile_wh = parsers.named("size", parsers.tile_size, size)
        overlap = parsers.named("overlap", parsers.tile_overlap, overlap)
        max_tiles = DetectSettings.parse_one("max_tiles", max_tiles)
        found: list[tuple[int, Rectangle | ImageError]] = []
        for index, source_wh in self._good():
            if error := tiles.too_many(source_wh, tile_wh, overlap, max_tiles):
                found.append((index, error))
            else:
                found += [(index, tile) for tile in tiles.grid(source_wh, tile_wh, overlap)]
        return self._rectangles(style, found)

    def crops(self, boxes: Iterable[ArrayLike], **settings: object) -> Batch:
        """Return the pixels in some boxes, each prepared as a picture of its own.

        `boxes` has an array [K, 4] of x1, y1, x2, y2 for each image. The corners are truncated,
        then clipped. A box without pixels, or of a failed image, is a row of padding with an error.
        """
        style = self._style(settings)
        found: list[tuple[int, Rectangle | ImageError]] = []
        for index, xyxy in enumerate(regions.for_each_image(boxes, len(self), "boxes", (4,))):
            if error := self._errors[index]:
                found += [(index, error)] * len(xyxy)
            else:
                rectangles = regions.rectangles_in(xyxy, self._held.sizes[index])
                found += [(index, each) for each in rectangles]
        return self._rectangles(style, found)

    def warps(self, matrices: Iterable[ArrayLike], **settings: object) -> Batch:
        """Return affine warps, with the bytes of OpenCV 4's linear `warpAffine`.

        `matrices` has an array [K, 2, 3] for each image, each of which maps the source to the
        canvas. Whatever lies outside the picture is `fill`. A singular matrix, or one of a failed
        image, is a row of padding with an error.
        """
        if unused := [name for name in NOT_OF_WARPS if name in settings]:
            raise ValueError(f"{unused[0]} cannot apply to a warp, whose matrix places the picture")
        if Settings.parse_one("filter", settings.get("filter") or "linear") != "linear":
            raise ValueError(f"a warp's filter is always linear, and not {settings['filter']!r}")
        style = self._style(settings | {"filter": "linear", "stride": None})
        arrays = regions.for_each_image(matrices, len(self), "matrices", (2, 3))
        rows = regions.warp_rows(
            (index, self._errors[index] or values)
            for index, array in enumerate(arrays)
            for values in array.reshape(-1, 6).tolist()
        )
        to_canvas = np.concatenate([np.empty((0, 2, 3)), *arrays])
        images, errors = self._rendered(style, rows, None)
        to_canvas[[error is not None for error in errors]] = np.eye(2, 3)
        is_turned = (to_canvas[:, [0, 1], [1, 0]] != 0).any(axis=1, keepdims=True)
        scale = np.where(is_turned, np.nan, to_canvas[:, [0, 1], [0, 1]])
        batch = self._batch(images, to_canvas[..., 2], scale, rows, errors)
        return dataclasses.replace(batch, matrices=to_canvas)

    def _good(self) -> list[tuple[int, Size]]:
        return [each for each in self._held.sizes.items() if not self._errors[each[0]]]

    def _style(self, given: dict[str, Any]) -> Style:
        with self._calls:
            own, settings = self._engine.style, styles.replaced(self._engine.settings, given)
            return own if settings == own.settings else self._style_of(settings)

    def _rectangles(self, style: Style, found: list[tuple[int, Rectangle | ImageError]]) -> Batch:
        views, errors = rows = regions.rectangle_rows(found, style.geometry)
        canvas = None
        if style.settings.stride:
            placed = [view.placement for view in views if not errors[view.row]]
            canvas = style.geometry.share_a_canvas(placed)
        for view in views if any(self._errors) else ():
            if error := errors[view.row] or self._errors[view.image]:
                view.placement, errors[view.row] = NOWHERE, error
        images, errors = self._rendered(style, rows, canvas)
        values: list[float] = []
        for view in views:
            at = view.placement
            left, top = view.source_left * at.scale_x, view.source_top * at.scale_y
            values += at.left - left, at.top - top, at.scale_x, at.scale_y
        table = np.array(values).reshape(-1, 4)
        return self._batch(images, table[:, :2], table[:, 2:], rows, errors)

    def _rendered(
        self, style: Style, rows: Rows, canvas: Size | None
    ) -> tuple[Any, list[ImageError | None]]:
        """Return a new tensor with these rows, and their errors."""
        with self._calls:
            return self._engine.with_fallback(functools.partial(self._fill, style, rows, canvas))

    def _fill(
        self, style: Style, rows: Rows, canvas: Size | None, on_gpu: bool
    ) -> tuple[Any, list[ImageError | None]]:
        outputs = style.allocate(len(rows.views), on_gpu, size=canvas)
        if canvas:
            outputs = outputs._replace(frames=frames_of([canvas] * len(rows.views)))
        return outputs.images, self._held.render(style, rows, outputs)

    def _batch(
        self,
        images: Any,
        shift: NDArray[Any],
        scale: NDArray[Any],
        rows: Rows,
        errors: list[ImageError | None],
    ) -> Batch:
        source_index = np.array([view.image for view in rows.views], np.int32)
        source_size = self._source_size[source_index]
        if any(errors):
            failed = [error is not None for error in errors]
            shift[failed], scale[failed], source_size[failed] = 0, 1, 0
        with np.errstate(over="ignore"):
            shift, scale = shift.astype(np.float32), scale.astype(np.float32)
        return Batch(images, shift, scale, source_size, errors, source_index)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "Pictures hold a Letterbox's memory, and cannot be pickled or copied: send the files, "
            "or a Batch that is rendered from them"
        )

    def _after_fork(self, on_gpu: bool) -> None:
        """Go on in a forked child. On a GPU that is impossible, and they count as closed."""
        self._calls.reset()
        if on_gpu:
            with self._calls.closing():
                pass

    def close(self) -> None:
        """Wait for the calls in progress, then give the memory back. Closing twice is safe."""
        with self._calls.closing():
            self._held.close()

    def __enter__(self) -> "Pictures":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

"""Detection that needs more of a picture than its letterbox: tiles, a second model, or both."""

import contextlib
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from triton_letterbox import postprocess
from triton_letterbox.core import regions, tiles
from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.geometry import Size
from triton_letterbox.core.results import Found
from triton_letterbox.core.selection import Names, Selection
from triton_letterbox.core.settings import DetectSettings
from triton_letterbox.core.sources import Source
from triton_letterbox.core.tiles import Rectangle
from triton_letterbox.decode.images import EncodedImage
from triton_letterbox.decode.scheduler import CANCELLED
from triton_letterbox.pipeline.detections import read_results
from triton_letterbox.pipeline.engine import Engine
from triton_letterbox.pipeline.held import HeldPictures
from triton_letterbox.pipeline.plan import Plan
from triton_letterbox.pipeline.second_model import SecondModel
from triton_letterbox.pipeline.stage import Stage
from triton_letterbox.pipeline.trial import sample_file
from triton_letterbox.render.keeping import held_bytes

# A tile keeps at least this many boxes, since one that is not returned may still widen one that is.
_LEAST_FOR_A_TILE = 300


class Outcome(NamedTuple):
    """What became of one file. If it has an `error`, `found` is empty."""

    found: Found
    error: ImageError | None
    decoder: str | None


class ViewDetector:
    """Finds objects in held pictures. Safe to call from several threads.

    A batch is planned, its images are divided into groups that can be held together, and each
    group is decoded once for all its tiles and crops.
    """

    def __init__(
        self, engine: Engine, first: Stage, names: Names, second: SecondModel | None
    ) -> None:
        assert isinstance(engine.settings, DetectSettings)
        self._engine, self._settings = engine, engine.settings
        self._first, self._names, self._second = first, names, second

    def plan(self, files: Sequence[Source]) -> Plan:
        """Read the headers, and refuse the images that need too many tiles."""
        plan, settings = self._engine.plan_to_hold(files), self._settings
        if not settings.tile_size:
            return plan
        for image in plan.images:
            size, overlap = image.header.upright_size, settings.tile_overlap
            plan.errors[image.index] = tiles.too_many(
                size, settings.tile_size, overlap, settings.max_tiles
            )
        return plan._replace(images=[each for each in plan.images if not plan.errors[each.index]])

    def groups(
        self, images: Sequence[EncodedImage], max_bytes: int, enough_views: int | None = None
    ) -> Iterator[list[EncodedImage]]:
        """Divide images, in order, into groups whose pictures take at most `max_bytes`.

        A larger picture is alone in its group. A group also ends once it has `enough_views`.
        """
        settings, group, size, views = self._settings, list[EncodedImage](), 0, 0
        for image in images:
            source_wh = image.header.upright_size
            need = held_bytes(*source_wh)
            if group and (size + need > max_bytes or (enough_views and views >= enough_views)):
                yield group
                group, size, views = [], 0, 0
            group.append(image)
            size += need
            views += tiles.count(source_wh, settings.tile_size or source_wh, settings.tile_overlap)
        if group:
            yield group

    def failed(self, error: ImageError, decoder: str | None = None) -> Outcome:
        """Return the outcome of a file that has no picture."""
        found = postprocess.nothing_found(self._settings, np.zeros(2, np.int32))
        return Outcome(self._second.joined(found, []) if self._second else found, error, decoder)

    def detect(
        self,
        held: HeldPictures,
        selections: Sequence[Selection],
        patience_s: float | None = None,
        cancelled: Collection[int] = (),
    ) -> Iterator[dict[int, Outcome]]:
        """Yield the outcomes of a group's images by their indices, as they finish.

        It yields after each batch of the network, and every `patience_s` while it waits for a
        decoder, even if no image has finished. The caller may then add images to `cancelled`.
        `selections` has one for each file of the plan. Raises DetectorError.
        """
        for arrived in held.arrivals(patience_s):
            yield {n: self._outcome(held, n, error) for n in arrived if (error := held.errors[n])}
            good = [index for index in arrived if not held.errors[index]]
            yield from self._detect(held, good, selections, cancelled)
            held.cancel(cancelled)

    def _detect(
        self,
        held: HeldPictures,
        images: list[int],
        selections: Sequence[Selection],
        cancelled: Collection[int],
    ) -> Iterator[dict[int, Outcome]]:
        rectangles = {index: self._rectangles(held.size_of(index)) for index in images}
        # The images with the fewest tiles go first, so that a large one never delays them.
        order = sorted(images, key=lambda index: len(rectangles[index]))
        waiting = deque((index, each) for index in order for each in rectangles[index])
        parts: dict[int, list[Found]] = {index: [] for index in images}
        while waiting:
            ended: dict[int, Found | ImageError] = {n: CANCELLED for n in parts if n in cancelled}
            some: list[tuple[int, Rectangle]] = []
            while waiting and len(some) < self._first.rows:
                if (view := waiting.popleft())[0] in parts and view[0] not in ended:
                    some.append(view)
            for (index, _), result in zip(some, self._run(held, some, selections), strict=True):
                if isinstance(result, ImageError):
                    ended[index] = result
                    continue
                parts[index].append(result)
                if len(parts[index]) == len(rectangles[index]):
                    most, size = selections[index].max_detections, held.size_of(index)
                    ended[index] = self._merged(parts[index], rectangles[index], size, most)
            for index in ended:
                del parts[index]
            if self._second:
                found = {n: each for n, each in ended.items() if isinstance(each, Found)}
                ended |= self._second.with_results(held, found)
            yield {index: self._outcome(held, index, each) for index, each in ended.items()}

    def _rectangles(self, source_wh: Size) -> list[Rectangle]:
        """Return what the detector sees of a picture: its tiles, and then perhaps all of it."""
        settings, whole = self._settings, [(0, 0, *source_wh)]
        if not settings.tile_size:
            return whole
        grid = tiles.grid(source_wh, settings.tile_size, settings.tile_overlap)
        return grid + whole * (settings.tile_whole and len(grid) > 1)

    def _run(
        self, held: HeldPictures, views: list[tuple[int, Rectangle]], of_files: Sequence[Selection]
    ) -> list[Found | ImageError]:
        """Return what the detector finds in each view, in the pixels of that view's rectangle."""
        if not views:
            return []
        settings, selections = self._settings, [of_files[index] for index, _ in views]
        if settings.tile_size:
            self._engine.counters.add(("views", "tile"), len(views))
            selections = [
                each._replace(max_detections=_LEAST_FOR_A_TILE)
                if each.max_detections < _LEAST_FOR_A_TILE
                else each
                for each in selections
            ]
        found, errors = self._first.run(
            held,
            regions.rectangle_rows(views, self._first.style.geometry),
            lambda results, rows: read_results(results, rows, settings, selections, self._names),
        )
        return [error or each for each, error in zip(found, errors, strict=True)]

    def _merged(
        self, parts: list[Found], rectangles: list[Rectangle], source_wh: Size, most: int
    ) -> Found:
        if not self._settings.tile_size:
            return parts[0]
        with self._engine.counters.timing("merge"):
            corners = [(left, top) for left, top, _, _ in rectangles]
            return postprocess.merged(parts, corners, source_wh, self._settings, most)

    def _outcome(self, held: HeldPictures, index: int, result: Found | ImageError) -> Outcome:
        if isinstance(result, ImageError):
            return self.failed(result, held.decoders[index])
        return Outcome(result, None, held.decoders[index])

    def warm_up(self, tries_second: bool) -> None:
        """Hold a picture and compile the kernels for its views. Raises SetupError.

        With `tries_second` it also runs the second model, which must then be ready.
        """
        engine, plan = self._engine, self._engine.plan_to_hold([sample_file()])
        with contextlib.closing(HeldPictures(engine, plan, plan.images)) as held:
            held.wait()
            if self._second:
                self._second.warm_up(held if tries_second and not held.errors[0] else None)
        engine.counters.drain()

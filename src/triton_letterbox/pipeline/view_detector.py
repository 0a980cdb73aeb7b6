"""Detection that needs more of a picture than its letterbox: tiles, a second model, or both."""

import contextlib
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
_GLANCE_S = 0.001  # the wait for slow decoders between two batches of the network


class Outcome(NamedTuple):
    """What became of one file. If it has an `error`, `found` is empty."""

    found: Found
    error: ImageError | None
    decoder: str | None


class _Progress(NamedTuple):
    """The rectangles that the detector is to see of a picture, and its results so far."""

    rectangles: list[Rectangle]
    parts: list[Found]

    @property
    def left(self) -> int:
        return len(self.rectangles) - len(self.parts)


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
        started: dict[int, _Progress] = {}
        while started or held.is_decoding:
            ended: dict[int, Found | ImageError] = {}
            if held.is_decoding:
                held.cancel(cancelled)
                for index in held.collect(_GLANCE_S if started else patience_s):
                    if error := held.errors[index]:
                        ended[index] = error
                    else:
                        started[index] = _Progress(self._rectangles(held.sizes[index]), [])
            ended |= {index: CANCELLED for index in started if index in cancelled}
            ended |= self._advance(
                held, {n: started[n] for n in started if n not in ended}, selections
            )
            started = {index: each for index, each in started.items() if index not in ended}
            if self._second:
                found = {n: each for n, each in ended.items() if isinstance(each, Found)}
                ended |= self._second.with_results(held, found)
            yield {index: self._outcome(held, index, each) for index, each in ended.items()}

    def _advance(
        self, held: HeldPictures, started: dict[int, _Progress], selections: Sequence[Selection]
    ) -> dict[int, Found | ImageError]:
        """Take one batch of views through the detector, and return the images that this ends."""
        views: list[tuple[int, Rectangle]] = []
        # The images with the fewest tiles left go first, so that a large one never delays them.
        for index in sorted(started, key=lambda index: started[index].left):
            rectangles, parts = started[index]
            room = self._first.rows - len(views)
            views += [(index, each) for each in rectangles[len(parts) : len(parts) + room]]
        ended: dict[int, Found | ImageError] = {}
        for (index, _), result in zip(views, self._run(held, views, selections), strict=True):
            if isinstance(result, ImageError):
                ended[index] = result
                continue
            started[index].parts.append(result)
            if not started[index].left:
                most = selections[index].max_detections
                ended[index] = self._merged(started[index], held.sizes[index], most)
        return ended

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

    def _merged(self, progress: _Progress, source_wh: Size, most: int) -> Found:
        rectangles, parts = progress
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
            held.collect()
            if self._second:
                self._second.warm_up(held if tries_second and not held.errors[0] else None)
        engine.counters.drain()

"""Taking views of held pictures through a network, a batch at a time."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TypeVar

from triton_letterbox.core import geometry
from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.metadata import BatchMetadata
from triton_letterbox.core.regions import Rows
from triton_letterbox.core.views import Warp, frames_of
from triton_letterbox.networks.interface import DetectorSpec, Network
from triton_letterbox.pipeline.detector_calls import DetectorResult, call_detector
from triton_letterbox.pipeline.engine import Engine
from triton_letterbox.pipeline.held import HeldPictures
from triton_letterbox.pipeline.styles import Style
from triton_letterbox.render.outputs import OutputBuffers

T = TypeVar("T")

# Takes a number of rows and whether they are to be on the GPU. For the length of a `with` block it
# lends such a tensor, and a network that can read it.
Lend = Callable[[int, bool], AbstractContextManager[tuple[OutputBuffers, Network]]]
Read = Callable[[Iterator[DetectorResult], BatchMetadata], T]


class Stage:
    """A network with a tensor of a fixed size, so that memory does not grow with the views.

    Attributes:
        style: how its views are rendered.
        rows: the most views for one call of `run`.
    """

    def __init__(
        self, name: str, engine: Engine, style: Style, spec: DetectorSpec, rows: int, lend: Lend
    ) -> None:
        """`name` is the stage's in the metrics."""
        self._name, self._engine, self._spec, self._lend = name, engine, spec, lend
        # A CPU gains nothing from more than one call at a time, and small requests would wait.
        self.style, self.rows = style, rows if engine.gpu else min(rows, spec.batch or rows)

    def run(
        self, held: HeldPictures, rows: Rows, read: "Read[T]"
    ) -> tuple[T, list[ImageError | None]]:
        """Render some rows and run the network on the good ones. Raises DetectorError.

        Returns what `read` makes of its results, and each row's error. In the metadata that `read`
        gets, each row is a picture of its own.
        """
        return self._engine.with_fallback(functools.partial(self._run, held, rows, read))

    def _run(
        self, held: HeldPictures, rows: Rows, read: "Read[T]", on_gpu: bool
    ) -> tuple[T, list[ImageError | None]]:
        style, count = self.style, len(rows.views)
        whole = geometry.unscaled(style.settings.width, style.settings.height)
        placements = [whole if type(view) is Warp else view.placement for view in rows.views]
        frames = None
        if style.settings.stride:
            canvases = (
                style.geometry.share_a_canvas([] if error else [at])
                for at, error in zip(placements, rows.errors, strict=True)
            )
            frames = frames_of([*canvases])
        arrays, unknown = geometry.shift_scale_size(placements), [None] * count
        with self._lend(count, on_gpu) as (buffers, network):
            buffers = buffers._replace(frames=frames)
            errors = held.render(style, rows, buffers)
            metadata = BatchMetadata(*arrays, errors, [*unknown], [*unknown], frames)
            with self._engine.counters.timing(self._name):
                results = call_detector(network, self._spec, buffers, metadata, range(count))
                return read(results, metadata), errors

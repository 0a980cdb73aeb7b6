"""A batch's pictures, decoded once and held so that any views of them can be rendered later."""

import contextlib
import functools
import weakref
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from triton_letterbox.core import frames
from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.pictures import HostPicture, Picture, new_pixels
from triton_letterbox.core.regions import Rows
from triton_letterbox.decode.images import EncodedImage
from triton_letterbox.gpu.driver import Stream
from triton_letterbox.pipeline.engine import Engine
from triton_letterbox.pipeline.holdings import Room
from triton_letterbox.pipeline.plan import Plan
from triton_letterbox.pipeline.styles import Style
from triton_letterbox.pipeline.submission import Submission
from triton_letterbox.render import held
from triton_letterbox.render.interface import HostPictures
from triton_letterbox.render.keeping import PictureKeeper, held_bytes
from triton_letterbox.render.outputs import OutputBuffers


class HeldPictures:
    """The pictures of some of a plan's images. They count against the budgets until `close`.

    One thread calls `collect`. The pictures that this has returned may be rendered by any thread.

    Attributes:
        errors, decoders: for each file of the plan, as in `BatchMetadata`. They are final for an
            image that `collect` has returned.
        sizes: the upright width and height that each image's header gives, by its index.
    """

    def __init__(
        self, engine: Engine, plan: Plan, images: Sequence[EncodedImage], is_patient: bool = False
    ) -> None:
        """`is_patient` is for `Holdings.reserve`."""
        self._engine, self._is_patient = engine, is_patient
        self._plan = plan._replace(images=[])  # so that a finished image's file is let go
        self.errors = [*plan.errors]
        self.decoders: list[str | None] = [None] * len(plan.errors)
        self.sizes = {image.index: image.header.upright_size for image in images}
        self._pending = {image.index: image for image in images}
        self._pictures: dict[int, Picture] = {}
        self._rooms: list[Room] = []  # a second one follows if the batch has had to leave the GPU
        self._decoding: tuple[Submission, PictureKeeper, bool] | None = None
        self._dropper = weakref.finalize(self, _drop_all, engine, self._rooms)

    @property
    def is_decoding(self) -> bool:
        """Whether there is an image that `collect` has yet to return."""
        return bool(self._pending)

    def collect(self, patience_s: float | None = None) -> list[int]:
        """Decode, and return the indices of the images that have finished since the last call.

        Those include the failed ones. It waits for them all, or until `patience_s` has passed.
        """
        if not self._pending:
            return []
        return self._engine.with_fallback(functools.partial(self._collect, patience_s))

    def _collect(self, patience_s: float | None, on_gpu: bool) -> list[int]:
        if self._decoding and self._decoding[2] and not on_gpu:
            self._stop_decoding()
        submission, keeper, _ = self._decoding = self._decoding or self._start(on_gpu)
        finished = [index for index in submission.collect(patience_s) if index in self._pending]
        for index in finished:
            del self._pending[index]
            self.errors[index], self.decoders[index] = submission.outcome_of(index)
            if not self.errors[index]:
                self._pictures[index] = picture = keeper.pictures[index]
                memory = "host" if isinstance(picture, HostPicture) else "gpu"
                self._engine.counters.add(("held_pictures", memory))
        if submission.is_finished:
            self._decoding = None
        return finished

    def _start(self, on_gpu: bool) -> tuple[Submission, PictureKeeper, bool]:
        """Reserve room for the images that have not finished, and submit those that get it."""
        engine, holdings = self._engine, self._engine.holdings
        if not self._pictures:
            self._release_rooms()
        sizes = {index: held_bytes(*self.sizes[index]) for index in self._pending}
        room = holdings.reserve(sizes, on_gpu, self._is_patient and not self._rooms)
        self._rooms.append(room)
        errors = [room.refused.get(index, error) for index, error in enumerate(self._plan.errors)]
        images = [
            replace(image, resize_to=None)
            for index, image in self._pending.items()
            if index not in room.refused
        ]
        keeper = PictureKeeper(holdings.places(room) if on_gpu else None)
        plan = self._plan._replace(images=images, errors=errors)
        return engine.submit_to(keeper, plan, on_gpu), keeper, on_gpu

    def cancel(self, indices: Collection[int]) -> None:
        """Skip those of these images that no decoder has begun. They finish with an error."""
        if self._decoding and indices:
            self._decoding[0].cancel(indices)

    def render(self, style: Style, rows: Rows, outputs: OutputBuffers) -> list[ImageError | None]:
        """Fill the outputs and wait for that. Returns the error of each row, or None.

        Outputs in host memory are filled without the GPU, from copies of the pictures that it has.
        """
        engine = self._engine
        with engine.counters.timing("render"):
            if outputs.on_gpu:
                assert engine.gpu
                with engine.gpu.selected():
                    held.render(style.launcher, self._pictures, rows.views, outputs)
                return rows.errors
            errors, by_image = [*rows.errors], dict[int, list[Any]]()
            for view in rows.views:
                by_image.setdefault(view.image, []).append(view)
            for index, views in by_image.items():
                pictures = {}
                try:
                    if index in self._pictures:
                        pictures[index] = self._on_the_host(index)
                except ImageError as error:
                    for view in views:
                        errors[view.row] = ImageError(error.code, error.message)
                style.cpu.render(HostPictures(pictures), views, outputs)
            return errors

    def _on_the_host(self, index: int) -> HostPicture:
        """Return a picture, or a copy of one that is on the GPU. Raises ImageError."""
        picture, gpu = self._pictures[index], self._engine.gpu
        if isinstance(picture, HostPicture):
            return picture
        assert gpu
        pixels = new_pixels(*self.sizes[index])
        address = self._rooms[0].addresses[index]
        try:
            with gpu.selected():
                Stream(gpu.cupy, gpu.cupy.cuda.get_current_stream()).download(pixels, address)
        except gpu.errors as error:
            raise frames.unreadable(error, "picture") from None
        return HostPicture(pixels)

    def _stop_decoding(self) -> None:
        decoding, self._decoding = self._decoding, None
        gpu = self._engine.gpu
        if decoding:
            with contextlib.suppress(*gpu.errors if gpu else ()):
                decoding[0].close()

    def _release_rooms(self) -> None:
        while self._rooms:
            self._engine.holdings.release(self._rooms.pop())

    def close(self) -> None:
        """Give up what is unfinished, and give the memory back. Closing twice is safe."""
        try:
            self._stop_decoding()
        finally:
            self._pictures = {}
            self._release_rooms()
            self._dropper.detach()


def _drop_all(engine: Engine, rooms: list[Room]) -> None:
    for room in rooms:
        engine.holdings.drop(room)

"""One batch on its way from the decoders through the renderer."""

import contextlib
import time
from collections import deque
from collections.abc import Collection, Iterable

from triton_letterbox.core import geometry
from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.metadata import BatchMetadata
from triton_letterbox.core.pictures import Picture
from triton_letterbox.decode.lease import DecodedBatch
from triton_letterbox.decode.scheduler import Scheduler
from triton_letterbox.pipeline.plan import Plan
from triton_letterbox.render.interface import NO_PICTURES, HostPictures, Pictures, Renderer
from triton_letterbox.render.outputs import OutputBuffers
from triton_letterbox.runtime.counters import Counters


class Submission:
    """A batch whose work has been queued, which `Engine.submit` returns. It is for one thread.

    Use it in a `with` block, after which nothing writes to the outputs. It may hold GPU memory, so
    its thread must finish it before submitting another batch.

        with engine.submit(plan, outputs) as submission:
            metadata = submission.metadata()  # host work here is hidden behind the GPU's
            submission.collect()

    Attributes:
        outputs: the arrays that it fills.
        is_finished: whether `collect` has returned every file.
    """

    def __init__(
        self,
        plan: Plan,
        scheduler: Scheduler,
        renderer: Renderer,
        outputs: OutputBuffers,
        gpu_selected: contextlib.AbstractContextManager[None],
        counters: Counters,
        wants_pixels: bool,
    ) -> None:
        """Without `wants_pixels`, the images are only decoded, and the renderer gets none."""
        self._wants_pixels = wants_pixels
        self._plan, self._scheduler, self._renderer = plan, scheduler, renderer
        self._gpu_selected, self._counters = gpu_selected, counters
        self.outputs, self.is_finished = outputs, False
        self._rendered: deque[DecodedBatch] = deque()  # leases that the scheduler has yet to finish
        self._padded: list[int] = []  # failed files that `collect` has yet to return
        self._renderer_is_busy = False
        self._metadata: tuple[int, BatchMetadata] | None = None
        try:
            with gpu_selected:
                self._render_new_leases(0)
        except BaseException:
            self.close()
            raise

    def metadata(self) -> BatchMetadata:
        """Return the batch's metadata, as it will be if no unfinished image fails or moves on.

        It is final for every file that `collect` has returned. The same object is returned until
        something changes, so a caller can tell whether what it built from it still holds.
        """
        plan, scheduler = self._plan, self._scheduler
        if not self._metadata or self._metadata[0] != scheduler.revision:
            errors = scheduler.errors.copy()
            placements = [
                geometry.NOWHERE if error else view.placement
                for view, error in zip(plan.views, errors, strict=True)
            ]
            arrays = geometry.shift_scale_size(placements)
            known = BatchMetadata(
                *arrays, errors, scheduler.decoders.copy(), plan.formats, plan.frames
            )
            self._metadata = scheduler.revision, known
        return self._metadata[1]

    def outcome_of(self, index: int) -> tuple[ImageError | None, str | None]:
        """Return a finished file's entries of the metadata's `errors` and `decoders`."""
        return self._scheduler.errors[index], self._scheduler.decoders[index]

    def collect(self, patience_s: float | None = None) -> list[int]:
        """Return the indices of the files that have finished since the last call.

        Their rows of the outputs are final, with padding for a file that failed. It waits until all
        the files have finished, or until `patience_s` has passed.
        """
        scheduler = self._scheduler
        deadline = None if patience_s is None else time.monotonic() + patience_s
        with self._gpu_selected:
            while True:
                if scheduler.failed:
                    self._pad_failed_files()
                if scheduler.is_done:
                    break
                timeout_s = None
                if deadline is not None:
                    timeout_s = deadline - time.monotonic()
                    if timeout_s <= 0:
                        break
                self._render_new_leases(0 if self._rendered else timeout_s)
                if self._rendered:
                    scheduler.finish(self._rendered.popleft())
            if self._renderer_is_busy:
                with self._counters.timing("render"):
                    self._renderer.wait()
                self._renderer_is_busy = False
        finished = scheduler.succeeded + self._padded
        scheduler.succeeded, self._padded, self.is_finished = [], [], scheduler.is_done
        return finished

    def cancel(self, files: Collection[int]) -> None:
        """Skip those of these files that no decoder has begun. They finish with an error."""
        self._scheduler.cancel(files)

    def _render_new_leases(self, timeout_s: float | None) -> None:
        # The rendering is queued before the statuses are known, which saves a wait for the GPU. The
        # rows of an image that turns out bad are filled again.
        on_host: dict[int, Picture] = {}  # each has a lease of its own, but they share a launch
        for decoded in self._scheduler.take(timeout_s):
            if decoded.workspace:
                self._render(decoded, decoded.pictures)
            else:
                on_host.update(decoded.pictures)
            self._rendered.append(decoded)
        if on_host:
            self._render(HostPictures(on_host), on_host)

    def _pad_failed_files(self) -> None:
        failed, self._scheduler.failed = self._scheduler.failed, []
        self._render(NO_PICTURES, failed)
        self._padded += failed

    def _render(self, decoded: Pictures, files: Iterable[int]) -> None:
        view_of = self._plan.views
        views = [view_of[index] for index in files]
        if not (views and self._wants_pixels):
            return
        if decoded.workspace:  # this time counts toward the decoder, whose lease waits for it
            self._renderer.render(decoded, views, self.outputs)
            return
        self._renderer_is_busy = True
        with self._counters.timing("render"):
            self._renderer.render(decoded, views, self.outputs)

    def close(self) -> None:
        """Give up the files that are unfinished, and wait until nothing writes to the outputs."""
        if self.is_finished:
            return
        try:
            with self._gpu_selected, contextlib.closing(self._scheduler):
                self._renderer.wait()
        finally:  # other threads may be waiting for its leases, even if the GPU is lost
            self._scheduler.close()

    def __enter__(self) -> "Submission":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

"""Answering a batch of requests whose images get tiles or a second model."""

import contextlib
import time
from collections.abc import Generator, Sequence

from triton_letterbox.core import geometry
from triton_letterbox.core.metadata import BatchMetadata
from triton_letterbox.core.results import Found, alike
from triton_letterbox.core.selection import Selection
from triton_letterbox.decode.scheduler import CANCELLED
from triton_letterbox.pipeline.engine import Engine
from triton_letterbox.pipeline.held import HeldPictures
from triton_letterbox.pipeline.view_detector import Outcome, ViewDetector
from triton_letterbox.triton.model import PATIENCE_S
from triton_letterbox.triton.request_batch import RequestBatch
from triton_letterbox.triton.response_batch import ResponseBatch


class HeldRequests:
    """One call of `execute`. Its smallest pictures go first, and no request waits for another."""

    def __init__(
        self, engine: Engine, detector: ViewDetector, batch: RequestBatch, responses: ResponseBatch
    ) -> None:
        self._engine, self._detector = engine, detector
        self._requests, self._responses = batch.valid, responses
        self._plan = plan = detector.plan(batch.files)
        self._outcomes: dict[int, Outcome] = {
            row: detector.failed(error) for row, error in enumerate(plan.errors) if error
        }

    def finished(self, selections: Sequence[Selection]) -> Generator[list[int], None, None]:
        """Do the work, and yield the requests whose files have all finished. Raises DetectorError.

        The caller builds their responses. They are then sent at once, unless they are the last.
        """
        requests, responses = self._requests, self._responses
        cancelled: set[int] = set()
        next_check = time.monotonic() + PATIENCE_S
        with contextlib.closing(self._steps(selections, cancelled)) as steps:
            for outcomes in steps:
                self._outcomes |= outcomes
                if len(self._outcomes) == len(selections):
                    break
                if time.monotonic() >= next_check:  # asking costs 50 us a request
                    next_check = time.monotonic() + PATIENCE_S
                    for index in responses.refuse_cancelled():
                        cancelled.update(requests[index].row_numbers)
                if ready := [n for n in sorted(responses.open) if self._is_finished(n)]:
                    yield ready
                    responses.send(ready)
        yield sorted(responses.open)

    def _is_finished(self, request: int) -> bool:
        return all(row in self._outcomes for row in self._requests[request].row_numbers)

    def _steps(
        self, selections: Sequence[Selection], cancelled: set[int]
    ) -> Generator[dict[int, Outcome], None, None]:
        engine, detector, plan = self._engine, self._detector, self._plan
        images = sorted(plan.images, key=lambda image: image.header.width * image.header.height)
        for group in detector.groups(images, engine.holdings.fast_bytes):
            yield {
                each.index: detector.failed(CANCELLED) for each in group if each.index in cancelled
            }
            wanted = [each for each in group if each.index not in cancelled]
            with contextlib.closing(HeldPictures(engine, plan, wanted)) as held:
                yield from detector.detect(held, selections, PATIENCE_S, cancelled)

    def found(self) -> list[Found]:
        """Return what was found in each file of the batch, which is nothing if it is unfinished."""
        unfinished = self._detector.failed(CANCELLED)
        rows = range(len(self._plan.errors))
        return alike([self._outcomes.get(row, unfinished).found for row in rows])

    def metadata(self) -> BatchMetadata:
        """Return the batch's metadata, in which an unfinished file counts as cancelled.

        `shift` and `scale` are those of each whole picture's letterbox.
        """
        plan, rules = self._plan, self._engine.geometry
        outcomes = [self._outcomes.get(row) for row in range(len(plan.errors))]
        errors = [each.error if each else CANCELLED for each in outcomes]
        placements = [geometry.NOWHERE] * len(errors)
        for image in plan.images:
            if not errors[image.index]:
                placements[image.index] = placement = rules.place(*image.header.upright_size)
                rules.share_a_canvas([placement])
        decoders = [each.decoder if each else None for each in outcomes]
        return BatchMetadata(*geometry.shift_scale_size(placements), errors, decoders, plan.formats)

    def of_finished_files(self) -> BatchMetadata:
        """Return the errors, decoders and formats for the metrics, which omit unfinished files."""
        outcomes = self._outcomes
        return self.metadata()._replace(
            errors=[each.error for each in outcomes.values()],
            decoders=[each.decoder for each in outcomes.values()],
            formats=[self._plan.formats[row] for row in outcomes],
        )

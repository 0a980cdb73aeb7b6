"""`Detector`: from files to results with a user's ONNX model, in this process."""

import contextlib
import itertools
import logging
import os
from collections.abc import Iterable, Iterator

from triton_letterbox.core.batch import may_refill, require_many
from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.results import Detections, Found, alike, joined
from triton_letterbox.core.selection import IOU_CANNOT_APPLY, PER_REQUEST, selection_of
from triton_letterbox.core.sources import ImageInput, Source, source_of
from triton_letterbox.networks.inference import describe
from triton_letterbox.networks.second import describe_second
from triton_letterbox.pipeline.calls import OpenCalls
from triton_letterbox.pipeline.detection_pipeline import DetectionPipeline

log = logging.getLogger(__name__)


def _in_batches(files: Iterable[ImageInput], rows: int) -> Iterator[list[Source]]:
    may_change = may_refill(files)
    sources = (source_of(file, index, may_change) for index, file in enumerate(files))
    while batch := list(itertools.islice(sources, rows)):
        yield batch


class Detector:
    """Finds objects in images with an ONNX model, in this process.

    Takes the settings of the model `detect` as keyword arguments, and infers the others from the
    file as docs/models.md describes. It raises ValueError for a bad or missing setting, and
    RuntimeError if the model or the device cannot run.

        with Detector("yolo11n.onnx") as detector:
            found = detector([jpeg_bytes, png_bytes], confidence=0.5)
    """

    def __init__(self, model: str | os.PathLike[str], **settings: object) -> None:
        self._described = described = describe(model, settings)
        second = describe_second(described.settings) if described.settings.second_model else None
        self._pid, self._calls = os.getpid(), OpenCalls("Detector")
        self._pipeline = DetectionPipeline(described, second)
        for line in (
            *described.report,
            *(second.report if second else ()),
            *self._pipeline.summaries,
        ):
            log.info("%s", line)

    def __call__(
        self,
        files: Iterable[ImageInput],
        *,
        confidence: float | None = None,
        iou: float | None = None,
        max_detections: int | None = None,
        classes: Iterable[int | str] | int | str | None = None,
    ) -> Detections:
        """Return what the model finds in each file or frame. Safe from several threads.

        There may be any number of them: they are taken a batch at a time, and the next batch is
        decoded while the network runs. The keyword arguments replace the settings of the same names
        for this call. A bad image raises nothing: `errors` says which and why.
        """
        if os.getpid() != self._pid:
            raise RuntimeError("a Detector does not survive a fork: make one in each process")
        require_many(files)
        overrides = dict(zip(PER_REQUEST, (confidence, iou, max_detections, classes), strict=True))
        selection = selection_of(self._described.settings, self._described.names, overrides)
        found: list[Found] = []
        errors: list[ImageError | None] = []
        batches = _in_batches(files, self._pipeline.rows)
        with self._calls, contextlib.closing(self._pipeline.results(batches, selection)) as results:
            for its_found, its_errors, _ in results:
                if any(each.ignored_iou for each in its_found):
                    raise ValueError(IOU_CANNOT_APPLY)
                found += its_found
                errors += its_errors
        return joined(alike(found), errors)

    def close(self) -> None:
        """Wait for the calls in progress, then free the network, the decoders and their memory."""
        with self._calls.closing():
            self._pipeline.close()

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

"""`Detector`: from files to results with a user's ONNX model, in this process."""

import contextlib
import functools
import itertools
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from triton_letterbox.core.batch import may_refill, require_many
from triton_letterbox.core.errors import ImageError, SetupError
from triton_letterbox.core.results import Detections, Found, alike, joined
from triton_letterbox.core.selection import IOU_CANNOT_APPLY, PER_REQUEST, selection_of
from triton_letterbox.core.settings import DetectSettings
from triton_letterbox.core.sources import ImageInput, Source, source_of
from triton_letterbox.networks.inference import Described, describe
from triton_letterbox.networks.onnx_file import digest_of
from triton_letterbox.networks.second import Second, describe_second
from triton_letterbox.pipeline.detection_pipeline import DetectionPipeline
from triton_letterbox.pipeline.per_process import PerProcess

log = logging.getLogger(__name__)


def _in_batches(files: Iterable[ImageInput], rows: int) -> Iterator[list[Source]]:
    may_change = may_refill(files)
    sources = (source_of(file, index, may_change) for index, file in enumerate(files))
    while batch := list(itertools.islice(sources, rows)):
        yield batch


def _with_absolute_path(described: Described) -> Described:
    return described._replace(file=described.file._replace(path=described.file.path.absolute()))


class _Models:
    """The described ONNX files of a `Detector`, which any process can open."""

    def __init__(self, first: Described, second: Second | None) -> None:
        self.first, self.second = _with_absolute_path(first), second
        self._files, self._digests = [self.first.file], dict[Path, str]()
        if second and second.described:
            self.second = second._replace(described=(its := _with_absolute_path(second.described)))
            self._files.append(its.file)

    def require_unchanged(self) -> None:
        """Raise SetupError unless each file has the bytes that it had at the first call."""
        for path in (path for file in self._files for path in file.paths):
            try:
                digest = digest_of([path])
            except OSError as error:
                raise SetupError(
                    f"cannot read {str(path)!r}: {error.strerror}. Every process that uses a "
                    "Detector opens its model at the same path"
                ) from None
            if self._digests.setdefault(path, digest) != digest:
                raise SetupError(
                    f"{str(path)!r} has changed since this Detector was made: put the old file "
                    "back, or make a new Detector"
                )


class _Running(DetectionPipeline):
    """The pipeline of a `Detector` in one process."""

    def __init__(self, models: _Models, settings: DetectSettings) -> None:
        models.require_unchanged()
        super().__init__(models.first._replace(settings=settings), models.second)
        self.uses_gpu = self._engine.gpu is not None

    def after_fork(self) -> bool:
        return False  # ONNX Runtime's threads stay with the parent.


class Detector:
    """Finds objects in images with an ONNX model, in this process.

    Takes the settings of the model `detect` as keyword arguments, and infers the others from the
    file as docs/models.md describes. It raises ValueError for a bad or missing setting, and
    RuntimeError if the model or the device cannot run. A pickle carries the settings and the
    model's path, and its copy starts on first use.

        with Detector("yolo11n.onnx") as detector:
            found = detector([jpeg_bytes, png_bytes], confidence=0.5)
    """

    def __init__(self, model: str | os.PathLike[str], **settings: object) -> None:
        self._described = described = describe(model, settings)
        second = describe_second(described.settings) if described.settings.second_model else None
        start = functools.partial(_Running, _Models(described, second))
        self._running = PerProcess("Detector", start, described.settings)
        self._running.get()
        for line in (
            *described.report,
            *(second.report if second else ()),
            *self._pipeline.summaries,
        ):
            log.info("%s", line)

    @property
    def _pipeline(self) -> DetectionPipeline:
        return self._running.get()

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
        require_many(files)
        overrides = dict(zip(PER_REQUEST, (confidence, iou, max_detections, classes), strict=True))
        selection = selection_of(self._described.settings, self._described.names, overrides)
        found: list[Found] = []
        errors: list[ImageError | None] = []
        with self._running.calls:
            pipeline = self._pipeline
            batches = _in_batches(files, pipeline.rows)
            with contextlib.closing(pipeline.results(batches, selection)) as results:
                for its_found, its_errors, _ in results:
                    if any(each.ignored_iou for each in its_found):
                        raise ValueError(IOU_CANNOT_APPLY)
                    found += its_found
                    errors += its_errors
        return joined(alike(found), errors)

    def close(self) -> None:
        """Wait for the calls in progress, then free the network, the decoders and their memory."""
        self._running.close()

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

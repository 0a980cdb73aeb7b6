"""`Detector`: from files to results with a user's ONNX model, in this process."""

import contextlib
import functools
import itertools
import logging
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait

from triton_letterbox.core.batch import may_refill, require_many
from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.results import Detections, Found, alike, joined
from triton_letterbox.core.selection import IOU_CANNOT_APPLY, PER_REQUEST, Selection, selection_of
from triton_letterbox.core.settings import MB
from triton_letterbox.core.sources import ImageInput, Source, source_of
from triton_letterbox.decode.images import EncodedImage
from triton_letterbox.networks.inference import describe
from triton_letterbox.networks.runtime import open_network
from triton_letterbox.networks.second import describe_second
from triton_letterbox.pipeline import memory_split
from triton_letterbox.pipeline.calls import OpenCalls
from triton_letterbox.pipeline.detections import read_results
from triton_letterbox.pipeline.detector_calls import call_detector
from triton_letterbox.pipeline.engine import Engine
from triton_letterbox.pipeline.held import HeldPictures
from triton_letterbox.pipeline.plan import Plan
from triton_letterbox.pipeline.second_model import SecondModel, crop_style
from triton_letterbox.pipeline.stage import Stage
from triton_letterbox.pipeline.tensor_slots import TensorSlots
from triton_letterbox.pipeline.trial import try_network
from triton_letterbox.pipeline.view_detector import ViewDetector
from triton_letterbox.runtime.share import ALONE
from triton_letterbox.runtime.threads import try_submit

log = logging.getLogger(__name__)

_BATCH = 32
_AT_ONCE = 3  # one batch is decoded and one is read while the network runs on a third
_MAX_GROUP_BYTES = 256 * MB  # of the pictures that one job holds, unless it has only one
_IMAGES = frozenset({"images"})

_Results = tuple[list[Found], list[ImageError | None]]
_Job = Callable[[], _Results]


def _do(unstarted: list[_Job]) -> _Results:
    return unstarted.pop()()


class Detector:
    """Finds objects in images with an ONNX model, in this process.

    Takes the settings of the model `detect` as keyword arguments, and infers the others from the
    file as docs/models.md describes. It raises ValueError for a bad or missing setting, and
    RuntimeError if the model or the device cannot run.

        with Detector("yolo11n.onnx") as detector:
            found = detector([jpeg_bytes, png_bytes], confidence=0.5)
    """

    def __init__(self, model: str | os.PathLike[str], **settings: object) -> None:
        described = describe(model, settings)
        self._settings, self._names = described.settings, described.names
        second = describe_second(self._settings) if self._settings.second_model else None
        self._pid, self._calls = os.getpid(), OpenCalls("Detector")
        self._rows = memory_split.output_rows(self._settings, _AT_ONCE, _BATCH, _IMAGES)
        kept = memory_split.output_bytes(self._settings, self._rows, _IMAGES)
        kept += memory_split.crop_bytes(second.settings) if second else 0
        with contextlib.ExitStack() as parts:
            share = ALONE._replace(output_bytes=_AT_ONCE * kept)
            self._engine = engine = Engine(self._settings, self._pid, share)
            parts.callback(engine.close)
            self._network = network = open_network(described, engine.gpu, self._rows)
            parts.callback(network.close)
            report, rows = [*described.report, network.summary], {engine.style: self._rows}
            if second:
                assert second.described
                crops = crop_style(engine, second)
                rows[crops] = memory_split.crop_rows(second.settings)
                second_network = open_network(second.described, engine.gpu, rows[crops])
                parts.callback(second_network.close)
                report += *second.report, second_network.summary
            slots = parts.enter_context(contextlib.closing(TensorSlots(engine, _AT_ONCE, rows)))
            self._pool = parts.enter_context(ThreadPoolExecutor(_AT_ONCE, "detector"))
            self._lend = functools.partial(slots.lend, engine.style, network)
            with self._lend(1, bool(engine.gpu)) as (buffers, _):
                try_network(engine, network, buffers, self._names)
            second_model = None
            if second:
                spec = second_network.spec
                lend = functools.partial(slots.lend, crops, second_network)
                second_model = SecondModel(engine, second, crops, spec, lend, self._names)
            self._view_detector = None
            if self._settings.holds_pictures:
                first = Stage(
                    "detector", engine, engine.style, network.spec, self._rows, self._lend
                )
                self._view_detector = ViewDetector(engine, first, self._names, second_model)
                self._view_detector.warm_up(tries_second=True)
            self._parts = parts.pop_all()
        for line in report:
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
        selection = selection_of(self._settings, self._names, overrides)
        found: list[Found] = []
        errors: list[ImageError | None] = []
        with self._calls, contextlib.closing(self._in_batches(files, selection)) as batches:
            for its_found, its_errors in batches:
                if any(each.ignored_iou for each in its_found):
                    raise ValueError(IOU_CANNOT_APPLY)
                found += its_found
                errors += its_errors
        return joined(alike(found), errors)

    def _in_batches(
        self, files: Iterable[ImageInput], selection: Selection
    ) -> Generator[_Results, None, None]:
        """Yield the results of each batch in order, with a few of the next ones under way."""
        pending: deque[tuple[Future[_Results], list[_Job]]] = deque()
        try:
            for work in self._jobs(files, selection):
                # A cancelled job stays in the pool's queue, where it must not keep the files.
                unstarted = [work]
                if not (job := try_submit(self._pool, functools.partial(_do, unstarted))):
                    job = Future[_Results]()
                    job.set_result(_do(unstarted))
                pending.append((job, unstarted))
                if len(pending) > 2 * _AT_ONCE:
                    yield self._result(*pending.popleft())
            while pending:
                yield self._result(*pending.popleft())
        finally:  # after an error, nothing may go on reading the caller's buffers
            wait([job for job, _ in pending if not job.cancel()])

    def _result(self, job: "Future[_Results]", unstarted: list[_Job]) -> _Results:
        # Another call's large pictures can fill the pool for long, so a caller does not queue.
        return _do(unstarted) if self._view_detector and job.cancel() else job.result()

    def _jobs(self, files: Iterable[ImageInput], selection: Selection) -> Iterator[_Job]:
        """Yield the work for each run of the files, in order."""
        may_change, views = may_refill(files), self._view_detector
        sources = (source_of(file, index, may_change) for index, file in enumerate(files))
        max_bytes = min(self._engine.holdings.fast_bytes // _AT_ONCE, _MAX_GROUP_BYTES)
        while batch := list(itertools.islice(sources, self._rows)):
            if not views:
                yield functools.partial(self._detect, batch, selection)
                continue
            plan, selections = views.plan(batch), [selection] * len(batch)
            groups = [*views.groups(plan.images, max_bytes, 2 * self._rows)] or [[]]
            # The files with bad headers go with the group before them.
            edges = 0, *(group[0].index for group in groups[1:]), len(batch)
            for group, (start, stop) in zip(groups, itertools.pairwise(edges), strict=True):
                indices = range(start, stop)
                yield functools.partial(self._detect_held, plan, group, indices, selections)

    def _detect(self, sources: list[Source], selection: Selection) -> _Results:
        engine, count = self._engine, len(sources)

        def attempt(on_gpu: bool) -> _Results:
            with self._lend(count, on_gpu) as (rows, network):
                plan = engine.plan(sources, [1] * count)  # under `stride`, each has its own canvas
                with engine.submit(plan, rows) as submission:
                    submission.collect()
                buffers, metadata = submission.outputs, submission.metadata()
                results = call_detector(network, network.spec, buffers, metadata, range(count))
                selections = [selection] * count
                found = read_results(results, metadata, self._settings, selections, self._names)
            return found, metadata.errors

        return engine.with_fallback(attempt)

    def _detect_held(
        self, plan: Plan, group: list[EncodedImage], files: range, selections: list[Selection]
    ) -> _Results:
        """Return the results of some `files` of a plan, whose good images are `group`."""
        views = self._view_detector
        assert views
        outcomes = {n: views.failed(error) for n in files if (error := plan.errors[n])}
        with contextlib.closing(HeldPictures(self._engine, plan, group, is_patient=True)) as held:
            for finished in views.detect(held, selections):
                outcomes |= finished
        return [outcomes[n].found for n in files], [outcomes[n].error for n in files]

    def close(self) -> None:
        """Wait for the calls in progress, then free the network, the decoders and their memory."""
        with self._calls.closing():
            self._parts.close()

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

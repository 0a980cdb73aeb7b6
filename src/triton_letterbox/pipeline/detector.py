"""`Detector`: from files to results with a user's ONNX model, in this process."""

import contextlib
import functools
import itertools
import logging
import os
import queue
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

from triton_letterbox.core.batch import may_refill, require_many
from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.results import Detections, Found, joined
from triton_letterbox.core.selection import IOU_CANNOT_APPLY, PER_REQUEST, Selection, selection_of
from triton_letterbox.core.sources import ImageInput, Source, source_of
from triton_letterbox.networks.inference import describe
from triton_letterbox.networks.runtime import open_network
from triton_letterbox.pipeline import memory_split
from triton_letterbox.pipeline.calls import OpenCalls
from triton_letterbox.pipeline.detections import read_results
from triton_letterbox.pipeline.detector_calls import call_detector
from triton_letterbox.pipeline.engine import Engine
from triton_letterbox.pipeline.trial import try_network
from triton_letterbox.render.outputs import OutputBuffers
from triton_letterbox.runtime.share import ALONE
from triton_letterbox.runtime.threads import try_submit

log = logging.getLogger(__name__)

_BATCH = 32
_AT_ONCE = 3  # one batch is decoded and one is read while the network runs on a third
_IMAGES = frozenset({"images"})

_Results = tuple[list[Found], list[ImageError | None]]


class _Slot(NamedTuple):
    """What a batch in progress has to itself on a GPU: a tensor, and a stream for its results."""

    buffers: OutputBuffers | None
    stream: Any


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
        self._pid, self._calls = os.getpid(), OpenCalls("Detector")
        self._rows = memory_split.output_rows(self._settings, _AT_ONCE, _BATCH, _IMAGES)
        kept = _AT_ONCE * memory_split.output_bytes(self._settings, self._rows, _IMAGES)
        with contextlib.ExitStack() as parts:
            self._engine = Engine(self._settings, self._pid, ALONE._replace(output_bytes=kept))
            parts.callback(self._engine.close)
            self._network = open_network(described, self._engine.gpu, self._rows)
            parts.callback(self._network.close)
            self._slots: queue.SimpleQueue[_Slot] = queue.SimpleQueue()
            parts.callback(self._free_slots)
            self._pool = parts.enter_context(ThreadPoolExecutor(_AT_ONCE, "detector"))
            for _ in range(_AT_ONCE):
                self._slots.put(self._new_slot())
            with self._slot() as buffers:
                try_network(self._engine, self._network, self._rows_of(buffers, 1), self._names)
            self._parts = parts.pop_all()
        for line in (*described.report, self._network.summary):
            log.info("%s", line)

    def _new_slot(self) -> _Slot:
        if not (gpu := self._engine.gpu):
            return _Slot(None, contextlib.nullcontext())
        with gpu.selected(), gpu.cupy.cuda.Stream(non_blocking=True) as stream:
            return _Slot(self._engine.allocate(self._rows, True), stream)

    def _free_slots(self) -> None:
        """Give their memory back to the GPU. CuPy's pool would keep it for their streams alone."""
        streams = [self._slots.get().stream for _ in range(self._slots.qsize())]
        if (gpu := self._engine.gpu) and not self._engine.degraded:
            with gpu.selected():
                for stream in streams:
                    gpu.cupy.get_default_memory_pool().free_all_blocks(stream)

    @contextlib.contextmanager
    def _slot(self) -> Iterator[OutputBuffers | None]:
        """Take a slot for the block, make its stream the current one, and yield its tensor."""
        slot, gpu = self._slots.get(), self._engine.gpu
        try:
            with gpu.selected() if gpu else contextlib.nullcontext(), slot.stream:
                yield slot.buffers
        finally:
            self._slots.put(slot)

    def _rows_of(self, on_gpu: OutputBuffers | None, count: int) -> OutputBuffers:
        if on_gpu is None:
            return self._engine.allocate(count, False)
        return on_gpu._replace(images=on_gpu.images[:count])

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
        with self._calls:
            for its_found, its_errors in self._in_batches(files, selection):
                found += its_found
                errors += its_errors
        return joined(found, errors)

    def _in_batches(self, files: Iterable[ImageInput], selection: Selection) -> Iterator[_Results]:
        """Yield the results of each batch in order, with a few of the next ones under way."""
        may_change = may_refill(files)
        sources = (source_of(file, index, may_change) for index, file in enumerate(files))
        pending: deque[Future[_Results]] = deque()
        try:
            while batch := list(itertools.islice(sources, self._rows)):
                work = functools.partial(self._detect, batch, selection)
                if not (job := try_submit(self._pool, work)):
                    job = Future[_Results]()
                    job.set_result(work())
                pending.append(job)
                if len(pending) > 2 * _AT_ONCE:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:  # after an error, nothing may go on reading the caller's buffers
            wait([job for job in pending if not job.cancel()])

    def _detect(self, sources: list[Source], selection: Selection) -> _Results:
        engine, network, count = self._engine, self._network, len(sources)

        def attempt(on_gpu: bool) -> _Results:
            # A batch that has moved to the CPU's decoders may still get its outputs on the GPU.
            needs_slot = on_gpu or (network.gpu and not engine.degraded)
            with self._slot() if needs_slot else contextlib.nullcontext() as on_the_gpu:
                plan = engine.plan(sources, [1] * count)  # under `stride`, each has its own canvas
                rows = self._rows_of(on_the_gpu if on_gpu else None, count)
                with engine.submit(plan, rows) as submission:
                    submission.collect()
                buffers, metadata = submission.outputs, submission.metadata()
                results = call_detector(network, network.spec, buffers, metadata, range(count))
                selections = [selection] * count
                found = read_results(results, metadata, self._settings, selections, self._names)
            if any(each.ignored_iou for each in found):
                raise ValueError(IOU_CANNOT_APPLY)
            return found, metadata.errors

        return engine.with_fallback(attempt)

    def close(self) -> None:
        """Wait for the calls in progress, then free the network, the decoders and their memory."""
        with self._calls.closing():
            self._parts.close()

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

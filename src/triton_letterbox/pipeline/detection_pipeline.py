"""From batches of files to results with an ONNX model, with several batches under way."""

import contextlib
import functools
import itertools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.metadata import BatchMetadata
from triton_letterbox.core.results import Found
from triton_letterbox.core.selection import Selection
from triton_letterbox.core.settings import MB
from triton_letterbox.core.sources import Source
from triton_letterbox.decode.images import EncodedImage
from triton_letterbox.networks.inference import Described
from triton_letterbox.networks.runtime import open_network
from triton_letterbox.networks.second import Second
from triton_letterbox.pipeline import memory_split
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

_BATCH = 32
_AT_ONCE = 3  # one batch is decoded and one is read while the network runs on a third
_MAX_GROUP_BYTES = 256 * MB  # of the pictures that one job holds, unless it has only one
_IMAGES = frozenset({"images"})


class Results(NamedTuple):
    """What was found in a run of files. There is `metadata` if each had one view, its letterbox."""

    found: list[Found]
    errors: list[ImageError | None]
    metadata: BatchMetadata | None = None


_Job = Callable[[], Results]


def _do(unstarted: list[_Job]) -> Results:
    return unstarted.pop()()


class DetectionPipeline:
    """The engine and the networks of a described ONNX file, which several threads may share.

    Attributes:
        rows: the most files in a batch.
        summaries: a line for each network, which says where and how it runs.
    """

    def __init__(self, described: Described, second: Second | None) -> None:
        self._settings, self._names = described.settings, described.names
        self.rows = memory_split.output_rows(self._settings, _AT_ONCE, _BATCH, _IMAGES)
        kept = memory_split.output_bytes(self._settings, self.rows, _IMAGES)
        kept += memory_split.crop_bytes(second.settings) if second else 0
        with contextlib.ExitStack() as parts:
            share = ALONE._replace(output_bytes=_AT_ONCE * kept)
            self._engine = engine = Engine(self._settings, os.getpid(), share)
            parts.callback(engine.close)
            self._network = network = open_network(described, engine.gpu, self.rows)
            parts.callback(network.close)
            self.summaries, rows = [network.summary], {engine.style: self.rows}
            if second:
                assert second.described
                crops = crop_style(engine, second)
                rows[crops] = memory_split.crop_rows(second.settings)
                second_network = open_network(second.described, engine.gpu, rows[crops])
                parts.callback(second_network.close)
                self.summaries.append(second_network.summary)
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
                first = Stage("detector", engine, engine.style, network.spec, self.rows, self._lend)
                self._view_detector = ViewDetector(engine, first, self._names, second_model)
                self._view_detector.warm_up(tries_second=True)
            self._parts = parts.pop_all()

    def results(
        self, batches: Iterable[list[Source]], selection: Selection
    ) -> Generator[Results, None, None]:
        """Yield the results of the files in order, a batch or a part of one at a time."""
        pending: deque[tuple[Future[Results], list[_Job]]] = deque()
        try:
            for work in self._jobs(batches, selection):
                # A cancelled job stays in the pool's queue, where it must not keep the files.
                unstarted = [work]
                if not (job := try_submit(self._pool, functools.partial(_do, unstarted))):
                    job = Future[Results]()
                    job.set_result(_do(unstarted))
                pending.append((job, unstarted))
                while pending and (len(pending) > 2 * _AT_ONCE or pending[0][0].done()):
                    yield self._result(*pending.popleft())
            while pending:
                yield self._result(*pending.popleft())
        finally:  # after an error, nothing may go on reading the caller's buffers
            wait([job for job, _ in pending if not job.cancel()])

    def _result(self, job: "Future[Results]", unstarted: list[_Job]) -> Results:
        # Another call's large pictures can fill the pool for long, so a caller does not queue.
        return _do(unstarted) if self._view_detector and job.cancel() else job.result()

    def _jobs(self, batches: Iterable[list[Source]], selection: Selection) -> Iterator[_Job]:
        """Yield the work for each run of the files, in order."""
        views = self._view_detector
        max_bytes = min(self._engine.holdings.fast_bytes // _AT_ONCE, _MAX_GROUP_BYTES)
        for batch in batches:
            if not views:
                yield functools.partial(self._detect, batch, selection)
                continue
            plan, selections = views.plan(batch), [selection] * len(batch)
            groups = [*views.groups(plan.images, max_bytes, 2 * self.rows)] or [[]]
            # The files with bad headers go with the group before them.
            edges = 0, *(group[0].index for group in groups[1:]), len(batch)
            for group, (start, stop) in zip(groups, itertools.pairwise(edges), strict=True):
                indices = range(start, stop)
                yield functools.partial(self._detect_held, plan, group, indices, selections)

    def _detect(self, sources: list[Source], selection: Selection) -> Results:
        engine, count = self._engine, len(sources)

        def attempt(on_gpu: bool) -> Results:
            with self._lend(count, on_gpu) as (rows, network):
                plan = engine.plan(sources, [1] * count)  # under `stride`, each has its own canvas
                with engine.submit(plan, rows) as submission:
                    submission.collect()
                buffers, metadata = submission.outputs, submission.metadata()
                results = call_detector(network, network.spec, buffers, metadata, range(count))
                selections = [selection] * count
                found = read_results(results, metadata, self._settings, selections, self._names)
            return Results(found, metadata.errors, metadata)

        return engine.with_fallback(attempt)

    def _detect_held(
        self, plan: Plan, group: list[EncodedImage], files: range, selections: list[Selection]
    ) -> Results:
        """Return the results of some `files` of a plan, whose good images are `group`."""
        views = self._view_detector
        assert views
        outcomes = {n: views.failed(error) for n in files if (error := plan.errors[n])}
        with contextlib.closing(HeldPictures(self._engine, plan, group, is_patient=True)) as held:
            for finished in views.detect(held, selections):
                outcomes |= finished
        return Results([outcomes[n].found for n in files], [outcomes[n].error for n in files])

    def close(self) -> None:
        """Free the networks, the decoders and their memory. No batch may be under way."""
        self._parts.close()

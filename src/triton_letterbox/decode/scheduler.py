"""Passing each image of a batch along the decoders, until its row is drawn."""

import contextlib
import queue
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.pictures import HostPicture
from triton_letterbox.decode.cpu.decoder import CpuDecoder
from triton_letterbox.decode.factory import Decoder
from triton_letterbox.decode.interface import Declined, Draw, Failure, GpuDecoder, Job
from triton_letterbox.formats.header import cut_short
from triton_letterbox.formats.jpeg import END_MARKER
from triton_letterbox.runtime.counters import Tally

_PATIENCE_S = 0.05  # after which finished rows are reported without the others

CpuAnswer = Future[HostPicture | Failure]


def unusual(job: Job) -> Declined:
    """Why a file that no decoder takes has no result."""
    if job.header.format == "JPEG" and job.data[-2:] != END_MARKER:
        return Declined(*cut_short("JPEG", len(job.data), "the end marker").args)
    return Declined("unsupported", f"this {job.header.format} needs cpu among the decoders")


class Routing:
    """One batch on its way. The CPU's share runs beside the GPU's.

    Attributes:
        errors, names: per row, its error and the last decoder to see it.
        finished: the rows that are drawn for good.
    """

    def __init__(
        self,
        decoders: Sequence[Decoder],
        errors: list[ImageError | None],
        tally: Tally,
        untaken: Callable[[Job], Declined] = unusual,
    ) -> None:
        """`errors` has those that the headers gave."""
        self._decoders, self._tally, self._untaken = decoders, tally, untaken
        self.errors = errors
        self.names: list[str | None] = [None] * len(errors)
        self.finished: list[int] = []
        self._queues: list[deque[Job]] = [deque() for _ in decoders]
        self._to_render: dict[int, HostPicture | None] = {
            row: None for row, error in enumerate(errors) if error
        }
        self._on_the_cpu: dict[CpuAnswer, tuple[int, Job]] = {}
        self._answers: queue.SimpleQueue[CpuAnswer] = queue.SimpleQueue()

    def add(self, job: Job, position: int = 0, reason: Declined | None = None) -> None:
        """Queue a job for the first decoder from `position` on that takes it."""
        for later in range(position, len(self._decoders)):
            if self._decoders[later].takes(job):
                self._queues[later].append(job)
                return
        self._fail(job, ImageError(*(reason or self._untaken(job))))

    def settle(self, position: int, job: Job, outcome: HostPicture | Failure | None) -> None:
        """Act on the answer of the decoder at `position`."""
        name = self.names[job.row] = self._decoders[position].name
        if outcome is None:
            self.finished.append(job.row)
        elif isinstance(outcome, HostPicture):
            self._to_render[job.row] = outcome
        elif isinstance(outcome, ImageError):
            self._fail(job, outcome)
        else:
            self._tally.add(("fallbacks", name, outcome.code))
            if name == "cuda_jpeg":  # its stream may be damaged, so only a strict decoder may try
                job.header.ordinary = False
            self.add(job, position + 1, outcome)

    def _fail(self, job: Job, error: ImageError) -> None:
        self.errors[job.row], self._to_render[job.row] = error, None

    def run(
        self,
        draw: Draw,
        render: Callable[[dict[int, HostPicture | None]], None],
        on_delay: Callable[[], None],
    ) -> None:
        """Finish every row. `on_delay` is called when finished rows would wait for slow ones."""
        told, due = 0, time.monotonic() + _PATIENCE_S
        try:
            while True:
                self._feed_the_cpu()
                if self._to_render:
                    with self._tally.timing("render"):
                        render(self._to_render)
                    self.finished += self._to_render
                    self._to_render = {}
                position = self._next_on_the_gpu()
                if position is None and not self._on_the_cpu:
                    return
                # A worker on the GPU cannot be waited for in steps.
                is_slow = time.monotonic() >= due or bool(position)
                if is_slow and len(self.finished) > told:
                    on_delay()
                    told, due = len(self.finished), time.monotonic() + _PATIENCE_S
                if position is None:
                    has_news = len(self.finished) > told
                    self._collect(max(due - time.monotonic(), 0) if has_news else None)
                else:
                    self._run_on_the_gpu(position, draw)
        finally:
            for answer in self._on_the_cpu:
                answer.cancel()

    def _next_on_the_gpu(self) -> int | None:
        for position, decoder in enumerate(self._decoders):
            if self._queues[position] and not isinstance(decoder, CpuDecoder):
                return position
        return None

    def _run_on_the_gpu(self, position: int, draw: Draw) -> None:
        decoder, jobs = self._decoders[position], list(self._queues[position])
        assert not isinstance(decoder, CpuDecoder)
        self._queues[position].clear()
        for job, outcome in zip(jobs, timed_decode(decoder, jobs, draw, self._tally), strict=True):
            self.settle(position, job, outcome)

    def _feed_the_cpu(self) -> None:
        for position, decoder in enumerate(self._decoders):
            jobs = self._queues[position]
            while isinstance(decoder, CpuDecoder) and jobs:
                if len(self._on_the_cpu) >= decoder.most_at_once:
                    return
                job = jobs.popleft()
                answer = decoder.submit(job)
                self._on_the_cpu[answer] = position, job
                answer.add_done_callback(self._answers.put)

    def _collect(self, seconds: float | None) -> None:
        """Wait for one of the CPU's answers, and take all that there are."""
        with contextlib.suppress(queue.Empty):
            with self._tally.timing("cpu"):
                answer = self._answers.get(timeout=seconds)
            while True:
                self.settle(*self._on_the_cpu.pop(answer), answer.result())
                answer = self._answers.get_nowait()


def timed_decode(
    decoder: GpuDecoder, jobs: Sequence[Job], draw: Draw, tally: Tally
) -> list[Failure | None]:
    start = time.perf_counter()
    outcomes = decoder.decode(jobs, draw)
    tally.add(("stage_seconds", decoder.name), time.perf_counter() - start)
    return outcomes

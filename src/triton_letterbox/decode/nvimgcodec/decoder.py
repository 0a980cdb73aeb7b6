"""Passes through nvImageCodec's workers, and finding the file that kills one."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.settings import Settings
from triton_letterbox.decode.interface import Declined, Draw, Failure, Job
from triton_letterbox.decode.nvimgcodec.needs import Needs, in_groups
from triton_letterbox.decode.nvimgcodec.pool import CappedDecoders
from triton_letterbox.decode.nvimgcodec.remote import MOST_FILE_BYTES, RemoteDecoder
from triton_letterbox.decode.passes import shrinking
from triton_letterbox.gpu.cuda import Gpu
from triton_letterbox.runtime.counters import Tally
from triton_letterbox.runtime.gpu_budget import GpuBudget
from triton_letterbox.runtime.slots import DecoderSlots
from triton_letterbox.runtime.workers.quarantine import Culprits
from triton_letterbox.runtime.workers.worker import WorkerFailure

log = logging.getLogger(__name__)

T = TypeVar("T")

_NONE_ALIVE = Declined("out_of_memory", "no nvImageCodec decoder is available on this GPU")


def takes(job: Job) -> bool:
    return job.header.ordinary and len(job.data) <= MOST_FILE_BYTES


class NvImageCodec:
    name = "nvimgcodec"
    takes = staticmethod(takes)

    def __init__(
        self,
        settings: Settings,
        gpu: Gpu,
        threads: int,
        slots: DecoderSlots,
        budget: GpuBudget,
        room_bytes: int,
        tally: Tally,
    ) -> None:
        """Its decoders divide `room_bytes` of the budget, unless a single image needs more."""
        new = functools.partial(RemoteDecoder, gpu, threads, tally)
        self._decoders = CappedDecoders(new, slots, settings.max_decoders_per_gpu)
        self._budget, self._room_bytes = budget, room_bytes
        self._seconds = settings.decode_timeout_s
        self._culprits = Culprits()

    @property
    def alive(self) -> int:
        return sum(decoder.worker.alive for decoder in list(self._decoders.held))

    def start(self) -> bool:
        """Start a decoder if a slot is free. Raises SetupError if it cannot run."""
        with self._decoders.borrowed() as decoder:
            if decoder is None:
                return False
            try:
                return self._use(decoder, decoder.needs([]), lambda: True)
            except (SetupError, MemoryError) as error:
                self._decoders.discard(decoder)
                raise SetupError(str(error)) from None

    def decode(self, jobs: Sequence[Job], draw: Draw) -> list[Failure | None]:
        outcomes: dict[int, Failure | None] = {
            job.row: Declined(*known) for job in jobs if (known := self._culprits.find(job.data))
        }
        if len(outcomes) < len(jobs):
            outcomes.update(self._decode([job for job in jobs if job.row not in outcomes], draw))
        return [outcomes.get(job.row, _NONE_ALIVE) for job in jobs]

    def _decode(self, jobs: Sequence[Job], draw: Draw) -> dict[int, Failure | None]:
        outcomes: dict[int, Failure | None] = {}
        with self._decoders.borrowed() as decoder:
            if decoder is None:
                return outcomes
            try:
                for rest in in_groups(jobs):
                    while rest:
                        part, wanted = decoder.next_pass(rest, self._share())
                        run = functools.partial(self._run_pass, decoder, draw, wanted, len(part))
                        rows = (job.row for job in part)
                        outcomes.update(zip(rows, shrinking(run, part), strict=True))
                        rest = rest[len(part) :]
            except SetupError as error:  # most likely memory; the images can go elsewhere
                log.warning("could not start an nvImageCodec decoder: %s", error)
                self._decoders.discard(decoder)
        return outcomes

    def _run_pass(
        self, decoder: RemoteDecoder, draw: Draw, whole: Needs, count: int, jobs: Sequence[Job]
    ) -> list[Failure | None]:
        """Of all `count` jobs, whose needs are `whole`, or of a part of them."""
        wanted = whole if len(jobs) == count else decoder.needs(jobs)

        def blame(job: Job, failure: WorkerFailure, is_sure: bool) -> Declined:
            self._culprits.add(job.data, failure.code, str(failure), is_sure)
            return Declined(failure.code, str(failure))

        def alone(job: Job) -> Failure | None:
            if known := self._culprits.find(job.data):
                return Declined(*known)
            _prepare(decoder, decoder.needs([job]))
            try:
                return decoder.decode([job], draw, self._seconds)[0]
            except WorkerFailure as failure:
                return blame(job, failure, is_sure=True)

        def run() -> list[Failure | None]:
            try:
                return decoder.decode(jobs, draw, self._seconds)
            except WorkerFailure as failure:
                if len(jobs) == 1 and failure.code == "timeout":
                    return [blame(jobs[0], failure, is_sure=False)]
            # One at a time finds a culprit with one more restart. Halving would take several.
            return [alone(job) for job in jobs]

        return self._use(decoder, wanted, run)

    def _share(self) -> int:
        return self._room_bytes // len(self._decoders.held)

    def _use(self, decoder: RemoteDecoder, wanted: Needs, work: Callable[[], T]) -> T:
        def guarded(_: RemoteDecoder) -> T:
            try:
                _prepare(decoder, wanted)
                return work()
            except BaseException:
                decoder.release()  # the budget is about to forget its claim
                raise

        # All of its share, because making the library give memory back takes most of a second.
        claim = max(wanted.total, self._share())
        return self._budget.use(claim, lambda holder: holder is decoder, lambda: decoder, guarded)

    def close(self) -> None:
        self._decoders.close()


def _prepare(decoder: RemoteDecoder, wanted: Needs) -> None:
    """A failure here is no file's fault."""
    try:
        decoder.prepare(wanted)
    except WorkerFailure:
        try:
            decoder.prepare(wanted)
        except WorkerFailure as failure:
            raise SetupError(str(failure)) from None

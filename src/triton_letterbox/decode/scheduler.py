"""Taking a batch through the decoders: routing, sub-batches, fallback and timing."""

import contextlib
import itertools
import queue
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from triton_letterbox.core.errors import ImageError
from triton_letterbox.decode.images import Declined, DecodeStatus, EncodedImage
from triton_letterbox.decode.interface import SubBatch
from triton_letterbox.decode.lease import DecodedBatch
from triton_letterbox.decode.runner import Runner
from triton_letterbox.runtime.counters import Counters
from triton_letterbox.runtime.gpu_budget import OverBudget

CANCELLED = ImageError("timeout", "its request was cancelled")


@dataclass(slots=True)
class _Backlog:
    """The images of one batch that wait for one decoder.

    Attributes:
        position: the decoder's place in the order of preference.
        max_images: the most that the next sub-batch may have.
        in_flight: the sub-batches that have started, and whose leases are not yet closed.
        is_split: the images have needed more than one sub-batch.
        is_short_of_memory: an allocation has failed, so sub-batches now go one at a time.
        is_retrying: a sub-batch has started since then.
    """

    runner: Runner
    position: int
    images: list[EncodedImage]
    max_images: int
    in_flight: int = 0
    is_split: bool = False
    is_short_of_memory: bool = False
    is_retrying: bool = False


class Scheduler:
    """Decodes one batch, and hands its pictures out as leases. It is for one thread.

    Each image goes to the first decoder that supports it, and on to the next if that one declines.
    All the decoders work at the same time. The caller repeats two steps until `is_done`: it `take`s
    the leases that have come and renders them, and it passes each to `finish`.

    The caller's thread waits for GPU memory only while it has no lease on any, and none is on its
    way. Otherwise a pool's thread, which holds nothing, does the waiting. So there is no deadlock.

    Attributes:
        errors: for each file of the batch, None or why it has no picture.
        decoders: for each file, the name of the last decoder that was given it.
        succeeded, failed: the indices of the files that are finished, in the order in which that
            happened. The caller may empty these lists.
        revision: grows whenever `errors` or `decoders` changes.
    """

    def __init__(
        self,
        runners: Sequence[Runner],
        images: Sequence[EncodedImage],
        errors: Sequence[ImageError | None],
        counters: Counters,
        unsupported: Callable[[EncodedImage], Declined],
    ) -> None:
        """`errors` has those that the headers gave, and `images` has all the other files.

        `unsupported` says why an image that none of the decoders supports has no picture.
        """
        self._runners, self._counters, self._unsupported = runners, counters, unsupported
        self.errors = [*errors]
        self.decoders: list[str | None] = [None] * len(errors)
        self.succeeded: list[int] = []
        self.failed = [n for n, error in enumerate(errors) if error] if any(errors) else []
        self.revision = 0
        self._backlogs: list[_Backlog | None] = [None] * len(runners)
        self._unfinished = len(images)
        self._gpu_in_flight = 0  # sub-batches that have, or will have, GPU memory
        self._running: dict[Future[DecodedBatch], tuple[_Backlog, SubBatch]] = {}
        self._arrivals: queue.SimpleQueue[Future[DecodedBatch]] = queue.SimpleQueue()
        self._leases: dict[DecodedBatch, _Backlog] = {}  # all that are open
        self._untaken: list[DecodedBatch] = []
        self._route(images, 0, None)

    @property
    def is_done(self) -> bool:
        """Whether every image has either been through `finish` with a picture, or has failed."""
        return not self._unfinished and not self._leases

    def take(self, timeout_s: float | None) -> list[DecodedBatch]:
        """Start the sub-batches that can start, and return the leases that are ready to render.

        If nothing has happened, it waits up to `timeout_s` for a lease. None waits without a limit.
        """
        revision = self.revision
        # The later decoders are the slower ones, so they get a head start.
        for backlog in reversed(self._backlogs):
            while backlog and backlog.images and self._start(backlog):
                pass
        if self._running:
            self._receive(0 if self._untaken or self.revision != revision else timeout_s)
        taken, self._untaken = self._untaken, []
        return taken

    def finish(self, decoded: DecodedBatch) -> None:
        """Wait for a lease and its rendering, close it, and act on its images' statuses.

        If the decoder makes a second attempt, the lease stays open and `take` returns it again.
        """
        backlog, start = self._leases[decoded], time.perf_counter()
        statuses = decoded.wait()
        if statuses is None:
            self._untaken.append(decoded)
        else:
            decoded.close(is_idle=True)
            del self._leases[decoded]
            self._count_in_flight(backlog, -1)
            self._apply(backlog, decoded.images, statuses)
        self._counters.add_time(backlog.runner.decoder.name, start)

    def cancel(self, indices: Collection[int]) -> None:
        """Fail these files with CANCELLED, unless their decoding has begun."""
        for future, (backlog, sub_batch) in [*self._running.items()]:
            if all(image.index in indices for image in sub_batch.images) and future.cancel():
                del self._running[future]
                self._count_in_flight(backlog, -1)
                backlog.images += sub_batch.images
        for backlog in filter(None, self._backlogs):
            for image in backlog.images:
                if image.index in indices:
                    self._fail(image, CANCELLED)
            backlog.images = [image for image in backlog.images if image.index not in indices]

    def close(self) -> None:
        """Give up whatever is unfinished. No rendering is under way once this has returned."""
        running, self._running = self._running, {}
        for future, (backlog, _) in running.items():
            backlog.runner.abandon(future)
        with contextlib.ExitStack() as closing:  # which goes on after one that raises
            while self._leases:
                closing.callback(self._leases.popitem()[0].close)

    def _route(self, images: Sequence[EncodedImage], first: int, reason: Declined | None) -> None:
        """Queue each image for the first decoder, from position `first` on, that supports it."""
        self.revision += 1
        for position in range(first, len(self._runners)):
            runner = self._runners[position]
            supports, name, names = runner.decoder.supports, runner.decoder.name, self.decoders
            supported = [image for image in images if supports(image)]
            images = (
                [] if len(supported) == len(images) else [*itertools.filterfalse(supports, images)]
            )
            for image in images:
                if cause := runner.decoder.why_not(image):
                    self._counters.add(("declined", name, image.header.format, cause))
            if not supported:
                continue
            if backlog := self._backlogs[position]:
                backlog.images += supported
            else:
                limit = runner.decoder.max_images
                self._backlogs[position] = _Backlog(runner, position, supported, limit)
            for image in supported:
                names[image.index] = name
            if not images:
                return
        for image in images:
            code, message, _ = reason or self._unsupported(image)
            self._fail(image, ImageError(code, message))

    def _start(self, backlog: _Backlog) -> bool:
        """Start a backlog's next sub-batch. Returns False if it has to wait for an earlier one."""
        runner, images = backlog.runner, backlog.images
        decoder, start = runner.decoder, time.perf_counter()
        if backlog.in_flight >= (1 if backlog.is_short_of_memory else decoder.max_in_flight):
            return False
        sub_batch = decoder.plan(images[: backlog.max_images])
        count = len(sub_batch.images)
        backlog.is_split |= count < len(images)
        if backlog.is_split and sub_batch.gpu_bytes and not backlog.is_short_of_memory:
            # Workspaces of one size suit any sub-batch, so none of them has to grow later.
            sub_batch.gpu_bytes = max(sub_batch.gpu_bytes, decoder.max_gpu_bytes)

        # Waking a thread takes longer than queueing a small sub-batch does, so this thread queues
        # one itself, unless that would block it or delay another sub-batch.
        may_wait = not (decoder.uses_gpu and self._gpu_in_flight)
        wants_thread = decoder.is_blocking or backlog.is_split or not may_wait
        is_submitted = wants_thread and self._submit(backlog, sub_batch)
        if not (is_submitted or may_wait):
            return False
        del images[:count]
        self._count_in_flight(backlog, 1)
        backlog.is_retrying = backlog.is_short_of_memory
        if not is_submitted:
            self._accept(backlog, sub_batch, None)
        self._counters.add_time(decoder.name, start)
        return True

    def _submit(self, backlog: _Backlog, sub_batch: SubBatch) -> bool:
        """Give a sub-batch to its decoder's pool. Returns False if that takes no more work."""
        future: Future[DecodedBatch] = Future()
        future.add_done_callback(self._arrivals.put)
        self._running[future] = backlog, sub_batch
        if backlog.runner.submit(sub_batch, future):
            return True
        del self._running[future]
        return False

    def _receive(self, timeout_s: float | None) -> None:
        """Wait for a sub-batch from the pools, and accept all that have come."""
        start, (backlog, _) = time.perf_counter(), next(iter(self._running.values()))
        with contextlib.suppress(queue.Empty):
            future = self._arrivals.get(timeout=timeout_s)
            while True:
                if not future.cancelled():
                    backlog, sub_batch = self._running[future]
                    self._accept(backlog, sub_batch, future)
                    del self._running[future]  # only now, so that `close` always finds the lease
                future = self._arrivals.get_nowait()
        self._counters.add_time(backlog.runner.decoder.name, start)

    def _accept(
        self, backlog: _Backlog, sub_batch: SubBatch, future: "Future[DecodedBatch] | None"
    ) -> None:
        """Keep a sub-batch's lease, and queue again the images that it leaves out.

        Without a `future`, the sub-batch is decoded here first.
        """
        try:
            decoded = future.result() if future else backlog.runner.run(sub_batch)
        except MemoryError as error:
            self._count_in_flight(backlog, -1)
            self._shrink(backlog, sub_batch, error)
            return
        if backlog.is_retrying:  # one large image must not keep all the later sub-batches small
            backlog.max_images = min(2 * backlog.max_images, backlog.runner.decoder.max_images)
        self._leases[decoded] = backlog
        self._untaken.append(decoded)
        if len(decoded.images) < len(sub_batch.images):
            included = {image.index for image in decoded.images}
            backlog.images[:0] = [each for each in sub_batch.images if each.index not in included]

    def _shrink(self, backlog: _Backlog, sub_batch: SubBatch, error: MemoryError) -> None:
        """Try a sub-batch that found no memory again by itself, and then in halves.

        A single image that still finds none is declined, and so is a first image that is larger
        than the budget. The next batch starts in full again.
        """
        images, tried = sub_batch.images, sub_batch.tried or len(sub_batch.images)
        if isinstance(error, OverBudget) or (backlog.is_retrying and tried == 1):
            self._apply(backlog, images[:1], [Declined("out_of_memory", str(error))])
            images = images[1:]
        elif backlog.is_retrying:
            backlog.max_images = tried // 2
        else:
            backlog.is_short_of_memory = True
        backlog.images[:0] = images

    def _count_in_flight(self, backlog: _Backlog, change: int) -> None:
        backlog.in_flight += change
        if backlog.runner.decoder.uses_gpu:
            self._gpu_in_flight += change

    def _apply(
        self, backlog: _Backlog, images: Sequence[EncodedImage], statuses: Sequence[DecodeStatus]
    ) -> None:
        """Finish each image, or pass it on, as its status from the backlog's decoder says."""
        decoder = backlog.runner.decoder
        if not any(statuses):
            succeeded = [image.index for image in images]
        else:
            succeeded = []
            for image, status in zip(images, statuses, strict=True):
                if status is None:
                    succeeded.append(image.index)
                elif isinstance(status, ImageError):
                    self._fail(image, status)
                else:
                    self._counters.add(("fallbacks", decoder.name, status.code))
                    cause = status.cause or status.code
                    self._counters.add(("declined", decoder.name, image.header.format, cause))
                    if decoder.may_decline_damaged:
                        image.header.ordinary = False  # which keeps it from the lenient decoders
                    self._route([image], backlog.position + 1, status)
        self.succeeded += succeeded
        self._unfinished -= len(succeeded)

    def _fail(self, image: EncodedImage, error: ImageError) -> None:
        self.errors[image.index] = error
        self.failed.append(image.index)
        self._unfinished -= 1
        self.revision += 1

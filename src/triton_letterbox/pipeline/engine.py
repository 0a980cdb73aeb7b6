"""Bytes to header to plan to decode to render. Knows nothing of Triton."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from triton_letterbox.core import colours, geometry
from triton_letterbox.core.errors import ImageError, SetupError
from triton_letterbox.core.metadata import Report
from triton_letterbox.core.pictures import DevicePicture, HostPicture
from triton_letterbox.core.settings import MB, Settings
from triton_letterbox.decode.cpu.decoder import CpuDecoder
from triton_letterbox.decode.factory import start_decoders
from triton_letterbox.decode.interface import Declined, Job
from triton_letterbox.decode.nvimgcodec.decoder import NvImageCodec
from triton_letterbox.decode.scheduler import Routing, timed_decode, unusual
from triton_letterbox.gpu import cuda
from triton_letterbox.pipeline import plan as jobs
from triton_letterbox.pipeline.memory_split import working_bytes
from triton_letterbox.render.cpu import CpuRenderer
from triton_letterbox.render.gpu import GpuRenderer
from triton_letterbox.render.outputs import Canvases
from triton_letterbox.runtime.counters import Tally
from triton_letterbox.runtime.gpu_budget import GpuBudget
from triton_letterbox.runtime.host_budget import HostBudget
from triton_letterbox.runtime.share import ALONE, Share

log = logging.getLogger(__name__)

T = TypeVar("T")
Meanwhile = Callable[[Report], None]
# Is given the rows that are finished, and a report that is right for those.
OnDelay = Callable[[Collection[int], Report], None]

_WARN_EVERY_S = 10.0


def _open_gpu(settings: Settings, share: Share) -> tuple[cuda.Gpu | None, GpuRenderer | None, int]:
    if cuda.wants_gpu(settings):
        with cuda.or_else_the_cpu(settings):
            gpu = cuda.Gpu(settings.device_index)
            limit = working_bytes(settings, share)
            try:
                with gpu.selected():
                    return gpu, GpuRenderer(settings, gpu), limit
            except MemoryError as error:
                raise SetupError(str(error)) from None
    return None, None, 0


class Engine:
    """`process` is safe to call from several threads. `close` must wait for them.

    Attributes:
        degraded: the GPU is lost to this process, and the CPU does all the work.
    """

    def __init__(self, settings: Settings, slot_owner_pid: int, share: Share = ALONE) -> None:
        """Engines that name the same `slot_owner_pid` share the cap on decoders."""
        self.settings, self.tally, self.degraded = settings, Tally(), False
        self.gpu, self._gpu_renderer, limit = _open_gpu(settings, share)
        self.geometry, self._cpu_renderer = geometry.Geometry(settings), CpuRenderer(settings)
        colours.warn_of_units(settings)
        self.gpu_budget = GpuBudget(limit)
        self.host_budget = HostBudget(settings.host_memory_mb * MB, slot_owner_pid, share)
        with self.gpu.selected() if self.gpu else contextlib.nullcontext():
            self.decoders = start_decoders(
                settings, self.gpu, slot_owner_pid, self.gpu_budget, self.host_budget, self.tally
            )
        self._on_the_host = [each for each in self.decoders if isinstance(each, CpuDecoder)]
        self._next_warning = 0.0

    def with_fallback(self, attempt: Callable[[bool], T]) -> T:
        """The result of `attempt(on_gpu=True)`, or else of a second call without the GPU."""
        if self.gpu and not self.degraded:
            try:
                return attempt(True)
            except (RuntimeError, MemoryError) as error:
                self._examine(self.gpu, error)
        return attempt(False)

    def _examine(self, gpu: cuda.Gpu, error: Exception) -> None:
        code = "out_of_memory" if isinstance(error, MemoryError) else "decoder_crashed"
        self.tally.add(("fallbacks", "gpu", code))
        if gpu.is_lost():
            self.degraded = True
            log.error("degraded: the GPU is lost (%s). The CPU serves until a restart.", error)
            for decoder in self.decoders:
                if isinstance(decoder, NvImageCodec):
                    decoder.close()  # a sound instance can use its slots
        elif time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _WARN_EVERY_S
            log.warning("a batch moves to the CPU, with its outputs in host memory: %r", error)

    def plan(self, files: Sequence[memoryview], requests: Sequence[int] = ()) -> jobs.Plan:
        """For one call of `process`. `requests` has the number of files in each, if several."""
        start = time.perf_counter()
        plan = jobs.plan(files, self.settings, self.geometry, requests)
        self.tally.add(("stage_seconds", "headers"), time.perf_counter() - start)
        return plan

    def allocate(
        self,
        count: int,
        on_gpu: bool,
        kinds: Collection[str] = ("images",),
        size: geometry.Size | None = None,
    ) -> Canvases:
        size = size or (self.settings.width, self.settings.height)
        if not on_gpu:
            return self._cpu_renderer.allocate(count, kinds, size)
        assert self.gpu and self._gpu_renderer
        with self.gpu.selected():
            return self._gpu_renderer.allocate(count, kinds, size)

    def process(
        self,
        plan: jobs.Plan,
        canvases: Canvases,
        meanwhile: Meanwhile | None = None,
        on_delay: OnDelay | None = None,
    ) -> Report:
        """Fill one row of `canvases` per file. Every file is decoded, even if nothing is drawn.

        Canvases in host memory are filled without the GPU. `meanwhile` may be given the expected
        report while the GPU works. If all goes as expected, that very object is returned.
        """
        if plan.frames:
            canvases = canvases._replace(frames=plan.frames)
        if not canvases.on_gpu:
            untaken = self._no_gpu if self.gpu else unusual
            routing = Routing(self._on_the_host, plan.errors, self.tally, untaken)
            for job in plan.jobs:
                routing.add(job)
            return self._finish(routing, plan, canvases, on_delay)
        assert self.gpu
        with self.gpu.selected():
            return self._process_on_gpu(plan, canvases, meanwhile, on_delay)

    def _no_gpu(self, job: Job) -> Declined:
        if self.degraded:
            return Declined("decoder_crashed", "the GPU is lost, and cpu is not among the decoders")
        return Declined("out_of_memory", "the GPU is full, and cpu is not among the decoders")

    def _draw(self, canvases: Canvases, pictures: list[DevicePicture], lane: cuda.Lane) -> None:
        if canvases.wanted:
            assert self._gpu_renderer
            self._gpu_renderer.draw(pictures, canvases, lane)

    def _process_on_gpu(
        self,
        plan: jobs.Plan,
        canvases: Canvases,
        meanwhile: Meanwhile | None,
        on_delay: OnDelay | None,
    ) -> Report:
        first, count = self.decoders[0], len(plan.errors)
        if isinstance(first, CpuDecoder) or not 0 < sum(map(first.takes, plan.jobs)) == count:
            routing = Routing(self.decoders, plan.errors, self.tally)
            for job in plan.jobs:
                routing.add(job)
            return self._finish(routing, plan, canvases, on_delay)

        # The usual batch, which one decoder takes whole, has no time to spare for routing.
        expected: Report | None = None

        def draw(pictures: list[DevicePicture], lane: cuda.Lane) -> None:
            nonlocal expected
            self._draw(canvases, pictures, lane)
            if len(pictures) == count and not expected:
                facts = geometry.shift_scale_size([picture.placement for picture in pictures])
                names: list[str | None] = [first.name] * count
                expected = Report(*facts, [None] * count, names, plan.formats, plan.frames)
                if meanwhile:
                    meanwhile(expected)

        outcomes = timed_decode(first, plan.jobs, draw, self.tally)
        if outcomes.count(None) == count:
            return expected or _report(plan, plan.errors, [first.name] * count)
        routing = Routing(self.decoders, plan.errors, self.tally)
        for job, outcome in zip(plan.jobs, outcomes, strict=True):
            routing.settle(0, job, outcome)
        return self._finish(routing, plan, canvases, on_delay)

    def _finish(
        self, routing: Routing, plan: jobs.Plan, canvases: Canvases, on_delay: OnDelay | None
    ) -> Report:
        renderer = self._gpu_renderer if canvases.on_gpu else self._cpu_renderer

        def render(pictures: dict[int, HostPicture | None]) -> None:
            if renderer and canvases.wanted:
                renderer.render(pictures, canvases)

        def tell() -> None:
            if on_delay:
                on_delay(set(routing.finished), _report(plan, routing.errors, routing.names))

        routing.run(functools.partial(self._draw, canvases), render, tell)
        return _report(plan, routing.errors, routing.names)

    def after_fork(self) -> None:
        """In the child, which has none of the threads, and whose workers are its parent's."""
        self.tally.reset()
        self.host_budget.reset()
        for decoder in self._on_the_host:
            decoder.reset()

    def workers_alive(self) -> dict[str, int]:
        return {
            decoder.name: decoder.alive
            for decoder in self.decoders
            if isinstance(decoder, CpuDecoder | NvImageCodec)
        }

    def close(self) -> None:
        for decoder in self.decoders:
            decoder.close()
        if self.gpu and self._gpu_renderer and not self.degraded:
            with self.gpu.selected():
                self.gpu_budget.release_idle()
                self._gpu_renderer.close()


def _report(plan: jobs.Plan, errors: list[ImageError | None], names: list[str | None]) -> Report:
    placements: list[geometry.Placement | None] = [None] * len(errors)
    for job in plan.jobs:
        if not errors[job.row]:
            placements[job.row] = job.placement
    return Report(*geometry.shift_scale_size(placements), errors, names, plan.formats, plan.frames)

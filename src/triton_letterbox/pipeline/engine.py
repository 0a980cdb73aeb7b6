"""The decoders, the renderers and the memory budgets of one instance, on one device."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.metadata import BatchMetadata
from triton_letterbox.core.settings import MB, DetectSettings, Settings
from triton_letterbox.core.sources import Source
from triton_letterbox.decode.factory import start_decoders, thread_count
from triton_letterbox.decode.images import Declined, EncodedImage
from triton_letterbox.decode.interface import Resources
from triton_letterbox.decode.runner import Runner
from triton_letterbox.decode.scheduler import Scheduler
from triton_letterbox.formats.jpeg_scans import why_not_ended
from triton_letterbox.gpu import cuda
from triton_letterbox.pipeline.holdings import Holdings
from triton_letterbox.pipeline.memory_split import working_bytes
from triton_letterbox.pipeline.plan import Plan, plan_letterbox
from triton_letterbox.pipeline.styles import Style
from triton_letterbox.pipeline.submission import Submission
from triton_letterbox.render.gpu import GpuRenderer
from triton_letterbox.render.interface import Renderer
from triton_letterbox.render.keeping import PictureKeeper
from triton_letterbox.render.outputs import OutputBuffers
from triton_letterbox.render.staged import StagedRenderer
from triton_letterbox.runtime.counters import Counters
from triton_letterbox.runtime.gpu_budget import GpuBudget
from triton_letterbox.runtime.host_budget import HostBudget
from triton_letterbox.runtime.share import ALONE, Share

log = logging.getLogger(__name__)

T = TypeVar("T")

_WARN_EVERY_S = 10.0
_NO_GPU = contextlib.nullcontext()
_NO_OUTPUTS = OutputBuffers(None, None, None)


class Engine:
    """Takes batches from encoded files to rendered outputs: `plan`, `allocate`, then `submit`.

    Several threads may do so at once, but `close` must wait until they have finished.

    Attributes:
        gpu: None if it runs on the CPU.
        degraded: the GPU is lost to this process, and the CPU does all the work.
        style, geometry, allocate: the `Style` of its own settings, and two parts of that.
    """

    def __init__(self, settings: Settings, slot_owner_pid: int, share: Share = ALONE) -> None:
        """Engines that name the same `slot_owner_pid` share `max_decoders_per_gpu`.

        Raises SetupError if the device or the decoders cannot run.
        """
        self.settings, self.counters, self.degraded = settings, Counters(), False
        self.gpu, self._gpu_renderer, limit = _open_gpu(settings, share)
        self.style = Style(settings, self.gpu)
        if self._gpu_renderer:
            self.style.launcher = self._gpu_renderer.launcher
        self.geometry, self.allocate = self.style.geometry, self.style.allocate
        self.gpu_budget = GpuBudget(limit)
        holds = isinstance(settings, DetectSettings) and settings.holds_pictures
        self.host_budget = HostBudget(settings.host_memory_mb * MB, slot_owner_pid, share, holds)
        self.holdings = Holdings(self.gpu, self.gpu_budget, self.host_budget)
        resources = Resources(
            settings,
            self.gpu,
            thread_count(settings.decoder_threads),
            self.gpu_budget,
            self.host_budget,
            self.counters,
            slot_owner_pid,
        )
        self._gpu_selected = self.gpu.selected() if self.gpu else _NO_GPU
        with self._gpu_selected:
            self._runners = [Runner(decoder, resources) for decoder in start_decoders(resources)]
        self._host_runners = [each for each in self._runners if not each.decoder.uses_gpu]
        self._next_warning = 0.0

    def plan(self, files: Sequence[Source], requests: Sequence[int] = ()) -> Plan:
        """Read the headers, as `plan_letterbox` does. A plan serves one call of `submit`."""
        start = time.perf_counter()
        plan = plan_letterbox(files, self.settings, self.geometry, requests)
        self.counters.add_time("headers", start)
        return plan

    def plan_to_hold(self, files: Sequence[Source]) -> Plan:
        """Read the headers of images that will be held, whose views are planned later."""
        start = time.perf_counter()
        plan = plan_letterbox(files, self._whole_pictures)
        self.counters.add_time("headers", start)
        return plan

    @functools.cached_property
    def _whole_pictures(self) -> Settings:
        """The settings without those that would refuse a picture, or move it, for its letterbox."""
        return dataclasses.replace(self.settings, fit="stretch", stride=None)

    def submit(
        self, plan: Plan, outputs: OutputBuffers, staging: OutputBuffers | None = None
    ) -> Submission:
        """Start to decode a plan's images and to render its views, and return without waiting.

        Every image is decoded, even if no output is wanted. Outputs in host memory are filled
        without the GPU, unless there are `staging` rows on it to render through.
        """
        if plan.frames:
            outputs = outputs._replace(frames=plan.frames)
        renderer: Renderer = self.style.cpu
        if on_gpu := outputs.on_gpu or staging is not None:
            assert self._gpu_renderer
            renderer = (
                StagedRenderer(self._gpu_renderer, staging) if staging else self._gpu_renderer
            )
        return self._submit(plan, renderer, outputs, on_gpu, outputs.are_wanted)

    def submit_to(self, keeper: PictureKeeper, plan: Plan, on_gpu: bool) -> Submission:
        """Start to decode a plan's images for a keeper, and return without waiting."""
        return self._submit(plan, keeper, _NO_OUTPUTS, on_gpu, wants_pixels=True)

    def _submit(
        self,
        plan: Plan,
        renderer: Renderer,
        outputs: OutputBuffers,
        on_gpu: bool,
        wants_pixels: bool,
    ) -> Submission:
        self.holdings.release_dropped()
        if on_gpu:
            runners, unsupported, selected = self._runners, _needs_the_cpu, self._gpu_selected
        else:
            runners, selected = self._host_runners, _NO_GPU
            unsupported = self._needs_the_gpu if self.gpu else _needs_the_cpu
            for image in plan.images:
                image.is_for_gpu = False
        scheduler = Scheduler(runners, plan.images, plan.errors, self.counters, unsupported)
        return Submission(plan, scheduler, renderer, outputs, selected, self.counters, wants_pixels)

    def process(self, plan: Plan, outputs: OutputBuffers) -> BatchMetadata:
        """Submit a plan, and wait until all of it has finished."""
        with self.submit(plan, outputs) as submission:
            submission.collect()
            return submission.metadata()

    def with_fallback(self, attempt: Callable[[bool], T]) -> T:
        """Return `attempt(on_gpu=True)`, or without a GPU that works `attempt(on_gpu=False)`.

        Only CUDA's own errors lead to the second call. Any other is a bug, and is raised.
        """
        if self.gpu and not self.degraded:
            try:
                return attempt(True)
            except self.gpu.errors as error:
                self._note_gpu_failure(self.gpu, error)
            except SetupError as error:  # a kernel that is loaded on first use
                if not isinstance(error.__cause__, self.gpu.errors):
                    raise
                self._note_gpu_failure(self.gpu, error.__cause__)
        return attempt(False)

    def _note_gpu_failure(self, gpu: cuda.Gpu, error: Exception) -> None:
        code = "out_of_memory" if isinstance(error, MemoryError) else "decoder_crashed"
        self.counters.add(("fallbacks", "gpu", code))
        if gpu.is_lost():
            self.degraded = True
            log.error("degraded: the GPU is lost (%s). The CPU serves until a restart.", error)
            for runner in self._runners:
                if runner.decoder.uses_gpu:
                    runner.decoder.close()  # a healthy instance can use its slots
        elif time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _WARN_EVERY_S
            log.warning("a batch moves to the CPU, with its outputs in host memory: %r", error)

    def _needs_the_gpu(self, image: EncodedImage) -> Declined:
        """Say why an image has no picture when the batch has had to leave the GPU."""
        if self.degraded:
            return Declined("decoder_crashed", "the GPU is lost, and cpu is not among the decoders")
        return Declined("out_of_memory", "the GPU is full, and cpu is not among the decoders")

    def workers_alive(self) -> dict[str, int]:
        """Count the running worker processes of each decoder that has them."""
        counts = {each.decoder.name: each.decoder.workers_alive() for each in self._runners}
        return {name: count for name, count in counts.items() if count is not None}

    def after_fork(self) -> None:
        """Start afresh in a forked child, which lacks its parent's threads and workers."""
        self.counters.reset()
        self.host_budget.reset()
        self.holdings.after_fork()
        for runner in self._host_runners:
            runner.after_fork()

    def close(self) -> None:
        """Stop the decoders, and free their memory and the renderer's."""
        for runner in self._runners:
            runner.close()
        self.holdings.release_dropped()
        if self._gpu_renderer and not self.degraded:
            with self._gpu_selected:
                self.gpu_budget.release_idle()
                self._gpu_renderer.close()


def _open_gpu(settings: Settings, share: Share) -> tuple[cuda.Gpu | None, GpuRenderer | None, int]:
    """Return the GPU that `device` asks for, its renderer, and the bytes left for decoding."""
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


def _needs_the_cpu(image: EncodedImage) -> Declined:
    """Say why an image that none of the chosen decoders supports has no picture."""
    if image.header.format == "JPEG" and (error := why_not_ended(image.data)):
        return Declined(*error.args)
    return Declined("unsupported", f"this {image.header.format} needs cpu among the decoders")

"""The `cuda_jpeg` decoder: sequential Huffman JPEG in our own kernels, to libjpeg's samples."""

import ctypes
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from triton_letterbox.decode.cuda_jpeg import kernels
from triton_letterbox.decode.cuda_jpeg.layout import BATCH, PASS_BYTES, VERDICT, Layout
from triton_letterbox.decode.cuda_jpeg.statuses import Verdicts
from triton_letterbox.decode.interface import Draw, Failure, Job
from triton_letterbox.decode.passes import Room, shrinking, split
from triton_letterbox.gpu.cuda import Gpu, Lane
from triton_letterbox.gpu.upload import Uploader
from triton_letterbox.render.descriptors import MOST_PICTURES
from triton_letterbox.runtime import threads
from triton_letterbox.runtime.gpu_budget import GpuBudget, Holder, rounded, rounded_down

PASSES_AT_ONCE = 3  # one uploads as the others run
_FULL_PASS = Room(288 << 20, 64 << 20)  # 11 photographs of 12 megapixels, which fill a GPU


def pass_room(limit: int) -> Room:
    """Passes that run at once leave a quarter of the budget to other decoders."""
    claim = min(_FULL_PASS.gpu_bytes, rounded_down(limit // (PASSES_AT_ONCE + 1)))
    return _FULL_PASS._replace(gpu_bytes=claim - PASS_BYTES)


def image_needs(jobs: Sequence[Job]) -> list[int]:
    starts = range(0, len(jobs), MOST_PICTURES)
    return [need for at in starts for need in Layout(jobs[at : at + MOST_PICTURES]).needs()]


def _is_lane(holder: Holder) -> bool:
    return type(holder) is Lane


class CudaJpeg:
    name = "cuda_jpeg"

    def __init__(self, gpu: Gpu, copiers: int, budget: GpuBudget, has_cpu: bool) -> None:
        self._has_cpu = has_cpu
        self._gpu, self._budget, self._room = gpu, budget, pass_room(budget.limit)
        self._new_lane = functools.partial(Lane, gpu)
        self._kernels = kernels.Kernels(gpu)
        self._uploader = Uploader(gpu, copiers)
        self._pool = ThreadPoolExecutor(PASSES_AT_ONCE, "letterbox-pass")

    def takes(self, job: Job) -> bool:
        # A last zero may be data or padding, and the CPU can tell which more often.
        return job.header.scan is not None and (job.data[-1] != 0 or not self._has_cpu)

    def decode(self, jobs: Sequence[Job], draw: Draw) -> list[Failure | None]:
        room = self._room
        whole = Layout(jobs) if len(jobs) <= MOST_PICTURES else None
        if whole and (len(jobs) == 1 or room.holds(whole.need, whole.file_bytes)):
            return self._run(whole, jobs, draw)

        def run(part: Sequence[Job]) -> list[Failure | None]:
            # Lanes of one size suit any pass, so none has to regrow.
            with self._gpu.selected():
                return self._run(Layout(part), part, draw, room.gpu_bytes)

        passes = split(jobs, whole.needs() if whole else image_needs(jobs), room)
        futures = [threads.submit(self._pool, functools.partial(run, part)) for part in passes]
        try:
            return [outcome for future in futures for outcome in future.result()]
        finally:  # nothing may write to the canvases once the caller has them back
            wait([future for future in futures if not future.cancel()])

    def _run(
        self, plan: Layout, jobs: Sequence[Job], draw: Draw, least: int = 0
    ) -> list[Failure | None]:
        def in_a_lane(plan: Layout, jobs: Sequence[Job], least: int) -> list[Failure | None]:
            need = PASS_BYTES + max(plan.need, least)
            claim = min(rounded(need), max(need, self._budget.limit))
            work = functools.partial(self._decode_in, plan, jobs, draw)
            return self._budget.use(claim, _is_lane, self._new_lane, work)

        try:
            return in_a_lane(plan, jobs, least)
        except MemoryError:
            pass
        return shrinking(lambda part: in_a_lane(Layout(part), part, 0), jobs, tries=1)

    def _decode_in(
        self, plan: Layout, jobs: Sequence[Job], draw: Draw, lane: Lane
    ) -> list[Failure | None]:
        stream, pictures = lane.stream, plan.pictures
        tables, verdict_bytes = kernels.standard_tables(), len(jobs) * VERDICT.size
        head = b"".join((plan.rows, bytes(verdict_bytes), tables))
        size = len(head) + plan.file_bytes
        rows, *arrays = lane.carve((size, *plan.sizes))
        staging = lane.staging.reserve(rounded(size))
        reports, files, planes = rows + len(plan.rows), rows + len(head), arrays[-1]
        batch = BATCH.pack(rows, reports, files, files - len(tables), *arrays)
        for picture in pictures:
            picture.address += planes

        def run(names: tuple[str, ...]) -> Verdicts:
            # Drawing before the verdicts are known saves a wait. A bad row is drawn again later.
            try:
                self._kernels.launch(names, batch, plan, stream)
                stream.copy(staging, reports, verdict_bytes)
                draw(pictures, lane)
            finally:
                stream.wait()
            return Verdicts(ctypes.string_at(staging, verdict_bytes), plan.block_counts)

        self._uploader.send([memoryview(head), *[job.data for job in jobs]], lane, rows)
        verdicts = run(kernels.DECODE)
        if verdicts.all_good():
            return [None] * len(jobs)
        if verdicts.any_unsettled():
            verdicts = run(kernels.RECOVER)
        return [verdicts.failure(index, job) for index, job in enumerate(jobs)]

    def close(self) -> None:
        self._pool.shutdown()
        self._uploader.close()

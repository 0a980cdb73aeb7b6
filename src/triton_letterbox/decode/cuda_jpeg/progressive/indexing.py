"""Building the indexes of a sub-batch on a pool of threads, and uploading them."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np

from triton_letterbox.decode.cuda_jpeg.progressive.layout import HEAD_BYTES, Layout
from triton_letterbox.decode.cuda_jpeg.progressive.structs import (
    CB_AC,
    CR_AC,
    DC,
    FRAME,
    MAX_SCANS,
    SCAN,
    SEGMENTS,
    Y_AC,
)
from triton_letterbox.decode.interface import Unavailable
from triton_letterbox.gpu.cuda import INSTALL_HINT, Gpu
from triton_letterbox.gpu.workspace import Workspace
from triton_letterbox.runtime.gpu_budget import rounded
from triton_letterbox.runtime.threads import try_submit

log = logging.getLogger(__name__)

_WHOLE = SEGMENTS | DC | Y_AC | CB_AC | CR_AC
# The parts of a file that threads may share, and about how much of its time each takes.
_SHARES = {DC: 0.1, Y_AC: 0.7, CB_AC: 0.1, CR_AC: 0.1}
# Sharing saves under a third of a file's time, and each part has to wait for the GIL. For a smaller
# file that costs mixed traffic more than it gains.
_LEAST_SHARED_BYTES = 300 << 10

Job = tuple[int, int]  # an image's place in its sub-batch, and the parts to do


def _is_shared(size: int, fair: int) -> bool:
    """Return whether threads should share a file, if each has `fair` bytes of the sub-batch."""
    return size > max(fair, _LEAST_SHARED_BYTES)


class Staged:
    """A sub-batch's arrays in a workspace's pinned memory, and their copies on its GPU.

    Attributes:
        frames: the `Frame` structs in pinned memory, as records.
        faults: for each image, the fault that each finished job on it found, by the job's parts.
        gpu_frames, gpu_words, gpu_planes: addresses. The `Scan` structs follow the frames.
    """

    def __init__(self, layout: Layout, workspace: Workspace) -> None:
        self.layout, self.workspace = layout, workspace  # which keeps the memory for the jobs
        count, staging = len(layout.images), workspace.staging
        sizes = count * HEAD_BYTES, 4 * layout.words, 64 * layout.blocks
        self.gpu_frames, self.gpu_words, self.gpu_planes = workspace.allocate(sizes)
        if layout.pinned_bytes > staging.size:
            staging.reserve(rounded(layout.pinned_bytes))
        view, words_at = staging.view, 8 * layout.scratch_words
        frames_at = words_at + 4 * layout.words
        scans_at = frames_at + len(layout.frames)
        view[frames_at:scans_at] = layout.frames
        self.frames = np.frombuffer(view, FRAME.dtype, count, frames_at)
        self._scans = np.frombuffer(view, SCAN.dtype, count * MAX_SCANS, scans_at)
        self._words = np.frombuffer(view, np.int32, layout.words, words_at)
        self._scratch = np.frombuffer(view, np.int64, layout.scratch_words)
        self._used_words = self.frames["used_words"]
        self._pinned_words = staging.address + words_at
        self._pinned_frames = staging.address + frames_at
        self.faults: list[dict[int, int]] = [{} for _ in range(count)]

    def walk(self, index_file: Callable[..., int], number: int, parts: int) -> None:
        """Do some parts of an image. Its index is on its way to the GPU once it is whole."""
        place, faults = self.layout.places[number], self.faults[number]
        words = self._words[place.words]
        faults[parts] = index_file(
            np.frombuffer(place.data, np.uint8),
            self.frames[number],
            self._scans[number * MAX_SCANS : (number + 1) * MAX_SCANS],
            words,
            words.view(np.uint8),
            self._scratch[place.scratch],
            parts,
        )
        # If two threads finish a shared image at the same moment, it is merely copied twice.
        if sum(done := faults.copy()) == _WHOLE and not any(done.values()):
            offset, size = 4 * place.words.start, 4 * int(self._used_words[number])
            self.workspace.stream.copy(self.gpu_words + offset, self._pinned_words + offset, size)

    def upload_structs(self) -> list[int]:
        """Queue the copy of the structs after all the jobs, and return each image's fault or 0."""
        faults = [0] * len(self.faults)
        for number, found in enumerate(self.faults):
            if any(found.values()):  # the one that a single thread would have met first
                faults[number] = found[min(filter(found.get, found))]
                self.frames["scans"][number] = 0
        self.workspace.stream.copy(self.gpu_frames, self._pinned_frames, len(faults) * HEAD_BYTES)
        return faults

    def download_frames(self) -> None:
        """Queue a copy of the frames, as the kernel leaves them, back into `frames`."""
        self.workspace.stream.copy(self._pinned_frames, self.gpu_frames, self.frames.nbytes)


class Indexer:
    """The threads that walk all of a decoder's sub-batches. Safe to call from several threads."""

    def __init__(self, gpu: Gpu, threads: int) -> None:
        """Compile the walk, or read it from the cache. Raises Unavailable."""
        try:
            from triton_letterbox.decode.cuda_jpeg.progressive.walk import index_file
        except (ImportError, OSError) as error:
            message = f"Numba does not load ({error}): {INSTALL_HINT}"
            log.warning("cuda_jpeg leaves progressive JPEG to the next decoder, since %s", message)
            raise Unavailable(message) from error
        self._index_file, self._gpu, self._threads = index_file, gpu, threads
        self._pool = ThreadPoolExecutor(threads, "letterbox-walk")

    def index(self, staged: Staged) -> list[int]:
        """Walk a sub-batch and queue its upload. Returns each image's fault, or 0."""
        sizes = [len(place.data) for place in staged.layout.places]
        fair = sum(sizes) // self._threads
        shared = {number for number, size in enumerate(sizes) if _is_shared(size, fair)}
        self._run(staged, [(number, SEGMENTS) for number in shared])
        costs: dict[Job, float] = {}
        for number, size in enumerate(sizes):
            if number not in shared:
                costs[number, _WHOLE] = size
            elif not staged.faults[number][SEGMENTS]:
                costs |= {(number, part): size * share for part, share in _SHARES.items()}
        self._run(staged, sorted(costs, key=costs.__getitem__, reverse=True))
        return staged.upload_structs()

    def _run(self, staged: Staged, jobs: Sequence[Job]) -> None:
        """Do the jobs in the pool. If one raises, none is still running when this does."""
        remaining = iter(jobs)

        def work() -> None:
            with self._gpu.selected():
                for job in remaining:
                    staged.walk(self._index_file, *job)

        started: list[Future[None] | None] = []
        try:
            for _ in range(min(len(jobs), self._threads)):
                started.append(try_submit(self._pool, work))
        finally:
            done = wait(filter(None, started)).done
        for future in done:
            future.result()
        if None in started:
            work()

    def close(self) -> None:
        self._pool.shutdown()

"""Dividing a decoder's jobs into passes that fit its memory."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from triton_letterbox.decode.interface import Declined, Failure, Job
from triton_letterbox.render.descriptors import MOST_PICTURES


class Room(NamedTuple):
    """What one pass may need, unless it is a single image."""

    gpu_bytes: int
    file_bytes: int

    def holds(self, gpu_bytes: int, file_bytes: int) -> bool:
        return gpu_bytes <= self.gpu_bytes and file_bytes <= self.file_bytes


def split(jobs: Sequence[Job], needs: Sequence[int], room: Room) -> list[Sequence[Job]]:
    """Runs of neighbouring jobs. `needs` has each one's bytes on the GPU."""
    passes = []
    start = gpu_bytes = file_bytes = 0
    for index, (job, need) in enumerate(zip(jobs, needs, strict=True)):
        gpu_bytes += need
        file_bytes += len(job.data)
        full = not room.holds(gpu_bytes, file_bytes)
        if (full and index > start) or index - start == MOST_PICTURES:
            passes.append(jobs[start:index])
            start, gpu_bytes, file_bytes = index, need, len(job.data)
    return [*passes, jobs[start:]]


def shrinking(
    run: Callable[[Sequence[Job]], list[Failure | None]], jobs: Sequence[Job], tries: int = 2
) -> list[Failure | None]:
    """Run a pass, or without the memory its halves, down to single images, which are declined.

    A failure frees what is idle, so a second try may succeed. Nothing is remembered, and full
    passes return as soon as the memory does.
    """
    for _ in range(tries):
        try:
            return run(jobs)
        except MemoryError as error:
            reason = str(error)
    if len(jobs) == 1:
        return [Declined("out_of_memory", reason)]
    half = len(jobs) // 2
    return shrinking(run, jobs[:half], 1) + shrinking(run, jobs[half:], 1)

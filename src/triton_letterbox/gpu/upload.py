"""Copying many files into one stretch of GPU memory, at the speed of several cores."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np

from triton_letterbox.gpu.cuda import Gpu
from triton_letterbox.gpu.workspace import Workspace
from triton_letterbox.runtime.gpu_budget import rounded
from triton_letterbox.runtime.threads import try_submit

# The least and the most that one thread copies at a time. Less is not worth waking a thread for,
# and with more the GPU would wait to start its transfer.
_PIECE_BYTES = (4 << 20, 8 << 20)


def _pieces(parts: Sequence[memoryview], size: int) -> Iterator[list[memoryview]]:
    """Regroup the bytes of `parts` into pieces of `size` bytes. The last may be smaller."""
    piece: list[memoryview] = []
    room = size
    for part in parts:
        while len(part) > room:
            yield [*piece, part[:room]]
            part, piece, room = part[room:], [], size
        piece.append(part)
        room -= len(part)
    yield piece


def join_into(target: memoryview, parts: Sequence[memoryview]) -> None:
    """Copy `parts` end to end into `target`, which is as long as all of them together."""
    # OpenCV releases the GIL once for all the files. Doing so for each would cost more than the
    # copies, whenever another thread is running Python.
    cv2.hconcat([np.asarray(part)[None] for part in parts if part], np.asarray(target)[None])


def _copy(
    piece: Sequence[memoryview], size: int, workspace: Workspace, offset: int, to: int
) -> None:
    """Queue the copy of `size` bytes that stand at `offset` in an upload to the address `to`."""
    staging = workspace.staging
    join_into(staging.view[offset : offset + size], piece)
    workspace.stream.copy(to + offset, staging.address + offset, size)


class Uploader:
    """Copies files to a GPU with a pool of helper threads. Safe to call from several threads."""

    def __init__(self, gpu: Gpu, threads: int) -> None:
        self._gpu, self._threads = gpu, threads
        self._helpers = ThreadPoolExecutor(threads, "letterbox-upload")

    def send(self, parts: Sequence[memoryview], workspace: Workspace, to: int) -> None:
        """Queue a copy of `parts`, end to end, to the GPU address `to` in a workspace.

        They go through its staging buffer, which grows to hold them. If this is interrupted,
        helpers may still be writing, and the workspace must not be reused.
        """
        least, most = _PIECE_BYTES
        total = sum(map(len, parts))
        if total > workspace.staging.size:
            workspace.staging.reserve(rounded(total))
        count = 1 if total <= least else max(min(total // least, self._threads), -(-total // most))
        if count == 1:
            _copy(parts, total, workspace, 0, to)
            return
        size = -(-total // count)
        pieces = iter([(n * size, piece) for n, piece in enumerate(_pieces(parts, size))])

        def copy() -> None:  # holds the workspace, and so keeps its memory
            with self._gpu.selected():
                for offset, piece in pieces:
                    _copy(piece, sum(map(len, piece)), workspace, offset, to)

        helping = [try_submit(self._helpers, copy) for _ in range(min(count, self._threads) - 1)]
        copy()
        for helper in filter(None, helping):
            if not helper.cancel():
                helper.result()

    def close(self) -> None:
        self._helpers.shutdown()

"""Copying many files into one stretch of GPU memory, at the speed of several cores."""

import logging
from collections.abc import Sequence

import cv2
import numpy as np

from triton_letterbox.gpu.workspace import Workspace
from triton_letterbox.runtime.gpu_budget import rounded

log = logging.getLogger(__name__)


def join_into(target: memoryview, parts: Sequence[memoryview]) -> None:
    """Copy `parts` end to end into `target`, which is as long as all of them together."""
    # OpenCV releases the GIL once for all the files. Doing so for each would cost more than the
    # copies, whenever another thread is running Python.
    cv2.hconcat([np.asarray(part)[None] for part in parts if part], np.asarray(target)[None])


class Uploader:
    """Copies files to a GPU on up to `threads` threads. Safe to call from several threads."""

    def __init__(self, threads: int) -> None:
        self._copier = None
        try:
            from triton_letterbox.gpu.copying import Copier
        except ImportError as error:
            log.warning("each upload has only one thread, since Numba does not load: %s", error)
        else:
            self._copier = Copier(threads)

    def send(self, parts: Sequence[memoryview], workspace: Workspace, to: int) -> None:
        """Queue a copy of `parts`, end to end, to the GPU address `to` in a workspace.

        They go through its staging buffer, which grows to hold them. The GIL is released once.
        """
        staging, total = workspace.staging, sum(map(len, parts))
        if total > staging.size:
            staging.reserve(rounded(total))
        join = self._copier.join_into if self._copier else join_into
        join(staging.view[:total], parts)
        workspace.stream.copy(to, staging.address, total)

    def close(self) -> None:
        if self._copier:
            self._copier.close()

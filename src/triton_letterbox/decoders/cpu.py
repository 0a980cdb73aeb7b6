"""The decoder that takes every supported file, on a pool of threads."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from triton_letterbox.decoders import Draw, Job, Outcome, codecs
from triton_letterbox.settings import Colour


class CpuDecoder:
    name = "cpu"

    def __init__(self, threads: int, background: Colour | None) -> None:
        self._threads, self._background = threads, background
        self._start_pool()

    def _start_pool(self) -> None:
        self._pool = ThreadPoolExecutor(self._threads, thread_name_prefix="letterbox-cpu")
        self._pid = os.getpid()

    @contextmanager
    def decode(self, jobs: Sequence[Job], draw: Draw | None) -> Iterator[list[Outcome]]:
        if self._pid != os.getpid():  # forked, as in a data loader: the threads did not come along
            self._start_pool()
        yield list(self._pool.map(self._decode_one, jobs))

    def _decode_one(self, job: Job) -> Outcome:
        return codecs.picture(job.data, job.header, job.placement, self._background)

    def close(self) -> None:
        self._pool.shutdown()

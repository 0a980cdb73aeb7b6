"""Writing the files of many images at once, and then their lines in order."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

from triton_letterbox.cli.job.layouts import ImageFiles, Layout
from triton_letterbox.cli.job.ledger import Ledger
from triton_letterbox.cli.job.model import Outcome
from triton_letterbox.core.settings import MB

# The outcomes that wait for their files are limited in bytes, and by the least weight in number.
_WAITING_BYTES, _LEAST_WEIGHT = 256 * MB, 2 * MB


class _Waiting(NamedTuple):
    outcome: Outcome
    files: ImageFiles
    line: "Future[bytes]"


def _weight(outcome: Outcome) -> int:
    outputs = outcome.found and (outcome.found.outputs or outcome.found.second)
    arrays = *outcome.arrays.values(), *(outputs or {}).values()
    return max(len(outcome.record.data) + sum(each.nbytes for each in arrays), _LEAST_WEIGHT)


class Writer:
    """Keeps a job's outcomes in `folder`, and tells `on_finished` of them in order."""

    def __init__(
        self,
        folder: Path,
        layout: Layout,
        ledger: Ledger,
        threads: int,
        on_finished: Callable[[list[Outcome]], None],
    ) -> None:
        self._folder, self._layout, self._ledger = folder, layout, ledger
        self._pool, self._on_finished = ThreadPoolExecutor(threads, "writer"), on_finished
        self._waiting: deque[_Waiting] = deque()
        self._waiting_bytes = 0

    def write(self, runs: Iterable[list[Outcome]]) -> None:
        """Write all the outcomes. If that fails, what is finished stays, and nothing else does."""
        for name in self._layout.folders:
            (self._folder / name).mkdir(exist_ok=True)
        try:
            for outcomes in runs:
                self._ledger.open()
                self._add(outcomes)
            self._finish_waiting(leave_bytes=0)
        finally:
            self._pool.shutdown(wait=False, cancel_futures=True)
            self._layout.close()
            self._remove_waiting_files()

    def _add(self, outcomes: list[Outcome]) -> None:
        first, line_of = self._ledger.finished.records + len(self._waiting), self._layout.line
        files = [ImageFiles(self._folder, n, o.record) for n, o in enumerate(outcomes, first)]
        if not self._layout.folders:
            self._ledger.add(outcomes, [*map(line_of, outcomes, files)])
            self._on_finished(outcomes)
            return
        for outcome, its_files in zip(outcomes, files, strict=True):
            line = self._pool.submit(line_of, outcome, its_files)
            self._waiting.append(_Waiting(outcome, its_files, line))
            self._waiting_bytes += _weight(outcome)
        self._finish_waiting(_WAITING_BYTES)

    def _finish_waiting(self, leave_bytes: int) -> None:
        """Finish the first outcomes whose files are written, and wait for any above a limit."""
        waiting = self._waiting
        while waiting and (self._waiting_bytes > leave_bytes or waiting[0].line.done()):
            # Many lines are added together, since each system call passes the GIL to and fro.
            first = [*itertools.islice(waiting, len(waiting) // 4 + 1)]
            if self._waiting_bytes <= leave_bytes:
                first = [*itertools.takewhile(lambda each: each.line.done(), waiting)]
            try:
                outcomes = self._finish_first([each.line.result() for each in first])
            except OSError:  # The files of later images may have taken the last of the disk.
                self._remove_waiting_files()
                while waiting:
                    self._on_finished(self._finish_first([self._layout.line(*waiting[0][:2])]))
            else:
                self._on_finished(outcomes)

    def _finish_first(self, lines: list[bytes]) -> list[Outcome]:
        # They stop waiting first, so that a signal cannot have the files of a whole line removed.
        first = [self._waiting.popleft() for _ in lines]
        outcomes = [each.outcome for each in first]
        try:
            self._ledger.add(outcomes, lines)
        except OSError:
            self._waiting.extendleft(reversed(first))
            raise
        self._waiting_bytes -= sum(map(_weight, outcomes))
        return outcomes

    def _remove_waiting_files(self) -> None:
        wait([each.line for each in self._waiting if not each.line.cancel()])
        for each in self._waiting:
            each.files.remove()

"""Running one decoder's sub-batches, each in a workspace from the GPU budget."""

import contextlib
import threading
from concurrent.futures import Future, ThreadPoolExecutor

from triton_letterbox.decode.interface import Decoder, Resources, SubBatch
from triton_letterbox.decode.lease import DecodedBatch
from triton_letterbox.gpu.workspace import Workspace
from triton_letterbox.runtime.gpu_budget import Holder, rounded
from triton_letterbox.runtime.threads import try_submit


def _is_workspace(holder: Holder) -> bool:
    return type(holder) is Workspace


class Runner:
    """A decoder with its pool of threads. Safe to call from several threads."""

    def __init__(self, decoder: Decoder, resources: Resources) -> None:
        self.decoder, self._budget = decoder, resources.gpu_budget
        self._gpu = resources.gpu if decoder.uses_gpu else None
        self._start_pool()

    def _start_pool(self) -> None:
        threads, name = self.decoder.threads, f"letterbox-{self.decoder.name}"
        self._pool = ThreadPoolExecutor(threads, name)
        self._waiting_pool = ThreadPoolExecutor(threads, f"{name}-large")
        # A workspace outlasts the thread's call, so the pool's size alone would not limit them.
        self._pool_workspaces = threading.Semaphore(threads)

    def _selected(self) -> contextlib.AbstractContextManager[None]:
        return self._gpu.selected() if self._gpu else contextlib.nullcontext()

    def run(self, sub_batch: SubBatch) -> DecodedBatch:
        """Decode in this thread, which must have the GPU selected. It may wait for memory."""
        return self._decode(sub_batch, None)

    def submit(self, sub_batch: SubBatch, future: "Future[DecodedBatch]") -> bool:
        """Decode in the pool, and put the lease in `future`. Returns False if the pool refuses.

        The caller makes the future, so that it can `abandon` it even if this is interrupted after
        the work has been queued.
        """

        def work() -> None:
            if not future.set_running_or_notify_cancel():
                return
            try:
                with self._selected():
                    decoded = self._decode(sub_batch, self._pool_workspaces)
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(decoded)

        pool = self._waiting_pool if sub_batch.may_wait_long else self._pool
        return try_submit(pool, work) is not None

    def _decode(self, sub_batch: SubBatch, permits: threading.Semaphore | None) -> DecodedBatch:
        if not (need := sub_batch.gpu_bytes):
            return self.decoder.decode(sub_batch, None)
        budget, workspace = self._budget, None

        def give_back(is_reusable: bool) -> None:
            if workspace:
                budget.give_back(workspace, is_reusable)
            if permits:
                permits.release()

        if permits:
            permits.acquire()
        try:
            claim = min(rounded(need), max(need, budget.limit))
            workspace = budget.acquire(claim, _is_workspace, self._new_workspace)
            decoded = self.decoder.decode(sub_batch, workspace)
        except BaseException as error:
            try:
                if workspace and isinstance(error, MemoryError):  # make room for the next try
                    workspace.release()
                    budget.release_idle()
            finally:
                give_back(is_reusable=False)
            raise
        decoded.on_close = give_back
        return decoded

    def _new_workspace(self) -> Workspace:
        assert self._gpu
        return Workspace(self._gpu)

    def abandon(self, running: "Future[DecodedBatch]") -> None:
        """Cancel a sub-batch of the pool, or have its lease closed when it comes."""

        def close(done: "Future[DecodedBatch]") -> None:
            if done.exception():
                return
            # The outer `closing` gives the memory back even if the GPU cannot be selected any more.
            decoded, gpu_errors = done.result(), self._gpu.errors if self._gpu else ()
            with contextlib.suppress(*gpu_errors), contextlib.closing(decoded), self._selected():
                decoded.close()

        if not running.cancel():
            running.add_done_callback(close)

    def after_fork(self) -> None:
        self.decoder.after_fork()
        self._start_pool()

    def close(self) -> None:
        self.decoder.close()  # first, so that no thread goes on waiting for a hung worker
        self._pool.shutdown()
        self._waiting_pool.shutdown()

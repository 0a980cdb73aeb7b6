"""Handing work to a pool of threads."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def try_submit(pool: ThreadPoolExecutor, work: Callable[[], T]) -> "Future[T] | None":
    """Give `work` to the pool. Returns None if the caller has to do it instead.

    Pools refuse all work once the main thread has returned, though other threads may go on.
    """
    try:
        return pool.submit(work)
    except RuntimeError as error:
        if "shutdown" not in str(error):
            raise
        return None

"""Handing work to a pool of threads."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def submit(pool: ThreadPoolExecutor, work: Callable[[], T]) -> "Future[T]":
    """Run `work` in `pool`, and return its future.

    Pools refuse work once the main thread has returned. The calling thread then does the work.
    """
    try:
        return pool.submit(work)
    except RuntimeError as error:
        if "shutdown" not in str(error):
            raise
    done: Future[T] = Future()
    done.set_result(work())
    return done

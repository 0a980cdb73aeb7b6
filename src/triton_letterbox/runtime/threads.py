"""Handing work to a pool of threads."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def submit(pool: ThreadPoolExecutor, work: Callable[[], T]) -> "Future[T]":
    """Does the work itself once the main thread has returned, when pools refuse any."""
    try:
        return pool.submit(work)
    except RuntimeError as error:
        if "shutdown" not in str(error):
            raise
    done: Future[T] = Future()
    done.set_result(work())
    return done

"""Copying files end to end on several threads, none of which needs the GIL.

The helper threads never return to Python between copies. They sleep on a POSIX condition variable,
so waking them costs one system call, and a busy interpreter does not delay them. Importing this
module imports Numba.
"""

import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from numba import int32, int64
from numba.extending import intrinsic
from numpy.typing import NDArray

from triton_letterbox.runtime.native import array_of, native

PIECE_BYTES = 256 << 10  # the most that a thread copies before it looks for more work
_SHARED_PIECES = 3  # a copy of fewer whole pieces would be over before a helper woke

Words = NDArray[np.int64]

# The words of the *board*, which all threads share: a pthread_mutex_t that guards the board and
# every job, a pthread_cond_t, the address of the job that wants help or 0, and a flag. Zeros are a
# valid mutex and condition variable on Linux, where neither has over 8 words.
_MUTEX, _CONDITION, _POSTED, _IS_CLOSED, _BOARD_WORDS = 0, 8, 16, 17, 18
# The words of a *job*: the size of a piece, where the next piece goes, the bytes that no thread has
# taken, the pieces under way, and the index of the next part's words. The address and the size of
# each part follow, and shrink to what is left of it.
_PIECE, _TARGET, _LEFT, _UNDER_WAY, _NEXT, _PARTS = range(6)
# The words of Python's Py_buffer, and the flag that asks for plain bytes.
_BUFFER_ADDRESS, _BUFFER_SIZE, _BUFFER_WORDS, _CONTIGUOUS = 0, 2, 10, 0

_c_function = numba.types.ExternalFunction
_lock = _c_function("pthread_mutex_lock", int32(int64))
_unlock = _c_function("pthread_mutex_unlock", int32(int64))
_sleep = _c_function("pthread_cond_wait", int32(int64, int64))
_wake_all = _c_function("pthread_cond_broadcast", int32(int64))
_yield = _c_function("sched_yield", int32())
_memcpy = _c_function("memcpy", int64(int64, int64, int64))
_tuple_item = _c_function("PyTuple_GetItem", int64(int64, int64))
_get_buffer = _c_function("PyObject_GetBuffer", int32(int64, int64, int32))
_release_buffer = _c_function("PyBuffer_Release", numba.void(int64))
_clear_error = _c_function("PyErr_Clear", numba.void())


@intrinsic  # type: ignore[untyped-decorator]
def _as_pointer(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return numba.types.CPointer(int64)(int64), generate


@native()
def _address(words: Words, index: int) -> int:
    return int64(words.ctypes.data) + 8 * index  # type: ignore[no-any-return]


@native()
def _copy_a_piece(board: Words, job_address: int) -> None:
    """Take a job's next piece and copy it. The mutex is held, except during the copy itself."""
    job = _as_pointer(job_address)
    part = job[_NEXT]
    target, source, size = job[_TARGET], job[part], min(job[part + 1], job[_PIECE])
    job[_TARGET] += size
    job[_LEFT] -= size
    job[part] += size
    job[part + 1] -= size
    if not job[part + 1]:
        job[_NEXT] += 2
    if not job[_LEFT] and board[_POSTED] == job_address:
        board[_POSTED] = 0
    job[_UNDER_WAY] += 1
    _unlock(_address(board, _MUTEX))
    _memcpy(target, source, size)
    _lock(_address(board, _MUTEX))
    job[_UNDER_WAY] -= 1


@native(array_of(np.int64), array_of(np.int64))
def _run(board: Words, job: Words) -> None:
    """Do a job, with the helpers whenever no other job has them. None uses it after this."""
    mutex = _address(board, _MUTEX)
    _lock(mutex)
    while job[_LEFT]:
        if not board[_POSTED] and job[_LEFT] >= _SHARED_PIECES * job[_PIECE]:
            board[_POSTED] = _address(job, 0)
            _unlock(mutex)  # or the helpers would wake only to wait for it
            _wake_all(_address(board, _CONDITION))
            _lock(mutex)
        else:
            _copy_a_piece(board, _address(job, 0))
    while job[_UNDER_WAY]:  # the last pieces take less time than sleeping and waking would
        _unlock(mutex)
        _yield()
        _lock(mutex)
    _unlock(mutex)


@native(array_of(np.int64))
def _help(board: Words) -> None:
    """Work on the posted jobs until the board is closed."""
    mutex = _address(board, _MUTEX)
    _lock(mutex)
    while not board[_IS_CLOSED]:
        if board[_POSTED]:
            _copy_a_piece(board, board[_POSTED])
        else:
            _sleep(_address(board, _CONDITION), mutex)
    _unlock(mutex)


@native(array_of(np.int64))
def _dismiss(board: Words) -> None:
    _lock(_address(board, _MUTEX))
    board[_IS_CLOSED] = 1
    _unlock(_address(board, _MUTEX))
    _wake_all(_address(board, _CONDITION))


@native(int64, array_of(np.int64), array_of(np.int64), keeps_gil=True)
def _describe(views: int, job: Words, buffer: Words) -> int:
    """Fill in a job from the tuple at address `views`, which has its parts and then its target.

    Returns the size of the target. NumPy would take a microsecond to give each part's address.
    """
    for index in range((len(job) - _PARTS) // 2 + 1):
        if _get_buffer(_tuple_item(views, index), _address(buffer, 0), _CONTIGUOUS):
            _clear_error()
            return -1
        address, size = buffer[_BUFFER_ADDRESS], buffer[_BUFFER_SIZE]
        _release_buffer(_address(buffer, 0))  # the memoryview goes on holding the memory
        part = _PARTS + 2 * index
        if part < len(job):
            job[part], job[part + 1] = address, size
            job[_LEFT] += size
    job[_TARGET], job[_NEXT] = address, _PARTS
    return int(size)


def _stop(board: Words, helpers: list[threading.Thread], pid: int) -> None:
    if os.getpid() == pid:  # a forked child has no helpers, and its mutex may be locked for ever
        _dismiss(board)
        for helper in helpers:
            helper.join()


class Copier:
    """Copies in the calling thread and `threads - 1` helpers. Safe to call from several threads."""

    def __init__(self, threads: int) -> None:
        self._board = np.zeros(_BOARD_WORDS, np.int64)
        helpers: list[threading.Thread] = []
        self._stop = weakref.finalize(self, _stop, self._board, helpers, os.getpid())
        for _ in range(threads - 1):
            helper = threading.Thread(None, _help, "letterbox-upload", (self._board,), daemon=True)
            try:
                helper.start()
            except RuntimeError:  # the system allows no more threads, and fewer will do
                break
            helpers.append(helper)

    def join_into(self, target: memoryview, parts: Sequence[memoryview]) -> None:
        """Copy `parts` end to end into `target`, which is as long as all of them together."""
        views, job = (*parts, target), np.zeros(_PARTS + 2 * len(parts), np.int64)
        size = _describe(id(views), job, np.empty(_BUFFER_WORDS, np.int64))
        if target.readonly or size != job[_LEFT]:
            raise ValueError("the target must be writable, and as long as the contiguous parts")
        job[_PIECE] = PIECE_BYTES
        _run(self._board, job)

    def close(self) -> None:
        """Stop the helpers. Any later copy is done by its caller alone."""
        self._stop()

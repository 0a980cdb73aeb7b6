"""The running part of a `Letterbox` or a `Detector`, of which each process needs its own."""

import ctypes
import logging
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Generic, Protocol, TypeVar

from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.settings import Settings
from triton_letterbox.pipeline.calls import OpenCalls

log = logging.getLogger(__name__)


class Running(Protocol):
    """The threads, workers and memory that were started for some settings."""

    @property
    def uses_gpu(self) -> bool: ...

    def after_fork(self) -> bool:
        """Adapt to being in a forked child, and return whether it can go on there."""

    def close(self) -> None: ...


R = TypeVar("R", bound=Running)


class PerProcess(Generic[R]):
    """Holds what `start(settings)` returns, and calls that again in any process that needs it.

    A pickle has only the arguments. The copy starts on first use and not while it is loaded, since
    an error in loading a task makes a `multiprocessing.Pool` wait for ever.

    Attributes:
        calls: those in progress. `get` is for use inside one.
    """

    def __init__(self, name: str, start: Callable[[Any], R], settings: Settings) -> None:
        self._name, self._start, self._settings = name, start, settings
        self.calls, self._starting = OpenCalls(name), threading.Lock()
        self._running: R | None = None
        self._has_left_gpu = False
        _ALL.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, (self._name, self._start, self._settings)

    def get(self) -> R:
        """Return this process's running part, which is started if need be. Raises SetupError."""
        with self._starting:
            if self._running is None:
                settings = self._without_gpu() if self._has_left_gpu else self._settings
                self._running = self._start(settings)
            return self._running

    def _without_gpu(self) -> Settings:
        why = (
            f"this {self._name} was started on a GPU, and CUDA cannot be used after a fork: start "
            'the workers by spawn, as with DataLoader(..., multiprocessing_context="spawn"), or '
            'give device="cpu"'
        )
        if self._settings.device != "auto":
            raise SetupError(why)
        log.warning("the CPU is used, since %s", why)
        return replace(self._settings, device="cpu")

    def _after_fork(self) -> None:
        self.calls.reset()
        self._starting = threading.Lock()
        if (running := self._running) and not running.after_fork():
            # It is never freed, since that would wait for threads that only the parent has.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(running))
            self._running = None
            self._has_left_gpu |= running.uses_gpu

    def close(self) -> None:
        """Refuse new calls, wait for those in progress, and close what this process started."""
        with self.calls.closing():
            if self._running:
                self._running.close()
        _ALL.discard(self)


_ALL: weakref.WeakSet[PerProcess[Any]] = weakref.WeakSet()  # those that are open


def _after_fork() -> None:
    for each in _ALL:
        each._after_fork()


os.register_at_fork(after_in_child=_after_fork)

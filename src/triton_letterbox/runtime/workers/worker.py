"""Calling a service in a process that is replaced when it fails."""

import logging
import math
import time
from collections.abc import Sequence
from typing import Any

from triton_letterbox.core.errors import Code, SetupError
from triton_letterbox.runtime.counters import Counters
from triton_letterbox.runtime.workers.process import Process

log = logging.getLogger(__name__)

_TICK_S = 0.02
_START_S = 120
_START_TRIES = 3
# For libraries that load on first use, and freed memory that the allocator keeps.
_SLACK_BYTES = 96 << 20


class WorkerFailure(Exception):
    """The process is gone, and the call has no answer."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code


class Worker:
    """A service in a process of its own. It is for one thread at a time, but any may end it."""

    def __init__(
        self,
        name: str,
        counters: Counters,
        service: str,
        arguments: tuple[Any, ...],
        descriptors: Sequence[int] = (),
    ) -> None:
        """`service` names a class as `module:Class`, which each process builds from `arguments`."""
        self._name, self._counters = name, counters
        self._start_message, self._descriptors = (service, arguments), descriptors
        self._process: Process | None = None
        self._idle_bytes, self._is_closed = 0, False

    @property
    def alive(self) -> bool:
        return self._process is not None and self._process.alive

    def start(self) -> None:
        """Start the process unless it is running. Raises SetupError if none will start."""
        if self.alive:
            return
        if self._process:
            self._process.stop()
            self._counters.add(("worker_restarts", self._name))
        for _ in range(_START_TRIES):
            try:
                self._process = process = Process(self._descriptors)
                process.channel.tick_every(_TICK_S)
                reason = self._exchange(self._start_message, _START_S, math.inf)
            except (WorkerFailure, OSError, RuntimeError) as failure:
                reason = str(failure)
                continue
            if reason is None:
                self._idle_bytes = process.own_bytes()
                log.info("started a worker for %s: process %d", self._name, process.pid)
                return
            break
        self.stop()
        raise SetupError(f"the {self._name} worker does not start: {reason}")

    def call(
        self,
        method: str,
        *arguments: object,
        seconds: float,
        most_bytes: float = math.inf,
        into: memoryview | None = None,
    ) -> Any:
        """Call a method of the service in the process that `start` left, and return its result.

        An array in the result uses the memory of `into`, if it fits there.

        Raises WorkerFailure if it dies, takes over `seconds`, or grows by over `most_bytes`.
        """
        limit = self._idle_bytes + most_bytes + _SLACK_BYTES
        try:
            return self._exchange((method, arguments), seconds, limit, into)
        except WorkerFailure as failure:
            if not self._is_closed:
                log.warning("%s, and will be replaced", failure)
            raise

    def _exchange(
        self, message: object, seconds: float, most_bytes: float, into: memoryview | None = None
    ) -> Any:
        process, deadline = self._process, time.monotonic() + seconds
        assert process is not None
        who = f"the {self._name} worker"

        def tick() -> None:
            if time.monotonic() > deadline:
                raise WorkerFailure("timeout", f"{who} took over {seconds:g} s")
            if most_bytes < math.inf and process.own_bytes() > most_bytes:
                raise WorkerFailure("out_of_memory", f"{who} outgrew its share of host_memory_mb")

        try:
            process.channel.send(message, tick)
            return process.channel.receive(tick, into)
        except (EOFError, OSError):
            raise WorkerFailure("decoder_crashed", f"{who} ended with {process.stop()}") from None
        except BaseException:  # Ctrl-C too: its answer would be taken for that of the next call
            process.stop()
            raise

    def kill(self) -> None:
        """End the process. A call that is waiting for it raises WorkerFailure."""
        if process := self._process:
            process.stop()

    def close(self) -> None:
        """`kill` the process when its work is no longer wanted, so that no warning is logged."""
        self._is_closed = True
        self.kill()

    def stop(self) -> None:
        """End the process, so that starting another does not count as a restart."""
        self.kill()
        self._process = None

"""Checking that the letterbox and detect models work, which Triton's health endpoints do not."""

import time
from collections.abc import Iterable
from contextlib import closing, suppress

import numpy as np
import simplejpeg

from letterbox_client import ServerError
from letterbox_client.connection import Connection
from letterbox_client.errors import Overloaded, QueueFull, TimedOut
from letterbox_client.options import Options
from triton_letterbox.deploy import instances, processes
from triton_letterbox.deploy.address import Address
from triton_letterbox.deploy.instances import Instance
from triton_letterbox.modelspec.config import PICTURES

_POLL_S = 0.1
_HAND_OVER_S = 0.2  # from the end of a batch until its tensors are queued for the next model


def _send_an_image(address: Address, name: str, timeout_s: float) -> None:
    options = Options(timeout_s=max(timeout_s, 0.01), retries=0)
    file = simplejpeg.encode_jpeg((np.arange(768) // 3).astype(np.uint8).reshape(16, 16, 3))
    with closing(Connection(address.url("http"), options)) as connection:
        model = connection.model(name)
        connection.call(model, file, (output for output in model.outputs if output not in PICTURES))


def _send_until_there_is_room(address: Address, name: str, timeout_s: float) -> None:
    """Send an image again while /dev/shm is full, which may pass with the load or may not."""
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            return _send_an_image(address, name, timeout_s)
        except Overloaded as error:
            if isinstance(error, QueueFull) or time.monotonic() > deadline:
                raise
        time.sleep(_POLL_S)


def _without_a_batch(
    address: Address, among: Iterable[Instance], since: dict[Instance, float]
) -> list[Instance]:
    """Return the instances that have finished no batch since their time in stages was `since`."""
    now = instances.series(address, "stage_seconds_total")
    return [each for each in among if now.get(each) == since.get(each)]


def _try_model(address: Address, name: str, its_own: list[Instance], timeout_s: float) -> None:
    """Raise ServerError unless a model answers, or is too busy to and goes on finishing batches."""
    start = instances.series(address, "stage_seconds_total")
    try:
        for _ in its_own:  # idle instances take turns
            deadline = time.monotonic() + timeout_s
            _send_until_there_is_room(address, name, timeout_s)
    except TimedOut:
        if _without_a_batch(address, its_own, start):  # the image may be in one that hangs
            raise
    except QueueFull:
        while _without_a_batch(address, its_own, start) == its_own:
            if time.monotonic() > deadline:
                raise ServerError(
                    f"the model {name!r} is full, and has finished nothing in {timeout_s:g} s"
                ) from None
            time.sleep(_POLL_S)


def check(address: Address, timeout_s: float) -> list[str]:
    """Check every letterbox and detect model of a server, and return their names.

    Raises ServerError, with the reason, unless all are healthy.
    """
    if instances.call(address.url("http"), "/v2/health/ready").status != 200:
        raise ServerError("the server is not ready")
    if not (current := instances.current(address)):
        raise ServerError("the server's metrics show no letterbox or detect model")
    degraded = instances.series(address, "degraded")
    if lost := next(filter(degraded.get, current), None):
        raise ServerError(f"an instance of {lost.model!r} has lost its GPU, and runs on the CPU")
    server = processes.listening_on(address.http_port)
    if server and (pid := instances.dead(address, server, current)):
        raise ServerError(f"the process {pid} of a Python model has died")
    names = sorted({each.model for each in current})
    for name in names:
        _try_model(address, name, [each for each in current if each.model == name], timeout_s)
    return names


def flush(address: Address, most_s: float) -> None:
    """Wait up to `most_s` seconds for the requests now in our models to leave them.

    Triton 2.51 stops all models at once, so a gRPC request that has yet to reach its detector
    fails. The queue is first in, first out: once an image of ours is answered, older requests are
    at least running, and an instance that then ends a batch is done with them.
    """
    deadline = time.monotonic() + most_s

    def send_to(waiting: Iterable[Instance]) -> None:
        names = {each.model for each in waiting}
        while names and time.monotonic() < deadline:
            try:
                _send_an_image(address, name := min(names), deadline - time.monotonic())
                names.remove(name)
            except Overloaded:
                time.sleep(_POLL_S)

    with suppress(ServerError):
        waiting = instances.current(address)
        send_to(waiting)
        start = instances.series(address, "stage_seconds_total")
        while waiting and time.monotonic() < deadline:
            send_to(waiting)
            waiting = _without_a_batch(address, waiting, start)
        time.sleep(_HAND_OVER_S)

"""Checking that the letterbox and detect models work, which Triton's health endpoints do not."""

import time
from collections import Counter
from collections.abc import Iterable
from contextlib import closing, suppress
from urllib.parse import quote

import numpy as np
import simplejpeg
import urllib3
from prometheus_client.parser import text_string_to_metric_families

from letterbox_client import ServerError
from letterbox_client.connection import Connection
from letterbox_client.options import Options
from letterbox_client.transport import describe_http_error
from triton_letterbox.deploy import processes
from triton_letterbox.deploy.address import Address
from triton_letterbox.modelspec.config import PICTURES

Series = dict[tuple[str, str], float]  # a metric's value for each instance, by model and pid

_GET_S = 5
_HAND_OVER_S = 0.2  # from the end of a batch until its tensors are queued for the next model


def _get(url: str, path: str) -> urllib3.BaseHTTPResponse:
    try:
        with urllib3.connection_from_url(url, retries=False, timeout=_GET_S) as http:
            return http.request("GET", path)
    except urllib3.exceptions.HTTPError as error:
        reason = describe_http_error(error)
        raise ServerError(f"{url}: cannot reach the server: {reason}") from None


def _series(address: Address, name: str) -> Series:
    """Return the metric `letterbox_<name>` for each instance, summed over its other labels."""
    text = _get(address.url("metrics"), "/metrics").data.decode(errors="replace")
    ours = "\n".join(line for line in text.split("\n") if line.startswith(f"letterbox_{name}{{"))
    sums: Series = {}
    for family in text_string_to_metric_families(ours):
        for sample in family.samples:
            instance = sample.labels["model"], sample.labels["pid"]
            sums[instance] = sums.get(instance, 0) + sample.value
    return sums


def _send_an_image(connection: Connection, name: str) -> None:
    model = connection.model(name)
    file = simplejpeg.encode_jpeg((np.arange(768) // 3).astype(np.uint8).reshape(16, 16, 3))
    connection.call(model, file, (output for output in model.outputs if output not in PICTURES))


def check(address: Address, timeout_s: float) -> list[str]:
    """Check every letterbox and detect model of a server, and return their names.

    Raises ServerError, with the reason, unless all are healthy.
    """
    url = address.url("http")
    if _get(url, "/v2/health/ready").status != 200:
        raise ServerError("the server is not ready")
    degraded = _series(address, "degraded")
    if not degraded:
        raise ServerError("the server's metrics show no letterbox or detect model")
    for (name, _), is_degraded in degraded.items():
        if is_degraded:
            raise ServerError(f"an instance of {name!r} has lost its GPU, and runs on the CPU")
    server = processes.listening_on(address.http_port)
    if server and (dead := processes.dead_instances(server)):
        raise ServerError(f"the process {dead[0]} of a Python model has died")
    instances = Counter(name for name, _ in degraded)
    with closing(Connection(url, Options(timeout_s=timeout_s, retries=0))) as connection:
        for name, count in instances.items():
            if _get(url, f"/v2/models/{quote(name, safe='')}/ready").status != 200:
                raise ServerError(f"the model {name!r} is not ready")
            for _ in range(count):  # idle instances take turns
                _send_an_image(connection, name)
    return sorted(instances)


def flush(address: Address, most_s: float) -> None:
    """Wait up to `most_s` seconds for the requests now in our models to leave them.

    Triton 2.51 stops all models at once, so a gRPC request that has yet to reach its detector
    fails. The queue is first in, first out: once an image of ours is answered, older requests are
    at least running, and an instance that then ends a batch is done with them.
    """
    deadline = time.monotonic() + most_s

    def send_to(instances: Iterable[tuple[str, str]]) -> None:
        for name in {name for name, _ in instances}:
            options = Options(timeout_s=max(deadline - time.monotonic(), 0.01), retries=0)
            with closing(Connection(address.url("http"), options)) as connection:
                _send_an_image(connection, name)

    with suppress(ServerError):
        waiting = set(_series(address, "degraded"))
        send_to(waiting)
        start = _series(address, "stage_seconds_total")
        while waiting and time.monotonic() < deadline:
            send_to(waiting)
            now = _series(address, "stage_seconds_total")
            waiting = {each for each in waiting if now.get(each) == start.get(each)}
        time.sleep(_HAND_OVER_S)

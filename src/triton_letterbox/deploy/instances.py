"""The model instances that a running server uses now, from its metrics and its HTTP API.

Triton cannot finish unloading a model after one of its instances has died. So the dead process,
its siblings and their metrics stay beside the instances of a later load.
"""

import json
from collections import Counter
from typing import Any, NamedTuple
from urllib.parse import quote

import psutil
import urllib3
from prometheus_client.parser import text_string_to_metric_families

from letterbox_client import ServerError
from letterbox_client.transport import describe_http_error
from triton_letterbox.deploy import processes
from triton_letterbox.deploy.address import Address

_CALL_S = 5


class Instance(NamedTuple):
    """An instance of a letterbox or detect model, as its metrics name it."""

    model: str
    version: str
    pid: int


def call(url: str, path: str, method: str = "GET") -> urllib3.BaseHTTPResponse:
    """Make one quick HTTP call. Raises ServerError if there is no answer."""
    try:
        with urllib3.connection_from_url(url, retries=False, timeout=_CALL_S) as http:
            return http.request(method, path)
    except urllib3.exceptions.HTTPError as error:
        reason = describe_http_error(error)
        raise ServerError(f"{url}: cannot reach the server: {reason}") from None


def series(address: Address, name: str) -> dict[Instance, float]:
    """Return the metric `letterbox_<name>` for each instance, summed over its other labels."""
    text = call(address.url("metrics"), "/metrics").data.decode(errors="replace")
    ours = "\n".join(line for line in text.split("\n") if line.startswith(f"letterbox_{name}{{"))
    sums: dict[Instance, float] = {}
    for family in text_string_to_metric_families(ours):
        for sample in family.samples:
            labels = sample.labels
            instance = Instance(labels["model"], labels["version"], int(labels["pid"]))
            sums[instance] = sums.get(instance, 0) + sample.value
    return sums


def _config(address: Address, model: str, version: str) -> Any:
    """Return the configuration of a model's version, or None if that is not ready."""
    path = f"/v2/models/{quote(model, safe='')}/versions/{version}/config"
    answer = call(address.url("http"), path)
    return answer.json() if answer.status == 200 else None


def _index(address: Address) -> list[dict[str, str]] | None:
    """Return the state of each model's versions, or None if the server does not tell."""
    answer = call(address.url("http"), "/v2/repository/index", "POST")
    return json.loads(answer.data) if answer.status == 200 else None


def _names(config: Any) -> list[str]:
    """Return the name of each instance that a configuration asks for. GPUs repeat the names."""
    return [
        f"{group['name']}_{number}"
        for group in config["instance_group"]
        for number in range(group["count"])
        for _ in group["gpus"] or [None]
    ]


def current(address: Address) -> list[Instance]:
    """Return the instances of the latest load of each letterbox and detect model.

    Raises ServerError if such a model is not ready, unless it was unloaded on purpose.
    """
    started = series(address, "start_time_seconds")
    newest_first = sorted(series(address, "degraded"), key=lambda each: -started.get(each, 0))
    instances = []
    for model, version in dict.fromkeys(each[:2] for each in newest_first):
        if config := _config(address, model, version):
            its_own = [each for each in newest_first if each[:2] == (model, version)]
            instances += its_own[: len(_names(config))]
            continue
        unloaded = {"name": model, "version": version, "reason": "unloaded"}
        if not any(unloaded.items() <= state.items() for state in _index(address) or ()):
            raise ServerError(f"the model {model!r} is not ready")
    return instances


def dead(address: Address, server: psutil.Process, ours: list[Instance]) -> int | None:
    """Return the pid of a dead instance that a loaded Python model still counts on, or None."""
    if not (zombies := processes.dead_instances(server)):
        return None
    if pids := {each.pid for each in ours}.intersection(zombies):
        return min(pids)
    if (index := _index(address)) is None:
        return zombies[-1]
    # Nothing tells whose a dead process was, so look for a model that lacks a live one.
    wanted = Counter[str]()
    for state in index:
        config = state.get("state") == "READY" and _config(address, state["name"], state["version"])
        if config and (config["backend"] == "python" or config.get("runtime", "").endswith(".py")):
            wanted.update(_names(config))
    return zombies[-1] if wanted - Counter(processes.arguments_of_instances(server)) else None

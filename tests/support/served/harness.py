"""A real Triton for the tests, and tritonclient's own calls to it."""

import json
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
import urllib3

from triton_letterbox import ImageError
from triton_letterbox.deploy import perf_analyzer
from triton_letterbox.deploy.address import Address
from triton_letterbox.deploy.server import Server, safe_flags
from triton_letterbox.modelspec import repository, templates
from triton_letterbox.modelspec.flags import values_of

APIS = {"grpc": tritonclient.grpc, "http": tritonclient.http}
COMMAND = [sys.executable, "-m", "triton_letterbox"]
EXPLICIT_LOADING = "--model-control-mode=explicit"
needs_perf_analyzer = pytest.mark.skipif(
    not (perf_analyzer.FOLDER.exists() or shutil.which("perf_analyzer")),
    reason="needs the perf_analyzer that `make test` installs",
)


def command(*arguments, **options):
    """Run `triton-letterbox` to its end."""
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options
    )


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "waited for a minute"
        time.sleep(0.05)


def wait_for_metrics(address):
    """Triton opens its metrics port a moment after it has begun to say that it is ready."""

    def is_open():
        with socket.socket() as probe:
            return probe.connect_ex((address.host, address.metrics_port)) == 0

    wait_for(is_open)


@contextmanager
def paused(*processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


def add_model(models, name="letterbox", edits=(), instances=1, **settings):
    """The model that `init` writes, under any name, with (old, new) edits to its config.pbtxt."""
    written = repository.write(models / ".new", settings)
    config = written / "config.pbtxt"
    config.write_text(templates.config_text(settings, instances))
    for old, new in edits:
        assert old in config.read_text()
        config.write_text(config.read_text().replace(old, new))
    written.rename(models / name)
    shutil.rmtree(written.parent)


def rows(files):
    """Files as one UINT8 tensor, padded with zeros to the longest."""
    length = max(map(len, files))
    return np.stack([np.frombuffer(file.ljust(length, b"\0"), np.uint8) for file in files])


def as_batch(result):
    """A response with the fields of a Batch."""
    names = ("images", "shift", "scale", "source_size", "status", "preview", "info")
    batch = SimpleNamespace(**{name: result.as_numpy(name) for name in names})
    if batch.info is None:
        batch.errors = [None] * len(batch.status if batch.images is None else batch.images)
    else:
        batch.info = [json.loads(row[0]) for row in batch.info]
        batch.errors = [i["code"] and ImageError(i["code"], i["message"]) for i in batch.info]
    return batch


class Triton:
    def __init__(self, server, log_path):
        self.address, self.pid, self._log_path = server.address, server.process.pid, log_path
        self.reap = server.process.wait
        self._grpc = self._connect("grpc")

    @classmethod
    def of(cls, process):
        """One that somebody else has started."""
        flags = (f"--{service}-port" for service in ("http", "grpc", "metrics"))
        ports = (int(values_of(flag, process.cmdline())[0]) for flag in flags)
        address = Address("127.0.0.1", *ports)
        wait_for_metrics(address)
        return cls(SimpleNamespace(address=address, process=process), None)

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    def instances(self):
        return psutil.Process(self.pid).children()

    def metric(self, name, **labels):
        """The sum of the model's series that have this name and these labels."""
        with urllib3.HTTPConnectionPool(self.address.host, self.address.metrics_port) as http:
            text = http.request("GET", "/metrics").data.decode()
        wanted = [f'{label}="{value}"' for label, value in labels.items()]
        series = re.findall(rf"^(?:letterbox_)?{name}{{(.*)}} (\S+)$", text, re.M)
        return sum(float(value) for has, value in series if set(wanted) <= set(has.split(",")))

    def _connect(self, scheme):
        url = self.address.url(scheme).removeprefix(f"{scheme}://")
        return APIS[scheme].InferenceServerClient(url)

    def client(self, scheme="grpc"):
        # One gRPC connection for all calls, so that no hang-up can count as a cancellation: a
        # cancelled call can keep Triton from unloading its model.
        return nullcontext(self._grpc) if scheme == "grpc" else closing(self._connect(scheme))

    def close(self):
        self._grpc.close()

    def load(self, model):
        with self.client() as client:
            client.load_model(model)

    def unload(self, model):
        with self.client() as client:
            client.unload_model(model)

    def infer(self, *arguments, **named):
        return as_batch(self.call(*arguments, **named))

    def call(
        self, files, scheme="grpc", model="letterbox", name="image_bytes", outputs=(), **parameters
    ):
        """One request. `files` is a list, or the input tensor itself."""
        api = APIS[scheme]
        array = rows(files) if isinstance(files, list) else files
        tensor = api.InferInput(name, array.shape, "BYTES" if array.dtype == object else "UINT8")
        tensor.set_data_from_numpy(array)
        requested = [api.InferRequestedOutput(output) for output in outputs] or None
        with self.client(scheme) as client:
            return client.infer(model, [tensor], outputs=requested, parameters=parameters or None)


@contextmanager
def serving(models, *flags, safe=True, address=None, shares_memory=False):
    """Triton under the flags of `serve`, or else under its own defaults."""
    log_path = models.with_suffix(".log")
    flags = [*(safe_flags(models, flags) if safe else []), *flags]
    with (
        log_path.open("wb") as log,
        Server(models, address or Address(), flags, log, shares_memory) as server,
    ):
        triton = Triton(server, log_path)
        try:
            assert server.wait_until_ready()
            yield triton
        except BaseException:
            print(triton.log[-6000:])
            raise
        finally:
            triton.close()

"""The commands `init` and `serve`."""

import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from letterbox_client import Client
from tests.support import HAS_GPU, ROOT, assert_row, jpeg
from tests.support.served.harness import COMMAND, command, wait_for
from triton_letterbox.deploy import install
from triton_letterbox.deploy.address import Address
from triton_letterbox.deploy.server import Server, safe_flags
from triton_letterbox.gpu import cuda
from triton_letterbox.modelspec import repository, stored

ANY_PORTS = ["--http-port=0", "--grpc-port=0", "--metrics-port=0"]


def content(folder):
    files = (path for path in folder.rglob("*.*") if path.suffix != ".pyc")
    return {path.relative_to(folder): path.read_text() for path in files}


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def serve(*arguments):
    """The command's process, Triton's, and the gRPC URL."""
    arguments = [*COMMAND, "serve", *ANY_PORTS, *map(str, arguments)]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        try:
            ready = next(line for line in process.stdout if line.startswith("Ready at"))
            (server,) = psutil.Process(process.pid).children()
            yield process, server, ready.split()[-1]
        finally:
            process.terminate()
            process.communicate()


def test_the_shipped_repository_is_what_init_writes(tmp_path):
    assert command("init", tmp_path).returncode == 0
    assert content(tmp_path) == content(ROOT / "model_repository")


def test_init_keeps_an_edited_model(tmp_path):
    assert command("init", tmp_path, "--width=320").returncode == 0
    before = content(tmp_path)
    done = command("init", tmp_path)
    assert (done.returncode, content(tmp_path)) == (2, before)
    assert "exists with other content" in done.stderr


def test_safe_flags_on_loopback_only():
    with serve("--model-repository", ROOT / "model_repository") as (_, server, url):
        with Client(url) as client:
            assert_row(client([jpeg()]), 0, jpeg())
        assert "--pinned-memory-pool-byte-size=0" in server.cmdline()
        # From 25.07, Triton keeps clients from registering a region whose name starts so.
        regions = [instance.cmdline()[2] for instance in server.children()]
        assert {name[:33] for name in regions} == {"triton_python_backend_shm_region_"}
        assert ("--cuda-memory-pool-byte-size=0:629145600" in server.cmdline()) == HAS_GPU
        listening = [c.laddr.ip for c in server.net_connections() if c.status == "LISTEN"]
        assert {ip.removeprefix("::ffff:") for ip in listening} == {"127.0.0.1"}


@pytest.mark.parametrize(("device", "gpus"), [("auto", [0, 1]), ("cuda:1", [1]), ("cpu", [])])
def test_pools_grow_only_on_the_models_gpus(tmp_path, device, gpus):
    repository.write(tmp_path, {"device": device})
    models = stored.models([tmp_path])
    assert [gpu for gpu in (0, 1) if stored.largest_batch_bytes(models, gpu)] == gpus


def test_settings_apply_to_a_stored_repository_without_changing_it(tmp_path):
    command("init", tmp_path, "--width=320", "--height=200")
    before = content(tmp_path)
    settings = ["--height=100", "--dtype=uint8", "--device=cpu"]
    with serve("--model-repository", tmp_path, *settings) as (_, _, url), Client(url) as client:
        batch = client([jpeg()])
    assert (batch.images.shape, batch.images.dtype) == ((1, 3, 100, 320), "uint8")
    assert_row(batch, 0, jpeg())
    assert content(tmp_path) == before


def test_settings_apply_to_the_configuration_that_the_server_chooses(tmp_path):
    config = repository.write(tmp_path, {"width": 320}) / "config.pbtxt"
    (config.parent / "configs").mkdir()
    (config.parent / "configs" / "small.pbtxt").write_bytes(b"# caf\xe9\n" + config.read_bytes())
    config.write_text("not read")
    arguments = "--model-repository", tmp_path, "--height=100", "--", "--model-config-name=small"
    with serve(*arguments) as (_, _, url), Client(url) as client:
        assert client([jpeg()]).images.shape == (1, 3, 100, 320)


def test_the_pool_is_for_the_configuration_that_the_server_chooses(tmp_path, monkeypatch):
    monkeypatch.setattr(cuda, "gpu_count", lambda: 1)
    config = repository.write(tmp_path / "a", {}) / "config.pbtxt"
    repository.write(tmp_path / "b", {"width": 1280})
    (config.parent / "configs").mkdir()
    shutil.copy(tmp_path / "b/letterbox/config.pbtxt", config.parent / "configs" / "wide.pbtxt")
    usual, wide = safe_flags(tmp_path / "a"), safe_flags(tmp_path / "b")
    assert usual != wide
    assert safe_flags(tmp_path / "a", ["--model-config-name=wide"]) == wide
    assert safe_flags(tmp_path / "a", ["--model-config-name=absent"]) == usual
    assert safe_flags(tmp_path / "a", ["--model-store", str(tmp_path / "b")]) == wide


def test_a_misspelt_field_is_refused_with_settings_too(tmp_path):
    config = repository.write(tmp_path, {}) / "config.pbtxt"
    config.write_text(config.read_text().replace("count: 2", "cuont: 4"))
    arguments = "--model-repository", tmp_path, "--max-pixels=1000000", "--device=cpu"
    done = command("serve", *ANY_PORTS, *arguments, timeout=120)
    assert (done.returncode, 'no field named "cuont"' in done.stderr) == (2, True)


LATE_METRICS = """
import http.server, socket, sys
flags = dict(argument.partition("=")[::2] for argument in sys.argv)
class Ready(http.server.BaseHTTPRequestHandler):
    asked = 0
    def do_GET(self):
        Ready.asked += 1
        if Ready.asked == 3 and flags.get("--allow-metrics") != "false":
            Ready.metrics = socket.create_server(("127.0.0.1", int(flags["--metrics-port"])))
        self.send_response(200)
        self.end_headers()
if "--help" not in flags:
    http.server.HTTPServer(("127.0.0.1", int(flags["--http-port"])), Ready).serve_forever()
"""


@pytest.mark.parametrize("flags", [[], ["--metrics-port={}"], ["--allow-metrics=false"]], ids=str)
def test_ready_waits_for_the_metrics_port(tmp_path, monkeypatch, flags):
    """The stand-in for Triton opens that port only after its third answer that it is ready."""
    monkeypatch.setattr(
        install, "server_command", lambda _: ([sys.executable, "-c", LATE_METRICS], {})
    )
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        flags = [flag.format(reserved.getsockname()[1]) for flag in flags]
        with Server(tmp_path, Address(), flags) as server, socket.socket() as probe:
            assert server.wait_until_ready()
            is_open = probe.connect_ex(("127.0.0.1", server.address.metrics_port)) == 0
    assert is_open == ("--allow-metrics=false" not in flags)


def test_a_repositorys_path_stays_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models = tmp_path / "my models $(touch made) é"
    model = repository.write(models, {})
    with serve("--model-repository", models) as (_, _, url), Client(url) as client:
        assert_row(client([jpeg()]), 0, jpeg())
    model.rename(models / "my model")
    done = command("serve", *ANY_PORTS, "--model-repository", models)
    assert (done.returncode, "under 'my model'" in done.stderr) == (2, True)
    assert not (tmp_path / "made").exists()


def test_the_server_keeps_freed_memory_unless_the_user_says_otherwise(monkeypatch):
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "1000000")
    with serve("--device=cpu") as (_, server, _):
        assert server.environ()["MALLOC_MMAP_THRESHOLD_"] == "33554432"
        assert server.environ()["MALLOC_TRIM_THRESHOLD_"] == "1000000"


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_triton_ends_with_the_command(stop):
    with serve() as (process, server, _):
        family = [server, *server.children()]
        process.send_signal(stop)
        wait_for(lambda: not any(map(is_alive, family)))
        assert process.wait() == (0 if stop == signal.SIGTERM else -stop)


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = command("serve", *ANY_PORTS, f"--grpc-port={port}")
    assert done.returncode == 2
    assert f"cannot listen on 127.0.0.1 port {port}" in done.stderr

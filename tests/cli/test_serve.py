"""The commands `init` and `serve`."""

import signal
import socket
import subprocess
from contextlib import contextmanager

import psutil
import pytest

from letterbox_client import Client
from tests.support import HAS_GPU, ROOT, assert_row, jpeg
from tests.support.served.harness import COMMAND, command, wait_for
from triton_letterbox.modelspec import repository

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
        assert ("--cuda-memory-pool-byte-size=0:629145600" in server.cmdline()) == HAS_GPU
        listening = [c.laddr.ip for c in server.net_connections() if c.status == "LISTEN"]
        assert {ip.removeprefix("::ffff:") for ip in listening} == {"127.0.0.1"}


@pytest.mark.parametrize(("device", "gpus"), [("auto", [0, 1]), ("cuda:1", [1]), ("cpu", [])])
def test_pools_grow_only_on_the_models_gpus(tmp_path, device, gpus):
    repository.write(tmp_path, {"device": device})
    assert [gpu for gpu in (0, 1) if repository.largest_batch_bytes(tmp_path, gpu)] == gpus


def test_settings_apply_to_a_stored_repository_without_changing_it(tmp_path):
    command("init", tmp_path, "--width=320", "--height=200")
    before = content(tmp_path)
    settings = ["--height=100", "--dtype=uint8", "--device=cpu"]
    with serve("--model-repository", tmp_path, *settings) as (_, _, url), Client(url) as client:
        batch = client([jpeg()])
    assert (batch.images.shape, batch.images.dtype) == ((1, 3, 100, 320), "uint8")
    assert_row(batch, 0, jpeg())
    assert content(tmp_path) == before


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

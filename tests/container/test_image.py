"""The real Dockerfile, built on a stand-in for NVIDIA's image, and containers of the result."""

import json
import re
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

from tests.container import stand_in
from tests.container.buildah import Buildah, Container, folder_in_memory
from tests.container.test_files import COMPOSE, CONTAINER, KUBERNETES
from tests.support import ROOT, onnx_models

pytestmark = pytest.mark.timeout(1800)

OUR_FOLDER = "/opt/triton-letterbox/"
STARTUP_PROBE = CONTAINER["startupProbe"]["httpGet"]["path"]

LOADED_LIBRARIES = """
import json, psutil
from triton_letterbox.deploy.doctor import gpu
from triton_letterbox.gpu.cuda import load_cupy
from triton_letterbox.runtime.counters import Counters
from triton_letterbox.runtime.workers.worker import Worker

load_cupy().cuda.nvrtc.getVersion()
worker = Worker("nvimgcodec", Counters(), "triton_letterbox.decode.nvimgcodec.abi:load", ())
worker.start()
processes = psutil.Process(), *psutil.Process().children()
paths = [region.path for process in processes for region in process.memory_maps()]
print(json.dumps([paths, list(gpu._packages(13))]))
"""

A_CLIENT = f"""
import urllib.request
from letterbox_client import Client
from tests.support import assert_row, jpeg
from tests.support.served.harness import Address, wait_for_metrics

for url in "grpc://127.0.0.1:8001", "http://127.0.0.1:8000":
    with Client(url) as client:
        assert_row(client([jpeg()]), 0, jpeg())
wait_for_metrics(Address("127.0.0.1", 8000, 8001, 8002))
local = urllib.request.build_opener(urllib.request.ProxyHandler({{}}))
local.open("http://127.0.0.1:8000{STARTUP_PROBE}").close()
print(local.open("http://127.0.0.1:8002/metrics").read().decode())
"""


@pytest.fixture(scope="module", params=["12", "13"], ids="cuda{}".format)
def built(request):
    """A container of the stand-in as `base`, and one of our image on top of it as `ours`."""
    cuda = request.param
    with folder_in_memory() as folder:
        buildah = Buildah(folder)
        base = stand_in.create(buildah, cuda, folder)
        buildah("commit", "--quiet", "--format=docker", base.name, "stand-in")
        arguments = {"BASE_IMAGE": "localhost/stand-in"} | ({} if cuda == "12" else {"CUDA": cuda})
        buildah.build(ROOT / "docker/Dockerfile", ROOT, "ours", **arguments)
        yield SimpleNamespace(cuda=cuda, base=base, ours=Container(buildah, "localhost/ours"))


def test_no_file_of_the_base_image_changes(built):
    diff = ["diff", "--recursive", "--brief", "--no-dereference", "--exclude=__pycache__"]
    for folder in "usr", "opt/tritonserver":
        before, after = built.base.root / folder, built.ours.root / folder
        changes = subprocess.run([*diff, before, after], capture_output=True, text=True)
        assert (changes.returncode, changes.stdout) == (0, "")


def test_the_packages_fit_together_and_numpy_is_the_images(built):
    built.ours.run("env", "--unset=PYTHONPATH", "python3", "-m", "pip", "check")
    script = "import numpy; print(numpy.__file__)"
    assert built.ours.run("python3", "-c", script) == built.base.run("python3", "-c", script)


def test_our_cuda_libraries_are_loaded_and_not_dalis(built):
    paths, findings = json.loads(built.ours.run("python3", "-c", LOADED_LIBRARIES))
    libraries = [path for path in paths if "/nvidia/" in path]
    assert all(path.startswith(OUR_FOLDER) for path in libraries), libraries
    names = {Path(path).name.partition(".")[0] for path in libraries}
    codecs = {
        f"lib{name}{end}" for name in ("nvjpeg", "nvjpeg2k", "nvtiff") for end in ("", "_ext")
    }
    assert names >= {"libnvrtc", "libnvimgcodec", *codecs}
    assert any(path.endswith(f"libnvrtc.so.{built.cuda}") for path in libraries)
    assert [level for level, *_ in findings] == ["ok", "ok"], findings


def test_the_kernels_compile(built):
    # These are the oldest and the newest. `make kernels` compiles for more, with CUDA 13.
    architectures = ["sm_75", "sm_120"] if built.cuda == "12" else ["sm_75"]
    script = (ROOT / "tools/compile_kernels.py").read_text()
    built.ours.run("python3", "-c", script, *architectures)


def test_start_answer_health_check_and_stop(built):
    """One image is started as Docker and Compose do it, and the other as the pod does."""
    config = built.ours.config
    assert COMPOSE["command"] == config["Cmd"]
    words = config["Cmd"] if built.cuda == "12" else CONTAINER["args"]
    probes = (CONTAINER[name]["exec"]["command"] for name in ("readinessProbe", "livenessProbe"))
    checks = {tuple(check) for check in (config["Healthcheck"]["Test"][1:], *probes)}
    with built.ours.started(words) as running:
        assert any(line.startswith("Ready at") for line in running.process.stdout)
        server = running.find("tritonserver")
        assert (server.uids().real, server.gids().real) == (1000, 1000)
        assert server.cmdline()[0] == "/opt/tritonserver/bin/tritonserver"
        assert "--pinned-memory-pool-byte-size=0" in server.cmdline()
        metrics = running.from_outside(A_CLIENT, ROOT)
        # A worker's arguments end in the sys.path of the instance that started it.
        path = running.find("python3").cmdline()
        assert path.index(stand_in.DALI) < path.index(f"{OUR_FOLDER}lib/python3.12/site-packages")
        for check in checks:
            done = running.execute(check)
            assert (done.returncode, done.stdout) == (0, "healthy: letterbox\n")
        server.parent().send_signal(signal.SIGTERM)
        running.process.communicate()
    assert running.process.returncode == 0
    needed = set(re.findall(r"nv_\w+", (KUBERNETES / "prometheus-adapter.yaml").read_text()))
    assert needed and needed <= set(re.findall(r"^nv_\w+", metrics, re.M))


def test_an_onnx_file_is_served(built):
    onnx_models.yolo(built.ours.root / "tmp/tiny.onnx")
    Image.new("RGB", (64, 64), "red").save(built.ours.root / "tmp/red.png")
    built.ours.run("triton-letterbox", "init", "/tmp/models", "--detector=/tmp/tiny.onnx")
    words = "run", "/tmp/red.png", "--model=detect", "--model-repository=/tmp/models"
    built.ours.run("triton-letterbox", *words, "--out=/tmp/found")
    line = json.loads((built.ours.root / "tmp/found/results.jsonl").read_text())
    assert (line["labels"], line["boxes"]) == (["red"], onnx_models.boxes()[:1].tolist())


def test_the_health_check_fails_without_a_server(built):
    with built.ours.started(built.ours.config["Healthcheck"]["Test"][1:]) as running:
        running.process.communicate()
    assert running.process.returncode == 1

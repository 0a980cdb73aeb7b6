"""The Dockerfile's own commands, run in a clean Python 3.12 in place of a container.

The Triton of the `server` extra stands in for the image's, and a folder for its root.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from dockerfile_parse import DockerfileParser

from letterbox_client import Client
from tests.cli.test_serve import ANY_PORTS
from tests.support import ROOT, assert_row, jpeg
from tests.support.served.harness import Triton

with (ROOT / "docker/Dockerfile").open("rb") as _file:
    _STEPS = DockerfileParser(fileobj=_file).structure


def steps(instruction):
    return [step["value"] for step in _STEPS if step["instruction"] == instruction]


USER, GROUP = map(int, steps("USER")[-1].split(":"))
AS_THE_USER = {"user": USER, "group": GROUP, "extra_groups": []} if os.geteuid() == 0 else {}


@pytest.fixture(scope="module")
def scratch():
    """Unlike pytest's folders, it is open to the image's user."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


@pytest.fixture(scope="module")
def python(scratch):
    with suppress(OSError, subprocess.CalledProcessError):
        subprocess.run(
            ["python3.12", "-m", "venv", "-h"],
            check=True,
            capture_output=True,
            cwd="/",
            **AS_THE_USER,
        )
        return "python3.12"
    assert shutil.which("micromamba"), "this needs python3.12, or micromamba to fetch it"
    create = ["micromamba", "create", "-qy", "-p", scratch / "python", "-c", "conda-forge"]
    subprocess.run([*create, "python=3.12"], check=True)
    return scratch / "python/bin/python3.12"


def copy_context(target):
    """What .dockerignore lets through."""
    target.mkdir(parents=True)
    for name in re.findall("^!(.*)", (ROOT / ".dockerignore").read_text(), re.M):
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, target / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        else:
            shutil.copy(ROOT / name, target)


def test_the_default_is_cuda_12_and_not_root():
    assert steps("ARG")[0] == "CUDA=12" and USER != 0
    assert [value.split()[-1] for value in steps("FROM")] == ["cuda12", "cuda13", "cuda${CUDA}"]


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("cuda", ["12", "13"])
def test_install_start_health_check_and_stop(scratch, python, cuda):
    root = scratch / "root"
    shutil.rmtree(root, ignore_errors=True)
    copy_context(root / "source")
    subprocess.run([python, "-m", "venv", root / "usr"], check=True)
    path = f"{root}/usr/bin:{os.defpath}"

    def rooted(text):
        text = re.sub(r"/(source|models|tmp)\b", lambda found: f"{root}{found[0]}", text)
        return text.replace("0.0.0.0", "127.0.0.1")

    def build(line):
        # pip would spend much of its time compiling modules that nothing here imports.
        variables = {"PATH": path, "CUDA": cuda, "PIP_COMPILE": "no"}
        subprocess.run(line, shell=True, check=True, env=os.environ | variables)

    for line in steps("RUN"):
        build(rooted(re.sub(r"^--mount=\S+", "", line)))
    build("python3 -m pip check && python3 -m pip install -q --no-deps nvidia-pytriton==0.7.0")
    subprocess.run([root / "usr/bin/python3", ROOT / "tools/compile_kernels.py"], check=True)
    for *_, source, target in map(str.split, steps("COPY")):
        shutil.copytree(root / "source" / source, rooted(target))
    shutil.rmtree(root / "source")
    (root / "tmp").mkdir()
    (root / "tmp").chmod(0o1777)

    variables = dict(rooted(value).split("=") for value in steps("ENV"))
    inside = {"env": variables | {"PATH": path}, "cwd": root, "text": True, **AS_THE_USER}
    start = [*json.loads(rooted(steps("CMD")[-1])), *ANY_PORTS]
    with subprocess.Popen(start, stdout=subprocess.PIPE, **inside) as process:
        try:
            url = next(line for line in process.stdout if line.startswith("Ready at")).split()[-1]
            (server,) = psutil.Process(process.pid).children()
            assert server.uids().real != 0
            with Client(url) as client:
                assert_row(client([jpeg()]), 0, jpeg())
            address = Triton.of(server).address
            check = json.loads(steps("HEALTHCHECK")[-1].partition(" CMD ")[2])
            check += [f"--http-port={address.http_port}", f"--metrics-port={address.metrics_port}"]
            assert subprocess.check_output(check, **inside) == "healthy: letterbox\n"
        finally:
            process.send_signal(signal.SIGTERM)
            process.communicate()
    assert process.returncode == 0
    assert subprocess.call(check, **inside) == 1

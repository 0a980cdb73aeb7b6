"""The command `perf`, with the real perf_analyzer."""

import csv
import sys

import pytest
from PIL import Image

from tests.cli.test_run import write
from tests.support import ROOT, jpeg
from tests.support.served.detectors import add_detector
from tests.support.served.harness import command, needs_perf_analyzer
from tests.support.served.proxy import proxy
from triton_letterbox.core.errors import SetupError
from triton_letterbox.deploy import perf_analyzer

pytestmark = needs_perf_analyzer

QUICK = ["perf", "in", "--seconds=1"]


@pytest.fixture
def folder(tmp_path):
    files = {"a.jpg": jpeg(), "b.jpg": b"text", "c.jpg": jpeg(100, 90), "d.jpg": jpeg(400, 50)}
    write(tmp_path / "in", files)
    return tmp_path


def measured(folder, done):
    assert done.returncode == 0, done.stderr
    assert "Left out in/b.jpg: unknown_format" in done.stderr
    rows = list(csv.DictReader((folder / "perf/perf.csv").read_text().splitlines()))
    for row in rows:
        assert float(row["images_per_s"]) > 0 and 0 < float(row["p50_ms"]) <= float(row["p99_ms"])
        assert f"{float(row['p99_ms']):.1f}" in done.stdout
    return [int(row["concurrency"]) for row in rows]


@pytest.mark.parametrize("model", ["letterbox", "strings", "detect"])
def test_a_sweep_on_a_running_server(folder, triton, scheme, model):
    counts = {"model": model, "format": "JPEG"}
    before = triton.metric("images_total", **counts)
    url = triton.address.url(scheme)
    done = command(*QUICK, "--concurrency=3,1", "--url", url, "--model", model, cwd=folder)
    assert measured(folder, done) == [1, 3]
    assert triton.metric("images_total", **counts) > before + 10
    assert ("Each reply carries 4.9 MB" in done.stderr) == (model == "letterbox")
    assert Image.open(folder / "perf/perf.png").size == (800, 450)


@pytest.mark.parametrize("kind", ["system", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_shared_memory_on_a_server_of_its_own(folder, kind):
    options = "--concurrency=2", "--protocol=http", f"--shared-memory={kind}", "--stride=32"
    done = command(*QUICK, *options, cwd=folder)
    assert measured(folder, done) == [2]
    assert f"letterbox over http and {kind} shared memory, 3 images" in done.stdout


def test_a_slow_server_gets_a_longer_measurement(folder, triton):
    with proxy(triton) as between:
        between.delay_s = 0.5
        done = command(
            *QUICK, "--concurrency=2", "--url", between.url, "--model=strings", cwd=folder
        )
    assert measured(folder, done) == [2]


def test_another_servers_shared_memory_is_left_alone(folder):
    done = command(*QUICK, "--url=grpc://127.0.0.1:1", "--shared-memory=system", cwd=folder)
    assert (done.returncode, "other clients" in done.stderr) == (2, True)


def test_an_ensemble(folder, models):
    add_detector(models)
    assert command("init", models, "--detector=finder", "--ensemble").returncode == 0
    options = "--concurrency=2", "--model=ensemble", f"--model-repository={models}"
    assert measured(folder, command(*QUICK, *options, cwd=folder)) == [2]


@pytest.fixture
def broken(tmp_path):
    """As a perf_analyzer for a newer glibc behaves."""
    program = tmp_path / "bin" / "perf_analyzer"
    write(tmp_path, {program: b"#!/bin/sh\necho version GLIBC_2.38 not found >&2\nexit 1\n"})
    program.chmod(0o755)
    return program


def test_one_that_does_not_run_is_passed_over(tmp_path, broken, monkeypatch):
    working = perf_analyzer.find(tmp_path).program
    monkeypatch.setattr(perf_analyzer, "FOLDER", tmp_path)
    monkeypatch.setenv("PATH", working.removesuffix("/perf_analyzer"))
    assert perf_analyzer.find(tmp_path).program != str(broken)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    with pytest.raises(SetupError, match=r"GLIBC_2.38 not found\): run .* tritonclient==2.51.0"):
        perf_analyzer.find(tmp_path)
    assert perf_analyzer.WHEEL in (ROOT / "Makefile").read_text()


def test_one_that_hangs_is_ended(tmp_path, broken, monkeypatch):
    broken.write_text("#!/bin/sh\nsleep 600\n")
    monkeypatch.setattr(perf_analyzer, "_SPARE_S", 1)
    (tmp_path / "a.json").touch()
    with pytest.raises(SetupError, match="gave no result in 1 s"):
        perf_analyzer.PerfAnalyzer(str(broken), "1", {}).measure([], tmp_path / "a.json", 1, 0)


def test_its_own_server_takes_more_in_flight_than_a_queue_of_init_holds(folder):
    done = command(*QUICK, "--concurrency=400", "--width=32", "--height=32", cwd=folder)
    assert measured(folder, done) == [400]

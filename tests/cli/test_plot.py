"""The chart of `perf`, with and without matplotlib."""

import os
import sys

import pytest
from PIL import Image

from tests.support import jpeg
from tests.support.served.harness import command, needs_perf_analyzer
from triton_letterbox.cli import perf
from triton_letterbox.deploy.perf_analyzer import Measurement

RESULTS = [Measurement(1, 100.0, 9.5, 12.0), Measurement(2, 180.0, 10.5, 14.0)]
TABLE = ["concurrency,images_per_s,p50_ms,p99_ms", "1,100.0,9.5,12.0", "2,180.0,10.5,14.0"]
ADVICE = "pip install '.[plot]' in the project's folder"


def test_with_matplotlib_the_chart_replaces_an_earlier_one(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    (tmp_path / "perf.png").write_bytes(b"earlier")
    perf._save(tmp_path, "title", RESULTS)
    assert Image.open(tmp_path / "perf.png").size == (800, 450)
    assert (tmp_path / "perf.csv").read_text().splitlines() == TABLE
    out, err = capsys.readouterr()
    assert "perf.png" in out and ADVICE not in err


@pytest.mark.parametrize("had_chart", [False, True])
def test_without_matplotlib_only_the_table_is_left(tmp_path, capsys, monkeypatch, had_chart):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    if had_chart:
        (tmp_path / "perf.png").write_bytes(b"earlier")
    perf._save(tmp_path, "title", RESULTS)
    assert [path.name for path in tmp_path.iterdir()] == ["perf.csv"]
    assert (tmp_path / "perf.csv").read_text().splitlines() == TABLE
    out, err = capsys.readouterr()
    assert out == f"See {tmp_path / 'perf.csv'}\n" and ADVICE in err


@needs_perf_analyzer
def test_the_command_succeeds_without_matplotlib(tmp_path, triton):
    (tmp_path / "a.jpg").write_bytes(jpeg())
    (hiding := tmp_path / "hiding").mkdir()
    (hiding / "matplotlib.py").write_text("raise ModuleNotFoundError('no matplotlib')")
    paths = os.pathsep.join(filter(None, [str(hiding), os.environ.get("PYTHONPATH")]))
    options = "--seconds=1", "--concurrency=1", "--url", triton.address.url("grpc")
    done = command("perf", "a.jpg", *options, cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths})
    assert done.returncode == 0 and ADVICE in done.stderr, done.stderr
    assert [path.name for path in (tmp_path / "perf").iterdir()] == ["perf.csv"]

import itertools
import re
import sys
from types import SimpleNamespace

import pytest

from letterbox_client import read_records
from letterbox_client.datasets import Files
from tests.client.datasets.samples import IMAGES, SHARDS, write
from triton_letterbox.cli import progress


@pytest.fixture
def shown(tmp_path, monkeypatch, capsys):
    """What is shown for these files, if each record takes a second."""

    def show(files, done=0):
        write(tmp_path, files)
        clock = SimpleNamespace(monotonic=itertools.count(1000).__next__)
        monkeypatch.setattr(progress, "time", clock)
        meter = progress.Progress(Files([tmp_path]), done)
        meter._total._thread.join()
        for record in itertools.islice(read_records(tmp_path), done, None):
            meter.step(record)
        meter.close()
        return capsys.readouterr().err.splitlines()

    return show


def test_earlier_records_count_but_not_in_the_rate(shown):
    first, last = shown({f"{n}.jpg": IMAGES[0] for n in range(120)}, done=100)
    assert first == "Images: 111/120 in 10 s, 1.0/s, 00:09 left"
    assert last.startswith("Images: 120/120 in 20 s")


@pytest.mark.parametrize("name", ["s.rec", "s.mjpeg", "s.tar", "s.tar.gz"])
def test_the_records_of_shards_are_estimated(shown, name):
    lines = shown({f"{n}{name}": SHARDS[name] for n in range(10)}, done=3)
    assert 200 < int(re.match(r"Images: 124/~(\d+) in .* left", lines[11])[1]) < 280
    assert lines[-1].startswith("Images: 240 in")


def test_a_terminal_gets_a_bar(shown, monkeypatch):
    monkeypatch.setattr(type(sys.stderr), "isatty", lambda self: True)
    lines = shown({f"{n}.jpg": IMAGES[0] for n in range(4)})
    assert any(re.match(r"Images: 2/4 in 1 s, 1.0/s, 00:02 left \|.*\|  50%", x) for x in lines)
    assert re.match(r"Images: 4/4 in .*100%", lines[-1])

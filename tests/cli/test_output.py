"""What `run` and `scan` do when their output is in use, from an earlier run, or on a full disk."""

import errno
import fcntl
import json
import os
import subprocess

import pytest

from tests.cli.test_run import lines, write
from tests.support import jpeg
from tests.support.served.harness import COMMAND, command
from triton_letterbox.cli.job import ledger

FULL = "triton-letterbox: the disk is full, so {} cannot be written (No space left on device)"


@pytest.fixture
def url(triton):
    return f"--url={triton.address.url('grpc')}"


def test_a_second_run_is_refused_until_the_first_is_killed(tmp_path, url):
    write(tmp_path, {"a.jpg": jpeg(), "out/results.jsonl": b"{}\n"})
    os.mkfifo(tmp_path / "pipe")
    with subprocess.Popen([*COMMAND, "run", "pipe", "--out=out", url], cwd=tmp_path) as first:
        try:
            with (tmp_path / "pipe").open("wb"):  # This returns once the first run reads.
                before = sorted(tmp_path.rglob("*"))
                second = command("run", "a.jpg", "--out", tmp_path / "out", cwd=tmp_path)
                first.kill()
        finally:
            first.kill()
    (line,) = second.stderr.splitlines()  # So it has not said that it starts Triton.
    assert (second.returncode, "another run is writing to" in line) == (2, True)
    assert (sorted(tmp_path.rglob("*")), lines(tmp_path / "out")) == (before, [{}])
    assert command("run", "a.jpg", "--out=out", url, cwd=tmp_path).returncode == 0


def test_a_file_system_without_locks_gives_a_warning(tmp_path, monkeypatch, caplog):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    with ledger.locked(tmp_path):
        assert "cannot be locked against other runs: No locks available" in caplog.text


def test_a_later_run_says_that_it_replaces_the_results(tmp_path, url):
    write(tmp_path, {"a.jpg": jpeg(), "b.jpg": jpeg()})
    first, second = (command("run", n, "--out=out", url, cwd=tmp_path) for n in ("a.jpg", "b.jpg"))
    assert "replacing" not in first.stderr
    assert "replacing 'out/results.jsonl' from an earlier run" in second.stderr
    assert [line["input"] for line in lines(tmp_path / "out")] == ["b.jpg"]


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("letterbox", "tensors/000000-a.jpg.npy"),
        ("letterbox", "previews/000000-a.jpg.png"),
        ("letterbox", "results.jsonl"),
        ("detect", "previews/000000-a.jpg.jpg"),
    ],
)
def test_a_file_that_finds_the_disk_full_is_named(tmp_path, url, model, name):
    write(tmp_path, {"a.jpg": jpeg()})
    (tmp_path / "out" / name).parent.mkdir(parents=True)
    (tmp_path / "out" / name).symlink_to("/dev/full")
    done = command("run", "a.jpg", "--out=out", url, "--model", model, cwd=tmp_path)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (2, FULL.format(f"'out/{name}'"))


@pytest.mark.parametrize("file", [jpeg(), b""], ids=["good", "bad"])
@pytest.mark.parametrize(
    "words", [["scan"], ["scan", "--json"], ["run", "--out=out"]], ids=" ".join
)
def test_a_full_disk_under_stdout_is_named(tmp_path, url, words, file, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    write(tmp_path, {"a.jpg": file})
    with open("/dev/full", "w") as full:  # noqa: PTH123
        options = {"cwd": tmp_path, "stdout": full, "text": True}
        done = subprocess.run([*COMMAND, *words, "a.jpg", url], stderr=subprocess.PIPE, **options)
        both = subprocess.run([*COMMAND, *words, "a.jpg", url], stderr=full, **options)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (2, FULL.format("the output"))
    assert both.returncode == 2


@pytest.mark.parametrize("has_name", [True, False], ids=["named", "not named"])
def test_labels_name_the_boxes_and_a_missing_class_is_warned_of(tmp_path, url, has_name):
    names = {n: f"thing {n}" for n in range(100)} if has_name else {999: "x"}
    write(tmp_path, {"a.jpg": jpeg(), "config.json": json.dumps({"id2label": names}).encode()})
    options = "--out=out", "--model=detect", "--labels=config.json", url
    done = command("run", "a.jpg", "a.jpg", *options, cwd=tmp_path)
    line = lines(tmp_path / "out")[0]
    assert line["labels"] == [names.get(n, str(n)) for n in line["classes"]] != []
    assert done.stderr.count("'config.json' has no name for class") == (not has_name)

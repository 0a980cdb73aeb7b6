import itertools
import os
import threading
from functools import partial
from pathlib import Path

import pytest

from letterbox_client import Record, read_records
from letterbox_client.datasets import Files, RemoteFile, read_ahead, records_in
from tests.client.datasets.samples import IMAGES, TREE, facts, write
from tests.support.served.harness import wait_for

read = partial(records_in, key=None, max_bytes=1 << 20)


def test_the_records_are_those_of_plain_reading(tmp_path):
    write(tmp_path, TREE | {f"many/{n}.jpg": IMAGES[n % 24] for n in range(500)})
    assert facts(read_ahead(Files([tmp_path]), read)) == facts(read_records(tmp_path))
    assert list(read_ahead([], read)) == []


@pytest.mark.parametrize("suffix", ["jpg", "tar"])
@pytest.mark.parametrize("source", ["listing", "reading"])
def test_an_exception_follows_the_records_before_it(source, suffix):
    def files():
        yield from (Path(f"{n}.{suffix}") for n in range(71 if source == "listing" else 200))
        raise KeyError("listing")

    def failing(file):
        yield Record(file)
        if source == "reading" and file.stem == "70":
            raise KeyError("reading")

    seen = []
    with pytest.raises(KeyError, match=source):
        seen.extend(int(record.file.stem) for record in read_ahead(files(), failing))
    assert seen == list(range(71))


@pytest.mark.parametrize("file", [Path("a.jpg"), Path("a.tar"), RemoteFile("s3://b/a.jpg")])
@pytest.mark.parametrize(("size", "most"), [(0, 25_000), (1 << 20, 130)])
def test_what_is_held_has_a_limit_and_closing_ends_the_threads(file, size, most):
    made, data, before = itertools.count(), bytes(size), set(threading.enumerate())

    def endless(file):
        return (Record(file, n, data=data) for n in made)

    records = read_ahead(itertools.repeat(file), endless)
    assert set(threading.enumerate()) <= before
    next(records)
    threading.Event().wait(0.3)
    records.close()
    wait_for(lambda: set(threading.enumerate()) <= before)
    assert 1 < next(made) < most


@pytest.mark.parametrize(("parse", "count"), [(Path, 2), (RemoteFile.parse, 16)])
def test_files_are_read_at_the_same_time(parse, count):
    together = threading.Barrier(count, timeout=30)

    def meeting(file):
        yield Record(file, together.wait())

    files = [parse("s3://b/a.jpg" if count > 2 else "a.tar")] * count
    assert sorted(record.index for record in read_ahead(files, meeting)) == list(range(count))


@pytest.mark.parametrize("name", ["b.mjpeg", "b.jpg"])
def test_a_pipe_holds_back_neither_records_nor_closing(tmp_path, name):
    write(tmp_path, {"a.jpg": IMAGES[0]})
    os.mkfifo(tmp_path / name)
    records = read_ahead([tmp_path / "a.jpg", tmp_path / name], read)
    assert next(records).data == IMAGES[0]
    with (tmp_path / name).open("wb", buffering=0) as pipe:
        pipe.write(IMAGES[1] * ((1 << 20) // len(IMAGES[1]) + 1))
        assert next(records).data == IMAGES[1]
        records.close()

import os
import threading
from collections import Counter

import pytest

from letterbox_client import read_records
from letterbox_client.datasets import Files, Part, stamp_of
from tests.client.datasets.samples import IMAGES, SHARDS, TREE, facts, write


def of_part(inputs, number, count):
    files = Files(inputs, part=Part(number, count))
    return [record for file in files for record in files.read(file, None, 1 << 20)]


@pytest.mark.parametrize(
    "inputs", [[""], ["a"], ["**/*.jpg", "shards/s.rec"], *([f"shards/{name}"] for name in SHARDS)]
)
def test_the_parts_cover_every_record_once(tmp_path, inputs):
    write(tmp_path, TREE)
    inputs = [tmp_path / each for each in inputs]
    whole = facts(read_records(*inputs))
    for count in 1, 2, 3, 7, 30:
        parts = [facts(of_part(inputs, number, count)) for number in range(count)]
        assert Counter(fact for part in parts for fact in part) == Counter(whole)
        assert all(part == [fact for fact in whole if fact in part] for part in parts)


def test_whole_files_are_dealt_where_there_are_enough(tmp_path):
    write(tmp_path, {f"{n}.tar": SHARDS["s.tar"] for n in range(3)})

    def places(number, count):
        return [(record.file.stem, record.index) for record in of_part([tmp_path], number, count)]

    assert places(0, 2) == [(stem, n) for stem in "02" for n in range(24)]
    assert places(2, 5) == [("2", n) for n in range(24)]
    assert places(4, 5) == [("1", n) for n in range(1, 24, 2)]


def test_iterations_at_once_count_what_is_skipped_once(tmp_path):
    write(tmp_path, {f"{n}.{suffix}": IMAGES[0][2:] for n in range(300) for suffix in ("jpg", "x")})
    files = Files([tmp_path])
    counting = threading.Thread(target=list, args=[files])
    counting.start()
    assert len(list(files)) == 300
    counting.join()
    next(iter(files))
    assert files.skipped == {".x": 300}


def test_records_have_their_file_and_its_stamp(tmp_path):
    write(tmp_path, TREE)
    for file in (files := Files([tmp_path])):
        stamp = stamp_of(file)
        assert stamp.size == file.stat().st_size
        assert {(r.file is file, r.stamp) for r in files.read(file, None, 9_000)} == {(True, stamp)}
    os.utime(file, ns=(1, 1))
    assert stamp_of(file) != stamp
    os.mkfifo(tmp_path / "pipe")
    assert (stamp_of(tmp_path / "pipe"), stamp_of(tmp_path / "gone")) == (None, None)

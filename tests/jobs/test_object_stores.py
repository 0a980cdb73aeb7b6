"""Inputs in a real S3 server, and in a mock of Google's store."""

import os
import pickle
import random
import re
import subprocess
import sys

import pytest

from letterbox_client import read_records
from letterbox_client.datasets import Files, Part, StorageError, stamp_of
from letterbox_client.datasets.stores import store
from tests.client.datasets.samples import IMAGES, PATTERNS, TREE, facts, write
from tests.jobs.object_stores import SECRET, google_storage
from tests.support.served.harness import command

LONG = b"".join(IMAGES) * 60  # It does not fit into the buffers of a connection.


def test_a_bucket_gives_what_the_same_folder_gives(s3, tmp_path):
    s3.put(TREE)
    write(tmp_path, TREE)
    for pattern in PATTERNS:
        local = facts(read_records(f"{tmp_path}/{pattern}"))
        assert facts(read_records(f"{s3.bucket}/{pattern}")) == local, pattern
    assert Files([s3.bucket]).skipped == Files([tmp_path]).skipped
    for pattern in "a/2.jpg", "no/", "a/*.png":
        with pytest.raises(ValueError, match=re.escape(f"or folder '{s3.bucket}/{pattern}'")):
            read_records(f"{s3.bucket}/{pattern}")


def test_each_image_of_a_long_listing_takes_one_request(s3):
    s3.put({f"in/{n:04}.jpg": IMAGES[n % 24] for n in range(1100)})
    files = Files([f"{s3.bucket}/in/"], part=Part(3, 50))
    records = [record for file in files for record in files.read(file, None, 1 << 20)]
    assert [record.data for record in records] == [IMAGES[n % 24] for n in range(3, 1100, 50)]
    assert all(record.stamp and record.stamp == stamp_of(record.file) for record in records)
    assert records[0].stamp == stamp_of(*Files([str(records[0].file)]))
    assert len(s3.requests) == 3 + len(records) + 1


def test_dropped_connections_change_nothing(s3, tmp_path):
    s3.put(files := TREE | {"long.mjpeg": LONG})
    write(tmp_path, files)
    chance = random.Random(0)
    s3.cut = lambda request: (
        1_000_000 if "long" in request else chance.choice([None, None, None, 0, 100, 20_000])
    )
    assert facts(read_records(s3.bucket)) == facts(read_records(tmp_path))
    starts = re.findall(r"long\.mjpeg.*?Range: bytes=(\d+)", "\n".join(s3.requests), re.S)
    assert max(map(int, starts)) > len(LONG) - 1_000_000


def test_a_lasting_outage_is_no_bad_image(s3, monkeypatch):
    monkeypatch.setattr(store, "_PATIENCE_S", 1)
    s3.put({"long.mjpeg": LONG})
    records, seen, cuts = read_records(s3.bucket), [], iter([1_000_000])
    s3.cut = lambda request: next(cuts, 0)
    with pytest.raises(
        StorageError, match=f"cannot read {s3.bucket}/long.mjpeg, after .*onnection"
    ):
        seen.extend(record.data for record in records)
    assert seen
    assert seen == (IMAGES * 60)[: len(seen)]


def test_an_object_that_is_replaced_or_removed(s3):
    s3.put({"a.jpg": IMAGES[0], "b.jpg": IMAGES[1], "long.mjpeg": LONG})
    records = read_records(s3.bucket)
    s3.system.rm_file(f"{s3.bucket}/a.jpg")

    def cut(request):
        if "Range" in request:
            s3.put({"long.mjpeg": b"".join(reversed(IMAGES)) * 60})
        return 1_000_000 if "long" in request else None

    s3.cut = cut
    assert (next(records).error.code, next(records).data) == ("unreadable", IMAGES[1])
    with pytest.raises(StorageError, match="it changed while it was being read"):
        list(records)


@pytest.mark.parametrize("given", ["a.jpg", "", "*.jpg"])
def test_wrong_keys_are_not_tried_again(s3, monkeypatch, given):
    s3.put({"a.jpg": IMAGES[0]})
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"not-{SECRET}")
    done = command("plan", f"{s3.bucket}/{given}", "--device=cpu")
    (line,) = done.stderr.splitlines()
    assert re.match(f"triton-letterbox: cannot read {s3.bucket}/.*(Forbidden|signature)", line)
    assert (done.returncode, len(s3.requests), SECRET in line) == (2, 1, False)


def test_missing_keys_and_a_missing_bucket(s3, monkeypatch):
    with pytest.raises(StorageError, match="bucket does not exist"):
        read_records(f"{s3.bucket}-other/")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(StorageError, match=f"{s3.bucket}/a.jpg: Unable to locate credentials"):
        read_records(f"{s3.bucket}/a.jpg")


def test_googles_store_gives_what_the_same_folder_gives(tmp_path):
    write(tmp_path, TREE)
    code = """
import pickle, sys
from letterbox_client import read_records
from tests.client.datasets.samples import PATTERNS, facts
pickle.dump([facts(read_records(f"gs://set/{each}")) for each in PATTERNS], sys.stdout.buffer)
"""
    with google_storage(TREE) as environment:
        found = subprocess.check_output([sys.executable, "-c", code], env=os.environ | environment)
    assert pickle.loads(found) == [facts(read_records(f"{tmp_path}/{each}")) for each in PATTERNS]

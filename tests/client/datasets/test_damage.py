"""Every format gives what was written, and damage costs only the records that it touches."""

import os
import shutil
import threading
import tracemalloc
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from letterbox_client import read_records
from tests.client.datasets.writers import SETS, needs_writers, packed
from tests.support import jpeg

pytestmark = needs_writers

IMAGES = [jpeg(20 + 7 * n, 30, seed=n) for n in range(12)]


@pytest.fixture(scope="module", params=SETS)
def written(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    path, large = (folder / f"{name}{request.param}" for name in ("small", "large"))
    with_a_trailer = IMAGES[0].ljust(400 * len(IMAGES[0]), b"x")
    offsets, at_large = SETS[request.param]({path: IMAGES, large: [with_a_trailer] * 100})
    return SimpleNamespace(path=path, offsets=offsets, large=large, at_large=at_large)


@pytest.fixture
def shard(written, tmp_path):
    """A copy without an .idx."""
    return SimpleNamespace(
        **vars(written) | {"path": tmp_path / written.path.name}, whole=written.path.read_bytes()
    )


def read(path, data, **options):
    path.write_bytes(data)
    return list(read_records(path, **options))


def good(records):
    return [record.data for record in records if not record.error]


def bad(records):
    return [(r.index, r.offset, r.error.code) for r in records if r.error]


@pytest.mark.parametrize("form", ["plain", "gzip", "nameless", "nameless gzip", "pipe"])
def test_images_come_back_with_their_places(shard, form):
    path = shard.path.with_suffix("") if "nameless" in form else shard.path
    if form == "pipe":
        os.mkfifo(path)
        threading.Thread(target=path.write_bytes, args=[shard.whole], daemon=True).start()
    else:
        path.write_bytes(shard.whole)
        path = packed(path) if "gzip" in form else path
    found = read_records(path.parent if "nameless" in form else path)
    expected = [(path, n, shard.offsets[n], image, None) for n, image in enumerate(IMAGES)]
    assert [(r.file, r.index, r.offset, r.data, r.error) for r in found] == expected


@pytest.mark.parametrize("index", [0, 5, 11])
def test_a_damaged_header_costs_one_record(shard, index):
    data, at = bytearray(shard.whole), shard.offsets[index]
    data[at + 1] ^= 0x55
    records = read(shard.path, data)
    assert good(records) == IMAGES[:index] + IMAGES[index + 1 :]
    assert bad(records) == [(index, at, "corrupt")]
    assert [record.index for record in records] == list(range(12))


@pytest.mark.parametrize("lost", [1, 4, 301, 512])
def test_bytes_that_are_lost_from_a_record_cost_only_it(shard, lost):
    at = shard.whole.index(IMAGES[5]) + 50
    records = read(shard.path, shard.whole[:at] + shard.whole[at + lost :])
    assert good(records) == IMAGES[:5] + IMAGES[6:]
    assert bad(records) == [(5, shard.offsets[5], "corrupt")]


def test_a_byte_that_is_lost_from_a_length_spares_the_rest_of_a_large_shard(shard):
    whole, at = shard.large.read_bytes(), shard.at_large[1] + 5
    records = read(shard.path, whole[:at] + whole[at + 1 :])
    assert len(good(records)) >= 99  # in a tar, the image is behind a header of its own
    assert bad(records) == [(1, shard.at_large[1], "corrupt")]


def test_a_download_that_left_zeros(shard):
    whole, at = shard.large.read_bytes(), shard.at_large[3]
    records = read(shard.path, whole[:at].ljust(len(whole), b"\0"))
    assert (len(good(records)), [record[:2] for record in bad(records)]) == (3, [(3, at)])


@pytest.mark.parametrize("into", [3, 600])
def test_a_shard_that_is_cut(shard, into):
    records = read(shard.path, shard.whole[: shard.offsets[7] + into])
    assert (good(records), bad(records)) == (IMAGES[:7], [(7, shard.offsets[7], "truncated")])
    assert f"ends at byte {shard.offsets[7] + into}" in records[-1].error.message


def test_a_cut_or_damaged_gzip_keeps_what_came_before(shard):
    shard.path.write_bytes(shard.whole)
    path = packed(shard.path)
    whole = path.read_bytes()
    records = read(path, whole[: len(whole) // 2])
    assert 3 < len(records) < 12
    assert (good(records), records[-1].error.code) == (IMAGES[: len(records) - 1], "truncated")
    records = read(path, whole[:-6] + bytes(6))  # its checksum
    assert (good(records), records[-1].error.code) == (IMAGES, "corrupt")


@pytest.mark.parametrize(("data", "code"), [(b"", "empty"), (b"<html>403</html>" * 99, "corrupt")])
def test_a_failed_download_is_one_bad_record(shard, data, code):
    assert bad(read(shard.path, data)) == [(0, 0, code)]


def test_images_over_max_bytes(shard):
    records = read(shard.path, shard.whole, max_bytes=len(IMAGES[5]))
    assert good(records) == [image for image in IMAGES if len(image) <= len(IMAGES[5])]
    assert (len(records), records[-1].error.code) == (12, "too_large")


@given(data=st.data())
def test_any_damage_spares_the_records_away_from_it(shard, data):
    start = data.draw(st.integers(0, len(shard.whole) - 1))
    end = start + data.draw(st.integers(0, 3000))
    filler = data.draw(st.binary(max_size=40) | st.integers(1, 3000).map(bytes))
    records = read(shard.path, shard.whole[:start] + filler + shard.whole[end:])
    found = good(records)
    for offset, image in zip(shard.offsets, IMAGES, strict=True):
        # A tar member's padding and its neighbour's header count as near.
        if shard.whole.index(image) + len(image) + 1024 <= start or end + 1024 <= offset:
            assert found.count(image) == 1
    assert all(record.error.message for record in records if record.error)
    assert [r.offset for r in records] == sorted(r.offset for r in records)


@pytest.mark.parametrize("damage", [b"", b"\xff\xff\xff\x1f"], ids=["whole", "a huge length"])
def test_memory_does_not_follow_the_shards_size(shard, damage):
    shutil.copy(shard.large, shard.path)
    with shard.path.open("r+b") as file:
        file.seek(shard.at_large[1] + 4)
        file.write(damage)
    tracemalloc.start()
    codes = [record.error and record.error.code for record in read_records(shard.path)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert codes == [None, "corrupt" if damage else None, *[None] * 98]
    assert peak < 7 << 20 < shard.path.stat().st_size / 3
